"""The dry run of `megarl check`: plays a few episodes with the run's own code, on a canned engine."""

import math
import re
import sys
import tempfile
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path
from statistics import fmean
from textwrap import indent

import numpy as np

from megarl.chat.formats import harmony
from megarl.chat.template import Chat
from megarl.concurrency import run_to_end
from megarl.config import Config
from megarl.data.dataset import Dataset
from megarl.data.order import Prompt, PromptOrder
from megarl.data.rows import NO_ROWS, Example
from megarl.engines.grammar import Grammar
from megarl.engines.protocol import Completion, Request
from megarl.errors import UserError, printable
from megarl.generation.group_runner import DataSplit, GroupRunner
from megarl.models.pretrained import Pretrained
from megarl.outcomes import Dropped, Owner
from megarl.rewards.builtin import references
from megarl.rewards.scheme import Scheme
from megarl.rewards.scoring import RewardScorer
from megarl.rollout.episode import Episode
from megarl.rollout.groups import Acceptance, Group
from megarl.samples import Ending, Integers, Sample
from megarl.trainer.inputs import Inputs, open_inputs
from megarl.trainer.resolve import greedy_repeats_warning
from megarl.trainer.rows import RunRows

_ROWS_MEASURED, _ROWS_PLAYED, _ROWS_LISTED = 2000, 16, 3
_MAX_AT_ONCE = 16  # episodes, as each environment may hold a container or a port
_MAX_AGENT_CALLS, _MAX_MADE_UP_TOKENS = 8, 2000
_VALUE_ENDINGS = ('"', "}", "]", "\n</parameter>", "</arg_value>", '<|"|>', harmony.REASONING_CLOSE)
_REPLY_FORMATS = {
    "the reference answer": "{}",
    "the same in \\boxed{}": "\\boxed{{{}}}",
    "an empty reply": "",
}


@dataclass(frozen=True)
class Sizes:
    """The most tokens in a sample of the run, and in one of its images."""

    longest: int = 0
    largest_image: int = 0


def dry_run(config: Config, source: Pretrained) -> Sizes:
    """Prints what the run would train on."""
    with tempfile.TemporaryDirectory() as cache, open_inputs(config, source) as inputs:
        inputs.check_rows(Path(cache))
        inputs.check_teacher()
        rows = RunRows.open(config, Path(cache))
        longest = _play_rows(inputs, rows) if config.train.steps or rows.eval else 0
        for name, suite in inputs.suites.items():
            print(f"\nThe suite {name}:")
            of_suite = _play_rows(suite, rows.suites[name])
            longest = longest if config.train.steps else max(longest, of_suite)
        return Sizes(longest, rows.largest_image(source.vision))


def _play_rows(inputs: Inputs, rows: RunRows) -> int:
    """Returns the maximum length of a sample in tokens."""
    config, context = inputs.config, inputs.config.rollout.max_context
    assert context
    dataset = rows.train if config.train.steps else rows.eval
    weights = config.data.weights if rows.train else ()
    order = PromptOrder(dataset or NO_ROWS, config.run.seed, shuffle=True, weights=weights)
    count = _ROWS_PLAYED if config.is_interactive else min(len(order.dataset), _ROWS_MEASURED)
    examples = [order[number].example for number in range(count)]
    largest = dataset.largest(_ROWS_PLAYED) if dataset else []
    if config.is_supervised:
        assert dataset
        return _show_conversations(inputs, dataset, examples, largest)
    _show_rows(inputs, rows)
    splits = inputs.splits(rows)
    player = _CannedPlayer(inputs, splits["train" if config.train.steps or not rows.eval else "eval"])
    if inputs.agents:
        _show_agent(player, examples[0])
        return context
    lengths = _show_prompts(player, examples)
    if config.env.cls or inputs.schemes["train" if config.train.steps else "eval"].without_model.parts:
        _show_rewards(player, examples[:_ROWS_PLAYED])
    if config.env.cls:
        return context
    longest = max(lengths[lengths <= config.prompt_limit].max(), *map(len, player.first_prompts(largest)))
    return int(min(min(longest, config.prompt_limit) + config.rollout.max_new_tokens, context))


