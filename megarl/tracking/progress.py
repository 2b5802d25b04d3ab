"""Console output: one line per step and, on a terminal, a live progress bar below."""

import logging
import math
import re
from collections.abc import Mapping

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn, TimeRemainingColumn

from megarl.errors import escape_unencodable_output, printable

_FORMATS = {
    "reward/mean": "reward {:.3f}",
    "teacher/kl": "teacher KL {:.3f}",
    "rollout/response_tokens": "length {:.1f}",
    "actor/entropy": "entropy {:.3f}",
    "actor/grad_norm": "grad {:.3g}",
    "rollout/logprob_gap": "gap {:.1e}",
    "time/step": "{:.1f}s",
}


class Display(logging.Handler):
    """The console display. While open it also prints megarl's log messages, so they do not break the bar."""

    def __init__(self, steps: int, visible: bool) -> None:
        super().__init__(logging.INFO if visible else logging.WARNING)
        escape_unencodable_output()
        self._console = Console(markup=False, highlight=False, soft_wrap=True, emoji=False)
        self._visible = visible
        columns = BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), TimeRemainingColumn()
        live = visible and self._console.is_terminal
        self._bar = Progress(
            *columns, "{task.description}", console=self._console, transient=True, disable=not live
        )
        self._task = self._bar.add_task("starting", total=steps)

    def __enter__(self) -> "Display":
        logger = logging.getLogger("megarl")
        logger.setLevel(logging.INFO)
        logger.addHandler(self)
        logger.propagate = False
        self._bar.start()
        return self

    def __exit__(self, *exc_info: object) -> None:
        if not self._bar.disable:
            self._bar.stop()
        logging.getLogger("megarl").removeHandler(self)
        logging.getLogger("megarl").propagate = True

    def emit(self, record: logging.LogRecord) -> None:
        warning = record.levelno >= logging.WARNING
        text = printable(("warning: " if warning else "") + self.format(record))
        self._console.print(text, style="yellow" if warning else None)

    def doing(self, activity: str) -> None:
        self._bar.update(self._task, description=activity)

    def finished(self, step: int, metrics: Mapping[str, float]) -> None:
        self._bar.update(self._task, completed=step)
        if self._visible:
            shown = [text.format(metrics[name]) for name, text in _FORMATS.items() if name in metrics]
            if {"sft/tokens", "actor/loss"} <= metrics.keys():
                shown.insert(0, f"loss {metrics['actor/loss']:.3f}")
            self._console.print("  ".join([f"step {step:>3}", *shown, *_format_evaluation(metrics)]))


def _format_evaluation(metrics: Mapping[str, float]) -> list[str]:
    """Formats the evaluation. The mean is always shown with the share of episodes that were scored."""
    if "eval/scored" not in metrics:
        return []
    mean = f"{metrics['eval/mean']:.3f}" if "eval/mean" in metrics else "none"
    mean = f"loss {metrics['eval/loss']:.3f}" if "eval/loss" in metrics else mean
    error = f" ± {metrics['eval/stderr']:.3f}" if "eval/stderr" in metrics else ""
    scored = math.floor(100 * metrics["eval/scored"] + 1e-9)
    ks = sorted(int(match[1]) for name in metrics if (match := re.fullmatch(r"eval/pass@(\d+)", name)))
    passes = [f"pass@{k} {metrics[f'eval/pass@{k}']:.3f}" for k in ks]
    return [f"eval {mean}{error} ({scored}% scored)", *passes]
