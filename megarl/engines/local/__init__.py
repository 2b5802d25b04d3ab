"""The embedded engine, with a whole model on each rank."""
