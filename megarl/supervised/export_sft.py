"""Turns a run's best episodes into rows for supervised training."""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from megarl.chat.reasoning import CLOSE, OPEN
from megarl.errors import UserError
from megarl.outcomes import Dropped
from megarl.samples import Ending, MessageDict, Row
from megarl.tracking.reading import logged_messages, read_rows

_LOGGING_ONLY = ("turn", "parent", "tools", "prefix", "opens_call")
_OF_THE_GROUP = ("", None, Dropped.EQUAL_SCORES, Dropped.INCOMPLETE_GROUP)


def export_best(run: Path, out: Path, least_reward: float, per_prompt: int) -> int:
    """Of each prompt's distinct finished episodes, the best and then the latest. It counts the rows."""
    if out.exists():
        raise UserError(f"{out} already exists; name a new file")
    files = {
        path.stem: path
        for kind in ("csv", "jsonl")
        for path in (run / "trajectories").glob(f"train_*.{kind}")
    }
    if not files:
        raise UserError(f"{run} has no training trajectories in csv or jsonl")
    best: dict[str, dict[str, float]] = defaultdict(dict)  # by prompt, the reward of each episode's text
    for _, path in sorted(files.items()):
        for row in read_rows(path):
            if _is_good(row, least_reward):
                kept = best[row["prompt"]]
                lines = (
                    json.dumps(each, ensure_ascii=False) for each in _conversations(logged_messages(row))
                )
                candidates = {"".join(f"{line}\n" for line in lines): float(row["reward"])}
                candidates |= {
                    text: reward for text, reward in kept.items() if reward > candidates.get(text, -1e30)
                }
                best[row["prompt"]] = dict(sorted(candidates.items(), key=lambda each: -each[1])[:per_prompt])
    if not (text := "".join(text for kept in best.values() for text in kept)):
        raise UserError(
            f"no episode in {run} has finished with a reward of {least_reward:g} or more; lower --min-reward"
        )
    try:
        out.write_text(text, errors="backslashreplace", encoding="utf-8")
    except BaseException:
        out.unlink(missing_ok=True)  # a part of it would pass for the whole
        raise
    return text.count("\n")


def _is_good(row: Mapping[str, Any], least_reward: float) -> bool:
    has_finished = row["dropped"] in _OF_THE_GROUP and row.get("ending", Ending.FINISHED) == Ending.FINISHED
    return has_finished and row["reward"] not in ("", None) and float(row["reward"]) >= least_reward


def _conversations(logged: Sequence[MessageDict]) -> Iterator[Row]:
    """One for each branch. A sampled message is taught in the first that holds it, and no other is."""
    taught: set[int] = set()
    for path in _paths(logged):
        new = [place for place in path if "turn" in logged[place] and place not in taught]
        taught.update(new)
        if new:
            marked = [
                logged[place]
                | ({} if place in new or logged[place]["role"] != "assistant" else {"weight": 0})
                for place in path[: path.index(new[-1]) + 1]
            ]
            messages = [
                {name: value for name, value in message.items() if name not in _LOGGING_ONLY}
                for message in map(_with_opened_reasoning, marked)
            ]
            tools = logged[path[0]].get("tools")
            yield {"messages": messages, **({"tools": tools} if tools else {})}


def _with_opened_reasoning(message: MessageDict) -> MessageDict:
    """Some templates open the tag themselves, and the rows may be for a model whose template does not."""
    before, closed, _ = message["content"].partition(CLOSE)
    is_unopened = "turn" in message and closed and OPEN not in before
    return message | {"content": f"{OPEN}\n" + message["content"]} if is_unopened else message


def _paths(logged: Sequence[MessageDict]) -> Iterator[list[int]]:
    path: list[int] = []
    for place, message in enumerate(logged):
        if "parent" in message or message["role"] == "history replaced by":
            yield path
            parent = message.get("parent")
            path = [] if parent is None else path[: path.index(parent) + 1]
        path = path if message["role"] == "history replaced by" else [*path, place]
    yield path
