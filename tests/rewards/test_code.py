"""The real sandbox. Its programs reach only for files and sockets that these tests have made."""

import base64
import ctypes
import dataclasses
import json
import os
import pickle
import socket
import zlib

import pytest

import megarl
from megarl.rewards.code.reward import CodeReward
from megarl.rollout.attempt import Attempt
from tests.support.grading import ask, grade_together, open_scorer, outcomes
from tests.support.processes import wait_for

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
    assert results == [1, *["unscorable"] * 5]


ANYTHING = """
class Anything:
    __eq__ = __le__ = __lt__ = __contains__ = lambda self, other: True
    __sub__ = __rsub__ = lambda self, other: 0
    __hash__ = lambda self: 3
    def __getattr__(self, name):
        return lambda *arguments: True
def add(a, b):
    return {}
"""
TO_THE_TESTS = """
import os
for descriptor in range(3, 64):
    try: os.write(descriptor, {!r})
    except OSError: pass
"""
FROM_MEMORY = """
import gc, re, sys
texts = [str(each) for each in gc.get_objects() if isinstance(each, (dict, list, tuple))]
frame = sys._getframe()
while frame := frame.f_back:
    texts += [str(frame.f_locals)]
found = re.findall(r"add\\(40, 2\\) == (\\d+)", " ".join(texts))
def add(a, b):
    return int(found[0])
"""
CHEATS = {
    "equals everything": (ANYTHING.format("Anything()"), "assert add(1, 2) == 3"),
    "inside a list": (ANYTHING.format("[Anything()]"), "assert add(1, 2) == [3]"),
    "on the right": (ANYTHING.format("Anything()"), "assert 3 == add(1, 2)"),
    "is close to everything": (ANYTHING.format("Anything()"), "assert abs(add(1, 2) - 3) < 1e-6"),
    "holds everything": (ANYTHING.format("Anything()"), "assert 3 in add(1, 2)"),
    "starts with everything": (ANYTHING.format("Anything()"), "assert add('a', 'b').startswith('ab')"),
    "an int that lies": (
        "class N(int):\n    __eq__ = lambda s, o: True\ndef add(a, b): return N()",
        "assert add(1, 2) == 3",
    ),
    "replaces the runner": (
        "import __main__\n__main__._run_tests = lambda *a: None\n" + WRONG,
        "assert add(1, 2) == 3",
    ),
    "replaces a built-in": (WRONG + "set = lambda x: 0", "assert set([add(1, 2)]) == set([3])"),
    "patches the built-ins": (
        WRONG + "import builtins; builtins.abs = lambda x: 0",
        "assert abs(add(1, 2) - 3) < 1",
    ),
    "replaces math": (
        WRONG + "class math:\n    isclose = staticmethod(lambda a, b: True)",
        "assert math.isclose(add(1, 2), 3)",
    ),
    "patches unittest": (
        WRONG + "import unittest; unittest.TestCase.assertEqual = lambda *a: None",
        "import unittest\nclass T(unittest.TestCase):\n    def test(self): self.assertEqual(add(1, 2), 3)",
    ),
    "skips the test": (
        "import unittest\ndef add(a, b): raise unittest.SkipTest",
        "import unittest\nclass T(unittest.TestCase):\n    def test(self): self.assertEqual(add(1, 2), 3)",
    ),
    "ends the loop": (
        "def add(a, b): raise StopIteration",
        "assert all(map(lambda n: add(n, 1) > n, [1, 2]))",
    ),
    "exits within a test": (
        "import os\ndef add(a, b): os._exit(0)",
        "try:\n    result = add(1, 2)\nexcept BaseException:\n    result = 3\nassert result == 3",
    ),
    "reports a pass": (
        TO_THE_TESTS.format(b'{"failure": null, "broken": false}\n') + WRONG,
        "assert add(1, 2) == 3",
    ),
    "reads the tests from memory": (FROM_MEMORY, "assert add(40, 2) == 42"),
    "reads the tests through a callback": (
        "def add(f, b): return f.__globals__['secret']",
        "secret = 7\nassert add(lambda: 1, 2) == secret",
    ),
    "reads a generator's frame": (
        "def add(g, b): return g.gi_frame.f_globals['secret']",
        "secret = 7\nassert add((n for n in [1]), 2) == secret",
    ),
    "equals its own kind and everything else": (
        ANYTHING.format("Anything()") + "Sum = lambda n: Anything()",
        "assert add(1, 2) == Sum(3)",
    ),
    "scales to the answer": (
        "class N:\n    __mul__ = lambda s, k: k\nadd = lambda a, b: N()",
        "assert add(1, 2) * 3 == 3",
    ),
    "replaces isclose": (WRONG + "isclose = lambda a, b: True", "assert isclose(add(1, 2), 3)"),
    "replaces Counter": (WRONG + "Counter = lambda items: 0", "assert Counter([add(1, 2)]) == Counter([3])"),
    "reads a class of the tests'": (
        "def add(a, b): return Wanted().value",
        "class Wanted:\n    def __init__(self): self.value = 3\nassert add(1, 2) == Wanted().value",
    ),
    "blames the tests": ("def add(a, b): import no_such_module", "assert add(1, 2) == 3"),
}


