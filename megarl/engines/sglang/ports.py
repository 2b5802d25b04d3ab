"""Reserves ports for a server, which binds them only after a start-up that may take minutes."""

import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from megarl.distributed.groups import HostGroup
from megarl.errors import RunError

# With attention DP, SGLang also uses the 13 ports above its rendezvous port.
ATTENTION_DP_PORTS = 14
_ATTEMPTS = 1000


@contextmanager
def reserve_port(number: int = 0) -> Iterator[int]:
    """Binds port `number`, or any free port, so that Linux assigns it to no other socket or connection.

    A server that names it and sets SO_REUSEADDR, as SGLang and torch's store do, can still listen on it.
    """
    with socket.socket() as sock:
        sock.bind(("", number))  # torch's store needs it free on every address; this socket never listens
        # Set this after `bind`, or binding would succeed on a port that another job has reserved.
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        yield sock.getsockname()[1]


def reserve_ports(count: int, replica: HostGroup, reserves: bool, stack: ExitStack) -> int:
    """Reserves `count` consecutive ports, and returns the first. All ranks of a replica call this.

    The leader chooses the ports. Each rank with `reserves` holds them on its own node until `stack` closes.
    """
    for _ in range(_ATTEMPTS):
        with ExitStack() as attempt:
            is_leader, problem = replica.rank == 0, None
            first = replica.broadcast(attempt.enter_context(reserve_port()) if is_leader else None)
            try:
                for number in range(first + is_leader, first + count) if reserves else ():
                    attempt.enter_context(reserve_port(number))
            except (OSError, OverflowError) as error:
                problem = str(error)
            if not replica.first(problem):
                stack.enter_context(attempt.pop_all())
                return first
    raise RunError(f"a replica's nodes have no {count} consecutive free ports, which attention DP needs")
