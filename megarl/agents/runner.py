"""Runs one episode by starting the agent, and serving its calls until it ends."""

import asyncio
import json
import logging
import os
import pickle
import resource
import time
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from megarl.agents.programs import AgentInput, Result, agent_environment, load_program, play, read_last_line
from megarl.agents.screening import SECOND_MODEL, RequestFilter
from megarl.agents.server import EndpointServer
from megarl.agents.session import Session
from megarl.concurrency import wait_for
from megarl.config.agent import AgentConfig
from megarl.data.order import Prompt
from megarl.data.rows import Example
from megarl.errors import UserError
from megarl.images import with_image_parts
from megarl.outcomes import Cause, Failure, Owner
from megarl.processes.fork_server import ForkServer
from megarl.processes.output import Ended
from megarl.processes.stop_signals import STOP_SIGNALS
from megarl.rollout.attempt import Verdict
from megarl.rollout.episode import Episode
from megarl.rollout.runner import Runner, task_seed
from megarl.samples import Ending, Row
from megarl.vision.files import data_url
from megarl.vision.loading import ImageStore

logger = logging.getLogger(__name__)

_OUTPUT_LOGGED, _OUTPUT_SHOWN = 8000, 1500  # characters from the end of the agent's output
_MAX_WARNINGS = 20
_NO_SCORE = (
    "it gave no score of its own, and there is no reward.fn to grade its answer. "
    'A function can return a number, and a command can end its output with {"score": 1}'
)


class Agents:
    """The endpoint and fork server that a rank's agents share. Creating it checks that the agent loads."""

    def __init__(self, config: AgentConfig, max_context: int, images: ImageStore | None = None) -> None:
        assert config.key
        self.config, self.key = config, config.key
        self._warned: set[str] = set()
        # Each episode has a socket, and 1,024 is a common soft limit.
        _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
        self.server = EndpointServer(config.host, max_context, images)
        environment = agent_environment(os.environ, config.pass_env, self.server.host)
        self.fork_server = ForkServer(partial(load_program, config), environment)
        try:
            self.fork_server.wait_until_prepared(config.key)
        except BaseException:
            self.close()
            raise

    def warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned and len(self._warned) < _MAX_WARNINGS:
            self._warned.add(topic)
            logger.warning(message)

    def close(self) -> None:
        self.fork_server.close()
        wait_for(self.server.close())


