"""Whole runs with images, on the local engine."""

import json
import shutil
from dataclasses import replace

import PIL.Image
import pyarrow.parquet as pq
import pytest
import torch
import transformers

from megarl.chat.dialects import read_messages
from megarl.chat.message import ImageSource, Text
from megarl.cli.check import check
from megarl.concurrency import run_to_end
from megarl.engines.local.network import Network
from megarl.envs.tools import ToolEnv, as_content
from megarl.errors import RunError, UserError
from megarl.exports.checkpoint import export_checkpoint
from megarl.supervised.export_sft import export_best
from megarl.tracking.reading import read_rows
from tests.support import oracle
from tests.support.forking import run_ranks
from tests.support.judges import mock_judge
from tests.support.pictures import picture
from tests.support.running import outcome, overrides, read_metrics, small_job, train_here, write_jsonl
from tests.support.seeing import image_ids
from tests.support.short_of_memory import Fault

SCREENS = "tests.support.screens"


def job(model, folder, **changes):
    """Prompts with equal words and other pictures, and one without a picture."""
    settings = small_job(model, folder, rollout__save=True, rollout__max_new_tokens=6, **changes)
    for number in range(3):
        picture(number, 24 + 16 * (number == 2)).save(folder / f"{number}.png")
    rows = [{"prompt": "see <image>?", "images": [f"{number}.png"]} for number in range(3)]
    write_jsonl(folder / "prompts.jsonl", [*rows, {"prompt": "no picture"}])
    return settings


def screens_job(model, folder, **changes):
    changes = (
        dict(env__cls=f"{SCREENS}:Screens", env__args__folder=folder, rollout__prompts_per_step=2) | changes
    )
    return job(model, folder, reward__fn="null", **changes)


def assert_equals_transformers(settings, metrics, **options):
    """The engine sampled from transformers' model, and the run ended with the weights that it would have."""
    model, run = settings["model.path"], settings["run.dir"]
    assert max(step["rollout/logprob_gap"] for step in metrics if "rollout/logprob_gap" in step) < 1e-5
    is_frozen = settings.get("train.freeze_vision", True)
    rollouts = sorted(run.glob("rollouts/*"))
    expected = oracle.train(
        model, rollouts, 0.8, lr=0.01, eps=0.001, freeze_vision=is_frozen, **options
    ).weights
    exported = oracle.as_checkpoint(loaded := oracle.load_model(run / "hf"), loaded.parameters())
    assert oracle.worst_error(exported, expected) < (1e-5, "")


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("kind", "is_frozen"),
    [
        ("qwen3_vl", False),
        ("idefics3", True),
        slow("qwen3_5", True),
        slow("qwen3_5_moe", False),
        slow("qwen3_vl_moe", False),
    ],
)
def test_screens_in_several_turns_train_as_in_transformers(seeing_models, tmp_path, kind, is_frozen):
    settings = screens_job(seeing_models[kind], tmp_path, train__freeze_vision=is_frozen)
    assert_equals_transformers(settings, train_here(settings))
    stored = [oracle.read_tensors(folder) for folder in (seeing_models[kind], tmp_path / "run/hf")]
    assert len({tuple(sorted((name, t.shape) for name, t in each.items())) for each in stored}) == 1
    rows = oracle.read_rows(tmp_path / "run/rollouts/step_000001.parquet")
    assert [*{row["episode_id"]: len(row["images"]) for row in rows}.values()] == [3] * 8


def test_a_frozen_tower_encodes_each_picture_once_for_engine_actor_reference_and_critic(
    seeing_models, tmp_path
):
    changes = dict(algorithm__kl_coef=0.1, algorithm__estimator="gae", reward__fn=f"{SCREENS}:look")
    metrics = train_here(job(seeing_models["qwen3_vl"], tmp_path, **changes), "ppo")
    assert [step["speed/images_encoded"] for step in metrics] == [3 + 1, 0]  # with the test picture
    assert len(list((tmp_path / "run/episode_images").iterdir())) == 3
    notes = {row["notes"] for row in read_rows(tmp_path / "run/trajectories/train_000001.csv")}
    assert {json.loads(each)["look/sizes"] for each in notes} == {
        "[]",
        "[[24, 16], [24, 16]]",
        "[[40, 16], [40, 16]]",
    }


