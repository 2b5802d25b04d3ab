run:
  dir: /tmp/9c9c794/results/taught
  seed: 0
  max_hours: null
  max_step_hours: 6.0
  heartbeat_timeout: 600.0
  allow_changes: []
model:
  path: /tmp/9c9c794/model
  dtype: float32
  layers: local
data:
  train:
  - /tmp/9c9c794/prompts.jsonl
  eval: []
  weights: []
  sampler: null
  sampler_args: {}
  prompt_key: null
  answer_key: null
  system_prompt: null
  prompt_template: null
  chat_template: null
  chat_template_kwargs: {}
  shuffle: true
  max_prompt_tokens: null
parallel:
  tp: 1
  pp: 1
  vpp: 1
  cp: 1
  ep: 1
  etp: null
  sequence: true
rollout:
  engine: local
  tp: 1
  max_context: 256
  dtype: null
  seeded: true
  max_concurrency: 64
  memory_fraction: 0.7
  offload: false
  bucket_mb: 512.0
  verify_every: 50
  timeout: 1800.0
  stall_timeout: 300.0
  max_restarts: 3
  sglang_python: null
  sglang_args: []
  prompts_per_step: 2
  group_size: 4
  max_new_tokens: 6
  temperature: 1.0
  top_p: 1.0
  top_k: null
  stop: []
  filter_groups: false
  max_refill: 16
  max_staleness: 1
  ranks: 0
  max_logprob_gap: 0.001
  stop_on_gap: false
  store: null
  save: true
  replay: null
reward:
  fn: []
  weights: []
  group_fn: []
  args: {}
  timeout: 60.0
  retries: 0
  on_failure: drop
  max_concurrency: null
  workers: null
  format_pattern: (<think>)?((?!</?think>).)*</think>((?!</?think>).)+
  overlong_buffer: null
env:
  cls: /tmp/9c9c794/plugins.py:Uneven
  args: {}
  max_turns: 8
  timeout: 300.0
  processes: 0
  on_limit: keep
critic:
  lr: 1.0e-05
  warmup_steps: 0
  clip: 0.5
algorithm:
  estimator: grpo
  gamma: 1.0
  lam: 1.0
  loss: clipped
  aggregation: token_mean
  clip_low: 0.2
  clip_high: 0.2
  dual_clip: null
  entropy_coef: 0.0
  importance: truncate
  importance_cap: 2.0
  kl_coef: 0.0
  kl_in: loss
  kl_estimator: null
  kl_target: null
  kl_horizon: 10000
  args: {}
train:
  steps: 3
  lr: 0.01
  schedule: constant
  warmup_steps: 0
  final_lr_ratio: 0.0
  beta1: 0.9
  beta2: 0.999
  eps: 0.01
  weight_decay: 0.0
  max_grad_norm: 1.0
  max_skipped_updates: 3
  prompts_per_update: null
  epochs: 1
  micro_batch_tokens: 64
  optimizer_offload: false
  recompute: false
  overlap_grad_reduce: false
  share_prefixes: true
  replay_routing: true
  skip_zero_advantage: true
eval:
  every: 0
  group_size: 1
  temperature: 0.0
  top_p: 1.0
  top_k: null
  max_new_tokens: null
  max_prompts: null
  reward_fn: []
  pass_fn: null
  pass_at: []
checkpoint:
  every: 0
  keep: 2
  best: null
  best_mode: max
log:
  trajectories:
  - csv
  wandb_project: null
  max_trajectories: null
  profile_steps: []
agent:
  fn: null
  command: []
  args: {}
  timeout: 1800.0
  max_calls: 256
  host: 127.0.0.1
  pass_env: []
lora:
  rank: 0
  alpha: null
  targets: []
  path: null
sft:
  enabled: false
  rows_per_step: 32
teacher:
  path: null
  url: http://127.0.0.1:30000
  api_key_env: null
  coef: 0.5
