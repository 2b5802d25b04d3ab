"""How long the `code` reward takes for a right program, beside a bare Python that runs it unconfined."""

import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from statistics import median

from megarl.rewards.code.reward import CodeReward
from megarl.rollout.attempt import Attempt

FUNCTION = "def add(a, b):\n    return a + b\n"
WORKLOADS = {
    "5 assertions": (FUNCTION, [f"assert add({n}, 1) == {n + 1}" for n in range(5)]),
    "1,000 assertions": (FUNCTION, [f"assert add({n}, 1) == {n + 1}" for n in range(1000)]),
    "10 inputs": ("print(int(input()) + 1)\n", [{"input": str(n), "output": str(n + 1)} for n in range(10)]),
}


def milliseconds(work: Callable[[], None]) -> float:
    times = []
    for _ in range(30):
        began = time.perf_counter()
        work()
        times.append(time.perf_counter() - began)
    return 1000 * median(times)


def grade(reward: CodeReward, attempt: Attempt) -> None:
    assert reward(attempt)["score"] == 1


def main() -> None:
    reward = CodeReward()
    bare = partial(subprocess.run, [sys.executable, "-I", "-c", FUNCTION], check=True)
    print(f"Starting a bare Python: {milliseconds(lambda: bare().check_returncode()):.1f} ms")
    for name, (program, tests) in WORKLOADS.items():
        attempt = Attempt({"tests": tests}, [], f"```python\n{program}```")
        print(f"{name}: {milliseconds(partial(grade, reward, attempt)):.1f} ms")


if __name__ == "__main__":
    main()
