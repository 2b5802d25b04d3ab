from dataclasses import dataclass

from megarl.config.keys import NOT_NEGATIVE, POSITIVE, fixed_key, key, one_of
from megarl.errors import UserError

USUAL_ALPHA = 32.0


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
    vision: bool = key(
        True, "Take [images](images.md), if the model can. With `false`, no vision tower is ever loaded."
    )


@dataclass
class ParallelConfig:
    """The `parallel` section: the trainer's Megatron layout. The DP size follows from the world size."""

    tp: int = key(1, "Tensor-parallel size.", POSITIVE)
    pp: int = key(1, "Pipeline-parallel size.", POSITIVE)
    vpp: int = key(1, "Virtual pipeline stages per rank. Above 1, the schedule is interleaved.", POSITIVE)
    cp: int = key(1, "Context-parallel size.", POSITIVE)
    ep: int = key(1, "Expert-parallel size.", POSITIVE)
    etp: int | None = key(None, "Expert tensor-parallel size. The default is `tp`.", POSITIVE)
    sequence: bool = key(True, "Use sequence parallelism when `tp` is above 1.")
    dispatcher: str = key(
        "auto",
        "MoE token dispatcher under `ep`. `auto` is DeepEP if it imports and passes its self-check.",
        one_of("auto", "alltoall", "deepep"),
    )


@dataclass
class LoraConfig:
    """The `lora` section: training a LoRA adapter on frozen base weights."""

    rank: int = fixed_key(0, "LoRA rank. A value above 0 trains only an adapter.", NOT_NEGATIVE)
    alpha: float | None = fixed_key(
        None, f"The adapter adds `alpha / rank * B A` to a weight. The default is {USUAL_ALPHA:g}.", POSITIVE
    )
    targets: list[str] = fixed_key(
        [],
        "Name suffixes of the modules to adapt, such as `q_proj`. By default, all linear layers except "
        "routers and the head.",
    )
    path: str | None = key(None, "PEFT adapter to start from. It sets `rank`, `alpha` and `targets`.")

    @property
    def is_on(self) -> bool:
        return bool(self.rank or self.path)

    def validate(self) -> None:
        if not self.is_on and (self.alpha or self.targets):
            raise UserError("lora.alpha and lora.targets do nothing without lora.rank")
