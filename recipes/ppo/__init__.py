"""Proximal Policy Optimization, with a critic."""
