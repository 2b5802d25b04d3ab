"""The lock that protects the checkpoint thread's copies from the device, which overlap with training."""

import threading

DEVICE_LOCK = threading.Lock()
"""Held during each copy, and during work that must not overlap one: offloading and CUDA graph capture."""
