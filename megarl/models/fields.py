"""A model's `config.json`, read so that no field can change the maths unnoticed.

A family reads the fields that it implements. Any other must have its default, or the model is refused.
"""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

from transformers import AutoConfig, PreTrainedConfig

from megarl.errors import UserError

_HARMLESS = {
    # These do not affect the forward pass.
    "bos_token_id",
    "eos_token_id",
    "initializer_range",
    "num_mtp_layers",
    "output_router_logits",
    "pad_token_id",
    "pretraining_tp",
    "use_cache",
    # The trainer must compute what the engine does, so it has no dropout, noise or auxiliary loss.
    "attention_dropout",
    "router_aux_loss_coef",
    "router_jitter_noise",
    # transformers has folded these into `sliding_window` and `layer_types`.
    "max_window_layers",
    "use_sliding_window",
    # `refuse_unread` checks this separately.
    "layer_types",
}
# Refused if set and unread, even as a default, or if only SGLang or the model's own code would read them.
_MUST_BE_OFF = (
    "attention_bias",
    "attn_logit_softcapping",
    "compression_config",
    "dual_chunk_attention_config",
    "final_logit_softcapping",
    "index_topk",
    "llama_4_scaling",
    "mlp_bias",
    "quantization_config",
    "rope_interleaved",
    "sliding_window",
    "swiglu_limit",
)


class Fields:
    """config.json as transformers parses it. Records each field that is read, as in `fields.hidden_size`."""

    def __init__(self, raw: Mapping[str, Any]) -> None:
        try:
            self.parsed: PreTrainedConfig = AutoConfig.for_model(
                **json.loads(json.dumps(raw), object_hook=_with_floats)
            )
        except Exception as error:  # transformers' validators raise their own exception types
            reason = " ".join(str(error).split())
            raise UserError(f"transformers refuses config.json: {reason:.500}") from error
        self.raw = raw
        self._read: set[str] = set()

    def __getattr__(self, name: str) -> Any:
        self._read.add(name)
        return getattr(self.parsed, name)

    def get(self, name: str) -> Any:
        """Returns None if the model has no such field."""
        return getattr(self, name, None)

    def of_layer(self, number: int, *names: str) -> list[Any]:
        """The fields of one layer. Refuses a config in which any other field differs by layer."""
        if others := set(self.parsed.per_layer_attributes or ()) - set(names):
            raise not_implemented(per_layer_config=others)
        self._read.update(names)
        return [getattr(self.parsed.per_layer_config[number], name) for name in names]

    def require(self, name: str, *implemented: object) -> None:
        """Refuses the model unless the field is unset or has one of the `implemented` values."""
        value = self.get(name)
        if value is not None and value not in implemented:
            raise not_implemented(**{name: value})

    def refuse_unread(self) -> None:
        unread = {name: value for name in _MUST_BE_OFF if (value := getattr(self.parsed, name, None))}
        common = {spec.name for spec in dataclasses.fields(PreTrainedConfig)}
        for spec in (spec for spec in dataclasses.fields(self.parsed) if spec.name not in self._read):
            value = getattr(self.parsed, spec.name)
            is_off = spec.name in _MUST_BE_OFF and not value
            if value != spec.default and not is_off and spec.name not in common | _HARMLESS:
                unread[spec.name] = value
        if set(getattr(self.parsed, "layer_types", None) or []) - {"full_attention"}:
            unread["layer_types"] = set(self.parsed.layer_types)
        if unread := {name: value for name, value in unread.items() if name not in self._read}:
            raise not_implemented(**unread)


def _with_floats(value: dict[str, Any]) -> Any:
    """transformers writes infinity as `{"__float__": "Infinity"}`."""
    return float(value["__float__"]) if value.keys() == {"__float__"} else value


def not_implemented(**fields: object) -> UserError:
    listed = ", ".join(f"{name}={value!r:.200}" for name, value in fields.items())
    return UserError(f"config.json sets {listed}, which megarl does not implement")
