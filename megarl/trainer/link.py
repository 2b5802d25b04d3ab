"""The messages between the trainers and the ranks that only generate. They take turns to speak."""

from typing import Any

from megarl.distributed.ranks import Job
from megarl.trainer.stopping import StopRequests


class Link:
    """All ranks of a side call its methods together. The side's first rank speaks for it."""

    def __init__(self, job: Job, generating: int, stop: StopRequests) -> None:
        self._job, self._first_generating, self.stop = job, job.size - generating, stop
        self.is_used = False

    def __enter__(self) -> "Link":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        """The trainers dismiss the others. After a failure, the watchdog or torchrun ends those."""
        if error is None:
            self.from_trainers(None)

    def from_trainers(self, message: object = None) -> Any:
        """Returns the trainers' message on both sides."""
        return self._job.broadcast(message)

    def from_generators(self, message: object = None) -> Any:
        return self._job.broadcast(message, self._first_generating)
