# SmolLM2-360M teaches SmolLM2-135M to answer small sums, on two CPU cores. No reward is
# trained on. `make demo-distill` writes the prompts and runs this.
run:
  dir: runs/demo-distill
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
teacher:
  path: HuggingFaceTB/SmolLM2-360M-Instruct
data:
  train: runs/demo-data/sums-train.jsonl
  eval: runs/demo-data/sums-eval.jsonl
rollout:
  engine: local
  prompts_per_step: 6
  max_new_tokens: 12
  max_context: 256
train:
  steps: 25
  lr: 2.0e-5
eval:
  reward_fn: megarl.recipes.distill.sums:reward
  temperature: 1.0
  group_size: 4
