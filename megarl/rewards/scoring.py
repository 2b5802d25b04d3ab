"""Grades episodes and groups with the reward functions, and adds the scores to each episode's last turn."""

import asyncio
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace

from megarl.columns import TEACHER_LOGPROBS
from megarl.distributed.groups import HostGroup
from megarl.distributed.limit import Slot
from megarl.outcomes import Cause, Dropped, Failure, Owner
from megarl.rewards.grader import Grader
from megarl.rewards.outages import Outages
from megarl.rewards.scheme import Scheme, WeightedFunction
from megarl.rollout.endings import apply_floor
from megarl.rollout.episode import Episode
from megarl.samples import ROUNDING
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

    def __post_init__(self) -> None:
        self.steps_done = 0  # for TRL's `trainer_state`
        traits, parts = self.grader.traits if self.grader else {}, self.scheme.parts
        self._group_parts = [part for part in parts if traits and traits[part.function].takes_groups]
        self._episode_parts = [part for part in parts if part not in self._group_parts]
        watched = {name: name for name in (self.player, self.teacher and _TEACHER) if name}
        self._outages = Outages(watched | {part.name: f"{part.name} in {part.key}" for part in parts})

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
        if graded and self.scheme.parts:
            await asyncio.gather(*(self._call(part, graded) for part in self._group_parts))
            for episode in graded:
                self._sum_scores(episode)
            self._drop_unevenly_graded(graded)
        apply_floor(episodes)
        for episode in episodes:
            episode.passed = self._has_passed(episode)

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
                logprobs = await teacher.logprobs(
                    turns[-1].tokens, first, self.job_slot, episode.record.images
                )
            except Failure as failure:
                episode.dropped = self._note_failure(_TEACHER, episode.group_id, failure, _DROPPED)
                return
            for turn in turns:
                of_turn = logprobs[len(turn.prompt) - first :][: len(turn.completion.token_ids)]
                columns = {**turn.completion.columns, TEACHER_LOGPROBS: of_turn}
                turn.completion = replace(turn.completion, columns=columns)
        self._outages.worked(_TEACHER)

    def _note_failure(self, name: str, prompt: int, failure: Failure, consequence: str) -> Dropped:
        if failure.cause is Cause.TIMED_OUT:
            failure = Failure(failure.cause, f"{failure} (reward.timeout)")
        self._outages.failed(name, prompt, failure, Owner.SERVICE, consequence)
        return failure.dropped_as(Dropped.REWARD_ERROR)

    async def _call(self, part: WeightedFunction, episodes: Sequence[Episode]) -> None:
        assert self.grader
        attempts, prompt = [episode.attempt for episode in episodes if episode.attempt], episodes[0].group_id
        try:
            verdicts = await self.grader.grade(part.function, attempts, self.job_slot)
        except Failure as failure:
            is_dropped = self.scheme.on_failure is None or failure.cause is Cause.UNSCORABLE
            consequence = _DROPPED if is_dropped else f"such episodes score {self.scheme.on_failure:g}"
            reason = self._note_failure(part.name, prompt, failure, consequence)
            for episode in episodes:
                episode.grading_failed = reason
            return
        self._outages.worked(part.name)
        for episode, verdict in zip(episodes, verdicts, strict=True):
            episode.verdicts[part.name] = verdict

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

    def _has_passed(self, episode: Episode) -> bool:
        if episode.score is None:
            return False
        scores = episode.function_rewards
        if episode.has_own_score or not self.scheme.deciding:
            shaping = sum(scores.get(part.name, 0) * (part.weight or 0) for part in self.scheme.parts)
            return episode.score - shaping >= 1 - ROUNDING
        return next((scores[name] >= 1 for name in self.scheme.deciding if name in scores), False)
