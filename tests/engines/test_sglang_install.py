"""Which build `make install-sglang` installs, and which interpreter a run takes."""

import os
import shutil
import sys
import venv
from pathlib import Path

import pytest

from megarl.config.rollout import RolloutConfig
from megarl.engines.sglang import installation
from megarl.engines.sglang.launch import find_python
from megarl.errors import UserError
from tests.support.running import ROOT, run

# In Python's place: its `venv` makes an interpreter that only notes what it is asked.
PYTHON = """
[ "$2" = venv ] || exit 0
[ "$3" = --clear ] && rm -r .venv-sglang
mkdir -p .venv-sglang/bin
printf '#!/bin/sh\\necho "$@" > asked\\n' > .venv-sglang/bin/python
chmod +x .venv-sglang/bin/python
"""
KERNELS = ".venv-sglang/lib/python3.12/site-packages/sglang_kernel-0.4.12.dist-info"


@pytest.fixture
def make(tmp_path):
    """Runs the target in a copy, beside stand-ins for the given programs. Returns what pip was asked."""
    shutil.copy(ROOT / "Makefile", tmp_path)
    shutil.copytree(ROOT / "requirements", tmp_path / "requirements")

    def make(*arguments, status=0, **programs):
        usual = {"python3": PYTHON, "nvidia_smi": "exit 9", "sinfo": "exit 1", "getconf": "echo glibc 2.34"}
        for name, script in (usual | programs).items():
            path = tmp_path / name.replace("_", "-")
            path.write_text(f"#!/bin/sh\n{script}\n")
            path.chmod(0o755)
        asked = tmp_path / "asked"
        asked.write_text("")
        run(
            ["make", "install-sglang", *arguments], status, tmp_path, env={"PATH": f"{tmp_path}:{os.defpath}"}
        )
        return asked.read_text()

    return make


@pytest.mark.parametrize(
    ("arguments", "programs", "for_cuda"),
    [
        ([], {}, False),
        ([], {"sinfo": "echo '(null)'"}, False),
        ([], {"nvidia_smi": "echo GPU 0"}, True),
        ([], {"sinfo": "echo '(null)'; echo gpu:h100:8"}, True),
        (["SGLANG_DEVICE=cuda"], {}, True),
        (["SGLANG_DEVICE=cpu"], {"nvidia_smi": "echo GPU 0"}, False),
    ],
)
def test_the_build_follows_the_machine_or_its_cluster_unless_one_is_named(
    make, arguments, programs, for_cuda
):
    asked = make(*arguments, **programs)
    tested = "cu" + installation.TESTED_CUDA.replace(".", "")
    assert (f"/{tested} sglang=={installation.VERSION}" in asked) == for_cuda
    assert ("requirements/sglang-cpu.txt" in asked) != for_cuda


def test_an_environment_is_replaced_only_when_the_other_build_is_named(make, tmp_path):
    assert make()
    assert not make() and not make("SGLANG_DEVICE=cpu") and not make(nvidia_smi="echo GPU 0")
    assert "sglang==" in make("SGLANG_DEVICE=cuda")
    (tmp_path / KERNELS).mkdir(parents=True)
    assert not make("SGLANG_DEVICE=cuda")
    (tmp_path / ".venv-sglang/.installed").unlink()
    assert "sglang==" in make() and (tmp_path / KERNELS).exists()
    assert "sglang-cpu.txt" in make("SGLANG_DEVICE=cpu") and not (tmp_path / KERNELS).exists()


def test_a_mistyped_device_or_an_old_glibc_is_refused_before_anything_is_removed(make, tmp_path):
    make()
    assert not make("SGLANG_DEVICE=gpu", status=2)
    assert not make("SGLANG_DEVICE=cuda", status=2, getconf="echo glibc 2.28")
    assert (tmp_path / ".venv-sglang/.installed").exists()


def add_package(folder, name, version):
    record = folder / f"{name.replace('-', '_')}-{version}.dist-info"
    record.mkdir()
    (record / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")


@pytest.mark.parametrize(("version", "own"), [(installation.VERSION, True), ("0.5.9", False)])
def test_the_images_own_sglang_comes_before_a_checkouts(tmp_path, monkeypatch, version, own):
    (tmp_path / ".venv-sglang/bin").mkdir(parents=True)
    (tmp_path / ".venv-sglang/bin/python").touch()
    add_package(tmp_path, "sglang", version)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    assert (find_python(RolloutConfig()) == sys.executable) == own


@pytest.mark.parametrize(("kernels", "cuda"), [(False, None), (False, "13.4"), (True, None), (True, "13.2")])
def test_a_gpu_run_refuses_an_sglang_without_its_kernels_or_cuda(tmp_path, kernels, cuda):
    venv.create(tmp_path, symlinks=True)
    (packages,) = tmp_path.glob("lib/*/site-packages")
    add_package(packages, "sglang", installation.VERSION)
    if kernels:
        add_package(packages, "sglang-kernel", "0.4.12")
    (packages / "torch").mkdir()
    (packages / "torch/__init__.py").touch()
    (packages / "torch/version.py").write_text(f"cuda = {cuda!r}")
    python = str(tmp_path / "bin/python")
    assert installation.describe(python).cuda == cuda
    if kernels and cuda:
        installation.check_cuda_build(python)
    else:
        with pytest.raises(UserError, match="SGLANG_DEVICE=cuda"):
            installation.check_cuda_build(python)


def test_the_cuda_version_that_we_install_is_the_one_that_sglang_says_it_tests():
    ask = "import importlib.util; print(importlib.util.find_spec('sglang').origin)"
    package = Path(run([find_python(RolloutConfig()), "-c", ask]).stdout.strip()).parent
    source = (package / "srt/utils/common.py").read_text()
    assert f'TESTED_TORCH_CUDA_VERSION = "{installation.TESTED_CUDA}"' in source
