"""Multi-turn episodes, with an engine that says what each test needs it to."""

import asyncio
import json
import signal
from contextlib import closing

import psutil
import pytest
import transformers

from megarl import UserError
from megarl.chat.message import Message
from megarl.chat.replies import find_calls
from megarl.chat.template import Chat
from megarl.columns import REWARDS
from megarl.concurrency import run_to_end
from megarl.config.env import EnvConfig
from megarl.data.order import Prompt
from megarl.data.rows import Example
from megarl.engines.protocol import Completion
from megarl.envs.calculator import calculator
from megarl.envs.hosted import Environments
from megarl.errors import Outage
from megarl.outcomes import Dropped
from megarl.rewards.scheme import Scheme
from megarl.rewards.scoring import RewardScorer
from megarl.rollout.record import EpisodeRecord
from tests.support import envs
from tests.support.grading import open_scorer
from tests.support.running import small_job, train_here, write_jsonl
from tests.support.scripted import ScriptedEngine, make_runner
from tests.support.simulated import SimulatedRank
from tests.support.tiny import EOS, make_tokenizer

TOKENIZER = make_tokenizer()
STRIPPING = (
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content.split('</think>')[-1] | trim }}</s>{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)
WITH_TOOLS = "{% for tool in tools %}[{{ tool.function.name }}]{% endfor %}" + TOKENIZER.chat_template


def spell(text):
    """One id a character, though the tokenizer has a single token for "ab"."""
    return TOKENIZER.convert_tokens_to_ids(list(text))


def play(
    cls,
    replies,
    rows=({},),
    template=TOKENIZER.chat_template,
    grader=None,
    rules=None,
    timeout=20,
    processes=0,
    **args,
):
    def answer(request):
        turn = request.order[1]
        text = (
            replies(TOKENIZER.decode(request.prompt)) if callable(replies) else replies[turn % len(replies)]
        )
        return Completion([*spell(text), EOS], [-1.0] * (len(text) + 1), True)

    name = cls if isinstance(cls, str) else f"tests.support.envs:{cls.__name__}"
    tasks = Environments(EnvConfig(name, args, timeout=timeout, processes=processes), bool(grader))
    limits = dict(max_prompt_tokens=2000, max_context=4000) | (rules or {})
    runner = make_runner(ScriptedEngine(answer=answer), tasks, make_tokenizer(template), **limits)

    async def one(number, row):
        episode = await runner.run(Prompt(number, Example(row, [Message.of("user", "Q")], ""), number), 0)
        if grader:
            await grader.grade(episode)
            await grader.finish([episode])
        return episode

    async def every():
        return await asyncio.gather(*(one(*pair) for pair in enumerate(rows)))

    with closing(tasks):
        return run_to_end(every())


def prompts(episode):
    return [TOKENIZER.decode(turn.prompt) for turn in episode.turns]


def trained_contexts(episode):
    """What stands before each run of trained positions."""
    return [
        sample.input_ids[: n + 1].tolist()
        for sample in episode.samples()
        for n, label in enumerate(sample.labels)
        if label != -100 and (n == 0 or sample.labels[n - 1] == -100)
    ]


def test_turns_that_extend_one_another_are_one_sample_that_keeps_the_sampled_ids():
    (episode,) = play(envs.Counting, ["ab", "c"])
    (sample,) = episode.samples()
    assert prompts(episode)[2] == "u:go</s>a:ab</s>u:more</s>a:c</s>u:more</s>a:"
    assert TOKENIZER.encode("ab")[0] not in sample.input_ids
    assert sample.labels[sample.labels != -100].tolist() == [
        *spell("ab"),
        EOS,
        *spell("c"),
        EOS,
        *spell("ab"),
        EOS,
    ]
    assert sample.columns[REWARDS][sample.labels[sample.trained] == EOS].tolist() == [
        turn.reward for turn in episode.turns
    ]
    assert trained_contexts(episode) == [turn.prompt.tolist() for turn in episode.turns]


