"""Rows with images in every usual shape, and the prompts that they become."""

import base64
import json
import shutil

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import megarl
from megarl.chat.message import ImageSource, Message, Text
from megarl.chat.template import Chat
from megarl.config.data import DataConfig
from megarl.data.dataset import Dataset, build_dataset
from megarl.data.sources import find_files
from megarl.errors import RunError, UserError
from megarl.images import Image, PromptImages, name_of, token_array
from megarl.models.pretrained import Pretrained
from megarl.trainer.inputs import open_source
from megarl.vision.families import open_vision
from megarl.vision.loading import ImageStore
from tests.support import pictures, seeing, tiny
from tests.support.running import write_jsonl
from tests.support.templates import from_trl

A, B = pictures.encoded(pictures.picture(0)), pictures.encoded(pictures.picture(1, 16, 40), "JPEG")
NAMES = {name_of(A): "A", name_of(B): "B"}
A_URL, B_TEXT = f"data:image/png;base64,{base64.b64encode(A).decode()}", base64.b64encode(B).decode()


@pytest.fixture(scope="module")
def source(seeing_models):
    source = Pretrained(str(seeing_models["qwen3_vl"]))
    source.vision = open_vision(source, {})
    return source


@pytest.fixture
def load(source, tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/a.png").write_bytes(A)
    (tmp_path / "data/b").write_bytes(B)

    def load(rows, name="rows.jsonl", needs_prompt=True, **keys):
        path = tmp_path / "data" / name
        if isinstance(rows, str):
            path.write_text(rows)
        elif rows:
            pq.write_table(pa.Table.from_pylist(rows), path) if "parquet" in name else write_jsonl(path, rows)
        given = [find_files(str(path), "data.train")], DataConfig(**keys), tmp_path / "copy", needs_prompt
        return Dataset(build_dataset(*given, images=ImageStore(source.vision)))

    return load


def outline(example):
    parts = [part for message in example.messages for part in message.parts]
    assert all(name_of(part.read()) == part.name for part in parts if isinstance(part, Image))
    return "".join(f"[{NAMES[part.name]}]" if isinstance(part, Image) else part.text for part in parts)


def user(*content):
    parts = [{"type": "text", "text": each} if isinstance(each, str) else each for each in content]
    return [{"role": "user", "content": parts}]


SLOT = {"type": "image"}
ANTHROPIC = {"type": "image", "source": {"type": "base64", "media_type": "image/jpeg", "data": B_TEXT}}


@pytest.mark.parametrize(
    ("name", "rows", "keys"),
    [
        ("a.jsonl", [{"prompt": user("x", SLOT | {"image": "a.png"}, "y", SLOT | {"path": "b"})}], {}),
        (
            "a.jsonl",
            [{"messages": user("x", {"type": "image_url", "image_url": {"url": A_URL}}, "y", ANTHROPIC)}],
            {},
        ),
        ("a.jsonl", [{"prompt": "x<image>y<image>", "images": ["a.png", "b"]}], {}),
        ("a.jsonl", [{"Prompt": "x<image>y<image>", "Images": [A_URL, B_TEXT]}], {}),
        ("a.jsonl", [{"prompt": user("x", SLOT, "y", SLOT), "images": ["a.png", "b"]}], {}),
        (
            "a.jsonl",
            [{"prompt": "x<image>y<image>", "shots": ["a.png", "b"], "image": "c.png"}],
            dict(image_key="shots"),
        ),
        (
            "a.jsonl",
            [{"prompt": "y", "images": ["a.png", "b"]}],
            dict(prompt_template="x<image>{prompt}<image>"),
        ),
        (
            "a.jsonl",
            [{"prompt": user(SLOT | {"image": "a.png"}, "y", ANTHROPIC)}],
            dict(prompt_template="x{prompt}"),
        ),
        (
            "a.jsonl",
            [{"conversations": [{"from": "human", "value": "x<image>y<image>"}], "image": ["a.png", "b"]}],
            {},
        ),
        ("a.csv", "prompt;images\nx<image>y<image>;\"['a.png', 'b']\"\n", {}),
        ("a.parquet", [{"prompt": "x<image>y<image>", "images": [A, B]}], {}),
        (
            "a.parquet",
            [{"prompt": user("x<image>y<image>"), "images": [{"bytes": A, "path": "1.png"}, {"path": "b"}]}],
            {},
        ),
        ("a.parquet", [{"prompt": user("x", SLOT | {"image": A}, "y", SLOT | {"image": B})}], {}),
    ],
)
def test_every_shape_of_row_gives_the_same_message(load, name, rows, keys):
    example = load(rows, name, **keys)[0]
    assert outline(example) == "x[A]y[B]"
    assert len(json.dumps([example.row, example.as_written])) < 1500, (
        "a row holds paths, and no image's bytes"
    )


def test_the_image_structs_of_a_saved_dataset_are_stored_once_and_go_before_the_text(load, tmp_path):
    rows = datasets.Dataset.from_dict(
        {"question": ["x", "y", "z"], "image": [{"bytes": A}, None, {"bytes": A}]}
    )
    rows.cast_column("image", datasets.Image()).save_to_disk(tmp_path / "data/saved")
    examples = list(load(None, "saved"))
    assert list(map(outline, examples)) == ["[A]x", "y", "[A]z"]
    assert [str(path) for path in (tmp_path / "copy/inline_images").iterdir()] == [examples[0].row["image"]]


def test_an_environments_row_gets_its_images_paths_and_a_container_is_no_image(load, tmp_path):
    for cell, read in (("a.png", str(tmp_path / "data/a.png")), ("python:3.11", "python:3.11")):
        assert load([{"image": cell}], needs_prompt=False)[0].row["image"] == read


@pytest.mark.parametrize(
    ("name", "cells", "message"),
    [
        ("a.parquet", [{"screenshot": {"bytes": A}}], "would not see the image in 'screenshot'"),
        ("a.jsonl", [{"img": ["a.png"]}], "would not see the image in 'img'"),
        ("a.jsonl", [{"image": "b"}, {"image": "gone"}], "line 2: cannot read the image"),
        ("a.jsonl", [{"image": "gone"}, {"image": "b"}], "an earlier row's 'gone' is no image file"),
        ("a.jsonl", [{"images": [None, "a.png"]}], "not None"),
        ("a.jsonl", [{"image": "R0lGODlhAQABAAAAACw="}], "cannot read the image"),
        ("a.jsonl", [{"prompt": "<image 1> <image 2>", "image": "a.png", "image_2": "b"}], "with 'image_2'"),
        ("a.jsonl", [{"prompt": user(SLOT | {"index": 1}, SLOT), "images": ["a.png", "b"]}], "in order"),
    ],
)
def test_no_row_trains_without_its_image(load, name, cells, message):
    with pytest.raises(UserError, match=message):
        load([{"prompt": "x"} | each for each in cells], name)


def test_an_image_for_the_reward_alone_can_be_allowed_and_images_count_towards_a_rows_size(load, tmp_path):
    assert outline(load([{"prompt": "x", "target": "a.png"}], allow=["unseen_images"])[0]) == "x"
    pictures.picture(0, 64, 64).save(tmp_path / "data/c.png")
    rows = [
        {"prompt": user(SLOT | {"text": "", "index": 0}, "x" * n), "image": name}
        for n, name in ((1, "c.png"), (9, "a.png"))
    ]
    assert load(rows).largest(1)[0].row["image"].endswith("c.png")


def test_with_vision_off_no_run_can_have_an_image(seeing_models):
    source = open_source(config_for(seeing_models["qwen3_5"], "model.vision=false"))
    assert source.vision is None and source.why_blind == "model.vision is false"


def test_tiles_that_transformers_would_miscount_are_refused(seeing_models):
    with pytest.raises(UserError, match="size must be a multiple of max_image_size"):
        open_source(config_for(seeing_models["idefics3"], "data.image_kwargs={size: {longest_edge: 40}}"))


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "x", "image": "gone.png"}, "cannot read the image .*gone.png"),
        ({"prompt": "x", "image": A_URL[:200]}, "is damaged"),
        ({"prompt": "x", "image": "https://example.com/photo"}, "fetches no URL"),
        ({"prompt": "<image><image>", "images": ["a.png"]}, "for 2 images, but 'images' has 1"),
        ({"prompt": "<image>", "images": ["a.png", "b"]}, "for 1 images, but 'images' has 2"),
        ({"prompt": "<image>", "images": []}, "but the row has none"),
        ({"prompt": user(SLOT)}, "but the row has none"),
        (
            {"prompt": "<image>Click Save.", "screenshot": "a.png"},
            "'screenshot', so name it in data.image_key",
        ),
        ({"prompt": "Compare <image 1>.", "image_1": "a.png"}, "'image_1', so name it in data.image_key"),
        ({"prompt": "x", "image": "a.png", "images": ["b"]}, "could be in any of"),
        ({"prompt": user(SLOT | {"image": "a.png"}), "images": ["b"]}, "without a place"),
        ({"prompt": "x", "images": [{"image": "a.png", "max_pixels": 9}]}, "its own max_pixels"),
        ({"prompt": "x", "images": ["a.png"], "videos": ["a.mp4"]}, "only on text and images"),
        ({"prompt": "x", "images": ["a.png"] * 1001}, "the limit is 1,000"),
        (
            {
                "prompt": "x",
                "image": base64.b64encode(pictures.encoded(pictures.picture(0, 900, 2))).decode(),
            },
            "900 x 2",
        ),
    ],
)
def test_a_row_whose_images_would_be_wrong_is_refused_with_its_id(load, row, message):
    with pytest.raises(UserError, match=f"rows.jsonl, line 2: in the row q7, .*{message}"):
        load([{"prompt": "fine"}, row | {"id": "q7"}])


