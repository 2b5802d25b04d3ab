"""Keeps a port for a server that binds it only once it has started, which may take minutes."""

import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from megarl.distributed.groups import HostGroup
from megarl.errors import RunError

_ATTEMPTS = 1000


@contextmanager
def reserve_port(number: int = 0) -> Iterator[int]:
    """Linux gives this port to nobody who asks for a free one, nor to an outgoing connection.

    A server that names it and sets SO_REUSEADDR, as SGLang and torch's store do, may still listen on it.
    Without a `number`, the kernel chooses.
    """
    with socket.socket() as held:
        held.bind(("", number))  # torch's store needs it free on every address; this socket never listens
        # Only now, or binding would succeed on a port that another job has reserved.
        held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        yield held.getsockname()[1]


def reserve_ports(count: int, replica: HostGroup, holds: bool, held: ExitStack) -> int:
    """Returns the first of so many consecutive ports. All ranks of a replica call this together.

    Its leader chooses them, and each rank that `holds` reserves them on its own node until `held` closes.
    """
    for _ in range(_ATTEMPTS):
        with ExitStack() as attempt:
            is_leader, problem = replica.rank == 0, None
            first = replica.broadcast(attempt.enter_context(reserve_port()) if is_leader else None)
            try:
                for number in range(first + is_leader, first + count) if holds else ():
                    attempt.enter_context(reserve_port(number))
            except (OSError, OverflowError) as error:
                problem = str(error)
            if not replica.first(problem):
                held.enter_context(attempt.pop_all())
                return first
    raise RunError(f"a replica's nodes have no {count} consecutive free ports, which attention DP needs")