def test_a_run_with_a_learning_tower_resumes_to_the_bit_exports_and_replays(seeing_models, tmp_path):
    changes = dict(train__freeze_vision=False, checkpoint__every=1, data__image_kwargs__max_pixels=256)
    whole, parts = (job(seeing_models["qwen3_vl"], tmp_path / name, **changes) for name in ("whole", "parts"))
    train_here(whole)
    train_here(parts | {"train.steps": 1})
    with pytest.raises(UserError, match="the model's vision tower"):
        train_here(parts | {"train.freeze_vision": True, "run.allow_changes": "[train.freeze_vision]"})
    train_here(parts)
    run = whole["run.dir"]
    assert outcome(parts["run.dir"]) == outcome(run)

    export_checkpoint(run, tmp_path / "exported", None, None)
    trained = oracle.read_tensors(run / "hf")
    assert oracle.worst_error(oracle.read_tensors(tmp_path / "exported"), trained)[0] == 0
    assert oracle.image_processor(tmp_path / "exported").size["longest_edge"] == 256

    moved = shutil.move(run, tmp_path / "moved")
    replay = whole | {"run.dir": tmp_path / "replay", "rollout.replay": moved / "rollouts"}
    train_here(replay)
    assert oracle.worst_error(oracle.read_tensors(tmp_path / "replay/hf"), trained)[0] == 0
    assert pq.read_schema(moved / "rollouts/step_000001.parquet").metadata[b"megarl.format"] == b"2"
    with pytest.raises(UserError, match=r"data\.image_kwargs must be those of the run that saved it"):
        train_here(replay | {"run.dir": tmp_path / "other", "data.image_kwargs.max_pixels": 128})


def test_a_rerun_moves_the_earlier_runs_images_with_its_trajectories(seeing_models, tmp_path):
    for _ in range(2):
        train_here(job(seeing_models["qwen3_vl"], tmp_path, train__steps=1, checkpoint__every=0))
    for run in (tmp_path / "run", tmp_path / "run/previous/1"):
        rows = [row for row in read_rows(run / "trajectories/train_000001.csv") if row["messages"]]
        paths = {json.loads(row["messages"])[0]["content"][1]["image"] for row in rows}
        assert len(paths) == 3 and all((run / "trajectories" / path).is_file() for path in paths)
        assert {row["prompt"] for row in rows} == {"see <image>?"}


def loss_in_transformers(model, conversations):
    """The mean loss on the assistant's tokens. A message is its role and its texts and pictures."""
    tokenizer, network, scores = (
        transformers.AutoTokenizer.from_pretrained(model),
        oracle.load_model(model),
        [],
    )
    for messages in conversations:
        ids, labels, images = [], [], []
        for role, *parts in messages:
            ids += tokenizer.encode(f"{role[0]}:", add_special_tokens=False)
            start = len(ids)
            for part in [*parts, "</s>"]:
                if isinstance(part, str):
                    ids += tokenizer.encode(part, add_special_tokens=False)
                else:
                    images.append(dict(path=part, offset=len(ids) + 1))
                    ids += image_ids(model, PIL.Image.open(part))
            labels += [-100] * (start - len(labels))
            labels += ids[start:] if role == "assistant" else [-100] * (len(ids) - start)
        row = dict(input_ids=ids[:-1], labels=labels[1:], images=images)
        scores.append(oracle.token_scores(network, row, 1)[0])
    return pytest.approx(-torch.cat(scores).mean().item(), rel=1e-5)


def test_supervised_rows_and_exported_episodes_train_on_their_images(seeing_models, tmp_path):
    model = seeing_models["qwen3_vl"]
    settings = job(model, tmp_path, train__steps=1, sft__rows_per_step=3)
    sft = {key: value for key, value in settings.items() if not key.startswith(("reward", "rollout"))}
    rows = [{"prompt": "see", "completion": "it", "image": f"{number}.png"} for number in range(3)]
    (step,) = train_here(sft | {"data.train": write_jsonl(tmp_path / "sft.jsonl", rows)}, "sft")
    shown = [[("user", tmp_path / row["image"], "see"), ("assistant", "it")] for row in rows]
    assert step["actor/loss"] == loss_in_transformers(model, shown)

    changes = dict(train__steps=1, rollout__stop="[a, e, i, o, u, A, E]", rollout__group_size=8)
    train_here(screens_job(model, tmp_path / "rl", **changes))
    best = tmp_path / "best.jsonl"
    assert export_best(tmp_path / "rl/run", best, min_reward=-1, per_prompt=1) == 2
    shutil.rmtree(tmp_path / "rl")
    again = {"data.train": best, "run.dir": tmp_path / "again", "sft.rows_per_step": 2}
    (step,) = train_here(sft | again | {"data.allow": "image_marks"}, "sft")

    def parts(content):
        return (
            [content]
            if isinstance(content, str)
            else [p.get("text") or tmp_path / p["image"] for p in content]
        )

    exported = [json.loads(line)["messages"] for line in best.read_text().splitlines()]
    shown = [[(message["role"], *parts(message["content"])) for message in each] for each in exported]
    assert step["actor/loss"] == loss_in_transformers(model, shown)
    sizes = [PIL.Image.open(part).size for _, *rest in shown[0] for part in rest if not isinstance(part, str)]
    assert sizes == [(40, 16), (16, 32), (24, 16)]