def test_marks_may_be_allowed_as_text(load):
    assert (
        outline(load([{"prompt": "Write an SVG <image>."}], allow=["image_marks"])[0])
        == "Write an SVG <image>."
    )


def test_a_changed_image_changes_the_digest_and_is_noticed_in_a_running_run(load, tmp_path):
    before = load([{"prompt": "x", "image": "a.png"}])
    (image,) = before[0].messages[0].images
    (tmp_path / "data/a.png").write_bytes(B)
    with pytest.raises(RunError, match=r"a\.png has changed"):
        image.read()
    after = load(None)
    assert after.digest != before.digest and outline(after[0]) == "[B]x"


def config_for(model, *settings):
    return megarl.load_config([f"model.path={model}", "rollout.replay=none", *settings])


@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        (
            "llama",
            ["data.image_key=shot"],
            "is for images, but megarl gives images only to qwen3_5, .* not to llama",
        ),
        ("llama", ["train.freeze_vision=false"], "is for images"),
        (
            "qwen3_vl",
            ["data.image_kwargs.patch_size=8"],
            "'patch_size', but takes only min_pixels, max_pixels",
        ),
        ("qwen3_vl", ["data.image_kwargs.max_pixels=many"], "do not fit the image processor"),
        ("qwen3_vl", ["data.image_kwargs.max_pixels=0"], "data.image_kwargs"),
        ("qwen3_vl", ["train.freeze_vision=false", "lora.rank=4"], "needs train.freeze_vision=true"),
        ("idefics3", ["data.image_kwargs.image_seq_len=9"], "tiles of 16 pixels have 4 tokens"),
        ("idefics3", ["data.image_kwargs.max_image_size.longest_edge=20"], "a multiple of 8"),
    ],
)
def test_settings_that_cannot_work_are_refused(models, seeing_models, kind, settings, message):
    with pytest.raises(UserError, match=message):
        open_source(config_for((models if kind == "llama" else seeing_models)[kind], *settings))


