# Qwen3-4B learns to use a calculator on GSM8K, for 8 GPUs of 80 GiB. Not yet run on GPUs.
# The data comes from: python tools/prepare_data.py gsm8k data/gsm8k
run:
  dir: runs/qwen3_4b_calculator
model:
  path: Qwen/Qwen3-4B
data:
  train: data/gsm8k/train.jsonl
  eval: data/gsm8k/test.jsonl
  max_prompt_tokens: 1024
reward:
  fn: math
env:
  cls: calculator
  max_turns: 6
rollout:
  prompts_per_step: 128
  group_size: 8
  max_new_tokens: 2048
  max_context: 8192
train:
  steps: 200
  lr: 1.0e-6
  micro_batch_tokens: 16384
  recompute: true
eval:
  every: 20
  temperature: 0.6
checkpoint:
  every: 10
