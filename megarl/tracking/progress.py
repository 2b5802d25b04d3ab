"""Console output: one line per step and, on a terminal, a live progress bar below."""

import logging
import math
import re
import time
from collections import deque
from collections.abc import Mapping, Sequence
from datetime import timedelta
from fnmatch import fnmatchcase

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn, TimeRemainingColumn

from megarl.errors import escape_unencodable_output, printable

_STEPS_AVERAGED = 50  # for the time left, which so includes evaluations and saves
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

    def __init__(self, steps: int, visible: bool, chosen: Sequence[str] = ()) -> None:
        """`chosen` are the names or globs of further metrics to print."""
        super().__init__(logging.INFO if visible else logging.WARNING)
        escape_unencodable_output()
        self._console = Console(markup=False, highlight=False, soft_wrap=True, emoji=False)
        self._visible, self._steps, self._chosen = visible, steps, chosen
        self._ends: deque[tuple[int, float]] = deque(maxlen=_STEPS_AVERAGED)  # recent steps, and their times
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
        if not self._visible:
            return
        shown = [text.format(metrics[name]) for name, text in _FORMATS.items() if name in metrics]
        if not metrics.keys().isdisjoint(["sft/tokens", "preference/tokens"]):
            named = ("actor/loss", "reward_model/loss", "actor/accuracy", "reward_model/accuracy")
            shown[:0] = [f"{name.partition('/')[2]} {metrics[name]:.3f}" for name in named if name in metrics]
        chosen = [name for glob in self._chosen for name in sorted(metrics) if fnmatchcase(name, glob)]
        shown += [f"{name} {metrics[name]:.4g}" for name in dict.fromkeys(chosen)]
        for name in metrics:
            if match := re.fullmatch(r"(eval(?:/[\w-]+)?)/scored", name):
                shown += _format_evaluation(metrics, match[1])
        position = f"step {step:>3}/{self._steps}" if self._steps else f"step {step:>3}"
        self._console.print("  ".join([position, *shown, *self._time_left(step, metrics)]))

    def _time_left(self, step: int, metrics: Mapping[str, float]) -> list[str]:
        self._ends.append((step, time.monotonic()))
        (first, began), (_, now) = self._ends[0], self._ends[-1]
        each = (now - began) / (step - first) if step > first else metrics.get("time/step")
        return (
            [f"{timedelta(seconds=round(each * (self._steps - step)))} left"]
            if each and step < self._steps
            else []
        )


def _format_evaluation(metrics: Mapping[str, float], prefix: str) -> list[str]:
    """Formats one evaluation. The mean is always shown with the share of episodes that were scored."""
    own = {
        name.removeprefix(f"{prefix}/"): value for name, value in metrics.items() if name.startswith(prefix)
    }
    mean = f"{own['mean']:.3f}" if "mean" in own else "none"
    if "mean" not in own and "loss" in own:
        mean = " ".join(f"{name} {own[name]:.3f}" for name in ("loss", "accuracy") if name in own)
    error = f" ± {own['stderr']:.3f}" if "stderr" in own else ""
    scored = math.floor(100 * own.get("scored", 0) + 1e-9)
    ks = sorted(int(match[1]) for name in own if (match := re.fullmatch(r"pass@(\d+)", name)))
    passes = [f"pass@{k} {own[f'pass@{k}']:.3f}" for k in ks]
    return [f"{prefix} {mean}{error} ({scored}% scored)", *passes]
