# Dr. GRPO (Liu et al., 2025): divides neither by a group's spread nor by a response's length.
algorithm:
  estimator: dr_grpo
  aggregation: constant
