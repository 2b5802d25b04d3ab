"""The embedded engine, on transformers' own model classes."""
