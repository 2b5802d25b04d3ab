"""Checks of images: three-axis rope in the rope kernel and in decoding, and the tower's copies."""

import json
from pathlib import Path
from typing import Any

import PIL.Image
import torch
import transformers

import megarl
from megarl.distributed.layout import Layout
from megarl.distributed.startup import open_mesh
from megarl.recipes.grpo.__main__ import train
from megarl.samples import Sample
from tools.benchmarks.images import episodes_on, screenshot, write_screenshots
from tools.benchmarks.models import QWEN3_06B, SMALL, SMALL_TOWER, write_seeing_model
from tools.benchmarks.sharing import Bench, relative_error
from tools.benchmarks.workloads import read_steps
from tools.gpu_check.correctness import flat, gradients_of, gradients_of_transformers
from tools.gpu_check.lab import BF16, Lab

# A few layers, with the heads of Qwen3-VL-2B and of its tower.
_TEXT = dict(QWEN3_06B, num_hidden_layers=4, vocab_size=32_000)
_TOWER = dict(SMALL_TOWER, hidden_size=1024, intermediate_size=4096, num_heads=16)
_LEARNING = "train.freeze_vision=false"


def image_gradients(lab: Lab) -> None:
    """bf16 gradients against transformers' in fp32. The tower's are judged apart, as they are smaller."""
    path = _model(lab)
    model = transformers.AutoModelForImageTextToText.from_pretrained(path, dtype=torch.float32)
    processor = transformers.AutoImageProcessor.from_pretrained(path, backend="pil")  # type: ignore[no-untyped-call]

    def image_inputs(sample: Sample) -> dict[str, Any]:
        pixels = processor([PIL.Image.open(each.image.path) for each in sample.images], return_tensors="pt")
        is_image = torch.tensor(sample.input_ids == model.config.image_token_id)[None]
        return {**pixels, "mm_token_type_ids": is_image.int()}

    with open_mesh(Layout()) as mesh:
        benches = {
            "flat": (Bench(path, mesh, BF16, _LEARNING), False),
            "prefix trees, recomputed": (Bench(path, mesh, BF16, _LEARNING, "train.recompute=true"), True),
        }
        vision = benches["flat"][0].actor.source.vision
        assert vision
        samples = episodes_on(
            vision, write_screenshots(vision, lab.folder, _sizes(lab)), 4, 12 if lab.toy else 200
        )
        expected = gradients_of_transformers(model, samples, lab.device, image_inputs)
        for label, (bench, share) in benches.items():
            bench.update(samples, share, keep_gradient=False)
            found = gradients_of(bench, expected)
            for part, is_tower in (("language model", False), ("tower", True)):
                names = [name for name in expected if ("visual" in name) == is_tower]
                error = relative_error(*(flat({n: each[n] for n in names}) for each in (found, expected)))
                lab.figures[f"{label}: error in the {part}"] = error
                assert error < 0.05, label


def image_steps(lab: Lab) -> None:
    """Two steps on the local engine with offloading. Each run starts with the check on a test picture."""
    settings = [f"model.path={_model(lab)}", f"data.train={write_rows(lab)}", "reward.fn=exact_match", BF16]
    settings += ["rollout.engine=local", "rollout.offload=true", "rollout.max_new_tokens=16", "train.steps=2"]
    settings += ["rollout.prompts_per_step=2", "algorithm.entropy_coef=1", "train.lr=1e-4"]
    for label, more in (("frozen", []), ("learning", [_LEARNING])):
        train(megarl.load_config([*settings, *more, f"run.dir={lab.folder / label}"]))
        gap = max(step["rollout/logprob_gap"] for step in read_steps(lab.folder / label))
        lab.figures[f"{label}: logprob gap"] = gap
        assert gap < 0.05, label


def write_rows(lab: Lab) -> Path:
    """Rows with screenshots of two shapes, and one without an image."""
    rows = [{"prompt": "Say something:", "answer": "a"}]
    for seed, size in enumerate(_sizes(lab)):
        (lab.folder / f"{seed}.png").write_bytes(screenshot(seed, *size))
        rows.append({"prompt": "What is this?", "image": f"{seed}.png", "answer": "a"})
    (path := lab.folder / "screenshots.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def _sizes(lab: Lab) -> list[tuple[int, int]]:
    return [(128, 64), (64, 96)] if lab.toy else [(1280, 704), (480, 800)]


def _model(lab: Lab) -> str:
    shapes = (dict(SMALL, num_hidden_layers=3), SMALL_TOWER) if lab.toy else (_TEXT, _TOWER)
    return write_seeing_model(lab.folder / "model", *shapes)
