"""Checks and times every single-GPU path on random weights, with no network."""
