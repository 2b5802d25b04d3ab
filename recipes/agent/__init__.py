"""Training an agent that calls the policy over HTTP."""
