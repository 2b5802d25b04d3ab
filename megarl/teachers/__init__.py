"""Teachers for on-policy distillation, which score the tokens that the student has sampled."""
