"""Which value each parameter of a reward gets."""

import pytest

from megarl import UserError
from megarl.rewards.signatures import UserReward
from megarl.rollout.attempt import Attempt

ROW = {"question": "Q", "answer": "A", "level": 3, "solution": "S", "source": "web", "output": "O"}
ASKED, SAID = [{"role": "user", "content": "P"}], [{"role": "assistant", "content": "R"}]
ATTEMPT = Attempt(ROW, ASKED, "R", continuation=SAID, source="file", conversational=False)


def received(parameters, is_group_fn=False, **args):
    function = eval(f"lambda {parameters}: locals()")
    return UserReward(function, "reward.fn", args, is_group_fn).begin([ATTEMPT])[0]


@pytest.mark.parametrize(
    ("parameters", "expected"),
    [
        ("prompt, response", dict(prompt="P", response="R")),
        ("prompt, completion", dict(prompt="P", completion="R")),
        ("response, answer", dict(response="R", answer="A")),
        ("row, response", dict(row=ROW, response="R")),
        ("response", dict(response="R")),
        ("prompt, response, answer", dict(prompt="P", response="R", answer="A")),
        ("question, completion, answer", dict(question="Q", completion="R", answer="A")),
        ("response, *, level, other=1", dict(response="R", level=3, other=1)),
        ("messages, answer", dict(messages=ASKED + SAID, answer="A")),
        ("text, example", dict(text="R", example=ROW)),
        ("text, example=None, /", dict(text="R", example=ROW)),
        ("*values", dict(values=("R", ROW))),
        ("output, row", dict(output="R", row=ROW)),  # although a column has that name
        ("question, output", dict(question="Q", output="R")),
        ("output, example", dict(output="R", example=ROW)),
        ("question, output, answer", dict(question="Q", output="R", answer="A")),
        ("text, output", dict(text="R", output="O")),
        ("solution, answer", dict(solution="R", answer="A")),
        ("response, row, level=0.5", dict(response="R", row=ROW, level=0.5)),
        ("response, row, level=None", dict(response="R", row=ROW, level=3)),
        ("output, ground_truth", dict(output="R", ground_truth="A")),
        ("source, solution, truth, extra", dict(source="file", solution="R", truth="A", extra={})),
        ("source, solution, answer", dict(source="file", solution="R", answer="A")),
    ],
)
def test_known_names_are_bound_by_name_and_the_others_by_position(parameters, expected):
    assert received(parameters) == expected


def test_a_group_function_and_reward_args_are_bound_likewise():
    assert received("answer, responses, level", True, level=9) == dict(answer="A", responses=["R"], level=9)


def test_a_parameter_that_nothing_fills_is_named():
    with pytest.raises(UserError, match=r"nothing gives it 'difficulty'.*level"):
        received("response, row, difficulty")


def test_neither_the_reference_nor_the_reply_is_guessed():
    with pytest.raises(UserError, match="Name the parameter for the model's reply `response`"):
        received("question, solution")
    reward = UserReward(lambda response, answer: 1, "reward.fn", {}, False)
    with pytest.raises(UserError, match="nothing gives it 'answer'"):
        reward.check_columns(Attempt({"label": "A"}, ASKED, "R"))
