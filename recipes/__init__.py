"""One folder for each algorithm: its loop, to copy and edit, and its configurations."""