def test_with_reasoning_stripped_each_turn_trains_once_on_the_context_that_it_saw():
    (episode,) = play(envs.Counting, ["why</think> ab\n", "a", "so</think>ab"], [{"turns": 4}], STRIPPING)
    assert prompts(episode)[3] == "u:go</s>a:ab</s>u:more</s>a:a</s>u:more</s>a:ab</s>u:more</s>a:"
    assert [sample.first_turn for sample in episode.samples()] == [0, 1, 3]
    assert trained_contexts(episode) == [turn.prompt.tolist() for turn in episode.turns]
    assert TOKENIZER.encode("ab")[0] not in episode.turns[3].prompt


def test_an_environment_can_replace_the_context_and_the_history_stays_whole():
    (episode,) = play(envs.Counting, ["x", "ab"], window=True)
    assert prompts(episode)[1:] == ["u:...</s>a:x</s>u:more</s>a:", "u:...</s>a:ab</s>u:more</s>a:"]
    assert trained_contexts(episode) == [turn.prompt.tolist() for turn in episode.turns]
    assert TOKENIZER.encode("ab")[0] not in episode.turns[2].prompt
    assert [m["content"] for m in episode.logged if m["role"] == "assistant"] == [
        "x",
        "x",
        "ab",
        "ab",
        "x",
        "x",
    ]


@pytest.mark.parametrize("limit", [dict(max_turns=2), dict(max_context=30)])
def test_a_limit_ends_that_episode_alone_and_keeps_what_it_earned(limit):
    endless, short = play(envs.Counting, ["abc"], [{"turns": 99}, {"turns": 1}], rules=limit)
    assert (len(endless.turns), endless.cut_short, endless.score) == (2, True, 2)
    assert (short.cut_short, short.score) == (False, 1)


@pytest.mark.parametrize(
    ("cls", "fault", "reason"),
    [
        (envs.Faulty, "raise", Dropped.ENV_ERROR),
        (envs.Faulty, "exit", Dropped.ENV_ERROR),
        (envs.Faulty, "tuple", Dropped.ENV_ERROR),
        (envs.Faulty, "hang", Dropped.TIMEOUT),
        (envs.Faulty, "none", Dropped.UNSCORABLE),
        (envs.Faulty, "nan", Dropped.UNSCORABLE),
        (envs.FaultyAsync, "raise", Dropped.ENV_ERROR),
        (envs.FaultyAsync, "exit", Dropped.ENV_ERROR),
        (envs.FaultyAsync, "hang", Dropped.TIMEOUT),
        (envs.Awkward, "hang in a thread", Dropped.TIMEOUT),
        (envs.Awkward, "cancel", Dropped.ENV_ERROR),
        (envs.Awkward, "exit in a task", Dropped.ENV_ERROR),
        (envs.Awkward, "ignore the deadline", Dropped.TIMEOUT),
        (envs.Awkward, "forget all", Dropped.ENV_ERROR),
    ],
)
def test_a_fault_costs_one_episode(cls, fault, reason):
    rows = [{"fault": None}, {"fault": fault}, {"fault": None}]
    episodes = play(cls, ["x"], rows, rules=dict(on_error="drop"), timeout=1)
    assert [(episode.score, episode.dropped) for episode in episodes] == [
        (1, None),
        (None, reason),
        (1, None),
    ]


@pytest.mark.parametrize(
    ("cls", "fault", "reason"),
    [
        (envs.Neighbour, "hold the GIL", Dropped.TIMEOUT),
        (envs.Neighbour, "spin", Dropped.TIMEOUT),
        (envs.Neighbour, "crash", Dropped.ENV_ERROR),
        (envs.AsyncNeighbour, "block", Dropped.TIMEOUT),
    ],
)
def test_in_child_processes_a_stuck_environment_costs_only_its_own_episode(cls, fault, reason):
    before = set(psutil.Process().children(recursive=True))
    rows = [{"fault": None}, {"fault": fault}, {"fault": None}]
    episodes = play(cls, ["x"], rows, rules=dict(on_error="drop"), timeout=1.5, processes=1)
    assert [(episode.score, episode.dropped) for episode in episodes] == [
        (2, None),
        (None, reason),
        (2, None),
    ]
    assert [len(episode.turns) for episode in episodes[::2]] == [2, 2]
    assert set(psutil.Process().children(recursive=True)) <= before


