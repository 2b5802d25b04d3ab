"""Runs `prepare_megatron` just before Megatron is imported, so loading a configuration needs no torch."""

import importlib.abc
import sys
from collections.abc import Sequence
from functools import cache
from types import ModuleType


@cache
def prepare_megatron_on_import() -> None:
    if "megatron" in sys.modules:
        _prepare()
    else:
        sys.meta_path.insert(0, _ImportHook())


def _prepare() -> None:
    from megarl.compat.megatron import prepare_megatron

    prepare_megatron()


class _ImportHook(importlib.abc.MetaPathFinder):
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> None:
        if name == "megatron":
            _prepare()
