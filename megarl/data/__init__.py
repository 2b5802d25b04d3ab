"""Prompt files, their order, and turning messages into tokens."""
