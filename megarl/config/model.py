from dataclasses import dataclass

from megarl.config.keys import key, one_of


@dataclass
class ModelConfig:
    """The `model` section: the checkpoint to start from, and how Megatron builds it."""

    path: str = key("", "Hub name or folder of a Hugging Face checkpoint. Required.")
    dtype: str = key(
        "auto",
        "Precision of the weights. `auto` is bfloat16 on CUDA and float32 on CPU.",
        one_of("auto", "float32", "bfloat16"),
    )
    layers: str = key(
        "auto",
        "Megatron layer implementation. `auto` is Transformer Engine (`te`) if it imports on CUDA.",
        one_of("auto", "te", "local"),
    )
