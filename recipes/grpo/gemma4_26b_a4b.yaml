# Gemma-4-26B-A4B with GRPO on MATH-style problems, for 32 GPUs of 80 GiB. Not yet run on GPUs.
# The data comes from: python tools/prepare_data.py math data/math
run:
  dir: runs/gemma4_26b_a4b
model:
  path: google/gemma-4-26B-A4B-it
data:
  train: data/math/train.jsonl
  eval: data/math/test.jsonl
  max_prompt_tokens: 1024
  chat_template_kwargs: {enable_thinking: true}
reward:
  fn: math
algorithm:
  clip_high: 0.28
parallel:
  tp: 2
  ep: 8
  etp: 1
rollout:
  tp: 2
  prompts_per_step: 256
  group_size: 8
  max_new_tokens: 8192
  max_context: 9216
train:
  steps: 200
  lr: 1.0e-6
  prompts_per_update: 64
  micro_batch_tokens: 16384
  recompute: true
  replay_routing: true
eval:
  every: 10
  temperature: 0.6
  max_prompts: 500
checkpoint:
  every: 5
