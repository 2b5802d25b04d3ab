"""Returns freed GPU memory to the driver, past the caches of torch and Transformer Engine."""

import sys

import torch


def return_to_driver(device: torch.device) -> None:
    """Empties the caches, so that another process can use the memory that this one has freed."""
    if device.type != "cuda":
        return
    # Transformer Engine 2.20 caches a dummy gradient for each weight shape, which pins its whole segment.
    getattr(sys.modules.get("transformer_engine.pytorch.module.base"), "_dummy_wgrads", {}).clear()
    torch.cuda.synchronize()
    torch.cuda.ipc_collect()
    torch.cuda.empty_cache()
