"""Checkpoints that resume at any parallel layout, and the ownership of the files in `run.dir`."""
