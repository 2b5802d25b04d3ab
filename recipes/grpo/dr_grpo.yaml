# Dr. GRPO (Liu et al., 2025): no normalisation by the group's standard deviation or the response's length.
algorithm:
  estimator: dr_grpo
  aggregation: constant
