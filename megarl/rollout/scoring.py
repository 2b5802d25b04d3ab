"""Has the reward functions grade episodes and groups, and adds their scores to each episode's last turn."""

import asyncio
import logging
import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace

from megarl.children.serving import CallFailed
from megarl.columns import TEACHER_LOGPROBS
from megarl.distributed.groups import HostGroup
from megarl.errors import NeverWorked, Outage
from megarl.failures import HOPELESS_AFTER, FailureLog
from megarl.rewards.grader import Grader
from megarl.rewards.scheme import Part, Scheme
from megarl.rollout.episode import Episode
from megarl.samples import ROUNDING, Dropped
from megarl.teachers.remote import RemoteTeacher

logger = logging.getLogger(__name__)

_TEACHER = "teacher.url"


class Scorer:
    """A group's episodes each go through `grade`, as soon as they end, and then together through `finish`."""

    def __init__(
        self, grader: Grader | None, scheme: Scheme, steps: int = 0, teacher: RemoteTeacher | None = None
    ) -> None:
        self._teacher = teacher
        self._grader, self._scheme, self._steps = grader, scheme, steps
        self.steps_done = 0  # for TRL's `trainer_state`
        self._of_groups = [
            part for part in scheme.parts if grader and grader.traits[part.function].takes_groups
        ]
        self._of_episodes = [part for part in scheme.parts if part not in self._of_groups]
        outcome = "are dropped" if scheme.on_failure is None else f"score {scheme.on_failure:g}"
        self._failures = {
            part.name: FailureLog(part.key, f"such episodes {outcome}") for part in scheme.parts
        }
        self._watched = {part.name: f"{part.name} in {part.key}" for part in scheme.parts}
        if teacher:
            self._watched[_TEACHER], self._failures[_TEACHER] = _TEACHER, FailureLog(_TEACHER)
        # Since the last `check_outage`, on this rank, by the function's name.
        self._worked: Counter[str] = Counter()
        self._failed_prompts: dict[str, set[int]] = defaultdict(set)
        self._last_failure: dict[str, str] = {}
        self._failed_in_a_row: Counter[str] = Counter()  # prompts, in the whole job
        self._has_worked: set[str] = set()

    async def grade(self, episode: Episode) -> None:
        if episode.attempt:
            episode.attempt = replace(episode.attempt, steps_done=self.steps_done, steps=self._steps)
            await asyncio.gather(*(self._call(part, [episode]) for part in self._of_episodes))
        if self._teacher and not episode.dropped:
            await self._teach(self._teacher, episode)

    async def finish(self, episodes: Sequence[Episode]) -> None:
        graded = [episode for episode in episodes if episode.attempt]
        if graded and self._scheme.parts:
            await asyncio.gather(*(self._call(part, graded) for part in self._of_groups))
            for episode in graded:
                self._add_up(episode)
            self._drop_unevenly_graded(graded)
        for episode in episodes:
            episode.passed = self._has_passed(episode)

    def check_outage(self, ranks: HostGroup) -> None:
        """All ranks call this together. It raises if a function has failed on many prompts in a row."""
        if not self._watched:
            return
        # Grading may go on meanwhile, on the event loop's thread.
        own_worked, self._worked = self._worked, Counter()
        own_failed, self._failed_prompts = self._failed_prompts, defaultdict(set)
        worked = ranks.add_up(own_worked)
        failed = ranks.add_up({name: len(prompts) for name, prompts in dict(own_failed).items()})
        self._has_worked |= worked.keys()
        for name, described in self._watched.items():
            count = 0 if worked.get(name) else self._failed_in_a_row[name] + int(failed.get(name, 0))
            self._failed_in_a_row[name] = count
            if count >= HOPELESS_AFTER:
                detail = ranks.first(self._last_failure.get(name))
                failure = f"{described} has failed on {count} prompts"
                if name in self._has_worked:
                    raise Outage(f"{failure} in a row: {detail}")
                raise NeverWorked(f"{failure} and never worked: {detail}")

    async def _teach(self, teacher: RemoteTeacher, episode: Episode) -> None:
        """One call for each sample, whose turns then get their parts of it."""
        assert episode.record
        for run in episode.record.runs():
            turns = episode.turns[run.start : run.stop]
            first = len(turns[0].prompt)
            try:
                logprobs = await teacher.logprobs(turns[-1].tokens, first)
            except CallFailed as failure:
                episode.dropped = self._note_failure(_TEACHER, episode.group_id, failure)
                return
            for turn in turns:
                own = logprobs[len(turn.prompt) - first :][: len(turn.completion.token_ids)]
                turn.completion = replace(
                    turn.completion, columns={**turn.completion.columns, TEACHER_LOGPROBS: own}
                )
        self._worked[_TEACHER] += 1

    def _note_failure(self, name: str, prompt: int, failure: CallFailed) -> Dropped:
        detail = f"{failure} (reward.timeout)" if failure.timed_out else str(failure)
        self._failed_prompts[name].add(prompt)
        self._last_failure[name] = detail
        self._failures[name].show(detail)
        return Dropped.TIMEOUT if failure.timed_out else Dropped.REWARD_ERROR

    async def _call(self, part: Part, episodes: Sequence[Episode]) -> None:
        assert self._grader
        attempts, prompt = [episode.attempt for episode in episodes if episode.attempt], episodes[0].group_id
        try:
            verdicts = await self._grader.grade(part.function, attempts)
        except CallFailed as failure:
            reason = self._note_failure(part.name, prompt, failure)
            for episode in episodes:
                episode.grading_failed = reason
            return
        self._worked[part.name] += 1
        for episode, verdict in zip(episodes, verdicts, strict=True):
            episode.verdicts[part.name] = verdict

    def _add_up(self, episode: Episode) -> None:
        parts = [part for part in self._scheme.parts if part.name in episode.verdicts]
        episode.verdicts = {part.name: episode.verdicts[part.name] for part in parts}  # whichever came first
        if episode.grading_failed:
            if self._scheme.on_failure is None:
                episode.dropped = episode.grading_failed
            else:
                episode.turns[-1].reward += self._scheme.on_failure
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
        """A function may sit out a whole group. For only some of its episodes, that would count as a 0."""
        scored = [episode for episode in episodes if not (episode.dropped or episode.grading_failed)]
        for part in self._scheme.parts:
            abstained = [episode for episode in scored if episode.verdicts[part.name].abstains]
            if part.weight is not None and len(abstained) < len(scored):
                for episode in abstained:
                    episode.dropped = Dropped.UNSCORABLE

    def _has_passed(self, episode: Episode) -> bool:
        if episode.score is None:
            return False
        scores = episode.function_rewards
        if episode.has_own_score or not self._scheme.deciding:
            shaping = sum(scores.get(part.name, 0) * (part.weight or 0) for part in self._scheme.parts)
            return episode.score - shaping >= 1 - ROUNDING
        return next((scores[name] >= 1 for name in self._scheme.deciding if name in scores), False)


class StallingCheck:
    """Warns once if episodes that hit a limit score above some that end in a penalty."""

    def __init__(self) -> None:
        self._best_stalled, self._worst_penalised, self._warned = -math.inf, math.inf, False

    def observe(self, episodes: Sequence[Episode]) -> None:
        for episode in episodes:
            if episode.score is not None and episode.cut_short and not episode.attempt:
                self._best_stalled = max(self._best_stalled, episode.turns[-1].reward)
            elif episode.score is not None and episode.turns[-1].reward < 0:
                self._worst_penalised = min(self._worst_penalised, episode.turns[-1].reward)
        if self._best_stalled > self._worst_penalised and not self._warned:
            self._warned = True
            logger.warning(
                f"stalling wins: an episode that runs out of turns or context ends with "
                f"{self._best_stalled:g}, and one that answers can end with {self._worst_penalised:g}. "
                "Set env.on_limit to a penalty, or to `grade`"
            )
