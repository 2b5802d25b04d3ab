from dataclasses import dataclass

from megarl.config.keys import POSITIVE, key, one_of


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
