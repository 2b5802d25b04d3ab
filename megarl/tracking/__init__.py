"""Metrics, trajectories and progress."""
