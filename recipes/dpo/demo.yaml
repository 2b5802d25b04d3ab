# SmolLM2-135M learns to prefer replies that name the next number, on two CPU cores.
# `make demo-dpo` writes the pairs and runs this.
run:
  dir: runs/demo-dpo
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: runs/demo-data/pairs-train.jsonl
  eval: runs/demo-data/pairs-eval.jsonl
preference:
  pairs_per_step: 8
train:
  steps: 20
  lr: 2.0e-5
eval:
  every: 20
