"""Keeps a port for a server that binds it only once it has started, which may take minutes."""

import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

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


@contextmanager
def reserve_ports(count: int) -> Iterator[int]:
    """The first of so many consecutive ports."""
    for _ in range(_ATTEMPTS):
        with ExitStack() as held:
            first = held.enter_context(reserve_port())
            try:
                for number in range(first + 1, first + count):
                    held.enter_context(reserve_port(number))
            except (OSError, OverflowError):
                continue
            yield first
            return
    raise RunError(f"this node has no {count} consecutive free ports, which rollout.attention_dp needs")