@dataclass(frozen=True)
class CannedEngine:
    """A `Generator` that needs no model. It answers each request with the text from `reply_to`."""

    chat: Chat
    stop_id: int
    reply_to: Callable[[Request], str]
    leaders, lockstep, cache_tokens = range(1), False, None

    def episode(self, episode_id: int) -> AbstractContextManager[None]:
        return nullcontext()

    async def generate(self, request: Request) -> Completion:
        ids = self.chat.encode(self.reply_to(request), opening=False)
        if request.grammar and not request.grammar.is_complete(ids):
            ids = self._made_up(request.grammar)
        return Completion([*ids, self.stop_id], [0.0] * (len(ids) + 1), finished=True)

    def _made_up(self, grammar: Grammar) -> list[int]:
        """A short reply that the grammar allows: a random walk that prefers what ends a value."""
        endings = [self.chat.encode(text, opening=False) for text in (self.chat.tags.close, *_VALUE_ENDINGS)]
        matcher, ids, random = grammar.matcher_after(()), list[int](), np.random.default_rng(0)
        while not (matcher.is_accepting() or matcher.is_error() or len(ids) > _MAX_MADE_UP_TOKENS):
            options = [
                ending for ending in endings if ending and matcher.validate_tokens(ending) == len(ending)
            ]
            options.append([int(random.choice(np.flatnonzero(bytearray(matcher.compute_logit_bias()))))])
            matcher.consume_tokens(chosen := options[random.integers(len(options))])
            ids += chosen
        return ids

    async def interrupt(self, request: Request) -> None:
        """No request lasts long enough to be interrupted."""

    def rest(self) -> None:
        """Nothing is cached."""


