# DeepSeek-V3 with GRPO, routing replay and an FP8 engine on MATH-style problems, for 512 GPUs of 80 GiB. Not yet run on GPUs.
# The data comes from: python tools/prepare_data.py math data/math
run:
  dir: runs/deepseek_v3
model:
  path: deepseek-ai/DeepSeek-V3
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
  ep: 32
  etp: 1
rollout:
  tp: 32
  ep: 32
  attention_dp: 8  # within an attention group, every rank holds the whole KV cache of the group's requests
  quantization: fp8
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
