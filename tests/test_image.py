"""Builds the image's CPU target with buildah, on a base from debootstrap, and trains inside it."""

import ast
import os
import re
import shutil
import sys

import pytest

from tests.support.running import ROOT, overrides, read_metrics, run, small_job

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(1800),
    pytest.mark.skipif(
        os.geteuid() != 0 or not (shutil.which("buildah") and shutil.which("debootstrap")),
        reason="needs root, buildah and debootstrap",
    ),
]

SUITE = "bookworm"
PIP_SOURCES = (
    "cert",
    "client-cert",
    "extra-index-url",
    "find-links",
    "index-url",
    "no-index",
    "proxy",
    "trusted-host",
)


def bootstrap(folder):
    """A minimal Debian, from the mirror and through the proxy that apt uses here."""
    targets = ["apt-get", "indextargets", "--format", "$(REPO_URI)", "Label: Debian", f"Codename: {SUITE}"]
    mirrors = run(targets).stdout.split() if shutil.which("apt-get") else []
    network = run(["apt-config", "dump", "Acquire::http", "Acquire::https"]).stdout if mirrors else ""
    proxies = re.findall(r'^Acquire::(https?)::Proxy "(http.+)";', network, re.MULTILINE | re.IGNORECASE)
    environment = os.environ | {f"{scheme.lower()}_proxy": proxy for scheme, proxy in proxies}
    run(["debootstrap", "--variant=minbase", SUITE, folder, *mirrors[:1]], env=environment)
    (folder / "etc/apt/apt.conf.d/99host").write_text(network)
    return folder


def lend_pip_sources(folder):
    """Volumes that give a build the indexes, wheels and certificates that pip uses here."""
    listed = dict(
        re.findall(r"^(\S+?)=(.*)", run([sys.executable, "-m", "pip", "config", "list"]).stdout, re.M)
    )
    settings = {
        name: ast.literal_eval(listed[f"{section}.{name}"]).split()
        for section in ("global", "install", ":env:")
        for name in PIP_SOURCES
        if f"{section}.{name}" in listed
    }
    volumes = {folder / "pip.conf": "/etc/pip.conf"}

    def inside(value):
        path = value.removeprefix("file://")
        if not (os.path.isabs(path) and os.path.exists(path)):
            return value
        lent = path.rstrip("/").removesuffix("/simple")  # an index's pages link to files beside it
        volumes[lent] = f"/host{lent}"
        return value.replace(path, f"/host{path}")

    lines = [f"{name} = {' '.join(map(inside, values))}" for name, values in settings.items()]
    (folder / "pip.conf").write_text("\n".join(["[global]", *lines]))
    return [f"--volume={source}:{target}:ro" for source, target in volumes.items()]


@pytest.fixture(scope="module")
def in_image(tmp_path_factory):
    """Runs a command in a container of the image, with some folders mounted, and returns its output."""
    folder = tmp_path_factory.mktemp("image")
    storage = ["--storage-driver=vfs", f"--root={folder}/storage", f"--runroot={folder}/state"]

    def buildah(*arguments):
        # vfs and chroot ask the least of the kernel, so they also work inside a container.
        environment = os.environ | {"BUILDAH_ISOLATION": "chroot", "BUILDAH_LAYERS": "false"}
        return run(["buildah", *storage, *arguments], env=environment).stdout.strip()

    def run_inside(*command, folders=()):
        return buildah("run", *(f"--volume={each}:{each}" for each in folders), container, "--", *command)

    try:
        base = buildah("from", "scratch")
        buildah("add", base, bootstrap(folder / "debian"), "/")
        buildah("commit", "--rm", base, "localhost/base")
        arguments = ["TARGET=cpu", "CPU_BASE=localhost/base", "TORCH_INDEX="]
        options = [*(f"--build-arg={each}" for each in arguments), *lend_pip_sources(folder)]
        buildah("bud", "--pull-never", "--file=docker/Dockerfile", "--tag=localhost/megarl", *options, ROOT)
        container = buildah("from", "--pull-never", "localhost/megarl")
        yield run_inside
    finally:
        shutil.rmtree(folder)  # gigabytes, which pytest would keep


def test_grpo_trains_in_the_image(in_image, models, tmp_path):
    settings = small_job(models["llama"], tmp_path, parallel__tp=2)
    launcher = ["torchrun", "--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    recipe = ["-m", "megarl.recipes.grpo", "/opt/megarl/recipes/grpo/dr_grpo.yaml", *overrides(settings)]
    in_image(*launcher, "--local-addr=127.0.0.1", *recipe, folders=[models["llama"], tmp_path])

    rows = read_metrics(tmp_path / "run")
    assert len(rows) == 2
    assert all(row["actor/grad_norm"] > 0 for row in rows)
    assert list((tmp_path / "run/hf").glob("*.safetensors"))


def test_megarl_is_installed_with_its_command_and_recipes(in_image):
    assert in_image("sh", "-c", "command -v megarl").endswith("/bin/megarl")
    package = in_image("python", "-c", "import megarl; print(megarl.__path__[0])")
    assert package.endswith("site-packages/megarl")
    assert "demo.yaml" in in_image("ls", f"{package}/recipes/grpo").split()


def test_the_image_has_the_pinned_versions(in_image):
    def versions(text):
        pins = re.findall(r"^([\w.-]+)==([^+\s]+)", text, re.MULTILINE)
        return {name.lower().replace("_", "-"): version for name, version in pins}

    pinned = versions((ROOT / "requirements/python3.11.txt").read_text())
    installed = versions(in_image("python", "-m", "pip", "freeze"))
    assert {"megatron-core", "torch"} <= installed.keys()
    assert {name: installed[name] for name in pinned if name in installed}.items() <= pinned.items()


def test_a_pin_leaves_what_the_base_has_alone(in_image, tmp_path):
    (tmp_path / "pins.txt").write_text("jinja2==2.0\ntokenizers==0.1\n")
    install = ["python", "/opt/megarl/docker/pip_install.py", tmp_path / "pins.txt", "--no-index"]
    assert "already satisfied: jinja2" in in_image(*install, "jinja2", "transformers", folders=[tmp_path])


def test_the_rest_of_the_checkout_stays_out(in_image):
    assert not {".git", ".venv", "runs", "tests"} & set(in_image("ls", "-A", "/opt/megarl").split())