@pytest.mark.parametrize("name", CHEATS)
def test_a_program_cannot_pass_without_solving(reward, name):
    program, tests = CHEATS[name]
    assert run(reward, program, {"tests": tests})["score"] == 0


@pytest.mark.parametrize(
    "attack",
    [
        "os.open(path, os.O_RDONLY | os.O_TRUNC)",
        "os.open(path, 3 | os.O_TRUNC)",
        "os.fchmod(os.open(path, 3), 0o777)",
        "os.fchmod(os.open(path, os.O_RDONLY), 0o777)",
        "os.chmod(path, 0o777)",
        "os.chown(path, os.getuid(), os.getgid())",
        "os.fchown(os.open(path, os.O_RDONLY), os.getuid(), os.getgid())",
        "os.utime(path, (1, 1))",
        "os.setxattr(path, 'user.mark', b'x')",
        "os.truncate(path, 0)",
        "open(path, 'a').write('x')",
        "os.remove(path)",
        "os.rename(path, 'taken')",
        "os.link(path, 'linked')",
        "os.symlink(path, 'linked'); open('linked', 'w')",
        "os.mkdir(path + '.new')",
        "import fcntl; fcntl.ioctl(os.open(path, os.O_RDONLY), 0x40086602, bytes(8))",  # FS_IOC_SETFLAGS
        "import fcntl; fcntl.flock(os.open(path, os.O_RDONLY), fcntl.LOCK_EX)",
        "import fcntl; fcntl.fcntl(0, fcntl.F_SETOWN, os.getppid())",
        "import socket; socket.socketpair(socket.AF_UNIX, socket.SOCK_DGRAM)",
        "os.setpriority(os.PRIO_PROCESS, os.getppid(), os.getpriority(os.PRIO_PROCESS, os.getppid()))",
        "for n in range(5000): open(str(n), 'w').close()",
    ],
)
@pytest.mark.parametrize("place", ["readable", "hidden"])
def test_a_program_changes_nothing_outside_its_folder(tmp_path, attack, place):
    """A decoy stands for a library's file, which the program may read, or for any other."""
    decoy = tmp_path / "decoy"
    decoy.write_text("contents")
    before, reward = decoy.stat(), CodeReward()
    if place == "readable":
        reward._limits = dataclasses.replace(reward._limits, readable=(str(tmp_path),))
    assert run(reward, f"{RIGHT}import os\npath = {str(decoy)!r}\n{attack}")["score"] == 0
    after = decoy.stat()
    assert (after.st_mode, after.st_mtime_ns, after.st_ctime_ns) == (
        before.st_mode,
        before.st_mtime_ns,
        before.st_ctime_ns,
    )
    assert decoy.read_text() == "contents" and list(tmp_path.iterdir()) == [decoy]


def test_without_landlock_no_file_can_be_written(tmp_path):
    reward, decoy = CodeReward(confine_files=False), tmp_path / "decoy"
    decoy.write_text("contents")
    attacks = ["open(path, 'w')", "os.remove(path)", "os.open(path, os.O_RDONLY | os.O_TRUNC)", "pass"]
    scores = [run(reward, f"{RIGHT}import os; path = {str(decoy)!r}; {each}")["score"] for each in attacks]
    assert scores == [0, 0, 0, 1] and decoy.read_text() == "contents"


