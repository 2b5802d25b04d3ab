"""Agents as functions. A row's `does` picks the behaviour of `misbehaving`."""

import http.client
import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

import numpy.random

import megarl


def ask(endpoint, messages, **options):
    connection = http.client.HTTPConnection(urlsplit(endpoint.base_url).netloc)
    headers = {"Authorization": f"Bearer {endpoint.api_key}"}
    connection.request("POST", "/v1/chat/completions", json.dumps({"messages": messages, **options}), headers)
    return json.load(connection.getresponse())["choices"][0]["message"]


def returning(row, endpoint):
    ask(endpoint, row["messages"])
    return row["result"]


def drawing(row, endpoint):
    ask(endpoint, row["messages"])
    return numpy.random.rand()


def calling(row, endpoint):
    tools = [{"type": "function", "function": {"name": "look"}}]
    ask(endpoint, row["messages"], tools=tools, tool_choice="required")
    sys.exit(0)


class Counting:
    def __init__(self, start):
        self.count = start

    async def __call__(self, row, endpoint):
        ask(endpoint, row["messages"])
        self.count += 1
        return {"score": self.count, "seed": endpoint.seed}


def signalled(row, endpoint):
    """The first time, a signal reaches it or the process that forked it. It makes the best of that."""
    ask(endpoint, row["messages"])
    if Path(row["marker"]).exists():
        return 1
    Path(row["marker"]).touch()
    with suppress(BaseException):
        os.kill(os.getppid() if row["target"] == "parent" else os.getpid(), row["signal"])
        time.sleep(60)
    return 0


def with_a_grader(row, endpoint):
    ask(endpoint, row["messages"], model="policy")
    with suppress(KeyError if row["catches"] else ()):
        ask(endpoint, [{"role": "user", "content": "Grade that."}], **row["request"])
        return 1
    return 0


def impatient(row, endpoint):
    ask(endpoint, row["messages"])
    socket.setdefaulttimeout(0.1)
    ask(endpoint, [{"role": "user", "content": "And now?"}])


def misbehaving(row, endpoint):
    if row["does"] != "nothing":
        ask(endpoint, row["messages"])
    print("so far so good")
    if "pids" in row:  # a child, and a daemon that has left its process group
        child = subprocess.Popen(["sleep", "600"])
        daemon = subprocess.check_output("setsid sleep 600 >/dev/null 2>&1 & echo $!", shell=True, text=True)
        Path(row["pids"]).write_text(f"{os.getpid()} {child.pid} {daemon}")
    match row["does"]:
        case "raise":
            raise ValueError("its own fault")
        case "exit":
            sys.exit(3)
        case "crash":
            os.kill(os.getpid(), signal.SIGKILL)
        case "give up":
            raise megarl.Unscorable("the service is down")
        case "answer wrongly":
            return -1
        case "say too much":
            return "x" * 50_000_000
        case "hang":
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            time.sleep(600)
        case "flood":
            sys.stdout.write("x" * 50_000_000)
        case "retry":
            while True:
                with suppress(KeyError):
                    ask(endpoint, row["messages"])
        case "go on":
            while True:
                ask(endpoint, row["messages"])
    return 1
