"""What sharing screenshots saves in an update, and how time and memory grow with the number of images."""

import io
import multiprocessing
import random
import tempfile
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import PIL.Image
import PIL.ImageDraw
import pyarrow
import pyarrow.parquet
import torch

import megarl
from megarl.data.dataset import Dataset, build_dataset
from megarl.data.sources import DataFile
from megarl.distributed.layout import Layout
from megarl.distributed.startup import open_mesh
from megarl.images import Image, PromptImages, token_array
from megarl.models.vision import Vision
from megarl.recipes.grpo.__main__ import train
from megarl.samples import Sample
from megarl.trainer.inputs import open_source
from megarl.vision.loading import ImageStore
from tools.benchmarks.data import peak_mib
from tools.benchmarks.models import QWEN3_06B, SMALL, SMALL_TOWER, write_seeing_model
from tools.benchmarks.sharing import Bench, relative_error, sample
from tools.benchmarks.workloads import read_steps

# A seventh of Qwen3-0.6B's layers, with a head that is as small beside them as Qwen3.5-9B's.
SHAPE = dict(QWEN3_06B, num_hidden_layers=4, vocab_size=8192)


def screenshot(seed: int, width: int = 640, height: int = 384) -> bytes:
    """A PNG file with coloured windows and some noise, which keeps it from compressing to nothing."""
    rng, noise = random.Random(seed), np.random.default_rng(seed).integers(256, size=(height // 4, width, 3))
    picture = PIL.Image.new("RGB", (width, height), "white")
    picture.paste(PIL.Image.fromarray(noise.astype(np.uint8)))
    for _ in range(12):
        left, top = rng.randrange(width), rng.randrange(height)
        PIL.ImageDraw.Draw(picture).rectangle((left, top, left + 120, top + 40), rng.randrange(1 << 24))
    picture.save(buffer := io.BytesIO(), "PNG", compress_level=1)
    return buffer.getvalue()


def write_screenshots(vision: Vision, folder: Path, sizes: Sequence[tuple[int, int]]) -> list[Image]:
    paths = [folder / f"screenshot-{seed}.png" for seed in range(len(sizes))]
    for seed, path in enumerate(paths):
        path.write_bytes(screenshot(seed, *sizes[seed]))
    return [vision.open_image(str(path)) for path in paths]


def episodes_on(vision: Vision, images: Sequence[Image], replies: int, reply: int) -> list[Sample]:
    """Replies to one prompt, which has a few tokens of text around each image."""
    draw, seen = np.random.default_rng(0), PromptImages.of(vision, images)
    parts = [[*draw.integers(3, 100, 8), *[image.id] * vision.tokens(image)] for image in images]
    prompt, placed = seen.placed(token_array(*parts, draw.integers(3, 100, 32)))
    plain = [sample(n, 0, prompt, draw.integers(3, 100, reply), n % 2) for n in range(replies)]
    return [replace(each, images=placed) for each in plain]


def time_sharing(scratch: Path) -> None:
    model = write_seeing_model(scratch / "large", SHAPE, SMALL_TOWER)
    with open_mesh(Layout()) as mesh:
        bench = Bench(model, mesh, "train.micro_batch_tokens=2560")
        vision = bench.actor.source.vision
        assert vision
        samples = episodes_on(vision, write_screenshots(vision, scratch, [(640, 384)] * 4), 8, 128)
        bench.update(samples, True)  # warms up, and encodes the screenshots for both of the timed updates
        off, on = bench.update(samples, False), bench.update(samples, True)
    flat, shared = off.metrics["tokens/computed"], on.metrics["tokens/computed"]
    tokens, seconds = flat / shared, off.seconds / on.seconds
    print(
        f"8 episodes on 4 screenshots, flat / shared: {flat} / {shared} tokens, {tokens:.2f} times; "
        f"{off.seconds:.1f} / {on.seconds:.1f} s, {seconds:.2f} times, or {seconds / tokens:.0%} of that. "
        f"The gradients differ by {relative_error(on.gradient, off.gradient):.1e}.",
        flush=True,
    )


def write_rows(path: Path, count: int) -> Path:
    """A Parquet file as `datasets` writes it, with each image's bytes inline and 100 rows to a group."""
    rows = [
        {"prompt": "What is this?", "answer": "a", "image": {"bytes": screenshot(n)}} for n in range(count)
    ]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path, row_group_size=100)
    return path


def load(model: str, rows: Path) -> tuple[float, float]:
    config = megarl.load_config([f"model.path={model}", "env.cls=none"])
    images, began = ImageStore(open_source(config).vision), time.perf_counter()
    dataset = Dataset(build_dataset([[DataFile.at(rows)]], config.data, rows.with_suffix(""), images=images))
    assert all(dataset[number].messages[0].images for number in range(len(dataset)))
    return time.perf_counter() - began, peak_mib()


def step(model: str, rows: Path, count: int) -> tuple[float, float]:
    """The second step, in which every prompt has an image that the run has not seen."""
    torch.set_num_threads(1)
    folder = rows.with_name(f"run-{count}")
    settings = [f"model.path={model}", f"data.train={rows}", f"run.dir={folder}", "reward.fn=exact_match"]
    settings += [f"rollout.prompts_per_step={count}", "rollout.group_size=2", "rollout.max_new_tokens=4"]
    settings += ["train.steps=2", "train.skip_zero_advantage=false", "checkpoint.every=0"]
    train(megarl.load_config([*settings, "rollout.engine=local", "train.micro_batch_tokens=1024"]))
    last = read_steps(folder)[-1]
    assert last["speed/images_encoded"] == count
    return last["time/step"], peak_mib()


def time_growth(scratch: Path) -> None:
    model = write_seeing_model(scratch / "small", SMALL, SMALL_TOWER)
    files = {count: write_rows(scratch / f"rows-{count}.parquet", count) for count in (300, 3000)}
    lines = ["| Work | Images | Seconds | Peak MiB |"]
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for count, rows in files.items():
            label = f"Loading {rows.stat().st_size / 2**20:.0f} MiB of Parquet"
            lines.append(
                "| {} | {} | {:.2f} | {:.0f} |".format(label, count, *pool.apply(load, (model, rows)))
            )
        for count in (10, 100):
            measured = pool.apply(step, (model, files[300], count))
            lines.append("| A step | {} | {:.2f} | {:.0f} |".format(count, *measured))
    print(*lines, sep="\n")


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        time_sharing(Path(scratch))
        time_growth(Path(scratch))


if __name__ == "__main__":
    main()
