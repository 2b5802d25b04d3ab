"""What the conversation, the samples and the rewards make of a turn that a stop string ends."""

import asyncio
import json

import pytest

import megarl
from megarl.chat.message import Message
from megarl.chat.template import Chat
from megarl.data.order import Prompt
from megarl.data.rows import Example
from megarl.engines.protocol import Completion
from megarl.rollout.record import EpisodeRecord
from megarl.rollout.task import SingleReply
from megarl.samples import Scoring
from tests.support.kept_oracle import read_rows, trained
from tests.support.running import FORKED_SGLANG, ROOT, small_job, train_here, write_jsonl
from tests.support.scripted import ScriptedEngine, make_runner
from tests.support.tiny import BOS, TEMPLATE, make_tokenizer

STRIPPING = TEMPLATE.replace("m.content", "m.content.split('|')[-1]")
EXAMPLE = Example({}, [Message.of("user", "q")], "test")
TRIMMING = TEMPLATE.replace("m.content", "m.content | trim")


def converse(template, pieces, string, turns):
    """Each reply is `pieces`, tokenised one by one. Returns the texts of the replies and of the samples."""
    tokenizer = make_tokenizer(template)
    ids = [token for piece in pieces for token in tokenizer.encode(piece)]
    node = (record := EpisodeRecord(Chat(tokenizer))).root
    for _ in range(turns):
        node = record.append(node, [Message.of("user", "q")])
        node = record.add_reply(node, Completion(ids, [-1.0] * len(ids), True, stop_string=string))
    samples = list(record.samples(0, 0, Scoring()))
    assert [label for sample in samples for label in sample.labels[sample.trained]] == ids * turns
    spelled = [tokenizer.convert_ids_to_tokens([*each.input_ids, each.labels[-1]]) for each in samples]
    return {turn.reply.text for turn in record.turns}, [
        "".join(each).replace("ab", "[ab]") for each in spelled
    ]


@pytest.mark.parametrize("turns", [2, 20])
@pytest.mark.parametrize(("string", "text"), [("xab", "xab"), ("xa", "xa")])
def test_the_end_of_turn_follows_the_last_token_whole_and_the_turns_merge(string, text, turns):
    assert converse(TEMPLATE, ["x", "ab"], string, turns) == (
        {text},
        ["</s>".join(["u:q</s>a:x[ab]"] * turns)],
    )


@pytest.mark.parametrize("turns", [2, 20])
def test_rewritten_history_keeps_the_token_that_ran_past_the_string(turns):
    replies, samples = converse(STRIPPING, ["hm|x", "ab"], "xa", turns)
    assert replies == {"hm|xa"}
    assert samples == ["u:q</s>a:x[ab]</s>" * n + "u:q</s>a:hm|x[ab]" for n in range(turns)]


def test_a_template_may_trim_the_string_from_history():
    assert converse(TRIMMING, ["x\n"], "\n", 2) == ({"x\n"}, ["u:q</s>a:x\n", "u:q</s>a:x</s>u:q</s>a:x\n"])


@pytest.mark.parametrize("engine", ["local", pytest.param("sglang", marks=pytest.mark.slow)])
def test_a_run_stops_in_training_and_in_evaluation(models, tmp_path, monkeypatch, capsys, engine):
    """`a` ends inside the token `ab`, and `<s>` is a special token that is no stop token."""
    monkeypatch.setenv("PYTHONPATH", FORKED_SGLANG["PYTHONPATH"])
    strings, tokenizer = ["a", "<s>", "\n", "7"], make_tokenizer()
    settings = small_job(
        models["qwen2"],
        tmp_path,
        env__cls=f"{ROOT}/tests/support/envs.py:Counting",
        reward__fn="null",
        data__eval=write_jsonl(tmp_path / "eval.jsonl", [{"prompt": "q"}]),
        eval__temperature=2,
        eval__group_size=4,
        log__trajectories="jsonl",
        rollout__engine=engine,
        rollout__stop=json.dumps(strings),
        rollout__temperature=2,
        rollout__max_new_tokens=70,
        rollout__save=True,
        train__steps=1,
    )
    metrics = train_here(settings)[-1]
    assert 'ends at any of ["a", "<s>", "\\n", "7"]' in capsys.readouterr().out
    assert metrics["rollout/logprob_gap"] < 1e-4 and metrics["rollout/truncated"] == 0
    last_tokens = {tokenizer.decode(trained(row, "labels")[-1:]) for row in read_rows(tmp_path / "run")}
    assert "ab" in last_tokens and last_tokens <= {*strings, "ab", "</s>", "<|end|>"}
    for split in ("train", "eval"):
        lines = (tmp_path / f"run/trajectories/{split}_000001.jsonl").read_text().splitlines()
        episodes = list(map(json.loads, lines))
        replies = [each["content"] for episode in episodes for each in episode["messages"] if "turn" in each]
        stopped = [reply for reply in replies if any(string in reply for string in strings)]
        assert stopped and {episode["ending"] for episode in episodes} == {"finished"}
        assert not any(string in reply[:-1] for reply in stopped for string in strings)
    assert megarl.load_config([str(tmp_path / "run/config.yaml")]).rollout.stop == strings
    with pytest.raises(megarl.UserError, match=r"rollout\.stop: .* -> \['b'\]"):
        train_here(settings | {"train.steps": 2, "rollout.stop": "b"})


def test_a_special_token_that_is_the_stop_string_stays_in_the_graded_text():
    engine = ScriptedEngine(answer=lambda request: Completion([3, BOS], [-1, -1], True, stop_string="<s>"))
    episode = asyncio.run(make_runner(engine, SingleReply()).run(Prompt(0, EXAMPLE, 0), 0))
    assert episode.attempt.response == episode.continuation[0]["content"] == "a<s>"
