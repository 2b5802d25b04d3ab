# SmolLM2-135M learns to give an agent the short answers that it needs, on two CPU cores.
# `make demo-agent` writes the prompts and runs this.
run:
  dir: runs/demo-agent
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: runs/demo-data/lost-train.jsonl
  eval: runs/demo-data/lost-eval.jsonl
agent:
  fn: megarl.recipes.agent.lost_property:agent
rollout:
  engine: local
  prompts_per_step: 4
  group_size: 8
  max_new_tokens: 6
  max_context: 256
train:
  steps: 16
  lr: 2.0e-5
eval:
  temperature: 1.0
  group_size: 2
