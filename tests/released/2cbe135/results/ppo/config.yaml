run:
  dir: /tmp/2cbe135/results/ppo
  seed: 0
  max_hours: null
  max_step_hours: 6.0
  heartbeat_timeout: 600.0
model:
  path: /tmp/2cbe135/model
  dtype: float32
  layers: local
data:
  train:
  - /tmp/2cbe135/prompts.jsonl
  eval: []
  prompt_key: null
  answer_key: null
  system_prompt: null
  prompt_template: null
  chat_template: null
  chat_template_kwargs: {}
  shuffle: true
  max_prompt_tokens: null
parallel:
  tp: 2
  pp: 1
  vpp: 1
  cp: 1
  ep: 1
  etp: null
  sequence: true
rollout:
  engine: local
  tp: 1
  prompts_per_step: 4
  group_size: 4
  max_new_tokens: 6
  max_context: 256
  temperature: 0.8
  max_concurrency: 64
  filter_groups: false
  max_refill: 16
  memory_fraction: 0.7
  offload: false
  bucket_mb: 512.0
  verify_every: 50
  max_logprob_gap: 0.001
  stop_on_gap: false
  timeout: 1800.0
  stall_timeout: 300.0
  max_restarts: 3
  sglang_python: null
  sglang_args: []
  store: null
  save: true
  replay: null
reward:
  fn:
  - /tmp/2cbe135/plugins.py:reward
  weights: []
  timeout: 60.0
  workers: null
  format_pattern: (<think>)?((?!</?think>).)*</think>((?!</?think>).)+
  overlong_buffer: null
env:
  cls: null
  args: {}
  max_turns: 8
  timeout: 300.0
critic:
  lr: 0.01
  warmup_steps: 0
  clip: 0.5
algorithm:
  estimator: gae
  gamma: 1.0
  lam: 0.9
  loss: clipped
  aggregation: token_mean
  clip_low: 0.2
  clip_high: 0.2
  dual_clip: null
  entropy_coef: 0.0
  importance: none
  importance_cap: 2.0
  kl_coef: 0.1
  kl_in: reward
  kl_estimator: null
  kl_target: 0.001
  kl_horizon: 16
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
  skip_zero_advantage: true
eval:
  every: 0
  group_size: 1
  temperature: 0.0
  top_p: 1.0
  top_k: null
  max_new_tokens: null
  max_prompts: null
checkpoint:
  every: 2
  keep: 2
log:
  trajectories:
  - csv
  wandb_project: null
  max_trajectories: null
  profile_steps: []
