"""Starting real processes, and small jobs to give them."""

import hashlib
import importlib
import json
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
GSM8K = ROOT.parent / "shared/data/gsm8k"  # OpenAI's files; tests that need them skip without
FORKED_SGLANG = {"PYTHONPATH": str(ROOT / "tests/support/forked_sglang")}


def torchrun(ranks):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", str(ranks)]
    return [*launcher, "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]


def megarl_torchrun(ranks):
    return [sys.executable, "-m", "megarl.cli", "torchrun", "--nproc-per-node", str(ranks)]


def run(command, status=0, cwd=ROOT, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, cwd=cwd, **options)
    assert result.returncode == status, result.stdout[-3000:] + result.stderr[-9000:]
    return result


def overrides(settings):
    return [f"{key}={value}" for key, value in settings.items()]


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_metrics(run_dir):
    return [json.loads(line) for line in (Path(run_dir) / "metrics.jsonl").read_text().splitlines()]


def small_job(model, folder, **changes):
    """Settings for a few steps whose rewards differ within groups. `a__b` stands for the key `a.b`."""
    folder.mkdir(parents=True, exist_ok=True)
    rows = [{"prompt": f"say {'x' * (n % 5)}{n}", "answer": str(n)} for n in range(24)]
    (folder / "reward.py").write_text(
        "def reward(response, row):\n    return sum(map(ord, response)) % 7 / 6\n"
    )
    settings = {
        "run.dir": folder / "run",
        "model.path": model,
        "data.train": write_jsonl(folder / "prompts.jsonl", rows),
        "reward.fn": f"{folder}/reward.py:reward",
        "rollout.prompts_per_step": 4,
        "rollout.group_size": 4,
        "rollout.max_new_tokens": 12,
        "rollout.temperature": 0.8,
        "train.steps": 2,
        "train.lr": 0.01,
        "train.eps": 0.001,
    }
    return settings | {key.replace("__", "."): value for key, value in changes.items()}


def train_here(settings, recipe="grpo", *files):
    """Runs a recipe in this process, and returns its metrics."""
    import megarl

    module = importlib.import_module(f"megarl.recipes.{recipe}.__main__")
    defaults = module.DEFAULTS if recipe in ("sft", "distill", "dpo", "reward_model") else []
    module.train(megarl.load_config([*defaults, *map(str, files), *overrides(settings)]))
    return read_metrics(settings["run.dir"])


def outcome(run_dir):
    """All of a run that does not depend on the clock: its metrics, and the hash of each result file."""
    metrics = [
        {key: value for key, value in step.items() if not re.match("time|speed|memory", key)}
        for step in read_metrics(run_dir)
    ]
    files = [*run_dir.glob("hf/*.safetensors"), *run_dir.glob("trajectories/*"), *run_dir.glob("rollouts/*")]
    assert (run_dir / "status").read_text() == "finished\n"
    return metrics, {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in files}


def selected_cases(request):
    """The `job` and `name` parameters of the module's tests that this session will run."""
    items = [item for item in request.session.items if item.path == request.path]
    parameters = [item.callspec.params for item in items if hasattr(item, "callspec")]
    return {(each.get("job"), each.get("name")) for each in parameters}
