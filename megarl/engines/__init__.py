"""Inference engines: one protocol, with `sglang` and `local` behind it."""
