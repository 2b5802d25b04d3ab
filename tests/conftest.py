import atexit
import gc
import os
import shutil
import tempfile
from contextlib import suppress

# The suite runs on CPU wherever it runs. Bytecode makes each of its many launches start sooner.
os.environ["CUDA_VISIBLE_DEVICES"] = ""
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
os.environ["OMP_NUM_THREADS"] = "1"  # pytest's workers already fill the cores
os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
# For tests/support/forked_sglang. pytest's workers inherit these, and so share one fork server.
if "MEGARL_TEST_SESSION" not in os.environ:
    os.environ["MEGARL_TEST_SESSION"] = str(os.getpid())
    os.environ["MEGARL_TEST_FORK_SERVER"] = tempfile.mkdtemp(prefix="megarl-sglang-")
    atexit.register(shutil.rmtree, os.environ["MEGARL_TEST_FORK_SERVER"], ignore_errors=True)

import psutil
import pytest
from hypothesis import HealthCheck, settings

from megarl.distributed.layout import Layout
from megarl.distributed.startup import open_mesh
from megarl.rollout.store import SampleFiles
from tests.support.seeing import SeeingModels
from tests.support.tiny import TinyModels

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# Ranks outnumber cores here. gloo's collectives are several times faster if a thread that wakes does not
# preempt the running one. Every process that a test starts inherits this. Only Linux has it.
with suppress(AttributeError, OSError):
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))

# Workers take whole files in order. These few take minutes, so no worker should be left with one at the end.
LONGEST_FIRST = [
    "test_sglang.py",
    "test_layouts.py",
    "test_generating_ranks.py",
    "test_stopping.py",
    "test_recipe.py",
    "test_runs.py",
    "test_staleness.py",
    "test_training.py",
    "test_other_recipes.py",
    "test_own_loop.py",
    "test_out_of_memory.py",
    "test_triton.py",
]


def pytest_collection_modifyitems(items):
    places = {name: place for place, name in enumerate(LONGEST_FIRST)}
    items.sort(key=lambda item: places.get(item.path.name, len(places)))
    gc.freeze()  # else each full collection walks through torch, Megatron and transformers


_fewest_threads = 0  # since the last collection


def pytest_runtest_logfinish():
    """A finished run's gloo groups wait for the collector, and each has a thread that wakes every 10 ms."""
    global _fewest_threads
    threads = psutil.Process().num_threads
    _fewest_threads = min(_fewest_threads, threads())
    if threads() > _fewest_threads + 30:
        gc.collect()
        _fewest_threads = threads()


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    return TinyModels(tmp_path_factory.mktemp("models"))


@pytest.fixture(scope="session")
def seeing_models(tmp_path_factory):
    return SeeingModels(tmp_path_factory.mktemp("seeing"))


@pytest.fixture
def mesh():
    with open_mesh(Layout()) as opened:
        yield opened


@pytest.fixture
def replicas(mesh):
    return mesh.job.replicas(range(1), tp=1)


@pytest.fixture
def offline_wandb(tmp_path, monkeypatch):
    import wandb

    for name in ("WANDB_CACHE_DIR", "WANDB_DATA_DIR", "WANDB_CONFIG_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    yield
    wandb.teardown()


@pytest.fixture
def files(tmp_path):
    return SampleFiles(tmp_path / "files")


@pytest.fixture
def short_backoff(monkeypatch):
    """For a service that stays down, where the pauses between retries would only be waited out."""
    monkeypatch.setattr("megarl.processes.retries._FIRST_PAUSE", 0.005)
