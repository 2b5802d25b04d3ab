"""Installs the project somewhere else, and runs the recipe from there."""

import shutil
import sys
import sysconfig
import venv

import pytest

from tests.support.running import ROOT, overrides, read_metrics, run, small_job

NOT_SOURCE = shutil.ignore_patterns(
    ".git", ".venv*", "build", "runs", "*.egg-info", "__pycache__", ".*_cache"
)


def built_wheel(source):
    run([sys.executable, "-m", "build", "--no-isolation"], cwd=source)  # by way of the source distribution
    return next((source / "dist").glob("*.whl"))


def git_url(source):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init"], ["add", "-A"], [*identity, "commit", "-m", "Snapshot"]):
        run(["git", *command], cwd=source)
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize("package", [built_wheel, pytest.param(git_url, marks=pytest.mark.slow)])
def test_the_recipe_runs_outside_the_checkout(models, tmp_path, package):
    source = shutil.copytree(ROOT, tmp_path / "source", symlinks=True, ignore=NOT_SOURCE)
    venv.create(tmp_path / "env", symlinks=True)
    python = tmp_path / "env/bin/python"
    (site,) = (tmp_path / "env/lib").glob("python*/site-packages")
    # A plain path lends the dependencies, without the hook of the checkout's editable install.
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    options = ["--no-deps", "--no-build-isolation", "--no-index", "--ignore-installed"]
    run([python, "-m", "pip", "install", *options, package(source)], cwd=tmp_path)
    shutil.rmtree(source)

    kernels = "compat/sglang_cpu/sgl_kernel/__init__.py", "kernels/cpu.c"
    for shipped in ("recipes/grpo/demo.yaml", *kernels, "py.typed"):
        assert (site / "megarl" / shipped).is_file()
    assert run([python, "-c", "import megarl; print(megarl.__file__)"], cwd=tmp_path).stdout.startswith(
        str(site)
    )
    run([python, "-m", "megarl.recipes.grpo", *overrides(small_job(models["llama"], tmp_path))], cwd=tmp_path)
    assert len(read_metrics(tmp_path / "run")) == 2
