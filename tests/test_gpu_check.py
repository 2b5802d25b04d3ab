import sys

from tests.support.running import run


def test_the_gpu_check_runs_at_toy_size_on_a_cpu():
    assert run([sys.executable, "-m", "tools.gpu_check", "--toy"]).stdout.count("\nok: ") == 7
