"""The built-in reward functions, and the graders that run rewards. Your own reward may call these two."""

from megarl.rewards.builtin import exact_match
from megarl.rewards.maths import math_answer

__all__ = ["exact_match", "math_answer"]
