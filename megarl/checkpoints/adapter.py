"""A checkpoint with LoRA holds the adapter alone, and names its base."""

import json
from pathlib import Path

from megarl.checkpoints.state import MODEL
from megarl.models.pretrained import Pretrained

ADAPTER_FILE = f"{MODEL}/adapter.json"


def describe_adapter(source: Pretrained, checkpoint: Path) -> None:
    adapter = source.adapter
    assert adapter
    sizes = {"rank": adapter.rank, "alpha": adapter.alpha, "gate_up_rank": adapter.gate_up_rank}
    described = {
        "base": source.address,
        "digest": source.fine_digest,
        **sizes,
        "targets": sorted(adapter.targets),
    }
    (checkpoint / ADAPTER_FILE).write_text(json.dumps(described))
