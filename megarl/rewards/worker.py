"""A process that grades one attempt at a time, and the handle by which it is driven and killed."""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import traceback
from multiprocessing.connection import Connection, Pipe
from typing import Any

from megarl.errors import UserError
from megarl.rewards.config import RewardConfig
from megarl.rewards.signatures import Attempt, Grade, Rewards

_IMPORT_SECONDS = 300
_PR_SET_PDEATHSIG = 1


class GradingFailed(Exception):
    def __init__(self, detail: str, timed_out: bool = False) -> None:
        super().__init__(detail)
        self.timed_out = timed_out


class GradingProcess:
    """It ends with the thread that made it, at the latest."""

    def __init__(self) -> None:
        self._connection, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-c", f"from {__name__} import serve; serve({theirs.fileno()})"],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                start_new_session=True,  # so that whatever the reward starts can be killed with it
            )

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def load(self, config: RewardConfig, max_new_tokens: int) -> bool:
        """Imports the rewards, and says whether any is asynchronous."""
        return bool(self._ask((config, max_new_tokens), _IMPORT_SECONDS))

    def grade(self, attempt: Attempt, seconds: float) -> Grade:
        grade: Grade = self._ask(attempt, seconds)
        return grade

    def kill(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()

    def _ask(self, question: Any, seconds: float) -> Any:
        try:
            self._connection.send(question)
            if not self._connection.poll(seconds):
                self.kill()
                raise GradingFailed(
                    f"it gave no answer within {seconds:g} s (reward.timeout)", timed_out=True
                )
            answer = self._connection.recv()
        except (EOFError, OSError):
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(1)
            self.kill()
            raise GradingFailed(f"its process ended with status {self._process.returncode}") from None
        if isinstance(answer, Exception):
            raise answer
        return answer


def serve(descriptor: int) -> None:
    # A reward that loops inside C code would never notice that the connection has closed.
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    os.set_inheritable(descriptor, False)
    with contextlib.suppress(EOFError, ConnectionError), Connection(descriptor) as connection:
        try:
            rewards = Rewards(*connection.recv())
        except UserError as error:
            connection.send(error)
            return
        connection.send(rewards.any_async)
        while True:
            connection.send(_grade(rewards, connection.recv()))


def _grade(rewards: Rewards, attempt: Attempt) -> Grade | GradingFailed:
    try:
        return rewards.grade(attempt)
    except BaseException:  # `sys.exit` in a reward is a failure like any other
        return GradingFailed(traceback.format_exc().rstrip())
    finally:
        sys.stdout.flush()
