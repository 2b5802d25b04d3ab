"""Finds out which SGLang an interpreter has, and whether that build can use a GPU."""

import json
import subprocess
from dataclasses import dataclass

from megarl.errors import UserError

VERSION = "1.0.1"
TESTED_CUDA = "13.4"  # the build of torch that this release and its kernels are tested with
INSTALL_FOR_CUDA = "make install-sglang SGLANG_DEVICE=cuda"

# This script runs in SGLang's interpreter. It imports neither SGLang nor torch, which would take seconds.
_DESCRIBE = """
import importlib.metadata, importlib.util, json, os, runpy, sysconfig

def version(name):
    return next((each.version for each in importlib.metadata.distributions(name=name)), None)

torch = importlib.util.find_spec("torch")
build = runpy.run_path(os.path.join(os.path.dirname(torch.origin), "version.py")) if torch else {}
print(json.dumps({
    "version": version("sglang"),
    "kernels": version("sglang-kernel"),
    "cuda": build.get("cuda"),
    "headers": os.path.exists(os.path.join(sysconfig.get_path("include"), "Python.h")),
}))
"""


@dataclass(frozen=True)
class Installation:
    """The SGLang installation of an interpreter. A missing package's version is None."""

    version: str | None = None
    kernels: str | None = None  # the version of SGLang's compiled CUDA kernels
    cuda: str | None = None  # the CUDA version that its torch was built for
    headers: bool = False  # Python.h, which Triton compiles against

    @property
    def for_cpu_only(self) -> bool:
        """False for an SGLang that has no metadata, as on PYTHONPATH, since nothing is known of it."""
        return bool(self.version) and not (self.kernels and self.cuda)


def describe(python: str) -> Installation:
    """Inspects `python`. If that fails, the result is an empty `Installation`."""
    result = subprocess.run([python, "-P", "-c", _DESCRIBE], capture_output=True, text=True)
    lines = result.stdout.splitlines()
    if result.returncode or not lines:
        return Installation()
    return Installation(**json.loads(lines[-1]))


def check_cuda_build(python: str) -> None:
    if describe(python).for_cpu_only:
        raise UserError(
            f"the SGLang under {python} lacks sglang-kernel or a CUDA build of torch, so it cannot use a "
            f"GPU: run `{INSTALL_FOR_CUDA}`, or name another interpreter in rollout.sglang_python"
        )