def test_a_teacher_that_would_see_other_tokens_makes_images_an_error(seeing_models, tmp_path):
    teacher = shutil.copytree(seeing_models["qwen3_vl"], tmp_path / "teacher")
    smaller = seeing.QWEN_PROCESSOR | {"max_pixels": 512}
    (teacher / "preprocessor_config.json").write_text(json.dumps(smaller))
    source = open_source(config_for(seeing_models["qwen3_5"], f"teacher.path={teacher}"))
    assert source.vision is None and "other tokens than the student's" in source.why_blind


def stored(store, *given):
    return store.for_episode([Message("user", tuple(ImageSource(pictures.encoded(each)) for each in given))])[
        0
    ].images


@pytest.mark.parametrize("size", [(24, 16), (1, 1), (17, 41), (33, 32), (700, 45), (31, 500)])
@pytest.mark.parametrize("kind", ["qwen3_vl", "idefics3"])
def test_an_images_tokens_are_those_of_transformers_processor(seeing_models, kind, size):
    source = open_source(config_for(seeing_models[kind]))
    (image,) = stored(store := ImageStore(source.vision), picture := pictures.picture(0, *size))
    for chat in (Chat(source.tokenizer, template, image_layout=source.vision) for template in (None, "none")):
        ids = token_array(chat.encode(chat.render([Message("user", (image,))]), opening=True))
        input_ids, (placed,) = PromptImages.of(source.vision, [image]).placed(ids)
        assert input_ids.tolist()[0 if chat.is_raw else 2 : None if chat.is_raw else -3] == seeing.image_ids(
            seeing_models[kind], picture
        )
        assert placed.positions(input_ids).tolist() == np.flatnonzero(ids < 0).tolist()
    store.close()


