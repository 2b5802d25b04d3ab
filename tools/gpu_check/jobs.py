"""The short GRPO jobs that `ranks.py` starts under torchrun. Each is a check of its own."""

from dataclasses import dataclass


@dataclass(frozen=True)
class JobCase:
    """A job on a small random mixture of experts, which is judged by its logprob gap."""

    ranks: int
    settings: str  # separated by spaces
    engine: str = "sglang"
    gap: float | None = None  # the largest allowed, if not the usual one for the precision
    has_images: bool = False

    @property
    def needs_deepep(self) -> bool:
        return "parallel.dispatcher=deepep" in self.settings.split()


_ALLTOALL, _DEEPEP = "parallel.dispatcher=alltoall", "parallel.dispatcher=deepep"
_TP_AND_EP = "parallel.tp=2 parallel.etp=1 parallel.ep=2"
_EP_AND_DP = "rollout.tp=2 rollout.ep=2 rollout.attention_dp=2"
_FP8, _FP8_GAP = "rollout.quantization=fp8", 0.12
JOBS = {
    "sglang": JobCase(1, ""),
    "sglang_tp": JobCase(2, "parallel.tp=2 rollout.tp=2"),
    "sglang_ep": JobCase(2, f"parallel.ep=2 {_ALLTOALL} train.recompute=selective"),
    "sglang_split": JobCase(2, "rollout.ranks=1 rollout.max_staleness=1"),
    "sglang_split_tp_ep": JobCase(4, f"{_TP_AND_EP} {_ALLTOALL} rollout.ranks=2 rollout.tp=2"),
    "sglang_fp8": JobCase(1, _FP8, gap=_FP8_GAP),
    "sglang_engine_ep_dp": JobCase(2, f"parallel.tp=2 {_EP_AND_DP}"),
    "sglang_tuned": JobCase(2, f"{_TP_AND_EP} {_EP_AND_DP} {_FP8}", gap=_FP8_GAP),
    "sglang_images": JobCase(1, "", has_images=True),
    "sglang_tower": JobCase(2, "train.freeze_vision=false parallel.tp=2 rollout.tp=2", has_images=True),
    "deepep": JobCase(2, f"parallel.ep=2 {_DEEPEP} lora.rank=12 lora.alpha=96", engine="local"),
    "sglang_deepep": JobCase(2, f"{_TP_AND_EP} {_DEEPEP} rollout.tp=2 train.recompute=selective"),
    "sglang_deepep_split": JobCase(8, f"parallel.ep=4 {_DEEPEP} rollout.ranks=4 rollout.tp=2"),
}
