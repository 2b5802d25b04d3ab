"""The data types that pass between rollout, batching and the workers."""

import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum, auto
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from megarl.columns import REWARDS, WEIGHT_VERSIONS, Alignment, Column, Columns, aligned, check_columns
from megarl.errors import GapTooLarge
from megarl.images import Image, PlacedImage, with_image_ids
from megarl.images import Integers as Integers

IGNORED = -100
"""The label of a position that is not trained."""

ROUNDING = 5e-7
"""The relative tolerance within which two returns differ only by the fp32 rounding of their rewards."""

_HASHED_LENGTHS = [round(16 * 2 ** (n / 6)) for n in range(73)]  # up to 65,536, 12% apart

MessageDict = dict[str, Any]  # a message as users' code and the logs see it; see `Message.as_dict`
Row = dict[str, Any]
Floats = NDArray[np.floating[Any]]


@dataclass(frozen=True)
class Scoring:
    """The details of an episode's score that estimators may use, besides its per-token rewards."""

    source: str = ""  # the row's `data_source`, or its file's name
    function_rewards: Mapping[str, float] = field(default_factory=dict)  # by name, before their weights


@dataclass(frozen=True)
class Sample:
    """One token sequence to train on."""

    group_id: int
    episode_id: int
    first_turn: int
    input_ids: Integers  # [tokens]
    labels: Integers  # [tokens] the next token, or IGNORED
    columns: Columns = field(default_factory=dict)  # [tokens, ...] or [trained, ...], by their alignment
    scoring: Scoring = Scoring()
    images: tuple[PlacedImage, ...] = ()  # in order of offset

    def __post_init__(self) -> None:
        check_columns(self.columns, len(self.input_ids), int(self.trained.sum()))

    @property
    def trained(self) -> NDArray[np.bool_]:
        """[tokens] Whether each position has a label."""
        return self.labels != IGNORED

    @property
    def inputs(self) -> Columns:
        return aligned(self.columns, Alignment.INPUT)

    @property
    def ids_with_images(self) -> Integers:
        """[tokens] `input_ids`, with each image's own id in place of its placeholders."""
        return with_image_ids(self.input_ids, self.images)


class Versions(NamedTuple):
    """The range and mean of the weight versions that sampled a sample's trained tokens."""

    oldest: int
    newest: int
    mean: float


@dataclass(frozen=True)
class SampleInfo:
    """A sample's metadata, which all ranks receive. Its size does not grow with the sample's length."""

    group_id: int
    episode_id: int
    length: int
    shared: int  # leading tokens in common with the group's previous sample
    trained: int
    reward: float
    file: str
    row: int
    opening: bytes = b""  # for a group's first sample, `hash_opening` of its tokens
    scoring: Scoring = Scoring()
    versions: Versions | None = None  # in a run with staleness
    image_tokens: int = 0  # of the images that no earlier sample of the group has


