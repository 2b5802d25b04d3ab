# gpt-oss-20b with LoRA and GRPO on MATH-style problems, for 1 GPU of 140 GiB. Not yet run on GPUs.
# Its MXFP4 experts are widened to bf16, and a sync holds the trainer's copy and SGLang's: 39 GiB each.
# The adapter is on attention, where SGLang serves it unmerged.
# The data comes from: python tools/prepare_data.py math data/math
run:
  dir: runs/gpt_oss_20b_lora
model:
  path: openai/gpt-oss-20b
lora:
  rank: 16
  targets: [q_proj, k_proj, v_proj, o_proj]
data:
  train: data/math/train.jsonl
  eval: data/math/test.jsonl
  max_prompt_tokens: 1024
  chat_template_kwargs: {reasoning_effort: low}
reward:
  fn: math
algorithm:
  clip_high: 0.28
rollout:
  prompts_per_step: 32
  group_size: 8
  max_new_tokens: 2048
  max_context: 3072
train:
  steps: 200
  lr: 1.0e-5
  micro_batch_tokens: 8192
  recompute: true
  replay_routing: true
eval:
  every: 10
  max_prompts: 200
checkpoint:
  every: 5