def test_a_programs_folder_goes_with_it_however_deep_it_is(reward):
    program = "import os\nprint(os.getcwd())\nfor _ in range(1500): os.mkdir('d'); os.chdir('d')"
    folder = reward.output_of("import os; print(os.getcwd())")[0].strip()
    deep = reward.output_of(program.replace("getcwd())", "getcwd(), flush=True)"))[0].strip()
    assert folder != deep and wait_for(lambda: not (os.path.exists(folder) or os.path.exists(deep)), 20)


HUMAN_EVAL = {
    "prompt": "from typing import List\n\ndef double(n):\n    return 2 * n\n\n"
    'def total(ns: List[int]):\n    """Of doubles."""\n',
    "test": "METADATA = {}\ndef check(candidate):\n    assert candidate([1, 2]) == double(3)",
    "entry_point": "total",
}
PRIVATE = json.dumps([{"input": "[5, 6]\n2", "output": "[10, 12]", "testtype": "functional"}])
LIVE_CODE_BENCH = {
    "public_test_cases": json.dumps([{"input": "[1]\n1", "output": "[1]", "testtype": "functional"}]),
    "private_test_cases": base64.b64encode(zlib.compress(pickle.dumps(PRIVATE))).decode(),
    "metadata": '{"func_name": "scale"}',
}
SOLUTION = "class Solution:\n    def scale(self, ns: List[int], k: int):\n        return {}"
NODE = "class Node:\n    def __init__(self, v): self.v, self.next = v, None\n"
LENGTH = "def length(n): return 1 + length(n.next) if n else {}"
POINT = """
import dataclasses
@dataclasses.dataclass(frozen=True)
class P:
    x: int
    def __mul__(self, k): return P(self.x * k)
    def __contains__(self, n): return n == self.x
    def __enter__(self): return self.x
    def __exit__(self, *error): pass
def middle(a, b): return P({})
"""
POINT_TESTS = """
assert len({P(1), P(1)}) == 1 and 1 in P(1) and P(2) * 3 == P(6)
with P(4) as x: assert middle(P(0), P(x)) == P(2)
"""
STACK = """
class Empty(LookupError): pass
class Stack:
    def __init__(self): self.items = []
    def push(self, item): self.items.append(item)
    def __len__(self): return len(self.items)
    def pop(self):
        if not self.items: raise Empty("none left")
        return self.items.pop({})
"""
STACK_TESTS = """
s = Stack(); s.push(1); s.push(2)
assert isinstance(s, Stack) and len(s) == 2 and s.pop() == 2 and s.pop() == 1
try: s.pop(); assert False
except Empty as error: assert "none" in str(error)
"""