@pytest.mark.parametrize(
    ("on_limit", "outcome"), [("keep", 0), ("grade", 1), ("drop", Dropped.LIMIT), ("-2", -2)]
)
def test_an_episode_that_runs_out_of_turns_gets_what_the_user_chose(grader, on_limit, outcome):
    reply = call("calculator", expression="1") + " The answer is 42."
    rules = dict(max_turns=2, on_limit=on_limit)
    (episode,) = play("calculator", [reply], [{"answer": "42"}], grader=grader, rules=rules)
    assert (episode.dropped or episode.score, episode.ending) == (outcome, "turn_limit")
    assert episode.env_metrics == {"tool_calls": 2}


def play_group(*scripts, **options):
    """Each script lists what the steps of one of a group's episodes do."""
    episodes = play(envs.Scripted, ["x"], [{"script": script} for script in scripts], **options)
    run_to_end(RewardScorer(None, Scheme()).finish(episodes))
    return [episode.dropped or episode.score for episode in episodes]


STALLS, WRONG, RIGHT = [0, 0, 0], [-1], [1]


@pytest.mark.parametrize(
    ("scripts", "rules", "scores"),
    [
        ([STALLS, WRONG, RIGHT], {}, [-1, -1, 1]),
        ([STALLS, RIGHT], {}, [0, 1]),
        ([[0.5, 0, 0], WRONG], {}, [0.5, -1]),  # it has earned something
        ([[-0.25, -0.25, 0], [-2], [-2, -2, 0]], {}, [-2, -2, -4]),
        ([["raise"], [0.5, "raise"], WRONG], {}, [-1, -1, -1]),
        ([["raise"], RIGHT], {}, [0, 1]),
        ([["unscorable"], WRONG], {}, [Dropped.UNSCORABLE, -1]),
        ([[0.5, "raise"], STALLS, WRONG], dict(on_error="-3"), [-3, -1, -1]),
        ([["raise"], STALLS, WRONG], dict(on_error="drop", on_limit="keep"), [Dropped.ENV_ERROR, 0, -1]),
    ],
)
def test_stalling_or_crashing_never_beats_an_answer(scripts, rules, scores):
    assert play_group(*scripts, rules=dict(max_turns=2) | rules) == scores


def test_a_group_without_a_finished_episode_gets_the_floor_of_its_data_source(models, tmp_path):
    """Groups of one, as PPO and evaluation have them. The resumed step has only crashes."""
    scripts = [["raise"], WRONG, ["raise"], ["raise"]]
    rows = write_jsonl(tmp_path / "rows.jsonl", [{"script": script} for script in scripts])
    changes = dict(data__train=rows, data__eval=rows, data__shuffle=False, reward__fn="null", eval__every=1)
    changes |= dict(rollout__group_size=1, rollout__prompts_per_step=2, env__cls=f"{envs.__file__}:Scripted")
    changes |= dict(algorithm__estimator="gae")
    for steps in (1, 2):
        metrics = train_here(small_job(models["llama"], tmp_path, train__steps=steps, **changes), "ppo")
    assert [step["reward/mean"] for step in metrics if "reward/mean" in step] == [-1, -1]
    assert {step["eval/mean"] for step in metrics} == {-1}


def test_a_crash_or_a_hang_after_a_reply_gets_the_floor_in_a_worker_too():
    assert play_group(["crash"], ["hang"], WRONG, timeout=1, processes=1) == [-1, -1, -1]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_episodes_whose_process_a_signal_ends_are_played_again(tmp_path, number):
    killed_once = [{"signal": number, "unless": str(tmp_path / "sent")}, 1]
    assert play_group(killed_once, RIGHT, processes=1) == [1, 1]
    assert (tmp_path / "sent").exists()


def test_a_reset_that_fails_once_is_tried_again(tmp_path):
    (episode,) = play(envs.Scripted, ["x"], [{"script": RIGHT, "fails_unless": str(tmp_path / "failed")}])
    assert episode.score == 1 and (tmp_path / "failed").exists()


THINKING = TOKENIZER.chat_template + "<think>"
LAKE = dict(id="FrozenLake-v1", desc=["SG"], is_slippery=False)


def test_reasoning_is_no_action():
    (episode,) = play("gymnasium", ["<think>I am at 0, so go right.</think>2"], **LAKE)
    assert [turn.reward for turn in episode.turns] == [1]


