"""The model that an SGLang server is told to build."""

import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megarl.compat.sglang_grammars import VOCABULARY_FILE
from megarl.config.engine import EngineLayout
from megarl.engines.sglang.images import served_placeholder
from megarl.models.adapter import Adapter
from megarl.models.architecture import Architecture
from megarl.models.entries import TableEntry
from megarl.models.fp8 import BLOCK
from megarl.models.pretrained import Pretrained
from megarl.models.serving import linear_parameters, quantized_parameters
from megarl.models.vision import Vision


@dataclass(frozen=True)
class ServedModel:
    """A model folder without weights, which the first sync brings."""

    folder: Path
    dtype: str
    returns_routes: bool = False
    is_recurrent: bool = False
    has_shared_experts: bool = False
    adapter: Adapter | None = None
    takes_images: bool = False
    cpu_attention: str = "torch_native"

    @classmethod
    def write(
        cls,
        source: Pretrained,
        dtype: str,
        layout: EngineLayout,
        folder: Path,
        returns_routes: bool,
        vision: Vision | None = None,
    ) -> "ServedModel":
        """Writes config.json with every default spelled out, as SGLang has config classes of its own.

        With `vision`, it writes the whole vision-language model, with its processor and tokenizer.
        """
        model = source.architecture
        fields: dict[str, Any] = source.config.to_dict() | dict(model.sglang.fields) | {"dtype": dtype}
        if model.sglang.needs_old_rope_fields:
            rope = fields.pop("rope_parameters")
            fields |= {"rope_scaling": rope, "rope_theta": rope["rope_theta"]}
        files = vision.sglang_files(fields, served_placeholder(model)) if vision else {"config.json": fields}
        if layout.fp8:
            files["config.json"]["quantization_config"] = _fp8_config(model, layout, bool(vision))
        folder.mkdir(parents=True, exist_ok=True)
        for name, content in files.items():
            (folder / name).write_text(json.dumps(content, indent=2))
        if vision:
            source.tokenizer_files.write(folder)
        return cls(
            folder,
            dtype,
            returns_routes,
            is_recurrent=bool(model.recurrent_blocks),
            has_shared_experts=bool(model.experts and model.experts.shared_width),
            adapter=source.adapter,
            takes_images=bool(vision),
            cpu_attention=model.sglang.cpu_attention,
        )


def write_vocabulary(source: Pretrained, folder: Path) -> None:
    """Writes what the server needs to compile grammars."""
    with suppress(ValueError):  # the endpoint then refuses every schema, for the same reason
        tokenizer, vocab = source.tokenizer_files.as_json(), source.architecture.vocab
        stored = {"tokenizer": tokenizer, "vocab": vocab, "stop_ids": sorted(source.stop_ids)}
        (folder / VOCABULARY_FILE).write_text(json.dumps(stored))


def _fp8_config(model: Architecture, layout: EngineLayout, is_nested: bool) -> dict[str, object]:
    """The quantisation config. It lists unquantised modules by their checkpoint and fused SGLang names."""
    quantized = set(quantized_parameters(model, layout))
    unquantized = [param for param in linear_parameters(model) if param not in quantized]
    names = [name for param in unquantized for name in (param.entries[0].sglang, *param.tensors)]
    if is_nested:
        names += [name.replace("model.", "model.language_model.", 1) for name in names]
    return {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": [BLOCK, BLOCK],
        "ignored_layers": ["lm_head", *dict.fromkeys(name.removesuffix(".weight") for name in names)],
    }


def _module(entry: TableEntry) -> str:
    return entry.sglang.removesuffix(".weight").rpartition(".")[2]


def served_entries(adapter: Adapter, layout: EngineLayout) -> dict[str, TableEntry]:
    """The table entries whose adapters SGLang serves unmerged, by tensor name.

    In a model with experts, SGLang would apply a dense MLP's module names to the experts too. Under attention
    DP, it needs pinned adapters and a back end that a CPU lacks. In FP8, its adapters hide the scales.
    """
    if layout.attention_dp > 1 or layout.fp8 or not adapter.model.sglang.serves_adapters:
        return {}
    blocks = [block for block in adapter.model.blocks if block.mixes_tokens or not adapter.model.experts]
    modules = {module for block in blocks for module in block.served_adapters}
    return {tensor: entry for tensor, entry in adapter.entries.items() if _module(entry) in modules}


def served_modules(adapter: Adapter, layout: EngineLayout) -> list[str]:
    return sorted(set(map(_module, served_entries(adapter, layout).values())))