@dataclass(frozen=True)
class AgentRunner(Runner):
    """The `Runner` for agents. `settings.max_turns` limits an agent's calls of the policy."""

    agents: Agents
    has_reward: bool

    async def _play(self, episode: Episode, prompt: Prompt, attempt: int, alone: bool) -> None:
        config, row = self.agents.config, await _row_for_agent(prompt.example)
        stdin = self._stdin(prompt.example, row)
        stdin_row = stdin if config.command and config.input == "row" and prompt.example.row else ""
        request_filter = RequestFilter(config.train_models, config.serve_models, stdin_row)
        session = Session(self.engine, self.chat, self.settings, prompt, attempt, request_filter)
        episode.record = session.history.first
        with self.engine.episode(episode.episode_id):
            ended, has_exited = await self._serve(session, prompt, row, stdin)
        self._record(episode, session, ended)
        if session.failure.done():
            raise session.failure.result()
        try:
            self._settle(episode, session, ended, has_exited)
        except Failure as failure:
            raise _with_output(failure, episode) from None

    def _stdin(self, example: Example, row: Row) -> str:
        if self.agents.config.input == "row":
            return json.dumps(row, default=str) if self.agents.config.command else ""
        name = example.id or "data.train"
        if not example.messages:
            raise UserError(f"agent.input=prompt needs a prompt in each row, and {name} has none")
        if any(message.images for message in example.messages):
            raise UserError(f"agent.input=prompt gives a command only text, and {name} has an image")
        return "\n\n".join(message.text for message in example.messages)

    async def _serve(self, session: Session, prompt: Prompt, row: Row, stdin: str) -> tuple[Ended, bool]:
        """Runs the agent. Returns how its process ended, and whether it exited by itself."""
        deadline = time.monotonic() + self.agents.config.timeout
        async with self.agents.server.serving(session, task_seed(prompt)) as endpoint:
            agent_input = AgentInput(row, endpoint, stdin)
            process = self.agents.fork_server.start(partial(play, agent_input), captures_output=True)
            has_ended = asyncio.wrap_future(process.ended)
            events: list[asyncio.Future[Any]] = [has_ended, session.failure, session.is_stuck]
            try:
                while not any(event.done() for event in events):
                    if (left := deadline + session.seconds_waited - time.monotonic()) <= 0:
                        break
                    await asyncio.wait(events, timeout=max(left, 0.1), return_when=asyncio.FIRST_COMPLETED)
                has_exited = process.ended.done()
            finally:
                ended = await process.end()
        await session.close()
        return ended, has_exited

    def _record(self, episode: Episode, session: Session, ended: Ended) -> None:
        episode.opening, episode.continuation = session.history.last_conversation()
        episode.tree, episode.tools = session.history.as_logged(), session.history.last_tools
        if output := ended.tail[-_OUTPUT_LOGGED:].strip():
            episode.notes["output"] = output
        episode.refusals = list(map(str, session.refusals))
        if session.refusals:
            episode.notes["refused"] = "\n".join(dict.fromkeys(episode.refusals))[:_OUTPUT_LOGGED]
        for refusal in session.refusals:
            warning = f"a request of the agent's was refused (see rollout/refusals): {refusal}"
            self.agents.warn_once(refusal.kind, warning)
        if names := ", ".join(sorted(session.overruled)):
            warning = f"the agent asks for its own {names}; the run's settings apply instead"
            self.agents.warn_once("overruled", warning)

    def _settle(self, episode: Episode, session: Session, ended: Ended, has_exited: bool) -> None:
        """Sets the episode's ending and result, or raises `Failure`."""
        if session.limit_reached is Ending.CONTEXT_LIMIT and not episode.turns:
            raise Failure(Cause.PROMPT_TOO_LONG)
        timeout = Failure(Cause.TIMED_OUT, f"it took over {self.agents.config.timeout:g} s (agent.timeout)")
        result = self._result(episode, ended) if has_exited else timeout
        # Some SDKs raise on a reply that is cut off, which is as much a limit as a refused request is.
        is_cut_off = bool(episode.turns) and not episode.turns[-1].reply.finished
        episode.ending = session.limit_reached or (Ending.TOKEN_LIMIT if is_cut_off else Ending.FINISHED)
        if isinstance(result, Failure):
            self._fail(episode, session, result)
        elif not episode.turns:
            why = f"; the last request was refused: {session.last_refusal}" if session.last_refusal else ""
            raise Failure(Cause.NO_TOKENS, f"it got no reply from the policy{why}")
        elif isinstance(result, Verdict):
            self._take_score(episode, result)
        else:
            self._take_answer(episode, result, session.history.last_opening)

    def _fail(self, episode: Episode, session: Session, failure: Failure) -> None:
        refusal, has_given_up = session.last_refusal, failure.cause in (Cause.RAISED, Cause.CRASHED)
        misuses = ("unsupported_parameter", SECOND_MODEL)
        if has_given_up and refusal and (refusal.code in misuses or refusal.status == 404):
            raise Failure(Cause.MISUSED, f"{failure}, after its request was refused: {refusal}")
        if has_given_up and session.has_unanswered_request:
            raise Failure(Cause.UNANSWERED, f"{failure}, before the policy had answered its last request")
        is_stuck_at_limit = failure.cause is Cause.TIMED_OUT and session.limit_reached
        if episode.ending is Ending.FINISHED or not (episode.turns and (has_given_up or is_stuck_at_limit)):
            raise failure
        at_limit = Failure(Cause.AT_A_LIMIT, f"it failed at a limit ({episode.ending})")
        episode.failure, episode.failure_owner = _with_output(at_limit, episode), Owner.POLICY
        self._conclude(episode, False, session.history.last_opening)

    def _result(self, episode: Episode, ended: Ended) -> Result | Failure:
        if ended.status != 0:
            failure = ended.as_failure()
            # A shell exits with 128 + N when signal N has killed its program.
            was_stopped = (ended.status or 0) - 128 in STOP_SIGNALS
            return Failure(Cause.KILLED, failure.detail) if was_stopped else failure
        if self.agents.config.fn:
            if not ended.returned:
                return Failure(Cause.CRASHED, "its process ended before the function returned")
            return pickle.loads(ended.returned)
        # A command that prints the model's answer must not let the model grade itself.
        last_line, replies = ended.last_line, [turn.reply.text for turn in episode.turns]
        if any(last_line in text or (self.has_reward and '"score"' in text) for text in replies):
            return None
        try:
            return read_last_line(last_line)
        except TypeError as error:
            return Failure(Cause.MISUSED, str(error))

    def _take_answer(self, episode: Episode, answer: str | None, opening: str) -> None:
        has_answer = answer is not None or not episode.cut_short
        if has_answer and not self.has_reward:
            raise Failure(Cause.UNSCORABLE, _NO_SCORE)
        self._conclude(episode, has_answer, opening)
        if episode.attempt and answer is not None:
            episode.attempt = replace(episode.attempt, response=answer)

    def _take_score(self, episode: Episode, verdict: Verdict) -> None:
        if self.has_reward:
            warning = f"{self.agents.key} gives its own score, so no reward function is called"
            self.agents.warn_once("scored", warning)
        if verdict.score is None or not abs(verdict.score) < 1e30:
            raise Failure(Cause.UNSCORABLE)
        episode.turns[-1].reward, episode.has_own_score = verdict.score, True
        episode.metrics |= verdict.metrics
        episode.notes |= verdict.notes


async def _row_for_agent(example: Example) -> Row:
    """The row, with its messages' images inline, as an OpenAI client and the endpoint take them."""
    row, images = example.row_with_messages, [i for message in example.messages for i in message.images]
    if not images:
        return row
    urls = await asyncio.to_thread(lambda: {image.path: data_url(image.read()) for image in images})
    parts = {path: {"type": "image_url", "image_url": {"url": url}} for path, url in urls.items()}
    return row | {"messages": with_image_parts(row["messages"], parts)}


def _with_output(failure: Failure, episode: Episode) -> Failure:
    """Appends the agent's output to the failure, for the log. The episode's notes keep the two apart."""
    if not failure.detail:
        return failure
    episode.notes["failure"], output = failure.detail, episode.notes.get("output", "")[-_OUTPUT_SHOWN:]
    return Failure(failure.cause, f"{failure}. Its output ends:\n{output}") if output else failure
