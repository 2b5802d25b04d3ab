# SmolLM2-135M learns to pass three rooms by reading which door is open, on two CPU cores.
# `make demo-stepwise` writes the evaluation's rows and runs this.
run:
  dir: runs/demo-stepwise
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  eval: runs/demo-data/games.jsonl
env:
  cls: doors
rollout:
  engine: local
  prompts_per_step: 4
  group_size: 8
  max_new_tokens: 5
  max_context: 256
algorithm:
  estimator: turn_returns
train:
  steps: 20
  lr: 2.0e-5
eval:
  temperature: 1.0
