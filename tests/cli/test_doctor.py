import re
import sys

import pytest

from megarl.cli import doctor
from megarl.cli.main import main
from tests.support.running import ROOT, run, torchrun


def test_this_environment_is_healthy(capsys):
    assert main(["doctor"]) == 0
    output = capsys.readouterr().out
    for subject in ("Python", "torch", "megatron-core", "CUDA", "Transformer Engine", "apex", "SGLang"):
        assert re.search(f"^ok +{subject}", output, re.MULTILINE), output


def test_the_stacks_that_it_knows_are_the_pinned_ones():
    for python, stack in doctor.STACKS.items():
        pinned = (ROOT / f"requirements/python{python}.txt").read_text().split()
        assert {f"{name}=={version}" for name, version in stack.items()} <= set(pinned)
    assert f"sglang=={doctor.SGLANG}" in (ROOT / "requirements/sglang-cpu.txt").read_text().split()


@pytest.mark.parametrize(
    ("folder", "message"),
    [
        ("apex", "pip uninstall apex"),
        ("apex/multi_tensor_apply", "without its CUDA extensions"),
        ("transformer_engine", "or uninstall it"),
    ],
)
def test_a_wrong_package_is_named_with_its_fix(tmp_path, monkeypatch, capsys, folder, message):
    (tmp_path / folder).mkdir(parents=True)
    monkeypatch.syspath_prepend(tmp_path)
    assert main(["doctor"]) == 1
    sys.modules.pop("transformer_engine", None)
    assert message in capsys.readouterr().out


@pytest.mark.slow
def test_under_torchrun_it_tries_collectives_and_names_a_rank_that_does_not_see_the_folder(tmp_path):
    output = run([*torchrun(2), "-m", "megarl.cli", "doctor", tmp_path]).stdout
    assert "2 ranks sum 64 MiB over gloo" in output and f"all ranks see {tmp_path}" in output
    for rank in "01":
        (tmp_path / rank).mkdir()
    apart = f"exec {sys.executable} -m megarl.cli doctor {tmp_path}/$RANK"
    output = run([*torchrun(2), "--no-python", "sh", "-c", apart], status=1).stdout
    assert re.search(r"FAIL +Shared folder +rank 1 on \S+ does not see", output)
