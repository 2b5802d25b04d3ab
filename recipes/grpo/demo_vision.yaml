# SmolVLM-256M learns to name the colour of a square among other shapes, on two CPU cores.
# `make demo-vision` draws the pictures and runs this.
run:
  dir: runs/demo-vision
model:
  path: HuggingFaceTB/SmolVLM-256M-Instruct
data:
  train: runs/demo-data/shapes-train.jsonl
  eval: runs/demo-data/shapes-eval.jsonl
  image_kwargs:  # one tile of 256 pixels, which is 16 tokens
    do_image_splitting: false
    size: {longest_edge: 256}
    max_image_size: {longest_edge: 256}
reward:
  fn: megarl.recipes.grpo.shapes:reward
rollout:
  engine: local
  prompts_per_step: 6
  group_size: 8
  max_new_tokens: 4
  max_context: 256
train:
  steps: 40
  lr: 1.0e-5
eval:
  temperature: 1.0
  group_size: 4
