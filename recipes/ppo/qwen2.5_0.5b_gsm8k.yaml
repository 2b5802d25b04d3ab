# Qwen2.5-0.5B on GSM8K, for 1 GPU of 80 GiB. Not yet run on GPUs.
# For comparison, verl publishes a test accuracy of 56.7% for PPO with this model and data.
# The data comes from: python tools/prepare_data.py gsm8k data/gsm8k
run:
  dir: runs/qwen2.5_0.5b_gsm8k_ppo
model:
  path: Qwen/Qwen2.5-0.5B-Instruct
data:
  train: data/gsm8k/train.jsonl
  eval: data/gsm8k/test.jsonl
  max_prompt_tokens: 512
reward:
  fn: math
rollout:
  prompts_per_step: 256
  group_size: 1
  max_new_tokens: 512
  max_context: 1024
critic:
  lr: 1.0e-5
train:
  steps: 435
  lr: 1.0e-6
  prompts_per_update: 64
  micro_batch_tokens: 16384
eval:
  every: 20
