"""How `megarl check` prints a prompt, and the lengths of many."""

from textwrap import indent

import numpy as np

from megarl.errors import printable
from megarl.samples import Integers


def quoted(text: str) -> str:
    return indent(printable(text), "  | ", lambda _: True)


def show_lengths(label: str, lengths: Integers, limit: int) -> None:
    spread = ", ".join(f"{p}% {np.percentile(lengths, p, method='higher'):,}" for p in (50, 90, 99, 100))
    print(f"\n{label}, over {len(lengths):,} rows: {spread}")
    print(f"Skipped for being over {limit:,} tokens: {(lengths > limit).sum():,} of those")
