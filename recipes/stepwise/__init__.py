"""Multi-turn training in an environment."""
