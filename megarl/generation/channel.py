"""The control channel between the trainers and the ranks that only generate."""

from typing import Any

from megarl.distributed.ranks import Job


class ControlChannel:
    """Broadcasts small messages between the two sides of a job, which take turns to send.

    All ranks of a side call its methods together, and the side's first rank is the sender.
    """

    def __init__(self, job: Job, generating_ranks: int) -> None:
        self._job, self._first_generating = job, job.size - generating_ranks
        self.is_used = False

    def __enter__(self) -> "ControlChannel":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        """The trainers dismiss the other side. After a failure, the watchdog or torchrun ends it."""
        if error is None:
            self.from_trainers(None)

    def from_trainers(self, message: object = None) -> Any:
        """Returns the trainers' message on both sides."""
        return self._job.broadcast(message)

    def from_generators(self, message: object = None) -> Any:
        """Returns the generating ranks' message on both sides."""
        return self._job.broadcast(message, self._first_generating)
