"""The supported model families. Each is one file in this folder, named for its text model's `model_type`.

A file defines `ARCHITECTURE`, the name of transformers' class, and `describe`, which picks the blocks. It may
define `OTHER_TYPES`, which maps each further `model_type` with the same text model to its class, and
`unwrap`, which turns such a type's `text_config` into this family's config.
"""

import importlib
import pkgutil
from collections.abc import Mapping
from dataclasses import replace
from types import ModuleType
from typing import Any

from transformers.models.auto.modeling_auto import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES

from megarl.errors import UserError
from megarl.models import mxfp4
from megarl.models.architecture import Architecture
from megarl.models.fields import Fields
from megarl.models.fp8 import block_size
from megarl.models.int4 import group_size

_SPARSE_ATTENTION = ("deepseek_v32", "deepseek_v4", "glm_moe_dsa", "qwen4_exp", "qwen4_exp_text")


def model_types() -> list[str]:
    return sorted(_families())


def read_architecture(raw: Mapping[str, Any]) -> Architecture:
    """Parses `config.json`, and refuses by name any field that megarl would compute differently."""
    fields = Fields(text_config(raw))
    architecture = _families()[raw["model_type"]].describe(fields)
    fields.refuse_unread()
    if not _is_classifier(raw):
        return architecture
    if (labels := len(raw.get("id2label") or ()) or raw.get("num_labels", 2)) != 1:
        raise UserError(f"this classifier has {labels} labels, and a reward model has one")
    return replace(architecture, scores=True, tied=False, logit_cap=None)


def text_config(raw: Mapping[str, Any]) -> dict[str, Any]:
    """The `config.json` of the text model alone, unquantised and under transformers' own class."""
    model_type, families = raw.get("model_type"), _families()
    if model_type in _SPARSE_ATTENTION:
        raise UserError(f"model_type {model_type!r} has sparse attention, which megarl does not implement")
    if not isinstance(model_type, str) or model_type not in families:
        raise UserError(f"model_type {model_type!r} is not supported; these are: {', '.join(model_types())}")
    family, classes = families[model_type], raw.get("architectures")
    expected = getattr(family, "OTHER_TYPES", {}).get(model_type, family.ARCHITECTURE)
    # transformers goes by `model_type` alone, so another spelling of the name is the same model.
    is_misnamed = classes and str(classes[0]).endswith("ForCausalLM") and "auto_map" not in raw
    if (
        classes
        and expected not in classes
        and not _is_classifier(raw)
        and not (is_misnamed and expected == family.ARCHITECTURE)
    ):
        raise UserError(f"the architecture {classes[0]} is not supported, only {expected}")
    text = dict(raw)
    if expected != family.ARCHITECTURE:
        if not isinstance(raw.get("text_config"), Mapping):
            raise UserError(f"a config.json of the model_type {model_type} needs a text_config")
        # The head belongs to the outer model.
        outer = {name: raw[name] for name in ("tie_word_embeddings", "quantization_config") if name in raw}
        text = {**raw["text_config"], **outer}
        text = family.unwrap(text) if hasattr(family, "unwrap") else text
    text.pop("auto_map", None)
    if block_size(raw) or group_size(raw) or mxfp4.is_used(raw):
        del text["quantization_config"]
    return text | {"model_type": family.__name__.rpartition(".")[2], "architectures": [family.ARCHITECTURE]}


def _is_classifier(raw: Mapping[str, Any]) -> bool:
    """Whether it is transformers' class for the `model_type`. Other heads need their repository's code."""
    classes = raw.get("architectures") or [""]
    return classes[0] == MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES.get(str(raw.get("model_type")))


def _families() -> dict[str, ModuleType]:
    families: dict[str, ModuleType] = {}
    for module in pkgutil.iter_modules(__path__):
        family = importlib.import_module(f"{__name__}.{module.name}")
        families |= dict.fromkeys([module.name, *getattr(family, "OTHER_TYPES", {})], family)
    return families
