"""Low-rank adapters: what they cover, their files, and their place in the Megatron model."""
