"""Runs one episode by starting the agent, and serving its calls until it ends."""

import asyncio
import logging
import os
import pickle
import resource
import signal
import time
from dataclasses import dataclass, replace
from typing import Any

from megarl.agents.config import AgentConfig
from megarl.agents.forker import Ended
from megarl.agents.processes import AgentProcess, Forker, agent_environment
from megarl.agents.programs import Assignment, Result, read_last_line
from megarl.agents.server import EndpointServer
from megarl.agents.session import Session
from megarl.concurrency import wait_for
from megarl.data.chat import Chat
from megarl.data.order import Prompt
from megarl.engines.protocol import Generator
from megarl.failures import FailureLog
from megarl.rewards.attempt import Verdict
from megarl.rollout.episode import Episode
from megarl.rollout.runner import EpisodeSettings, conclude, task_seed
from megarl.samples import Dropped, Ending, Unusable

logger = logging.getLogger(__name__)

_OUTPUT_LOGGED, _OUTPUT_SHOWN = 8000, 1500  # its last characters
_NO_SCORE = (
    "it gave no score of its own, and there is no reward.fn to grade its answer. "
    'A function can return a number, and a command can end its output with {"score": 1}'
)


class Agents:
    """What a rank's agents share. Making it checks that the agent loads."""

    def __init__(self, config: AgentConfig, max_context: int) -> None:
        assert config.key
        self.config, self.key = config, config.key
        self.failures = FailureLog(config.key)
        self.failures_at_limits = FailureLog(config.key, "as it had met a limit, env.on_limit applies")
        self._noticed: set[str] = set()
        # Each episode has a socket, and 1,024 is a common soft limit.
        _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
        self.server = EndpointServer(config.host, max_context)
        self._environment = agent_environment(os.environ, config.pass_env, self.server.host)
        self._forker = Forker(config, self._environment)
        try:
            self._forker.wait_until_loaded()
        except BaseException:
            self.close()
            raise

    def start(self, assignment: Assignment) -> AgentProcess:
        if self._forker.is_lost:
            self._forker.close()
            self._forker = Forker(self.config, self._environment)
        return self._forker.start(assignment)

    def notice_once(self, topic: str, message: str) -> None:
        if topic not in self._noticed:
            self._noticed.add(topic)
            logger.warning(message)

    def close(self) -> None:
        self._forker.close()
        wait_for(self.server.close())


