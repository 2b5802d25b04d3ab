# SmolLM2-135M learns to score replies that name the next number, on two CPU cores.
# `make demo-rlhf` writes the pairs and runs this.
run:
  dir: runs/demo-reward-model
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: runs/demo-data/pairs-train.jsonl
  eval: runs/demo-data/pairs-eval.jsonl
preference:
  pairs_per_step: 8
train:
  steps: 40
  lr: 1.0e-4
eval:
  every: 20
