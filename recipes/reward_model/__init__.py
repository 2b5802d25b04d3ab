"""Trains a reward model on pairs."""
