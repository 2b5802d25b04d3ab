"""Watching the processes of a job that a test has started."""

import ipaddress
import os
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from tests.support.running import ROOT


def descendants(marker):
    """Processes that inherited `marker` from one that this test started."""
    found = []
    for process in psutil.process_iter(["environ", "status"]):
        if (process.info["environ"] or {}).get("MEGARL_TEST_JOB") == marker and process.info[
            "status"
        ] != "zombie":
            found.append(process)
    return found


def wait_for(condition, seconds):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.2)
    return condition()


class Job:
    def __init__(self, process, folder):
        self.process, self.folder = process, folder

    @property
    def output(self):
        return (self.folder / "output").read_text()

    @property
    def steps(self):
        metrics = self.folder / "run/metrics.jsonl"
        return metrics.read_text().count("\n") if metrics.exists() else 0

    def until(self, condition, seconds=400):
        wait_for(lambda: condition() or self.process.poll() is not None, seconds)
        assert condition(), self.output

    def worker(self, rank):
        (found,) = (
            p for p in psutil.Process(self.process.pid).children() if p.environ().get("RANK") == str(rank)
        )
        return found

    def ends(self, status, seconds=400):
        assert self.process.wait(seconds) == status, self.output
        assert wait_for(lambda: not descendants(str(self.folder)), 15)


@contextmanager
def started(command, folder):
    environment = os.environ | {"MEGARL_TEST_JOB": str(folder)}
    with (folder / "output").open("w") as output:
        process = subprocess.Popen(
            list(map(str, command)), cwd=ROOT, env=environment, stdout=output, stderr=output
        )
    try:
        yield Job(process, folder)
    finally:
        for survivor in descendants(str(folder)):
            survivor.kill()
        process.wait()


def shared_memory():
    return set(Path("/dev/shm").iterdir())


def left_in_shared_memory(before):
    """What is new and stays. That of a test on another worker goes when that test ends."""
    new = shared_memory() - before
    wait_for(lambda: not new & shared_memory(), 240)
    return new & shared_memory()


def listening(launcher):
    """Each address with the end of its process's command line."""
    found = set()
    for process in (launcher, *launcher.children(recursive=True)):
        with suppress(psutil.Error):
            sockets = [each for each in process.net_connections() if not each.raddr]
            found |= {
                (*each.laddr, " ".join(process.cmdline())[:80]) for each in sockets if each.status != "CLOSE"
            }
    return found


def assert_on_loopback(sockets):
    """`sockets` come from `listening`."""
    addresses = {each: ipaddress.ip_address(each[0].removeprefix("::ffff:")) for each in sockets}
    assert (
        len(sockets) >= 3 and [each for each, address in addresses.items() if not address.is_loopback] == []
    )
