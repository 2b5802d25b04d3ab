"""The lifecycle of a run: start-up, steps, evaluation and shutdown."""
