"""The `model` section."""

from dataclasses import dataclass

from megarl.config.keys import key, one_of


@dataclass
class ModelConfig:
    path: str = key("", "Hub name or folder of a Hugging Face checkpoint. Required.")
    dtype: str = key(
        "auto",
        "The weights' precision. `auto` is bfloat16 on CUDA and float32 on CPU.",
        one_of("auto", "float32", "bfloat16"),
    )
    layers: str = key(
        "auto",
        "Whose layers to use. `auto` is Transformer Engine's (`te`) where it imports on CUDA.",
        one_of("auto", "te", "local"),
    )
