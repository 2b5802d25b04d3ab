"""Grades episodes and groups with the reward functions, and adds the scores to each episode's last turn."""

import asyncio
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace

from megarl.distributed.groups import HostGroup
from megarl.distributed.limit import Slot
from megarl.outcomes import Cause, Dropped, Failure, Owner
from megarl.rewards.grader import Grader
from megarl.rewards.model import ModelReward
from megarl.rewards.outages import Outages
from megarl.rewards.scheme import Scheme, WeightedFunction
from megarl.rollout.attempt import Verdict
from megarl.rollout.endings import apply_floor
from megarl.rollout.episode import Episode
from megarl.samples import ROUNDING, Ending
from megarl.teachers.remote import RemoteTeacher

_TEACHER = "teacher.url"
_DROPPED = "such episodes are dropped"
_NOT_PLAYER_FAULTS = (Cause.PROMPT_TOO_LONG, Cause.MISALIGNED_LOGPROBS)


@dataclass(eq=False)
class RewardScorer:
    """The `Scorer` of a run. It calls the reward functions and a remote teacher, and watches for outages."""

    grader: Grader | None
    scheme: Scheme
    steps: int = 0
    teacher: RemoteTeacher | None = None
    player: str | None = None  # the configuration key that names the environment or the agent
    job_slot: Slot = nullcontext  # keeps the calls of all ranks together within `reward.max_concurrency`
    model: ModelReward | None = None

    def __post_init__(self) -> None:
        self.steps_done = 0  # for TRL's `trainer_state`
        traits, parts = self.grader.traits if self.grader else {}, self.scheme.without_model.parts
        self._group_parts = [part for part in parts if traits and traits[part.function].takes_groups]
        self._episode_parts = [part for part in parts if part not in self._group_parts]
        watched = {name: name for name in (self.player, self.teacher and _TEACHER) if name}
        self._outages = Outages(
            watched | {part.name: f"{part.name} in {part.key}" for part in self.scheme.parts}
        )
        self._model_part = next((part for part in self.scheme.parts if part.is_model), None)

    def on_device(self) -> AbstractContextManager[None]:
        return self.model.on_device() if self.model and self._model_part else nullcontext()

    async def grade(self, episode: Episode) -> None:
        if self.player:
            self._note_player_outcome(self.player, episode)
        if episode.attempt:
            episode.attempt = replace(episode.attempt, steps_done=self.steps_done, steps=self.steps)
            await asyncio.gather(*(self._call(part, [episode]) for part in self._episode_parts))
        if self.teacher and not episode.dropped:
            await self._add_teacher_logprobs(self.teacher, episode)

    async def finish(self, episodes: Sequence[Episode]) -> None:
        graded = [episode for episode in episodes if episode.attempt]
        if graded and self.model and self._model_part:
            graded = await self._call_model(self.model, self._model_part, graded)
        if graded and self.scheme.parts:
            await asyncio.gather(*(self._call(part, graded) for part in self._group_parts))
            for episode in graded:
                self._sum_scores(episode)
            self._drop_unevenly_graded(graded)
        apply_floor(episodes)
        for episode in episodes:
            episode.deciding_score = self._deciding_score(episode)

    def check_outage(self, ranks: HostGroup) -> None:
        """Raises if a component has failed on many prompts in a row. All ranks call this together."""
        self._outages.check(ranks)

    def _note_player_outcome(self, player: str, episode: Episode) -> None:
        failure, owner = episode.failure, episode.failure_owner
        if not (failure and owner):
            self._outages.worked(player)
        elif failure.detail and failure.cause not in _NOT_PLAYER_FAULTS:
            key = "env.on_limit" if failure.cause is Cause.AT_A_LIMIT else "env.on_error"
            consequence = f"{key} applies" if owner is Owner.POLICY else _DROPPED
            self._outages.failed(player, episode.group_id, failure, owner, consequence)

    async def _add_teacher_logprobs(self, teacher: RemoteTeacher, episode: Episode) -> None:
        """Asks the teacher once for each sample, and splits the logprobs among the sample's turns."""
        assert episode.record
        for span in episode.record.runs():
            turns = episode.turns[span.start : span.stop]
            first = len(turns[0].prompt)
            try:
                scores = await teacher.scores(turns[-1].tokens, first, self.job_slot, episode.record.images)
            except Failure as failure:
                episode.dropped = self._note_failure(_TEACHER, episode.group_id, failure, _DROPPED)
                return
            for turn in turns:
                sampled = slice(len(turn.prompt) - first, len(turn.tokens) - first)
                columns = {
                    **turn.completion.columns,
                    **{column: values[sampled] for column, values in scores.items()},
                }
                turn.completion = replace(turn.completion, columns=columns)
        self._outages.worked(_TEACHER)

    def _note_failure(self, name: str, prompt: int, failure: Failure, consequence: str) -> Dropped:
        if failure.cause is Cause.TIMED_OUT:
            failure = Failure(failure.cause, f"{failure} (reward.timeout)")
        self._outages.failed(name, prompt, failure, Owner.SERVICE, consequence)
        return failure.dropped_as(Dropped.REWARD_ERROR)

    async def _call(self, part: WeightedFunction, episodes: Sequence[Episode]) -> None:
        assert self.grader
        attempts = [episode.attempt for episode in episodes if episode.attempt]
        try:
            verdicts = await self.grader.grade(part.function, attempts, self.job_slot)
        except Failure as failure:
            self._fail_grading(part, episodes, failure)
            return
        self._outages.worked(part.name)
        for episode, verdict in zip(episodes, verdicts, strict=True):
            episode.verdicts[part.name] = verdict

    async def _call_model(
        self, model: ModelReward, part: WeightedFunction, episodes: list[Episode]
    ) -> list[Episode]:
        """Returns the episodes that are still graded. One that is too long for the model gets the floor."""
        try:
            scores = await model.score(episodes)
        except Failure as failure:
            self._fail_grading(part, episodes, failure)
            return episodes
        for episode, score in zip(episodes, scores, strict=True):
            episode.metrics[f"{part.name}/too_long"] = score is None
            if score is not None:
                episode.verdicts[part.name] = Verdict.of(score, part.name)
                self._outages.worked(part.name)
                continue
            episode.attempt, episode.verdicts = None, {}
            episode.ending, episode.gets_floor = Ending.CONTEXT_LIMIT, True
            too_long = Failure(Cause.AT_A_LIMIT, f"an episode has over the model's {model.context:,} tokens")
            episode.notes["failure"] = f"reward.model: {too_long.detail}"
            self._outages.failed(
                part.name, episode.group_id, too_long, Owner.POLICY, "such episodes get the floor"
            )
        return [episode for episode in episodes if episode.attempt]

    def _fail_grading(self, part: WeightedFunction, episodes: Sequence[Episode], failure: Failure) -> None:
        is_dropped = self.scheme.on_failure is None or failure.cause is Cause.UNSCORABLE
        consequence = _DROPPED if is_dropped else f"such episodes score {self.scheme.on_failure:g}"
        reason = self._note_failure(part.name, episodes[0].group_id, failure, consequence)
        for episode in episodes:
            episode.grading_failed = reason

    def _sum_scores(self, episode: Episode) -> None:
        parts = [part for part in self.scheme.parts if part.name in episode.verdicts]
        episode.verdicts = {part.name: episode.verdicts[part.name] for part in parts}  # in a fixed order
        if episode.grading_failed:
            if self.scheme.on_failure is None or episode.grading_failed is Dropped.UNSCORABLE:
                episode.dropped = episode.grading_failed
            else:
                episode.turns[-1].reward += self.scheme.on_failure
            return
        summed = [part for part in parts if part.weight is not None]
        applying = [part for part in summed if not episode.verdicts[part.name].abstains]
        scores = episode.function_rewards
        total = sum(scores.get(part.name, 0) * (part.weight or 0) for part in applying)
        is_unscorable = any(part.name not in scores for part in applying) or (summed and not applying)
        if is_unscorable or not abs(total) < 1e30:  # rewards are stored in fp32
            episode.dropped = Dropped.UNSCORABLE
            return
        episode.turns[-1].reward += total
        for part in parts:
            verdict = episode.verdicts[part.name]
            episode.metrics |= verdict.logged
            if summed == [part]:
                episode.metrics |= verdict.metrics
            elif verdict.score is not None:
                episode.metrics[part.name] = verdict.score
                episode.metrics |= {f"{part.name}/{name}": value for name, value in verdict.metrics.items()}

    def _drop_unevenly_graded(self, episodes: Sequence[Episode]) -> None:
        """Drops episodes on which a function abstains, unless it does on all. Else that would count as 0."""
        scored = [episode for episode in episodes if not (episode.dropped or episode.grading_failed)]
        for part in self.scheme.parts:
            abstained = [episode for episode in scored if episode.verdicts[part.name].abstains]
            if part.weight is not None and len(abstained) < len(scored):
                for episode in abstained:
                    episode.dropped = Dropped.UNSCORABLE

    def _deciding_score(self, episode: Episode) -> float:
        if episode.score is None:
            return 0
        scores = episode.function_rewards
        if self._model_part and not (self.scheme.deciding or self.player):  # nothing else could decide
            return scores.get(self._model_part.name, 0)
        if episode.has_own_score or not self.scheme.deciding:
            shaping = sum(scores.get(part.name, 0) * (part.weight or 0) for part in self.scheme.parts)
            own = episode.score - shaping
            return round(own) if abs(own - round(own)) <= ROUNDING else own
        return next((scores[name] for name in self.scheme.deciding if name in scores), 0)
