"""Reports the LoRA layers whose adapter an engine cannot serve, and which are therefore synced merged."""

import math

from megarl.config.engine import EngineConfig
from megarl.engines.local.network import unmerged_tensors
from megarl.engines.sglang.model import served_entries
from megarl.models.adapter import Adapter


def describe_merged(adapter: Adapter, config: EngineConfig) -> str | None:
    """A note that names the merged layers, or None if the engine serves the whole adapter."""
    is_sglang = config.engine == "sglang"
    unmerged = served_entries(adapter, config.layout) if is_sglang else unmerged_tensors(adapter)
    merged = {tensor: adapter.entries[tensor] for tensor in adapter.targets.difference(unmerged)}
    if not merged:
        return None
    names = sorted({entry.module_of(tensor).split(".", 3)[3] for tensor, entry in merged.items()})
    size = sum(math.prod(entry.tensors[tensor]) for tensor, entry in merged.items())
    return (
        f"No adapter is served for {', '.join(names)}, so each sync sends those merged: "
        f"{size:,} parameters. lora.targets can leave them out."
    )
