# GRPO against the reward model of ../reward_model/demo.yaml. Only the evaluation checks the answers.
# `make demo-rlhf` runs both.
run:
  dir: runs/demo-rlhf
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: runs/demo-data/train.jsonl
  eval: runs/demo-data/eval.jsonl
reward:
  model: runs/demo-reward-model/hf
algorithm:
  # Dividing by a group's spread would magnify the reward model's arbitrary order of wrong replies.
  estimator: dr_grpo
rollout:
  engine: local
  prompts_per_step: 6
  group_size: 8
  max_new_tokens: 8
  max_context: 256
train:
  steps: 30
  lr: 2.0e-5
eval:
  reward_fn: megarl.recipes.grpo.next_number:reward
  temperature: 1.0
  group_size: 4
