"""What an episode plays against."""
