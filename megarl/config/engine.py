"""The keys of the `rollout` section that concern the engine."""

from dataclasses import dataclass

from megarl.config.keys import FRACTION, NOT_NEGATIVE, POSITIVE, Constraint, fixed_key, key, one_of

_FRACTION_OR_AUTO = Constraint(
    f"auto, or {FRACTION.wanted}",
    lambda value: value == "auto" or (not isinstance(value, str) and FRACTION.accepts(value)),
)


@dataclass(frozen=True)
class EngineLayout:
    """How one replica splits the model. Dense MLPs, shared experts and the head use all of its ranks."""

    tp: int = 1  # its ranks
    ep: int = 1
    attention_dp: int = 1
    fp8: bool = False

    @property
    def expert_tp(self) -> int:
        """The consecutive ranks that split each of the same experts."""
        return self.tp // self.ep

    @property
    def attention_tp(self) -> int:
        """The consecutive ranks that split attention for the same requests."""
        return self.tp // self.attention_dp


@dataclass
class EngineConfig:
    engine: str = key("auto", "`auto` is SGLang on CUDA, else local.", one_of("auto", "sglang", "local"))
    tp: int = key(1, "The tensor-parallel size of SGLang: the ranks in one replica.", POSITIVE)
    ep: int = key(1, "SGLang's expert-parallel size, within a replica of `tp` ranks.", POSITIVE)
    attention_dp: int = key(
        1, "Groups of a replica's ranks that each hold attention, and cache their own requests.", POSITIVE
    )
    quantization: str = fixed_key(
        "none",
        "With `fp8`, SGLang holds block-FP8 weights, which the trainer quantises.",
        one_of("none", "fp8"),
    )
    max_context: int | None = key(None, "Limit on prompt plus response; the model's by default.", POSITIVE)
    dtype: str | None = key(
        None, "The local engine's precision; `model.dtype` by default.", one_of("float32", "bfloat16")
    )
    seeded: bool | None = key(
        None, "Let `run.seed` fix SGLang's samples, which slows its sampler on GPUs; on by default on CPU."
    )
    max_concurrency: int | None = key(
        None, "Episodes that a replica runs at once: by default 64 locally and 1,024 on SGLang.", POSITIVE
    )
    memory_fraction: float | str = key(
        "auto",
        "Share of a GPU for SGLang's weights and KV cache. `auto` is what the memory estimate leaves free.",
        _FRACTION_OR_AUTO,
    )
    offload: bool | None = key(None, "Move the trainer to host memory during rollout; on by default on CUDA.")
    bucket_mb: float = key(512.0, "MiB of weights handed to an engine rank at a time.", POSITIVE)
    verify_every: int = key(50, "Compare SGLang's checksums every so many syncs; 0 never does.", NOT_NEGATIVE)
    timeout: float = key(
        1800.0, "Seconds that SGLang may take to start, or go without finishing a request.", POSITIVE
    )
    stall_timeout: float = key(300.0, "Seconds that a generating server may fail its health check.", POSITIVE)
    max_restarts: int = key(3, "Restarts of lost SGLang replicas within one step.", NOT_NEGATIVE)
    sglang_python: str | None = key(None, "Interpreter that has SGLang; found by itself if unset.")
    sglang_args: list[str] = key([], "Further command-line arguments for the SGLang server.")

    @property
    def layout(self) -> EngineLayout:
        return EngineLayout(self.tp, self.ep, self.attention_dp, self.quantization == "fp8")

    @property
    def given_memory_fraction(self) -> float | None:
        return None if self.memory_fraction == "auto" else float(self.memory_fraction)
