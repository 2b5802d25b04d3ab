# DAPO (Yu et al., 2025): a higher upper clip, dynamic filtering, and a soft penalty on length.
# Unlike the paper, filtering uses the score including the length penalty. Accuracy is `eval/math`.
algorithm:
  clip_high: 0.28
  dual_clip: 10.0
rollout:
  filter_groups: true
reward:
  fn: [math, overlong]
