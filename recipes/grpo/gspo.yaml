# GSPO (Zheng et al., 2025): one sequence-level ratio per turn, tightly clipped. It differs from GRPO only
# with several optimizer steps per rollout.
algorithm:
  loss: gspo
  aggregation: episode_mean
  clip_low: 3.0e-4
  clip_high: 4.0e-4
train:
  prompts_per_update: 2
