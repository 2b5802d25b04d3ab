"""From prompts to stored samples: the episode loop, the group collector and the sample store."""
