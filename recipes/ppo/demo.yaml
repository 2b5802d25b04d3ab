# PPO on the task of the GRPO demo, on two CPU cores. `make demo-ppo` writes the
# prompts and runs this.
run:
  dir: runs/demo-ppo
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: runs/demo-data/train.jsonl
  eval: runs/demo-data/eval.jsonl
reward:
  fn: megarl.recipes.grpo.next_number:reward
rollout:
  engine: local
  prompts_per_step: 8
  group_size: 8
  max_new_tokens: 8
  max_context: 256
critic:
  lr: 4.0e-5
train:
  steps: 24
  lr: 2.0e-5
eval:
  temperature: 1.0
  group_size: 4
