"""Reads data files into checked rows, and decides the order in which their prompts are trained."""