@pytest.mark.parametrize(
    ("cls", "reply", "row", "options"),
    [
        ("gymnasium", "Perhaps 2", {}, LAKE),
        ("skyrl", "#### 18", {"env_class": "gsm8k", "reward_spec": {"ground_truth": "18"}}, {}),
    ],
)
def test_reasoning_that_the_template_opened_and_that_is_cut_off_earns_nothing(cls, reply, row, options):
    cut_off, finished = (
        play(cls, [each], [row], THINKING, rules=dict(max_turns=1), **options)[0]
        for each in (reply, f"hm</think>{reply}")
    )
    assert (cut_off.score, finished.score) == (0, 1)


def test_a_call_that_the_reasoning_only_considers_is_not_run(grader):
    replies = ["I might try " + call("calculator", expression="6 * 7")]
    (episode,) = play("calculator", replies, [{"answer": "42"}], WITH_TOOLS + "<think>", grader)
    assert (observations(episode), episode.score) == ([], 0)


def test_a_trl_function_gets_calls_parsed(tmp_path):
    (tmp_path / "seen.py").write_text(
        "import json\ndef f(completions, log_extra, **_):\n"
        "    log_extra('seen', list(map(json.dumps, completions)))\n    return [0]\n"
    )
    with open_scorer(f"{tmp_path}/seen.py:f") as scorer:
        replies = ["<think>hm</think>So: " + call("calculator", expression="1"), "1"]
        (episode,) = play("calculator", replies, grader=scorer)
    calls = [{"type": "function", "function": {"name": "calculator", "arguments": {"expression": "1"}}}]
    assert json.loads(episode.verdicts["f"].notes["seen"]) == [
        {"role": "assistant", "content": "So:", "reasoning_content": "hm", "tool_calls": calls},
        {"role": "tool", "name": "calculator", "content": "1"},
        {"role": "assistant", "content": "1"},
    ]


def test_a_trl_function_sees_every_message_of_a_long_episode(tmp_path):
    (tmp_path / "seen.py").write_text(
        "def f(completions, **_):\n    return [len(each) for each in completions]\n"
    )
    with open_scorer(f"{tmp_path}/seen.py:f") as scorer:
        (episode,) = play("calculator", [call("calculator", expression="1"), "1"], grader=scorer)
    assert episode.score == 3


def test_an_environment_that_never_works_stops_the_run_with_its_traceback():
    scorer = RewardScorer(None, Scheme(), player="env.cls")
    play(envs.Faulty, ["x"], [{}] * 8, grader=scorer)
    with pytest.raises(UserError, match=r"(?s)env\.cls has failed on 8 prompts.*envs\.py.*KeyError: 'fault'"):
        scorer.check_outage(SimulatedRank(0, 1, []))


def test_an_environment_that_stops_working_stops_the_run_although_the_policy_may_be_to_blame():
    scorer, alone = RewardScorer(None, Scheme(), player="env.cls"), SimulatedRank(0, 1, [])
    for rows in ([{"fault": None}], [{"fault": "raise"}] * 31):
        play(envs.Faulty, ["x"], rows, grader=scorer)
        scorer.check_outage(alone)
    play(envs.Faulty, ["x"], [{"fault": "raise"}], grader=scorer)
    with pytest.raises(Outage, match="32 prompts in a row"):
        scorer.check_outage(alone)


def test_a_slow_step_does_not_hold_up_other_episodes():
    assert [episode.dropped for episode in play(envs.Relay, ["x"], [{"turns": 1}, {"turns": 3}])] == [
        None,
        None,
    ]


def call(name, **arguments):
    return f'<tool_call>{{"name": "{name}", "arguments": {arguments}}}</tool_call>'.replace("'", '"')


@pytest.fixture(scope="module")
def grader():
    with open_scorer("math") as opened:
        yield opened


def observations(episode):
    return [message["content"] for message in episode.continuation if message["role"] == "tool"]


def test_tools_are_described_by_the_template_and_mistakes_come_back_as_observations(grader):
    replies = [
        call("absent"),
        call("secret", word="x") + "<tool_call>{oops</tool_call>",
        call("secret", word="life"),
        "42",
    ]
    (episode,) = play(
        "tools", replies, [{"answer": 42}], WITH_TOOLS, grader, tools="tests.support.envs:secret"
    )
    assert prompts(episode)[0] == "[secret]u:Q</s>a:"
    unknown, raised, malformed, result = observations(episode)
    assert "no tool 'absent'" in unknown and "KeyError" in raised and "is malformed" in malformed
    assert result == '{"answer": 42}'
    assert [turn.reward for turn in episode.turns] == [0, 0, 0, 1]
    assert len(list(episode.samples())) == 1


