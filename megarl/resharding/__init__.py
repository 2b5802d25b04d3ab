"""Moves weights from one placement to another, each element once to each rank that needs it."""
