"""Reward functions, and running them. The built-in ones can be called from your own."""

from megarl.rewards.builtin import exact_match
from megarl.rewards.maths import math_answer

__all__ = ["exact_match", "math_answer"]
