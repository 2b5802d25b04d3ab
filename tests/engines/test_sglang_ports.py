"""A server binds its ports long after they are chosen, and other jobs on the node choose theirs meanwhile."""

import socket
from contextlib import ExitStack

import pytest

from megarl.config.engine import EngineConfig
from megarl.engines.sglang.engine import SGLangEngine
from megarl.engines.sglang.ports import reserve_port, reserve_ports
from megarl.engines.sglang.server import Server
from megarl.models.pretrained import Pretrained


def is_free(port, host="127.0.0.1"):
    with socket.socket() as rival:
        try:
            rival.bind((host, port))
        except OSError:
            return False
    return True


@pytest.fixture
def slow_starter(models, replicas, tmp_path, monkeypatch):
    """An engine whose servers never get as far as binding, and the ports that each was given."""
    given = []

    def start(self, python, arguments, environment, is_one_node):
        options = dict(argument.partition("=")[::2] for argument in arguments)
        given.append([int(options["--port"]), int(options["--nccl-port"])])

    monkeypatch.setattr(Server, "start", start)
    monkeypatch.setattr(Server, "wait_until_healthy", lambda self: None)
    monkeypatch.setattr(Server, "attempt", lambda self, *request: None)
    source = Pretrained(str(models["llama"]))
    engine = SGLangEngine(source, "float32", EngineConfig(max_context=256), tmp_path, replicas)
    yield engine, given
    engine.close()


def test_a_servers_ports_are_taken_from_their_choice_until_it_is_closed(slow_starter):
    engine, given = slow_starter
    engine.start()
    engine.start()  # as when another replica is restarted
    (ports,) = given
    assert not any(is_free(port, host) for port in ports for host in ("127.0.0.1", "127.0.0.2"))
    engine.close()
    assert all(map(is_free, ports))


def test_a_restart_holds_the_new_servers_ports_and_no_others(slow_starter):
    engine, given = slow_starter
    engine.start()
    engine.server.lost = "it crashed"
    engine.start()
    old, new = given
    assert {port for port in old + new if not is_free(port)} == set(new)


def test_no_port_is_reserved_twice():
    """Drawn at random from the kernel's range, 600 ports would hold several pairs."""
    with ExitStack() as held:
        assert len({held.enter_context(reserve_port()) for _ in range(600)}) == 600


def test_a_reserved_port_takes_no_connection_until_a_server_listens_on_it():
    with reserve_port() as port:
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(("127.0.0.1", port))
        with (
            socket.create_server(("127.0.0.1", port)),
            socket.create_connection(("127.0.0.1", port)) as client,
        ):
            assert client.getpeername()[1] == port


def test_runs_of_ports_are_taken_whole_and_never_overlap(replicas):
    with ExitStack() as held:
        firsts = [reserve_ports(14, replicas.own, True, held) for _ in range(60)]
        ports = {first + number for first in firsts for number in range(14)}
        assert len(ports) == 60 * 14 and not any(map(is_free, ports))


def test_a_run_that_is_taken_on_another_node_is_given_up_for_the_next(replicas, monkeypatch):
    offered, answers = [], iter(["in use there"])
    monkeypatch.setattr(replicas.own, "broadcast", lambda port: offered.append(port) or port)
    monkeypatch.setattr(replicas.own, "first", lambda problem: problem or next(answers, None))
    with ExitStack() as held:
        first = reserve_ports(14, replicas.own, True, held)
        assert len(offered) > 1 and first == offered[-1] and not is_free(first + 13)
