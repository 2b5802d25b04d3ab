"""Reward functions, and running them."""