@pytest.mark.parametrize(
    ("last", "score"), [("It is 42.", 1), ("I give up.", 0), (call("calculator", expression="42"), 0)]
)
def test_tool_output_never_earns_reward_and_is_never_trained(grader, last, score):
    replies = [call("calculator", expression="6 * 7"), last]
    (episode,) = play("calculator", replies, [{"answer": "42"}], grader=grader, rules=dict(max_turns=2))
    assert "You may call these tools" in prompts(episode)[0] and prompts(episode)[1].endswith("t:42</s>a:")
    assert episode.score == score
    (sample,) = episode.samples()
    assert TOKENIZER.decode(sample.labels[sample.labels != -100]) == "</s>".join([*replies, ""])


@pytest.mark.parametrize(
    "reply",
    [
        '<|python_tag|>{"name": "f", "parameters": {}}',
        '[TOOL_CALLS] [{"name": "f"}]',
        'so</think><tool_call>{"name": "f"}',
        "Let me see. [TOOL_CALLS]f[ARGS]{}",
        'I will look.\n{"name": "f", "parameters": {"x": {"name": 1}}}',
        'So: <|python_tag|>{"name": "f", "parameters": {}}',
        "<tool_call>f</tool_call>",
    ],
)
def test_the_call_formats_of_the_supported_families_are_read(reply):
    assert [found.name for found in find_calls(reply)] == ["f"]


def test_the_calculator_does_arithmetic_and_nothing_else():
    assert [calculator(text) for text in ("(16 - 3) * 2.5", "0.1 + 0.2", "-2^3")] == ["32.5", "0.3", "-8"]
    for text, error in (("9**9**9**9", OverflowError), ("len('a')", ValueError), ("1 +", SyntaxError)):
        with pytest.raises(error):
            calculator(text)


def test_the_doors_game_is_won_only_by_reading_the_observations():
    reading = play("doors", lambda seen: seen.rpartition("The ")[2].split()[0], [{}] * 40)
    assert [episode.score for episode in reading] == pytest.approx([1] * 40)
    assert sum(episode.score for episode in play("doors", ["red"], [{}] * 40)) < 0.25 * 40


def test_a_real_gymnasium_game_can_be_won():
    options = dict(
        id="FrozenLake-v1", desc=["SF", "HG"], is_slippery=False, render_mode="ansi", instructions="Move."
    )
    (episode,) = play("gymnasium", ["hm", "I pick 2", "1"], **options)
    assert episode.opening[-1].text == "Move.\n\n[S]F\nHG"
    assert episode.continuation[1]["content"] == "Reply with a number from 0 to 3."
    assert [turn.reward for turn in episode.turns] == [0, 0, 1]


def test_a_gymnasium_environment_with_text_spaces_gets_the_reply():
    import gymnasium

    class Echo(gymnasium.Env):
        observation_space = action_space = gymnasium.spaces.Text(20)

        def reset(self, seed=None, options=None):
            super().reset(seed=seed)
            return "ping", {}

        def step(self, action):
            return action, float(action == "ping"), action == "ping", False, {}

    gymnasium.register("Echo-v0", Echo)
    (episode,) = play("gymnasium", ["pong", " ping"], id="Echo-v0")
    assert [turn.reward for turn in episode.turns] == [0, 1]


def test_a_real_reasoning_gym_task_scores_the_answer_to_its_own_question():
    import reasoning_gym

    entry = reasoning_gym.create_dataset("chain_sum", size=1, seed=5, max_terms=3)[0]
    for reply, score in [
        (f"<think>1</think><answer>{entry['answer']}</answer>", 1),
        (entry["answer"], 1),
        ("", 0),
    ]:
        (episode,) = play(
            "reasoning_gym", [reply], [{"seed": 5}], task="chain_sum", max_terms=3, system_prompt=""
        )
        assert (episode.opening[-1].text, episode.score) == (entry["question"], score)
    with pytest.raises(UserError, match="cannot make the task 'chain_some'"):
        play("reasoning_gym", [""], task="chain_some")


