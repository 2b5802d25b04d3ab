# Qwen3-8B with DAPO on MATH-style problems, for 8 GPUs of 80 GiB. Not yet run on GPUs.
# Unlike the paper, filtering uses the score including the length penalty. Accuracy is `eval/math`.
# The data comes from: python tools/prepare_data.py math data/math
run:
  dir: runs/qwen3_8b_dapo
model:
  path: Qwen/Qwen3-8B
data:
  train: data/math/train.jsonl
  eval: data/math/test.jsonl
  max_prompt_tokens: 1024
reward:
  fn: [math, overlong]
algorithm:
  clip_high: 0.28
  dual_clip: 10.0
parallel:
  tp: 2
rollout:
  prompts_per_step: 128
  group_size: 16
  max_new_tokens: 8192
  max_context: 9216
  filter_groups: true
train:
  steps: 200
  lr: 1.0e-6
  warmup_steps: 10
  weight_decay: 0.1
  prompts_per_update: 32
  micro_batch_tokens: 16384
  recompute: true
eval:
  every: 10
  temperature: 0.6
  max_prompts: 500
checkpoint:
  every: 5
