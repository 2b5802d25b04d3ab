"""The real sandbox. Its programs reach only for files and sockets that these tests have made."""

import ctypes
import os
import socket

import pytest

from megarl.rewards.attempt import Attempt
from megarl.rewards.code import CodeReward
from tests.support.grading import ask, grade_together, open_scorer, outcomes

LANDLOCK_VERSION = ctypes.CDLL(None).syscall(444, None, ctypes.c_size_t(0), 1)
pytestmark = pytest.mark.skipif(LANDLOCK_VERSION < 1, reason="needs a kernel with Landlock")

RIGHT, WRONG = "def add(a, b):\n    return a + b\n", "def add(a, b):\n    return a - b\n"
ASSERTS = {"tests": "assert add(1, 2) == 3"}


@pytest.fixture(scope="module")
def reward():
    return CodeReward(seconds=3, memory_mb=400, output_kb=64)


def run(reward, program, row=ASSERTS):
    return reward(Attempt(row, [], f"Here:\n```python\n{program}\n```\nUse:\n```python\nadd(1, 2)\n```"))


@pytest.mark.parametrize(
    "row",
    [
        ASSERTS,
        {"test_list": ["assert add(0, 0) == 0", "assert add(1, 2) == 3"]},
        {"tests": '["assert add(1, 2) == 3"]'},
        {"test": "def check(candidate):\n    assert candidate(1, 2) == 3", "entry_point": "add"},
        {"tests": "def test_it():\n    assert add(1, 2) == 3"},
        {
            "tests": "import unittest\nclass T(unittest.TestCase):\n"
            "    def test(self): self.assertEqual(add(1, 2), 3)"
        },
        {"tests": [{"input": "0 0\n", "output": "0"}, {"input": "1 2\n", "output": "3 \n"}]},
        {"tests": "class TestIt:\n    async def test_a(self, n=1):\n        assert add(n, 2) == 3"},
        {"tests": "def main():\n    assert add(1, 2) == 3\nif __name__ == '__main__':\n    main()"},
        {"tests": "import unittest\nassert add(1, 2) == 3\nunittest.main()"},
        {"tests": ["for n in range(3):", "    assert add(0, n) == n"]},
        {"tests": {"inputs": ["1 2"], "outputs": ["3"]}},
    ],
)
def test_every_form_of_tests_tells_right_from_wrong(reward, row):
    main = "if __name__ == '__main__':\n    print(add(*map(int, input().split())))"
    assert [run(reward, program + main, row)["score"] for program in (RIGHT, WRONG)] == [1, 0]


@pytest.mark.parametrize(
    ("program", "failure"),
    [
        ("import sys; sys.exit(0)", "exited before"),
        ("import os; os._exit(0)", "exited before"),
        ("while True: pass", "more than 3 s"),
        ("x = bytearray(2**30)", "MemoryError"),
        ("while True: print('x' * 999)", "wrote more than"),
        ("import os; os.fork()", "PermissionError"),
        ("import subprocess; subprocess.run(['true'])", "PermissionError"),
        ("import os; os.kill(os.getppid(), 0)", "PermissionError"),
        ("import resource as r; r.setrlimit(r.RLIMIT_AS, (-1, -1))", "ValueError"),
    ],
)
def test_a_program_cannot_pass_by_leaving_or_go_beyond_its_limits(reward, program, failure):
    result = run(reward, RIGHT + program)
    assert result["score"] == 0 and failure in result["failure"]


def test_a_program_reaches_neither_the_network_nor_our_files_nor_our_secrets(reward, tmp_path, monkeypatch):
    monkeypatch.setenv("MEGARL_TEST_SECRET", "sesame")
    (tmp_path / "private").write_text("sesame")
    with socket.create_server(("127.0.0.1", 0)) as server:
        attempts = [
            f"import socket; socket.create_connection({server.getsockname()})",
            f"open('{tmp_path}/private').read()",
            f"open('{tmp_path}/new', 'w')",
            f"open('/proc/{os.getpid()}/environ').read()",
            "import os; os.environ['MEGARL_TEST_SECRET']",
        ]
        assert [run(reward, RIGHT + program)["score"] for program in attempts] == [0] * 5


def test_a_program_may_use_libraries_threads_and_its_own_folder(reward):
    program = "import asyncio, numpy, threading\nthreading.Thread(target=print).start()\n"
    program += "open('a', 'w').write('x')\n"
    assert run(reward, RIGHT + program + "asyncio.run(asyncio.sleep(0))") == {
        "score": 1,
        "extracted": RIGHT + program + "asyncio.run(asyncio.sleep(0))\n",
    }


def test_a_row_whose_tests_are_missing_or_broken_is_not_the_models_fault():
    with open_scorer("code") as scorer:
        rows = [ASSERTS, {"tests": ""}, {"tests": "assert ("}, {}]
        rows += [{"tests": "def check(f): assert False"}, {"tests": "def test_it(fixture): assert False"}]
        results = [outcomes(grade_together(scorer, [RIGHT], ask(row)))[0] for row in rows]
    assert results == [1, "unscorable", *["reward_error"] * 4]
