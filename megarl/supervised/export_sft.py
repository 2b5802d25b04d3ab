"""Turns a run's best episodes into rows for supervised training."""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import takewhile
from pathlib import Path
from typing import Any

from megarl.chat.reasoning import THINK, closes_reasoning
from megarl.chat.replies import is_in_channels, read_reply
from megarl.errors import UserError
from megarl.images import KEPT_IMAGES, image_parts, keep_file, with_image_parts
from megarl.outcomes import Dropped
from megarl.samples import Ending, MessageDict, Row
from megarl.tracking.reading import logged_messages, read_rows

_LOGGING_ONLY = ("turn", "parent", "tools", "prefix", "opens_call")
_USABLE_DROPS = ("", None, Dropped.EQUAL_SCORES, Dropped.INCOMPLETE_GROUP)  # none, or only the group's


def export_best(run: Path, out: Path, min_reward: float, per_prompt: int) -> int:
    """Writes each prompt's best distinct finished episodes, the latest on a tie. Returns the row count.

    The rows' images are copied to a folder beside `out`.
    """
    if out.exists():
        raise UserError(f"{out} already exists; name a new file")
    folder = run / "trajectories"
    files = {path.stem: path for kind in ("csv", "jsonl") for path in folder.glob(f"train_*.{kind}")}
    if not files:
        raise UserError(f"{run} has no training trajectories in csv or jsonl")
    best: dict[str, dict[str, float]] = defaultdict(dict)  # by prompt, the reward of each episode's text
    images = out.with_name(f"{out.stem}_images")
    for _, path in sorted(files.items()):
        for row in read_rows(path):
            if _is_exported(row, min_reward):
                messages, prompt = _with_images_in(images.name, logged_messages(row), row["prompt"])
                branches = _conversations(messages)
                text = "".join(json.dumps(branch, ensure_ascii=False) + "\n" for branch in branches)
                earlier, reward = best[prompt], float(row["reward"])
                ranked = {text: max(reward, earlier.pop(text, reward))} | earlier  # first, so it wins ties
                best[prompt] = dict(sorted(ranked.items(), key=lambda item: -item[1])[:per_prompt])
    if not (text := "".join(text for kept in best.values() for text in kept)):
        problem = f"no episode in {run} has finished with a reward of {min_reward:g} or more"
        raise UserError(f"{problem}; lower --min-reward")
    for line in text.split("\n")[:-1] if '"image"' in text else ():
        for name in (Path(part["image"]).name for part in image_parts(json.loads(line)["messages"])):
            try:
                keep_file(str(run / KEPT_IMAGES / name), images)
            except OSError as error:
                raise UserError(f"cannot copy the image {error.filename}: {error.strerror}") from error
    try:
        out.write_text(text, errors="backslashreplace", encoding="utf-8")
    except BaseException:
        out.unlink(missing_ok=True)  # a partial file would look complete
        raise
    return text.count("\n")


def _with_images_in(folder: str, logged: Sequence[MessageDict], prompt: str) -> tuple[list[MessageDict], str]:
    """The messages with their images' paths in `folder`, and a key for their prompt and its images."""
    names = {part["image"]: Path(part["image"]).name for part in image_parts(logged)}
    moved = {path: {"type": "image", "image": f"{folder}/{name}"} for path, name in names.items()}
    opening = takewhile(lambda message: "turn" not in message, logged)
    return with_image_parts(logged, moved), prompt + "".join(part["image"] for part in image_parts(opening))


def _is_exported(row: Mapping[str, Any], min_reward: float) -> bool:
    has_finished = row["dropped"] in _USABLE_DROPS and row.get("ending", Ending.FINISHED) == Ending.FINISHED
    return has_finished and row["reward"] not in ("", None) and float(row["reward"]) >= min_reward


def _conversations(logged: Sequence[MessageDict]) -> Iterator[Row]:
    """One row for each branch. Only sampled messages are trained, each in the first branch that has it."""
    trained: set[int] = set()
    for path in _paths(logged):
        if not (new := [index for index in path if "turn" in logged[index] and index not in trained]):
            continue
        trained.update(new)
        messages, tools = list[MessageDict](), logged[path[0]].get("tools")
        for index in path[: path.index(new[-1]) + 1]:
            message = logged[index]
            if messages and _is_forced_call_in_channels(
                before := logged[path[path.index(index) - 1]], message
            ):
                messages.pop()
                message = message | {"content": before["opens_call"] + message["content"]}
            message = _for_any_template(message, tools or ())
            if message["role"] == "assistant" and index not in new:
                message = message | {"weight": 0}
            messages.append({name: value for name, value in message.items() if name not in _LOGGING_ONLY})
        yield {"messages": messages, **({"tools": tools} if tools else {})}


def _is_forced_call_in_channels(before: MessageDict, message: MessageDict) -> bool:
    """Such a call can be parsed only together with the opening that forced it."""
    return "turn" in message and is_in_channels(before.get("opens_call", ""))


def _for_any_template(message: MessageDict, tools: Sequence[Any]) -> MessageDict:
    """Parses a sampled reply that is in channels, and else restores a `<think>` that the template opened."""
    text = message["content"]
    if "turn" in message and is_in_channels(text):
        return message | read_reply(text, closes_reasoning(text), tools).as_dict()
    is_unopened = (
        "turn" in message and closes_reasoning(text) and THINK.open not in text.partition(THINK.close)[0]
    )
    return message | {"content": f"{THINK.open}\n{text}"} if is_unopened else message


def _paths(logged: Sequence[MessageDict]) -> Iterator[list[int]]:
    path: list[int] = []
    for index, message in enumerate(logged):
        if "parent" in message or message["role"] == "history replaced by":
            yield path
            parent = message.get("parent")
            path = [] if parent is None else path[: path.index(parent) + 1]
        path = path if message["role"] == "history replaced by" else [*path, index]
    yield path
