"""The recipes on images, and real models' configs."""

import re
from collections import Counter

import pytest

from megarl.cli.main import main
from megarl.recipes.grpo import clicks, shapes
from tests.support.pictures import picture
from tests.support.published import describe_with_images
from tests.support.running import ROOT, write_jsonl


def check(name, folder, gpus, *settings):
    picture(0, 3840, 2160).save(folder / "screen.jpg")
    rows = write_jsonl(folder / "rows.jsonl", [{"prompt": "Go", "image": "screen.jpg", "box": [0, 0, 9, 9]}])
    model = describe_with_images(f"Qwen/{name}", folder / "model")
    keys = [f"model.path={model}", f"data.train={rows}", f"data.eval={rows}", f"--gpus={gpus}", *settings]
    return main(["check", "grpo", str(ROOT / "recipes/grpo/qwen3.5_9b_screenshots.yaml"), *keys])


def test_the_recipe_for_screenshots_passes_check(tmp_path, capsys):
    assert check("Qwen3.5-9B", tmp_path, 8) == 0
    output = capsys.readouterr().out
    assert "warning" not in output and "the largest image, of 1,980 tokens" in output  # 60 x 33


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "gpus", "settings"),
    [("Qwen3-VL-2B-Instruct", 8, []), ("Qwen3-VL-30B-A3B-Instruct", 32, ["parallel.ep=8", "rollout.tp=4"])],
)
def test_a_published_model_has_as_many_parameters_as_in_transformers(tmp_path, capsys, name, gpus, settings):
    import torch
    import transformers

    assert check(name, tmp_path, gpus, "train.freeze_vision=false", *settings) == 0
    with torch.device("meta"):
        config = transformers.AutoConfig.from_pretrained(tmp_path / "model")
        count = transformers.AutoModelForImageTextToText.from_config(config).num_parameters()
    assert re.search(rf"Parameters that are trained: {count:,}\n", capsys.readouterr().out)


@pytest.mark.parametrize(
    ("response", "score"),
    [
        ("(750, 250)", 1),
        ('<think>(1, 1)</think>{"point_2d": [750, 250]}, so (750,250)', 1),
        ("(250, 750)", 0),
        ("(150, 25)", 0),
        ("(750, 250) or (1, 1)", 0),
        ("there", 0),
    ],
)
def test_a_click_is_one_point_in_thousandths_of_the_screenshot(tmp_path, response, score):
    picture(0, 200, 100).save(path := tmp_path / "screen.png")
    messages = [{"role": "user", "content": [{"type": "image", "image": str(path)}]}]
    assert clicks.reward(response, messages, {"box": [140, 20, 160, 30]}) == score


def test_only_the_demos_pictures_tell_its_answers(tmp_path):
    rows = shapes.rows(tmp_path, range(8))
    assert len({row["prompt"] for row in rows}) == 1
    assert Counter(row["answer"] for row in rows) == dict.fromkeys(shapes.COLOURS, 2)
    assert [shapes.reward(said, rows[0]) for said in (" Red.", "Blue or red", "")] == [1, 0, 0]
