"""A run's life: start-up, steps, evaluation and shutdown."""
