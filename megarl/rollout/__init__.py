"""From prompts to stored samples: episodes and their records, the group collector and the sample store."""
