import re
import sys

import pytest
import torch

from megarl.cli import doctor
from megarl.cli.main import main
from megarl.engines.sglang import installation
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


@pytest.mark.parametrize(("error", "status"), [("ImportError", 0), ("AssertionError", 1)])
def test_a_broken_deepep_is_fatal_if_it_would_stop_megatrons_import(
    tmp_path, monkeypatch, capsys, error, status
):
    (tmp_path / "deep_ep.py").write_text(f"raise {error}('Duplicate NCCL runtime')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(doctor, "_sglang", list)
    assert main(["doctor"]) == status
    assert "does not import: Duplicate NCCL runtime" in capsys.readouterr().out


def test_a_low_hard_limit_on_open_files_is_named_with_its_fix(monkeypatch, capsys):
    monkeypatch.setattr("resource.getrlimit", lambda kind: (1024, 4096))
    monkeypatch.setattr(doctor, "_sglang", list)
    assert main(["doctor"]) == 0
    assert re.search(r"warn +Open files +at most 4,096\n +Fix: raise `ulimit -Hn`", capsys.readouterr().out)


@pytest.fixture
def gpu_node(tmp_path, monkeypatch):
    """Stand-ins for a GPU node's programs. Returns a function that writes one."""

    def program(name, script):
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)

    program("nvidia-smi", "echo 580.95.05; echo 580.95.05")
    program("nvcc", "echo 'Cuda compilation tools, release 13.4, V13.4.1'")
    program("c++", "true")
    monkeypatch.setenv("PATH", str(tmp_path))
    for name in ("CUDA_HOME", "CUDA_PATH", "CXX"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(doctor, "_cuda", list)
    have(monkeypatch)
    return program


def have(monkeypatch, kernels="0.4.12", cuda="13.4", headers=True):
    found = installation.Installation(doctor.SGLANG, kernels, cuda, headers)
    monkeypatch.setattr(installation, "describe", lambda python: found)


def test_a_gpu_node_with_all_that_sglang_needs_passes(gpu_node, capsys):
    assert main(["doctor"]) == 0
    output = capsys.readouterr().out
    for subject in ("SGLang's build", "Driver", "nvcc", "C++ compiler"):
        assert f"ok    {subject}" in output, output


@pytest.mark.parametrize(
    ("build", "status", "message"),
    [
        ({"kernels": None, "cuda": None}, 1, r"FAIL +SGLang's build.*\n.*SGLANG_DEVICE=cuda"),
        ({"kernels": None}, 1, r"FAIL +SGLang's build"),
        ({"cuda": "13.2"}, 0, r"warn +SGLang's build +CUDA 13.2; SGLang is tested with 13.4"),
        ({"headers": False}, 0, r"warn .*no Python.h"),
    ],
)
def test_on_a_gpu_node_a_wrong_build_of_sglang_is_named(
    gpu_node, monkeypatch, capsys, build, status, message
):
    have(monkeypatch, **build)
    assert main(["doctor"]) == status
    assert re.search(message, capsys.readouterr().out)


@pytest.mark.parametrize(
    ("name", "script", "message"),
    [
        ("nvidia-smi", "echo 550.54.15", r"warn +Driver +550.54.15\n.*580 or later"),
        ("nvidia-smi", "exit 9", r"warn +Driver +nvidia-smi does not say"),
        ("nvcc", "echo 'Cuda compilation tools, release 12.4, V12.4.1'", r"warn +nvcc +12.4"),
        ("c++", "exit 1", r"warn .*has no C\+\+20"),
    ],
)
def test_on_a_gpu_node_an_old_driver_or_compiler_is_named(gpu_node, capsys, name, script, message):
    gpu_node(name, script)
    assert main(["doctor"]) == 0
    assert re.search(message, capsys.readouterr().out)


def test_a_task_that_is_bound_to_one_core_is_named(gpu_node, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: {0})
    main(["doctor"])
    assert re.search(r"warn +CPU cores +1 of.*\n.*--cpu-bind=none", capsys.readouterr().out)


@pytest.mark.slow
def test_under_torchrun_it_tries_collectives_and_names_a_rank_that_does_not_see_the_folder(tmp_path):
    output = run([*torchrun(2), "-m", "megarl.cli", "doctor", tmp_path]).stdout
    assert "2 ranks sum 64 MiB over gloo" in output and f"all ranks see {tmp_path}" in output
    for rank in "01":
        (tmp_path / rank).mkdir()
    apart = f"exec {sys.executable} -m megarl.cli doctor {tmp_path}/$RANK"
    output = run([*torchrun(2), "--no-python", "sh", "-c", apart], status=1).stdout
    assert re.search(r"FAIL +Shared folder +rank 1 on \S+ does not see", output)
