"""Episodes that a user's own program plays, by calling the policy over HTTP."""