def test_a_real_skyrl_environment_pays_turn_by_turn():
    row = {
        "env_class": "gsm8k_multi_turn",
        "reward_spec": {"ground_truth": "18"},
        "extra_info": {"max_turns": 4},
    }
    (episode,) = play("skyrl", ["#### 17", "#### 18"], [row])
    assert [turn.reward for turn in episode.turns] == [0.05, 1]


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (EnvConfig("json:JSONDecoder"), "needs the methods"),
        (EnvConfig("doors", {"room": 2}), "env.args do not fit"),
        (EnvConfig("calculator"), "needs reward.fn"),
    ],
)
def test_an_environment_that_cannot_work_is_refused(config, message):
    with pytest.raises(UserError, match=message):
        Environments(config, has_reward=False)


def test_async_state_that_episodes_share_lasts_from_one_collection_to_the_next():
    for _ in range(2):
        assert [episode.score for episode in play(envs.Awkward, ["x"], [{"fault": None}] * 4)] == [1] * 4


def test_a_reset_that_sometimes_fails_does_not_stop_the_run():
    episodes = play(envs.Awkward, ["x"], ([{"fault": None}] * 3 + [{}]) * 10)
    assert [episode.score for episode in episodes] == [1, 1, 1, None] * 10


@pytest.mark.parametrize(
    ("reply", "names"),
    [
        ("<tool_call><function=f><parameter=x>abc", [None]),
        ('<tool_call><function=f>{"x": "a"}</function></tool_call>', [None]),
        ("<tool_call><function=f></function>\n<function=g></function></tool_call>", ["f", "g"]),
        ('{"name": "f", "parameters": {}}; {"id": "1", "name": "g", "arguments": {}}', ["f", "g"]),
        ('<|python_tag|>{"name": "f", "parameters": {}}\n{"name": "g", "parameters": {}}', ["f", "g"]),
        ('{"name": "f", "arguments": {', [None]),
    ],
)
def test_no_call_is_lost_and_a_malformed_one_is_not_run(reply, names):
    assert [found and found.name for found in find_calls(reply)] == names


def test_an_answer_in_json_is_not_a_call():
    assert find_calls('{"name": "Alice", "age": 3}') == []


def test_results_come_from_the_user_where_the_template_refuses_tool_messages(grader):
    strict = "{% for m in messages if m.role == 'tool' %}{{ raise_exception('id') }}{% endfor %}" + WITH_TOOLS
    replies = [call("calculator", expression="6 * 7"), "42"]
    (episode,) = play("calculator", replies, [{"answer": "42"}], strict, grader)
    assert prompts(episode)[1].endswith("u:42</s>a:") and episode.score == 1


def test_replies_with_equal_text_keep_their_own_ids_after_a_rewrite():
    asking, saying = Message.of("user", "q"), Message.of("assistant", "ab")
    record = EpisodeRecord(Chat(TOKENIZER))
    node = record.root
    for ids in (spell("ab"), TOKENIZER.encode("ab")):
        node = record.add_reply(record.append(node, [asking]), Completion([*ids, EOS], [], True))
    rewritten = record.append(record.root, [saying, asking, saying, asking])
    assert "|".join(TOKENIZER.convert_ids_to_tokens(record.prompt(rewritten))).startswith(
        "a|:|a|b|</s>|u|:|q|</s>|a|:|ab|"
    )


def test_a_sentencepiece_conversation_grows_as_its_tokenizer_would_write_it():
    pieces = ["<unk>", "<s>", "</s>", "▁", "a", "q", "[", "]", "h", "▁h"]
    tokenizer = transformers.LlamaTokenizer({piece: n for n, piece in enumerate(pieces)}, [("▁", "h")])
    template = (
        "{% for m in messages %}{{ '[q]' if m.role == 'user' else ' ' + m.content + '</s>' }}{% endfor %}"
    )
    asking = Message.of("user", "q")
    record = EpisodeRecord(Chat(tokenizer, template))
    reply = record.add_reply(record.append(record.root, [asking]), Completion([9, 2], [], True))
    assert record.prompt(record.append(reply, [asking])).tolist() == tokenizer.encode("[q] h</s>[q]")
