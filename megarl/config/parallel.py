"""The `parallel` section."""

from dataclasses import dataclass

from megarl.config.keys import POSITIVE, key, one_of


@dataclass
class ParallelConfig:
    tp: int = key(1, "Tensor-parallel size.", POSITIVE)
    pp: int = key(1, "Pipeline-parallel size.", POSITIVE)
    vpp: int = key(1, "Model chunks on each pipeline rank; above 1 the schedule is interleaved.", POSITIVE)
    cp: int = key(1, "Context-parallel size.", POSITIVE)
    ep: int = key(1, "Expert-parallel size.", POSITIVE)
    etp: int | None = key(None, "Tensor-parallel size inside experts; `tp` by default.", POSITIVE)
    sequence: bool = key(True, "Use sequence parallelism when `tp` is above 1.")
    dispatcher: str = key(
        "auto",
        "How tokens reach their experts under `ep`. `auto` is DeepEP where it imports and passes its check.",
        one_of("auto", "alltoall", "deepep"),
    )