class SampleIndex:
    """The metadata of a step's samples as arrays, sorted by group, episode and turn. Equal on every rank."""

    def __init__(self, infos: Sequence[SampleInfo]) -> None:
        self.infos = tuple(infos)
        self.length = self._integers("length")
        self.shared = self._integers("shared")
        self.trained = self._integers("trained")
        self.image_tokens = self._integers("image_tokens")
        starts_group = self._changes("group_id")
        # Groups and episodes are renumbered from 0, so that they can index arrays.
        self.group: Integers = np.cumsum(starts_group) - 1
        self.episode: Integers = np.cumsum(starts_group | self._changes("episode_id")) - 1
        self._share_across_groups(np.flatnonzero(starts_group))

    def __len__(self) -> int:
        return len(self.infos)

    @cached_property
    def returns(self) -> Floats:
        """[episodes] The sum of each episode's rewards."""
        sums = np.bincount(self.episode, [info.reward for info in self.infos])
        return without_rounding_noise(sums, self.group_offsets)

    @cached_property
    def scorings(self) -> list[Scoring]:
        """[episodes]"""
        return [self.infos[first].scoring for first in np.flatnonzero(np.diff(self.episode, prepend=-1))]

    @cached_property
    def freshest(self) -> Integers:
        """The episodes with tokens of the rollout's newest weight version. Without staleness, all of them."""
        newest = np.array([info.versions.newest if info.versions else 0 for info in self.infos])
        return np.unique(self.episode[newest == newest.max()])

    @cached_property
    def group_offsets(self) -> Integers:
        """[groups + 1] Group `g` is episodes `offsets[g]` up to `offsets[g + 1]`."""
        firsts = np.flatnonzero(np.diff(self.group, prepend=-1))
        return np.append(self.episode[firsts], self.episode[-1] + 1)

    def _share_across_groups(self, firsts: Integers) -> None:
        """Sets `shared` of each group's first sample to its common prefix with the previous group.

        That prefix is typically a system prompt. It is found from hashes, so its length is a lower bound.
        """
        size = 4 * len(_HASHED_LENGTHS)
        hashes = b"".join(self.infos[first].opening.ljust(size, b"\0") for first in firsts)
        table = np.frombuffer(hashes, np.uint32).reshape(len(firsts), len(_HASHED_LENGTHS))
        equal = np.logical_and.accumulate((table[1:] == table[:-1]) & (table[1:] != 0), axis=1)
        self.shared[firsts] = self.length[firsts]
        common_to_group = np.minimum.reduceat(self.shared, firsts)
        across = np.append(0, _HASHED_LENGTHS)[equal.sum(1)]
        self.shared[firsts] = np.append(0, np.minimum(across, common_to_group[:-1]))

    def _integers(self, name: str) -> Integers:
        return np.array([getattr(info, name) for info in self.infos], dtype=np.int64)

    def _changes(self, name: str) -> NDArray[np.bool_]:
        values = self._integers(name)
        return np.diff(values, prepend=values[:1] - 1) != 0


class SampleReader(Protocol):
    """Reads a rollout's samples from where they are stored."""

    def read(self, infos: Sequence[SampleInfo]) -> list[Sample]: ...


@dataclass(frozen=True)
class GapLimit:
    """The largest logprob gap between the engine and the trainer at which a step may be trained."""

    step: int
    limit: float
    stops_the_run: bool  # else a larger gap gets a warning
    revision: int  # the actor's revision that the engine had; the limit applies to no other

    def problem(self, gap: float) -> str | None:
        if gap <= self.limit:
            return None
        return (
            f"at step {self.step} the engine's logprobs differ from the trainer's by {gap:.3g}, over "
            f"rollout.max_logprob_gap={self.limit:g}. They do not compute the same model, so the gradient "
            "is biased. `megarl compare`, with the same recipe and arguments, looks for the cause"
        )

    def enforce(self, gap: float) -> None:
        if self.stops_the_run and (problem := self.problem(gap)):
            raise GapTooLarge(f"{problem}; a higher limit accepts it")


@dataclass(frozen=True)
class Rollout:
    """A step's samples. Every rank has the index, and reads only the tokens that it needs."""

    index: SampleIndex
    columns: Sequence[Column]  # which every sample has
    samples: SampleReader
    temperature: float  # at which the tokens were sampled
    gap_limit: GapLimit | None = None  # which the actor enforces before its first optimizer step
    # If the samples have `WEIGHT_VERSIONS`, the gap is measured on this version's tokens; with None, on none.
    fresh_version: int | None = None
    may_be_off_policy: bool = False  # the engine's distribution may differ from the old policy's
    whole_groups: bool = False  # a loss compares a group's episodes, so each group must stay on one DP rank


class Ending(StrEnum):
    """How an episode ended."""

    FINISHED = auto()
    TOKEN_LIMIT = auto()  # the last reply was cut off
    TURN_LIMIT = auto()
    CONTEXT_LIMIT = auto()
    FAILED = auto()  # in the environment or the engine


@dataclass(frozen=True)
class Reply:
    """The model's reply in one turn."""

    text: str  # without the stop token, and up to the end of the stop string
    token_ids: Sequence[int]
    finished: bool  # it ended on a stop token or a stop string, not at the length limit
    stop_string: str | None = None
    overrun: str = ""  # the text of the last token that follows the stop string

    @property
    def spoken_ids(self) -> Sequence[int]:
        """The ids that decode to `text` and `overrun`, which leaves out a final stop token."""
        return self.token_ids[:-1] if self.finished and not self.stop_string else self.token_ids


