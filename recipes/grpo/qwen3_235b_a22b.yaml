# Qwen3-235B-A22B with GRPO and routing replay on MATH-style problems, for 256 GPUs of 80 GiB. Not yet run on GPUs.
# The data comes from: python tools/prepare_data.py math data/math
run:
  dir: runs/qwen3_235b_a22b
model:
  path: Qwen/Qwen3-235B-A22B
data:
  train: data/math/train.jsonl
  eval: data/math/test.jsonl
  max_prompt_tokens: 1024
reward:
  fn: math
algorithm:
  clip_high: 0.28
parallel:
  tp: 4
  pp: 8
  ep: 8
  etp: 1
rollout:
  tp: 16
  ep: 16
  attention_dp: 4  # each attention rank then caches one of the four KV heads
  prompts_per_step: 512
  group_size: 8
  max_new_tokens: 8192
  max_context: 9216
train:
  steps: 200
  lr: 1.0e-6
  prompts_per_update: 128
  micro_batch_tokens: 16384
  recompute: true
  replay_routing: true
eval:
  every: 10
  temperature: 0.6
  max_prompts: 500
checkpoint:
  every: 5
