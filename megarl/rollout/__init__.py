"""Running one episode, recording its tokens, and storing the samples that are made from it."""
