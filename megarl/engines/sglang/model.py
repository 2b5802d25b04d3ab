"""The model that an SGLang server is told to build."""

import json
from dataclasses import dataclass
from pathlib import Path

from megarl.models.blocks.attention import Attention
from megarl.models.entries import Entry
from megarl.models.lora.adapter import Adapter
from megarl.models.pretrained import Pretrained


@dataclass(frozen=True)
class ServedModel:
    folder: Path
    dtype: str
    is_blank: bool = False  # the folder has no weights, so the first sync brings them
    returns_routes: bool = False
    is_recurrent: bool = False
    has_shared_experts: bool = False
    adapter: Adapter | None = None

    @classmethod
    def of(cls, source: Pretrained, dtype: str, blank_folder: Path, returns_routes: bool) -> "ServedModel":
        model, is_blank = source.architecture, starts_blank(source)
        return cls(
            folder=_write_config(source, dtype, blank_folder) if is_blank else source.folder,
            dtype=dtype,
            is_blank=is_blank,
            returns_routes=returns_routes,
            is_recurrent=model.delta_net is not None,
            has_shared_experts=bool(model.experts and model.experts.shared_width),
            adapter=source.adapter,
        )


def starts_blank(source: Pretrained) -> bool:
    """From the source's own folder, SGLang would build a vision tower, keep FP8, or miss some weights."""
    return source.architecture.sglang.by_name or not source.is_usual


def _write_config(source: Pretrained, dtype: str, folder: Path) -> Path:
    """With every default spelled out, as SGLang has configuration classes of its own."""
    fields = source.config.to_dict() | dict(source.architecture.sglang.fields) | {"dtype": dtype}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(fields, indent=2))
    return folder


def _module(entry: Entry) -> str:
    return entry.sglang.removesuffix(".weight").rpartition(".")[2]


def served_entries(adapter: Adapter) -> dict[str, Entry]:
    """By tensor. It would take an MLP's names for the experts' too, and sizes QKV without Qwen3.5's gate."""
    model, modules = adapter.model, set()
    if isinstance(model.attention, Attention):
        modules |= {"o_proj"} if model.attention.gated else {"qkv_proj", "o_proj"}
    if not model.experts:
        modules |= {"gate_up_proj", "down_proj"}
    return {tensor: entry for tensor, entry in adapter.entries.items() if _module(entry) in modules}


def served_modules(adapter: Adapter) -> list[str]:
    return sorted(set(map(_module, served_entries(adapter).values())))