@dataclass(frozen=True)
class AgentRunner:
    """`settings.max_turns` limits its calls."""

    engine: Generator
    chat: Chat
    agents: Agents
    settings: EpisodeSettings
    has_reward: bool

    def through(self, engine: Generator) -> "AgentRunner":
        return replace(self, engine=engine)

    async def run(self, prompt: Prompt, attempt: int) -> Episode:
        session = Session(self.engine, self.chat, self.settings, prompt, attempt)
        episode = Episode(prompt.position, session.episode_id, prompt.example, session.history.first)
        try:
            with self.engine.episode(session.episode_id):
                ended, is_in_time = await self._play(session, prompt)
            self._describe(episode, session, ended)
            if session.failure.done():
                raise session.failure.result()
            self._judge(episode, session, ended, is_in_time)
        except Unusable as unusable:
            episode.dropped = unusable.reason
        return episode

    async def _play(self, session: Session, prompt: Prompt) -> tuple[Ended, bool]:
        """How its process ended, and whether it did so by itself."""
        example, deadline = prompt.example, time.monotonic() + self.agents.config.timeout
        row = example.row | ({"messages": example.messages} if example.messages else {})
        async with self.agents.server.serving(session, task_seed(prompt)) as endpoint:
            process = self.agents.start(Assignment(row, endpoint))
            events: list[asyncio.Future[Any]] = [process.ended, session.failure, session.is_futile]
            try:
                while not any(event.done() for event in events):
                    if (left := deadline + session.seconds_waited - time.monotonic()) <= 0:
                        break
                    await asyncio.wait(events, timeout=max(left, 0.1), return_when=asyncio.FIRST_COMPLETED)
                is_in_time = process.ended.done()
            finally:
                ended = await process.end()
        await session.close()
        return ended, is_in_time

    def _describe(self, episode: Episode, session: Session, ended: Ended) -> None:
        episode.opening, episode.continuation = session.history.last_conversation()
        episode.tree = session.history.as_logged()
        if output := ended.output[-_OUTPUT_LOGGED:].strip():
            episode.notes["output"] = output
        if session.overruled:
            self.agents.notice_once(
                "overruled",
                f"the agent asks for its own {', '.join(sorted(session.overruled))}; "
                "the run's settings apply instead",
            )

    def _judge(self, episode: Episode, session: Session, ended: Ended, is_in_time: bool) -> None:
        if session.limit_reached is Ending.CONTEXT_LIMIT and not episode.turns:
            raise Unusable(Dropped.PROMPT_TOO_LONG)
        if not (is_in_time or session.limit_reached):
            problem = f"it took over {self.agents.config.timeout:g} s (agent.timeout)"
            raise self._failed(episode, problem, ended, Dropped.TIMEOUT)
        # Some SDKs raise on a reply that is cut off. Dropping those episodes would spare long replies.
        is_cut_off = bool(episode.turns) and not episode.turns[-1].reply.finished
        if ended.status and not (session.limit_reached or (is_cut_off and ended.status > 0)):
            raise self._failed(episode, _describe_status(ended.status), ended, Dropped.ENV_ERROR)
        if not episode.turns:
            why = f"; the last request was refused: {session.last_refusal}" if session.last_refusal else ""
            raise self._failed(episode, f"it got no reply from the policy{why}", ended, Dropped.NO_TOKENS)
        episode.ending = session.limit_reached or (Ending.TOKEN_LIMIT if is_cut_off else Ending.FINISHED)
        if ended.status or not is_in_time:
            self._fail_at_limit(episode, ended, session.history.last_opening)
        else:
            self._take_result(episode, ended, session.history.last_opening)

    def _take_result(self, episode: Episode, ended: Ended, opening: str) -> None:
        try:
            result = self._result(episode, ended)
        except TypeError as error:
            raise self._failed(episode, str(error), ended, Dropped.ENV_ERROR) from error
        has_answer = result is not None or not episode.cut_short
        if has_answer and not (self.has_reward or isinstance(result, Verdict)):
            raise self._failed(episode, _NO_SCORE, ended, Dropped.UNSCORABLE)
        self.agents.failures.worked()
        self.agents.failures_at_limits.worked()
        if isinstance(result, Verdict):
            self._take_score(episode, result)
            return
        self._conclude(episode, has_answer, opening)
        if episode.attempt and result is not None:
            episode.attempt = replace(episode.attempt, response=result, starts_in_thinking=False)

    def _result(self, episode: Episode, ended: Ended) -> Result:
        if self.agents.config.fn:
            if not ended.returned:
                raise TypeError("its process ended before the function returned")
            result: Result = pickle.loads(ended.returned)
            return result
        # A command that prints the model's answer must not let the model grade itself.
        said = [turn.reply.text for turn in episode.turns]
        if any(ended.last_line in text or (self.has_reward and '"score"' in text) for text in said):
            return None
        return read_last_line(ended.last_line)

    def _take_score(self, episode: Episode, verdict: Verdict) -> None:
        if self.has_reward:
            self.agents.notice_once(
                "scored", f"{self.agents.key} gives its own score, so no reward function is called"
            )
        if verdict.score is None or not abs(verdict.score) < 1e30:
            raise Unusable(Dropped.UNSCORABLE)
        episode.turns[-1].reward, episode.has_own_score = verdict.score, True
        episode.metrics |= verdict.metrics
        episode.notes |= verdict.notes

    def _conclude(self, episode: Episode, has_answer: bool, opening: str) -> None:
        """`opening` is the start of a required call, which belongs to the last reply."""
        conclude(episode, self.chat, self.settings, has_answer)
        if episode.attempt:
            episode.attempt = replace(episode.attempt, response=opening + episode.attempt.response)

    def _fail_at_limit(self, episode: Episode, ended: Ended, opening: str) -> None:
        problem = episode.notes["failure"] = f"it failed at a limit ({episode.ending})"
        self.agents.failures_at_limits.failed(episode.group_id, _with_output(problem, ended), timed_out=True)
        self._conclude(episode, False, opening)

    def _failed(self, episode: Episode, problem: str, ended: Ended, reason: Dropped) -> Unusable:
        episode.notes["failure"] = problem
        self.agents.failures.failed(episode.group_id, _with_output(problem, ended), reason is Dropped.TIMEOUT)
        return Unusable(reason)


def _with_output(problem: str, ended: Ended) -> str:
    output = ended.output[-_OUTPUT_SHOWN:].strip()
    return f"{problem}. Its output ends:\n{output}" if output else problem


def _describe_status(status: int) -> str:
    return f"it ended with status {status}" if status > 0 else f"it was killed ({signal.strsignal(-status)})"