def test_an_agent_can_pass_its_rows_images_on_and_the_judge_sees_all_of_them(seeing_models, tmp_path):
    changes = dict(agent__fn=f"{SCREENS}:agent", train__steps=1, rollout__group_size=2, reward__fn="judge")
    with mock_judge() as judge:
        arguments = {f"reward.args.{name}": value for name, value in judge.args.items()}
        settings = job(seeing_models["qwen3_vl"], tmp_path, **changes) | arguments
        assert_equals_transformers(settings, train_here(settings))
    contents = [call["body"]["messages"][1]["content"] for call in judge.calls]
    assert sorted(sum(part["type"] == "image_url" for part in each) for each in contents) == [1, 1] + [2] * 6
    assert str(tmp_path) not in json.dumps(contents) and "megarl-images" not in json.dumps(contents)


def test_a_tools_image_is_a_part_of_its_result():
    step = run_to_end(
        ToolEnv([f"{SCREENS}:screenshot"]).step(
            '<tool_call>{"name": "screenshot", "arguments": {"window": 2}}</tool_call>'
        )
    )
    ((text, image),) = [message["content"] for message in step.observation]
    assert text == {"type": "text", "text": "window 2"} and image == {"type": "image", "image": picture(2)}


@pytest.mark.parametrize(
    "part",
    [
        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}},
        {"type": "image", "data": "AAAA", "mimeType": "image/png"},
        {"type": "input_image", "image_url": "data:;base64,AAAA"},
    ],
)
def test_a_tools_image_never_becomes_text(part):
    (message,) = read_messages([{"role": "tool", "content": as_content({"screen": part, "url": "x"})}])
    assert message.parts == (
        Text('{"screen": "(image 1 below)", "url": "x"}'),
        ImageSource("data:;base64,AAAA"),
    )
    assert as_content(part) == [part] and as_content([{"s": picture(0)}])[1]["image"] == picture(0)
    found = {"type": "image", "url": "https://a/b", "title": "c"}
    assert as_content(found) == json.dumps(found)


def test_an_environment_that_leaves_out_its_rows_image_stops_the_run(seeing_models, tmp_path):
    settings = screens_job(seeing_models["qwen3_vl"], tmp_path, env__cls=f"{SCREENS}:TextOnly")
    with pytest.raises(UserError, match="has an image, but reset returned none"):
        train_here(settings)


def test_an_environments_image_stops_a_run_whose_model_takes_none_and_a_broken_one_fails_its_episode(
    models, seeing_models, tmp_path
):
    settings = screens_job(models["llama"], tmp_path) | {"data.train": "null"}
    with pytest.raises(UserError, match=r"gives images only to qwen3_5, .* not to llama"):
        train_here(settings)
    broken = settings | {"model.path": seeing_models["qwen3_vl"], "env.args.fault": True, "train.steps": 50}
    with pytest.raises((UserError, RunError), match="an image is damaged"):
        train_here(broken)


def test_a_teacher_of_another_family_scores_with_its_own_tower(seeing_models, tmp_path):
    teacher = seeing_models["qwen3_5"]
    settings = job(seeing_models["qwen3_vl"], tmp_path, teacher__path=teacher, train__steps=1)
    assert_equals_transformers(settings, train_here(settings), teacher=teacher)


