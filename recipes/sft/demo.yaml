# SmolLM2-135M learns from examples to answer with the next number alone, on two CPU cores. `make demo-sft`
# writes the conversations and runs this.
run:
  dir: runs/demo-sft
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: runs/demo-data/sft-train.jsonl
  eval: runs/demo-data/sft-eval.jsonl
sft:
  rows_per_step: 8
train:
  steps: 20
  lr: 2.0e-5
eval:
  every: 5
