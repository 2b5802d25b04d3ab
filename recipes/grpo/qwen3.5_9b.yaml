# Qwen3.5-9B with GRPO on MATH-style problems, for 8 GPUs of 80 GiB. Not yet run on GPUs.
# For its Gated DeltaNet layers, install flash-linear-attention, which is megarl's `fla` extra.
# The data comes from: python tools/prepare_data.py math data/math
run:
  dir: runs/qwen3.5_9b
model:
  path: Qwen/Qwen3.5-9B
data:
  train: data/math/train.jsonl
  eval: data/math/test.jsonl
  max_prompt_tokens: 1024
reward:
  fn: math
algorithm:
  clip_high: 0.28
parallel:
  tp: 2
rollout:
  tp: 1
  prompts_per_step: 128
  group_size: 8
  max_new_tokens: 8192
  max_context: 9216
train:
  steps: 200
  lr: 1.0e-6
  prompts_per_update: 32
  micro_batch_tokens: 16384
  recompute: true
eval:
  every: 10
  temperature: 0.6
  max_prompts: 500
checkpoint:
  every: 5
