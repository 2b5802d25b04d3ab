"""Estimates of a run's memory, network traffic and disk space, computed from shapes alone."""