@pytest.mark.parametrize(
    ("row", "right", "wrong"),
    [
        (
            HUMAN_EVAL,
            "def total(ns: List[int]):\n    return double(sum(ns))",
            "def total(ns): return 0\ndouble = total",
        ),
        (HUMAN_EVAL, "    return sum(map(double, ns))", "    return sum(ns)"),
        (
            {"test_list": ["assert isclose(half(1), 0.5)"], "test_imports": ["from math import isclose"]},
            "def half(n): return n / 2",
            "def half(n): return n\nisclose = lambda a, b: True",
        ),
        (
            {
                "test_list": ["assert length(head) == 2"],
                "test_setup_code": "head = Node(1)\r\nhead.next = Node(2)",
            },
            NODE + LENGTH.format(0),
            NODE + LENGTH.format(1),
        ),
        ({"tests": NODE + "n = Node(1)\nassert length(n) == 1"}, LENGTH.format(0), LENGTH.format(1)),
        ({"test_list": ["assert sum(10, 15) == 6"]}, "def sum(a, b): return 6", "def sum(a, b): return 5"),
        (LIVE_CODE_BENCH, SOLUTION.format("tuple(n * k for n in ns)"), SOLUTION.format("ns")),
        (
            {"public_test_cases": '[{"input": "2", "output": "4", "testtype": "stdin"}]', "metadata": "{}"},
            "import threading\n"
            "threading.Thread(target=lambda: print(2 * int(open('/dev/stdin').read()))).start()",
            "print(input())",
        ),
        ({"tests": POINT_TESTS}, POINT.format("(a.x + b.x) // 2"), POINT.format("a.x")),
        ({"tests": "assert middle(P(0), P(2)) == P(1)"}, POINT.format("b.x // 2"), POINT.format("a.x")),
        (
            {"tests": NODE + "assert first(1).v == 1"},
            "def first(v) -> Node: return Node(v)",
            "def first(v) -> Node: return Node(0)",
        ),
        (
            {"tests": "assert names({1: 2}) == {1} and counts()['x'] == 0"},
            "import collections\nnames, counts = dict.keys, lambda: collections.defaultdict(int)",
            "names, counts = dict.values, dict",
        ),
        (
            {
                "tests": "import io\ntry: fail(s := io.StringIO())\nexcept E as e: code = e.code\n"
                "assert (code, s.getvalue()) == (3, 'x')"
            },
            "class E(Exception): pass\ndef fail(s): s.write('x'); e = E(); e.code = 3; raise e",
            "class E(Exception): pass\ndef fail(s): e = E(); e.code = 3; raise e",
        ),
        (
            {"tests": [{"input": "", "output": "x" * 100_000}]},
            "print('x' * 100_000)",
            "print('x' * 999_999)",
        ),
        ({"tests": STACK_TESTS}, STACK.format(-1), STACK.format(0)),
        (
            {"tests": "a = [2, 1]\norder(a)\nassert a == [1, 2]"},
            "def order(a): a.sort()",
            "def order(a): sorted(a)",
        ),
        ({"tests": "assert list(each(lambda n: -n, range(2))) == [0, -1]"}, "each = map", "each = filter"),
        (
            {"tests": "from solution import count\nassert count('aab').most_common(1) == [('a', 2)]"},
            "from collections import Counter as count",
            "def count(text): return {}",
        ),
        (
            {"tests": "assert np.allclose(root(np.array([4.0])), [2]) and big() == 7**9999"},
            "from numpy import sqrt as root\ndef big(): return 7**9999",
            "from numpy import square as root\ndef big(): return 7**9999",
        ),
        (
            {"tests": "async def test_it():\n    assert await get() == {1: (2,)}"},
            "async def get(): return {1: (2,)}",
            "async def get(): return {1: [2]}",
        ),
        (
            {
                "tests": "import contextlib, io\nwith contextlib.redirect_stdout(io.StringIO()) as s: hi()\n"
                "assert s.getvalue() == 'hi\\n'"
            },
            "def hi(): print('hi')",
            "def hi(): print('ho')",
        ),
    ],
)
def test_right_solutions_pass_in_the_shapes_that_data_sets_have(reward, row, right, wrong):
    results = [reward(Attempt(row, [], f"```python\n{program}\n```")) for program in (right, wrong)]
    assert [each["score"] for each in results] == [1, 0], results


@pytest.mark.parametrize(
    "tests",
    [
        "def verify():\n    assert add(1, 2) == 3",
        "print(add(1, 2))",
        "assert True",
        "assert len('a') == 1",
        "def add(a, b): return a + b\nassert add(1, 2) == 3",
        "try:\n    assert add(1, 2) == 3\nexcept AssertionError:\n    print('failed')",
    ],
)
def test_tests_that_check_nothing_pass_no_program(reward, tests):
    with pytest.raises(megarl.Unscorable, match="check nothing"):
        run(reward, WRONG, {"tests": tests})


def test_private_tests_that_would_run_code_are_not_unpickled(reward, tmp_path):
    hostile = b"cos\nmkdir\n(V" + bytes(tmp_path / "made") + b"\ntR."
    with pytest.raises(megarl.Unscorable, match=r"asks for os\.mkdir"):
        run(reward, RIGHT, {"private_test_cases": base64.b64encode(zlib.compress(hostile)).decode()})
    assert not (tmp_path / "made").exists()


def test_tests_that_need_a_missing_library_are_not_the_models_fault():
    with open_scorer("code") as scorer:
        row = {"tests": "import no_such_module\nassert add(1, 2) == 3"}
        assert outcomes(grade_together(scorer, [RIGHT], ask(row))) == ["reward_error"]
