"""Converts checkpoints to Hugging Face folders, in one CPU process."""
