"""Adds packages to an image and keeps those it has: pip_install.py PINS.txt [pip's arguments ...]

PINS.txt fixes only what is not installed yet. Applied whole, it would move packages that SGLang needs
at other versions, such as tokenizers, numpy and pillow.
"""

import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

# pip replaces an installed package when a new one needs it to. For these the build fails instead,
# because SGLang and its compiled kernels would break.
HELD = ("numpy", "tokenizers", "torch", "transformers", "triton")


def installed_version(name: str) -> str | None:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None


def constraints(pins: str) -> Iterator[str]:
    for name, version in re.findall(r"^([\w.-]+)==(\S+)", pins, re.MULTILINE):
        if not installed_version(name):
            yield f"{name}=={version}"
    for name in HELD:
        if version := installed_version(name):
            yield f"{name}=={version}"


def main() -> int:
    pins, *arguments = sys.argv[1:]
    with tempfile.NamedTemporaryFile("w", suffix=".txt") as file:
        print(*constraints(Path(pins).read_text()), sep="\n", file=file, flush=True)
        options = ["--no-cache-dir", "--break-system-packages", "--constraint", file.name]
        return subprocess.call([sys.executable, "-m", "pip", "install", *options, *arguments])


if __name__ == "__main__":
    sys.exit(main())
