"""Supervised training: conversations as samples, and samples from a run's best episodes."""
