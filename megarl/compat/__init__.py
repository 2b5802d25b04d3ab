"""Workarounds for gaps, bugs and version differences in torch, Megatron, SGLang and Python."""
