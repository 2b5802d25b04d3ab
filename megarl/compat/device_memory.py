"""Giving a GPU's memory back to the driver, past the caches that upstream keeps."""

import sys

import torch


def return_to_driver(device: torch.device) -> None:
    """Lets another process have the memory that was freed here."""
    if device.type != "cuda":
        return
    # Transformer Engine 2.20 keeps a tensor of each weight's shape for good, and so its whole segment.
    getattr(sys.modules.get("transformer_engine.pytorch.module.base"), "_dummy_wgrads", {}).clear()
    torch.cuda.synchronize()
    torch.cuda.ipc_collect()
    torch.cuda.empty_cache()
