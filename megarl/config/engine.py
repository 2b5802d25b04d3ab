from dataclasses import dataclass

from megarl.config.keys import FRACTION, NOT_NEGATIVE, POSITIVE, Constraint, fixed_key, key, one_of

_FRACTION_OR_AUTO = Constraint(
    f"auto, or {FRACTION.wanted}", lambda value: value == "auto" if isinstance(value, str) else 0 < value <= 1
)


@dataclass(frozen=True)
class EngineLayout:
    """How one engine replica shards the model. Dense MLPs, shared experts and the head use all its ranks."""

    tp: int = 1  # the number of ranks in the replica
    ep: int = 1
    attention_dp: int = 1
    fp8: bool = False

    @property
    def expert_tp(self) -> int:
        """The number of consecutive ranks over which each expert is sharded."""
        return self.tp // self.ep

    @property
    def attention_tp(self) -> int:
        """The number of consecutive ranks in one data-parallel attention group."""
        return self.tp // self.attention_dp


@dataclass
class EngineConfig:
    """The keys of the `rollout` section that configure the inference engine."""

    engine: str = key(
        "auto",
        "Inference engine. `auto` is SGLang on CUDA, and the local engine otherwise.",
        one_of("auto", "sglang", "local"),
    )
    tp: int = key(1, "SGLang's tensor-parallel size: the ranks in one replica.", POSITIVE)
    ep: int = key(1, "SGLang's expert-parallel size, within a replica of `tp` ranks.", POSITIVE)
    attention_dp: int = key(
        1,
        "SGLang's data-parallel attention size. Each such group of a replica caches its own requests.",
        POSITIVE,
    )
    quantization: str = fixed_key(
        "none",
        "With `fp8`, the trainer quantises weights to block FP8 for SGLang at each weight sync.",
        one_of("none", "fp8"),
    )
    max_context: int | None = key(
        None, "Token limit on prompt plus response. The default is the model's context length.", POSITIVE
    )
    dtype: str | None = key(
        None, "The local engine's precision. The default is `model.dtype`.", one_of("float32", "bfloat16")
    )
    seeded: bool | None = key(
        None, "Seed SGLang's sampling from `run.seed`. This is slower on GPUs. On by default on CPU."
    )
    max_concurrency: int | None = key(
        None, "Concurrent episodes per replica. The default is 64 locally and 1,024 on SGLang.", POSITIVE
    )
    memory_fraction: float | str = key(
        "auto",
        "Fraction of GPU memory for SGLang's weights and KV cache. `auto` follows the memory estimate.",
        _FRACTION_OR_AUTO,
    )
    offload: bool | None = key(
        None, "Offload the trainer to host memory during rollout. On by default on CUDA."
    )
    bucket_mb: float = key(512.0, "Weight sync bucket size per engine rank, in MiB.", POSITIVE)
    verify_every: int = key(
        50,
        "Weight syncs between checksum comparisons of SGLang and the trainer. 0 turns them off.",
        NOT_NEGATIVE,
    )
    timeout: float = key(
        1800.0, "Seconds that SGLang may take to start, or go without finishing a request.", POSITIVE
    )
    stall_timeout: float = key(
        300.0,
        "Restart an SGLang replica that fails its health check this many seconds while generating.",
        POSITIVE,
    )
    max_restarts: int = key(3, "Maximum restarts of failed SGLang replicas in one step.", NOT_NEGATIVE)
    sglang_python: str | None = key(None, "Python interpreter that has SGLang. Detected by default.")
    sglang_args: list[str] = key([], "Extra command-line arguments for the SGLang server.")

    @property
    def layout(self) -> EngineLayout:
        return EngineLayout(self.tp, self.ep, self.attention_dp, self.quantization == "fp8")

    @property
    def given_memory_fraction(self) -> float | None:
        return None if self.memory_fraction == "auto" else float(self.memory_fraction)