@pytest.mark.parametrize("template", ["qwen3_vl", "qwen3_5_think", "qwen3_8", "smolvlm", "idefics3"])
def test_real_templates_place_images_in_prompts_and_tool_results_but_not_at_a_typed_placeholder(
    seeing_models, template
):
    source = open_source(config_for(seeing_models["qwen3_vl" if "qwen" in template else "idefics3"]))
    chat, typed = Chat(source.tokenizer, from_trl(template), {}, source.vision), source.vision.placeholder
    first, second = stored(
        store := ImageStore(source.vision), pictures.picture(0), pictures.picture(1, 8, 24)
    )
    messages = [
        Message("user", (Text(f"{typed} is text. "), first)),
        Message.of("assistant", f"I write {typed}"),
        Message("tool", (second, Text("and"), first)),
    ]
    ids = token_array(chat.encode(chat.render(messages), opening=True))
    found = PromptImages.of(source.vision, [first, second]).occurrences(ids)
    assert [image for image, _ in found] == [first, second, first]
    assert (ids == source.vision.placeholder_id).sum() == 2 and "and" in chat.decode(ids.tolist())
    assert "no picture" in chat.render([Message.of("user", "no picture")])
    store.close()


def test_no_adaptation_for_a_template_loses_an_image_and_a_template_that_would_is_refused(source):
    (image,) = stored(store := ImageStore(source.vision), pictures.picture(0))
    messages = [Message("system", (image,)), Message("user", (image,)), Message("tool", (Text("t"), image))]
    template = source.tokenizer.chat_template
    only_two_roles = template.replace("in messages", "in messages if m.role in ('user', 'assistant')")
    strict = "{% if messages | length > 1 %}{{ raise_exception('alternate') }}{% endif %}" + template
    try:
        for each in (only_two_roles, strict):
            chat = Chat(source.tokenizer, each, image_layout=source.vision)
            ids = token_array(chat.encode(chat.render(messages, [{"name": "f"}]), opening=True))
            assert (ids == image.id).sum() == 3 * source.vision.tokens(image)
        with pytest.raises(UserError, match="shows 0 of the conversation's 3 images"):
            Chat(source.tokenizer, tiny.TEMPLATE, image_layout=source.vision).render(messages)
    finally:
        source.tokenizer.chat_template = template
        store.close()
