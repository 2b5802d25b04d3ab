"""What a check works with: a device, models of two sizes, and a place for its figures."""

import gc
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from megarl.distributed.startup import local_device
from megarl.estimates.memory import GIB
from tools.benchmarks.head import peak_bytes, reset_peak
from tools.benchmarks.models import QWEN3_06B, SMALL, Shape, with_experts, write_model

BF16 = "model.dtype=bfloat16"


class Skipped(Exception):
    """The machine lacks what a check needs, which the message names."""


class Lab:
    def __init__(self, scratch: Path, name: str, toy: bool) -> None:
        """The checks of a run share `scratch`, so that each model is written once."""
        self._scratch, self.toy, self.device = scratch, toy, local_device()
        self.folder = scratch / name
        self.folder.mkdir()
        self.figures: dict[str, Any] = {}
        self._peak = 0

    @property
    def on_cuda(self) -> bool:
        return self.device.type == "cuda"

    def small(self) -> str:
        return write_model(self._scratch / "small", SMALL)

    def large(self) -> str:
        """Qwen3-0.6B's shapes."""
        return self.small() if self.toy else write_model(self._scratch / "large", QWEN3_06B)

    def experts(self) -> str:
        """Two layers with the widths of Qwen3-30B-A3B's, and a quarter of its experts."""
        real = with_experts(dict(QWEN3_06B, hidden_size=2048, num_hidden_layers=2), 32, 8, 768)
        return write_model(self._scratch / "sparse", with_experts(SMALL, 4, 3, 32) if self.toy else real)

    def model(self, name: str, shape: Shape) -> str:
        return write_model(self._scratch / name, shape)

    def reset_peak(self) -> int:
        """Frees what is unreachable, and returns the bytes that are still reserved."""
        self._peak = max(self._peak, peak_bytes(self.device))
        gc.collect()
        return reset_peak(self.device)

    def note_peak(self, gib: float) -> None:
        """Records a peak that a run has measured itself."""
        self._peak = max(self._peak, int(gib * GIB))

    def peak_gib(self, before: int = 0) -> float:
        return (peak_bytes(self.device) - before) / GIB

    def describe(self) -> dict[str, Any]:
        """On a CPU, resident memory stands in for reserved."""
        with suppress(RuntimeError):  # a failed check may have broken CUDA
            name = torch.cuda.get_device_name() if self.on_cuda else "CPU"
            return {"device": name, "peak_reserved_gib": max(self._peak / GIB, self.peak_gib())}
        return {}
