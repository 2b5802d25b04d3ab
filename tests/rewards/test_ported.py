from tests.support.grading import ask, grade_together, open_scorer
from tools.compare_rewards import REPLIES

# What `tools/compare_rewards.py` prints with TRL 1.20.0 and verl 0.9.1.
THEIRS = {
    "trl_format": [1.0, 0.0, 0.0, 0.0],
    "trl_rank": [0.5, 0.0, 0.25, 0.5],
    "trl_curriculum": [1.5, 0.5, 1.5, 0.5],
    "verl_single": [1.0, 0.25, 1.0, 0.25],
    "verl_batch": [0.625, 0.125, 0.625, 0.125],
}


def test_ported_functions_score_as_they_do_in_trl_and_verl():
    row = {"ground_truth": "42", "reward_model": {"ground_truth": "42"}, "extra_info": {"level": 2}}
    names = [f"tests.support.ported_rewards:{name}" for name in THEIRS]
    with open_scorer(*names, args={"format_score": 0.125}) as scorer:
        scorer.steps_done = 5
        episodes = grade_together(scorer, REPLIES, ask(row, conversational=True))
    assert {name: [episode.function_rewards[name] for episode in episodes] for name in THEIRS} == THEIRS
