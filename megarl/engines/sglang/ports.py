"""Keeps a port for a server that binds it only once it has started, which may take minutes."""

import socket
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def reserve_port() -> Iterator[int]:
    """Linux gives this port to nobody who asks for a free one, nor to an outgoing connection.

    A server that names it and sets SO_REUSEADDR, as SGLang and torch's store do, may still listen on it.
    """
    with socket.socket() as held:
        held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        held.bind(("", 0))  # torch's store needs it free on every address; this socket never listens
        yield held.getsockname()[1]
