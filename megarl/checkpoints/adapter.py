"""A checkpoint with LoRA holds the adapter alone, and names its base."""

import json
from pathlib import Path

from megarl.checkpoints.state import MODEL
from megarl.errors import UserError
from megarl.models.lora.adapter import Adapter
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


def open_base(checkpoint: Path, moved_to: str | None = None) -> Pretrained | None:
    """With its `adapter` set. None if the checkpoint holds a whole model."""
    if not (checkpoint / ADAPTER_FILE).exists():
        return None
    described = json.loads((checkpoint / ADAPTER_FILE).read_bytes())
    address, digest = described.pop("base"), described.pop("digest")
    try:
        base = Pretrained(moved_to or address)
    except UserError as error:
        raise UserError(
            f"{checkpoint} holds an adapter, and needs its base; name it with --base: {error}"
        ) from error
    if base.fine_digest != digest:
        raise UserError(f"{base.name} does not hold the weights on which {checkpoint} was trained")
    base.adapter = Adapter(base.architecture, frozenset(described.pop("targets")), **described)
    return base