@pytest.mark.parametrize("kind", ["idefics3", slow("qwen3_vl")])
def test_peft_loads_an_adapter_that_was_trained_on_images(seeing_models, tmp_path, kind):
    metrics = train_here(job(seeing_models[kind], tmp_path, lora__rank=4, algorithm__kl_coef=0.1))
    assert max(step["rollout/logprob_gap"] for step in metrics) < 1e-5 < metrics[-1]["actor/kl"]
    row = next(
        row for row in oracle.read_rows(tmp_path / "run/rollouts/step_000001.parquet") if row["images"]
    )
    folders = [
        (seeing_models[kind], tmp_path / "run/adapter"),
        (tmp_path / "run/hf",),
        (seeing_models[kind],),
    ]
    adapted, merged, base = (oracle.token_scores(oracle.load_model(*each), row, 1)[0] for each in folders)
    assert (adapted - merged).abs().max() < 1e-5 and (adapted - base).abs().max() > 1e-3
    train_here(
        job(seeing_models[kind], tmp_path / "next", lora__path=tmp_path / "run/adapter", train__steps=1)
    )


@pytest.mark.parametrize("backward", [False, True])
def test_a_pass_that_runs_out_of_memory_gives_the_tower_the_same_gradient(seeing_models, tmp_path, backward):
    settings = job(seeing_models["qwen3_vl"], tmp_path, train__freeze_vision=False, train__steps=1)
    with Fault(calls=(6,), backward=backward) as fault:  # the test picture takes four passes
        metrics = train_here(settings | {"train.micro_batch_tokens": 50})
    assert fault.raised == 1
    assert_equals_transformers(settings, metrics)


@pytest.mark.parametrize(
    ("fault", "message"),
    [("spans", "ignores the pixels"), ("positions", "numbers an image's tokens like text")],
)
def test_the_start_up_check_names_an_engines_fault_below_the_gap_limit(
    seeing_models, tmp_path, monkeypatch, fault, message
):
    def faulty(network, packed, features=Network.features):
        return features(network, replace(packed, **{fault: () if fault == "spans" else None}))

    monkeypatch.setattr(Network, "features", faulty)
    if fault == "positions":
        monkeypatch.setattr(
            "megarl.engines.local.graph.DecodeInputs.rope_positions", property(lambda self: self.positions)
        )
    with pytest.raises(RunError, match=message):
        train_here(
            job(seeing_models["qwen3_vl"], tmp_path, rollout__max_logprob_gap=5, rollout__stop_on_gap=False)
        )


def test_check_shows_the_images_and_counts_the_tower(seeing_models, tmp_path, capsys):
    settings = job(seeing_models["qwen3_vl"], tmp_path, train__freeze_vision=False)
    assert check("grpo", overrides(settings), 0, 80, 8)
    output, stored = capsys.readouterr().out, oracle.read_tensors(seeing_models["qwen3_vl"])
    tower = sum(tensor.numel() for name, tensor in stored.items() if oracle.is_in_tower(name))
    assert "3 images, of 7 tokens on average, and 10 at most" in output and "<|image_pad|> x " in output
    assert f"The vision tower has {tower:,} parameters, and is trained" in output
    assert f"Parameters that are trained: {sum(map(torch.numel, stored.values())):,}" in output


@pytest.mark.slow
def test_a_checkpoint_with_a_tower_resumes_at_another_layout(seeing_models, tmp_path):
    changes = dict(train__freeze_vision=False, checkpoint__every=1, rollout__max_staleness=0)
    settings = screens_job(seeing_models["qwen3_vl"], tmp_path, env__processes=1, **changes)
    run_ranks(
        4, "megarl.recipes.grpo", *overrides(settings), "train.steps=1", "parallel.pp=2", "parallel.tp=2"
    )
    run_ranks(3, "megarl.recipes.grpo", *overrides(settings))
    assert_equals_transformers(settings, read_metrics(tmp_path / "run"))


@pytest.mark.slow
def test_stale_episodes_keep_their_images_and_bf16_stays_close(seeing_models, tmp_path):
    changes = dict(rollout__max_staleness=2, train__steps=5, train__freeze_vision=False)
    stale = train_here(screens_job(seeing_models["qwen3_5"], tmp_path / "stale", **changes))
    assert [step["rollout/logprob_gap"] < 1e-5 for step in stale] == [True] * 5
    rounded = train_here(
        job(seeing_models["qwen3_vl"], tmp_path, model__dtype="bfloat16", train__freeze_vision=False)
    )
    assert [step["rollout/logprob_gap"] < 0.03 for step in rounded] == [True] * 2