@dataclass(frozen=True)
class _CannedPlayer:
    """Plays groups as a run does, with canned replies in place of the model's."""

    inputs: Inputs
    split: DataSplit

    def play(self, examples: Sequence[Example], replies: Callable[[Example], Sequence[str]]) -> list[Group]:
        """Plays one group per example, with one episode for each of its `replies`."""
        chat, size = self.inputs.chat, len(replies(examples[0]))

        def reply_to(request: Request) -> str:
            example = examples[request.episode // size]
            is_reasoning = chat.opens_thinking(request.prompt, next(reversed(example.messages), None))
            reply = replies(example)[request.episode % size]
            return chat.tags.close + reply if is_reasoning else reply

        engine = CannedEngine(chat, min(self.inputs.source.stop_ids, default=0), reply_to)
        settings = replace(self.split.settings, group_size=size)
        if self.inputs.agents:
            settings = replace(settings, max_turns=min(settings.max_turns, _MAX_AGENT_CALLS))
        else:  # lift the limits, so that an overlong prompt is measured rather than skipped
            settings = replace(settings, max_turns=1, max_prompt_tokens=sys.maxsize, max_context=sys.maxsize)
        at_once = min(self.inputs.config.rollout.max_concurrency or _MAX_AT_ONCE, _MAX_AT_ONCE)
        episode_runner = self.split.make_runner(engine, settings)
        runner = GroupRunner(episode_runner, self.split.scorer, Acceptance(), at_once)

        async def play_all() -> list[Group]:
            prompts = [Prompt(number, example, number) for number, example in enumerate(examples)]
            await runner.run_in_lockstep(prompts, should_abort=lambda: False)
            return sorted(runner.progress()[1], key=lambda group: group.group_id)

        return run_to_end(play_all())

    def first_prompts(self, examples: Sequence[Example]) -> list[Integers]:
        """Returns the token ids of each example's first request, without calling any reward function."""
        unscored = replace(self, split=replace(self.split, scorer=RewardScorer(None, Scheme())))
        episodes = [group.episodes[0] for group in unscored.play(examples, lambda example: [""])]
        if not any(episode.turns for episode in episodes):
            raise UserError(f"env.cls failed to reset on every row that was tried: {episodes[0].failure}")
        return [episode.turns[0].prompt for episode in episodes if episode.turns]


def _show_rows(inputs: Inputs, rows: RunRows) -> None:
    config = inputs.config
    drawn, weights = config.train.steps * config.rollout.prompts_per_step, config.data.weights
    print()
    if rows.train and weights:
        for entry, entry_rows, weight in zip(config.data.train, rows.train.entries, weights, strict=True):
            share = weight / sum(weights)
            epochs = share * drawn / len(entry_rows)
            print(f"Rows in {entry}: {len(entry_rows):,}; {share:.0%} of the prompts, or {epochs:.2f} epochs")
    elif rows.train:
        print(f"Rows in data.train: {len(rows.train):,}; the run is {drawn / len(rows.train):.2f} epochs")
    for line in inputs.describe(rows):
        print(printable(line))
    if problem := greedy_repeats_warning(config):
        print(f"warning: {problem}")


def _show_prompts(player: _CannedPlayer, examples: Sequence[Example]) -> Integers:
    """Prints the first prompt and the length distribution, and returns the lengths."""
    config, prompts = player.inputs.config, player.first_prompts(examples)
    lengths, text = np.array(list(map(len, prompts))), player.inputs.chat.decode(prompts[0].tolist())
    print(f"\nA prompt as the model sees it, in {lengths[0]:,} tokens:\n{_quoted(text)}")
    _show_lengths("Prompt tokens", lengths, config.prompt_limit)
    if lengths.min() > config.prompt_limit:
        raise UserError("every prompt is too long; raise data.max_prompt_tokens or rollout.max_context")
    if np.median(lengths) > 0.75 * config.train.micro_batch_tokens:
        print("warning: a prompt fills most of train.micro_batch_tokens, so a group could not share it")
    return lengths


def _show_rewards(player: _CannedPlayer, examples: Sequence[Example]) -> None:
    """Scores each row's reference answer and an empty reply, which a working reward tells apart."""
    answered = [example for example in examples if _reference(example) is not None]
    forms = _REPLY_FORMATS if answered else {"an empty reply": ""}
    groups = player.play(
        answered or examples, lambda example: [form.format(_reference(example)) for form in forms.values()]
    )
    played = {label: [group.episodes[index] for group in groups] for index, label in enumerate(forms)}
    means = []
    print()
    for label, episodes in played.items():
        scores = [episode.earned for episode in episodes if _is_scored(episode)]
        means.append(fmean(scores) if scores else -math.inf)
        mean = f"{means[-1]:.3g} on average" if scores else "none"
        print(f"Reward for {label}: {mean}; {len(scores)} of {len(episodes)} rows scored")
    worst_first = played.get("the reference answer", [])
    worst_first.sort(key=lambda episode: (_is_scored(episode), episode.earned))
    for episode in worst_first[:_ROWS_LISTED]:
        by_name = ", ".join(f"{name} {score:g}" for name, score in episode.function_rewards.items())
        outcome = episode.dropped or episode.grading_failed or by_name or f"{episode.earned:g}"
        answer = str(episode.example.row["answer"])[:60]
        print(printable(f"  row {episode.example.id}, answer {answer!r}: {outcome}"))
    tried = [episode for group in groups for episode in group.episodes]
    if all(map(_has_failed, tried)):
        detail = f": {tried[0].failure}" if tried[0].failure else ""
        raise UserError(f"reward.fn or env.cls failed on every reply that was tried{detail}")
    if answered and max(means[:2]) <= means[2]:
        problem = "the answer earns no more than silence"
        print(f"warning: {problem}. Unless it needs a format, the reward is wrong.")


def _show_agent(player: _CannedPlayer, example: Example) -> None:
    config, reply = player.inputs.config, _reference(example) or "This is a canned reply."
    (group,) = player.play([example], lambda example: [reply])
    if group.dropped is Dropped.PROMPT_TOO_LONG:
        fix = "raise data.max_prompt_tokens or rollout.max_context"
        raise UserError(f"the agent's first request has over {config.prompt_limit:,} tokens; {fix}")
    (episode,) = group.episodes
    if not episode.turns:
        problem = "\n".join(episode.notes.values())
        raise UserError(f"{config.agent.key} failed before any reply:\n{problem}")
    first = episode.turns[0].prompt
    text = _quoted(player.inputs.chat.decode(first.tolist()))
    print(f"\nThe agent's first request as the model sees it, in {len(first):,} tokens:\n{text}")
    print(printable(f"\nOne episode, with {reply[:60]!r} as every reply:"))
    print(f"  calls: {len(episode.turns)}; ending: {episode.ending}; samples: {len(list(episode.samples()))}")
    if episode.ending is Ending.TURN_LIMIT and config.agent.max_calls > _MAX_AGENT_CALLS:
        print(f"  This check allows only {_MAX_AGENT_CALLS} calls. The run allows {config.agent.max_calls}.")
    if episode.refusals:
        problem = f"{len(episode.refusals)} of the agent's requests were refused, as they would be in the run"
        raise UserError(f"{problem}:\n{episode.notes['refused']}")
    if episode.dropped is Dropped.UNSCORABLE and "failure" in episode.notes:
        raise UserError(f"{config.agent.key}: {episode.notes['failure']}")
    if episode.grading_failed in (Dropped.REWARD_ERROR, Dropped.TIMEOUT):
        raise UserError("reward.fn failed on the agent's answer")
    if episode.failure:
        print(printable(f"  It failed, as it may on a weak model's replies too: {episode.failure}"))
    print(f"  It would be dropped ({episode.dropped})." if episode.dropped else f"  score: {episode.score:g}")


def _show_conversations(
    inputs: Inputs, dataset: Dataset, examples: Sequence[Example], largest: Sequence[Example]
) -> int:
    """Prints a supervised sample and the length distribution. Returns the longest trained length."""
    config, limit = inputs.config, inputs.config.rollout.max_context
    assert limit
    samples = [inputs.samples_of(example, 0) for example in (*examples, *largest)]
    all_lengths = np.array([max(len(sample.input_ids) + 1 for sample in row) for row in samples])
    lengths = all_lengths[: len(examples)]
    epochs = config.train.steps * config.rows_per_step / len(dataset)
    print(
        f"\n{'Pairs' if config.preference.trains else 'Conversations'}: {len(dataset):,}; "
        f"the run is {epochs:.2f} epochs"
    )
    last_samples = {sample.episode_id: sample for sample in samples[0]}.values()
    for label, sample in zip(
        ("A chosen reply", "Its rejected reply") if config.preference.trains else ("A sample",),
        last_samples,
        strict=True,
    ):
        if inputs.source.architecture.scores:
            print(
                f"\n{label}, whose last token is scored:\n"
                f"{_quoted(inputs.chat.decode(sample.input_ids.tolist()))}"
            )
        else:
            text = _quoted(_with_trained_tokens_marked(sample, inputs.chat))
            print(f"\n{label}, with the trained tokens between [[ and ]]:\n{text}")
    _show_lengths("Tokens", lengths, limit)
    if lengths.min() > limit:
        raise UserError("every row is too long; raise rollout.max_context")
    return min(int(all_lengths.max()), limit)


def _reference(example: Example) -> str | None:
    return next(map(str, references(example.row)), None) if "answer" in example.row else None


def _is_scored(episode: Episode) -> bool:
    return not (episode.dropped or episode.grading_failed)


def _has_failed(episode: Episode) -> bool:
    errors = (Dropped.ENV_ERROR, Dropped.REWARD_ERROR, Dropped.TIMEOUT)
    return (episode.dropped or episode.grading_failed) in errors or episode.failure_owner is Owner.POLICY


def _with_trained_tokens_marked(sample: Sample, chat: Chat) -> str:
    ids, is_trained = [*sample.input_ids.tolist(), int(sample.labels[-1])], [False, *sample.trained]
    runs = groupby(zip(ids, is_trained, strict=True), key=lambda pair: pair[1])
    texts = ((chat.decode([token for token, _ in run]), trained) for trained, run in runs)
    return "".join(f"[[{text}]]" if trained else text for text, trained in texts)


def _quoted(text: str) -> str:
    text = re.sub(
        r"(<[^<>]{1,30}>)\1{3,}", lambda run: f"{run[1]} x {run[0].count(run[1]):,} ", text
    )  # images
    return indent(printable(text), "  | ", lambda _: True)


def _show_lengths(label: str, lengths: Integers, limit: int) -> None:
    spread = ", ".join(f"{p}% {np.percentile(lengths, p, method='higher'):,}" for p in (50, 90, 99, 100))
    print(f"\n{label}, over {len(lengths):,} rows: {spread}")
    print(f"Skipped for being over {limit:,} tokens: {(lengths > limit).sum():,} of those")