@dataclass(frozen=True)
class Trajectory:
    """An episode as plain text."""

    group_id: int
    episode_id: int
    source: str  # the row's `data_source`, or its file's name
    prompt: str
    response: str  # everything after the prompt, observations included
    reward: float | None  # None where the episode could not be scored
    dropped: str | None  # why it was left out, if it was
    row_id: str = ""
    answer: Any = None  # the row's reference
    scores: Mapping[str, float] = field(default_factory=dict)  # by reward function
    metrics: Mapping[str, float] = field(default_factory=dict, kw_only=True)  # the other numbers that it got
    extracted: str | None = None  # the answer that a function found in the reply
    prompt_tokens: int = 0  # of the first turn
    response_tokens: int = 0  # sampled, in all turns
    ending: str = ""  # an `Ending`
    notes: Mapping[str, str] = field(default_factory=dict)  # other text from the reward functions
    messages: Sequence[MessageDict] = ()  # all of them; the sampled ones have a `turn`, from 1


def describe_group(group: Sequence[Sample], file: str, first_row: int) -> Iterator[SampleInfo]:
    keys = [token_keys(sample.ids_with_images, sample.inputs) for sample in group]
    seen: set[Image] = set()
    for number, sample in enumerate(group):
        is_first = number == 0
        new_images = {placed.image: placed.tokens for placed in sample.images if placed.image not in seen}
        seen.update(new_images)
        yield SampleInfo(
            group_id=sample.group_id,
            episode_id=sample.episode_id,
            length=len(sample.input_ids),
            shared=0 if is_first else common_prefix(keys[number - 1], keys[number]),
            trained=int(sample.trained.sum()),
            reward=float(sample.columns.get(REWARDS, REWARDS.zeros(0)).sum(dtype=np.float64)),
            file=file,
            row=first_row + number,
            opening=hash_opening(keys[0]) if is_first else b"",
            scoring=sample.scoring,
            versions=_versions(sample),
            image_tokens=sum(new_images.values()),
        )


def _versions(sample: Sample) -> Versions | None:
    if (versions := sample.columns.get(WEIGHT_VERSIONS)) is None:
        return None
    return Versions(int(versions.min()), int(versions.max()), float(versions.mean()))


def token_keys(input_ids: Integers, inputs: Columns) -> NDArray[np.uint8]:
    """[tokens, bytes] Each token's id and input columns. Tokens are shared only if their keys are equal."""
    parts = [input_ids.astype(">i8"), *map(np.ascontiguousarray, inputs.values())]
    return np.hstack([part.reshape(len(input_ids), -1).view(np.uint8) for part in parts])


def hash_opening(keys: NDArray[np.uint8]) -> bytes:
    """Checksums of the first 16, 18, 20, ... of a sample's `token_keys`, and 0 beyond its end."""
    hashes = np.zeros(len(_HASHED_LENGTHS), np.uint32)
    crc, done = 1, 0
    for number, length in enumerate(_HASHED_LENGTHS):
        if length <= len(keys):
            hashes[number] = crc = zlib.crc32(keys[done:length].tobytes(), crc)
            done = length
    return hashes.tobytes()


def common_prefix(first: NDArray[Any], second: NDArray[Any]) -> int:
    """How many leading tokens two sequences of ids, or of `token_keys`, share."""
    size = min(len(first), len(second))
    differing = (first[:size] != second[:size]).nonzero()[0]
    return int(differing[0]) if len(differing) else size


def without_rounding_noise(returns: NDArray[Any], offsets: Integers) -> Floats:
    """The returns in fp32, made equal in each group where only rounding separates them: no advantage."""
    low, high = np.minimum.reduceat(returns, offsets[:-1]), np.maximum.reduceat(returns, offsets[:-1])
    equal, sizes = np.isclose(low, high, rtol=ROUNDING, atol=0), np.diff(offsets)
    return np.where(equal.repeat(sizes), high.repeat(sizes), returns).astype(np.float32)
