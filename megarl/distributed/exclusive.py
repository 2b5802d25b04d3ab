"""A checkpoint's thread copies from the device while the run goes on."""

import threading

DEVICE_LOCK = threading.Lock()
"""Held for each such copy, and by whatever cannot bear one: moving memory, or capturing a CUDA graph."""
