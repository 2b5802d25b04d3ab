# Qwen3.5-9B learns where to click on screenshots, for 8 GPUs of 80 GiB. Not yet run on GPUs.
# For its Gated DeltaNet layers, install flash-linear-attention, which is megarl's `fla` extra.
# Bring rows like this one, with the image's path relative to the file and the box in its pixels:
#   {"prompt": "Open the settings", "image": "shots/0001.png", "box": [1804, 22, 1872, 90]}
run:
  dir: runs/qwen3.5_9b_screenshots
model:
  path: Qwen/Qwen3.5-9B
data:
  train: data/clicks/train.jsonl
  eval: data/clicks/test.jsonl
  prompt_template: "{prompt}\n\nWhere do you click? Answer with one point (x, y), each from 0 to 1000."
  image_kwargs:
    max_pixels: 2097152  # 2,048 tokens, which leaves a screen of 1920 x 1080 at about its own size
  max_prompt_tokens: 2560
reward:
  fn: megarl.recipes.grpo.clicks:reward
algorithm:
  clip_high: 0.28
parallel:
  tp: 2
rollout:
  tp: 1
  prompts_per_step: 128
  group_size: 8
  max_new_tokens: 1536
  max_context: 4096
train:
  steps: 200
  lr: 1.0e-6
  prompts_per_update: 32
  micro_batch_tokens: 16384  # a whole group, so that its screenshot is computed once
  recompute: true
eval:
  every: 10
  temperature: 0.6
  max_prompts: 500
checkpoint:
  every: 5
