import asyncio
import math

import pytest

from megarl import UserError
from megarl.columns import REWARDS, ROLLOUT_LOGPROBS
from megarl.engines.protocol import Completion
from megarl.outcomes import Dropped
from tests.support.scripted import ScriptedEngine, make_prompts, make_runner
from tests.support.tiny import EOS, make_tokenizer

ZERO, A, B, X, Y, Z = make_tokenizer().convert_tokens_to_ids(list("0abxyz"))


def play(completion, **options):
    runner = make_runner(
        ScriptedEngine(answer=lambda request: completion), tokenizer=make_tokenizer(None), **options
    )
    return asyncio.run(runner.run(make_prompts([[0.25]], ["xyz"])[0], 0))


def test_a_prompt_of_3_and_a_response_of_2_train_outputs_2_and_3_with_the_eos_that_equals_pad():
    assert make_tokenizer().pad_token_id == EOS
    (sample,) = play(Completion([ZERO, EOS], [-1.0, -2.0], finished=True)).samples()
    assert sample.input_ids.tolist() == [X, Y, Z, ZERO]
    assert sample.labels.tolist() == [-100, -100, ZERO, EOS]
    assert sample.columns[ROLLOUT_LOGPROBS].tolist() == [-1, -2]
    assert sample.columns[REWARDS].tolist() == [0, 0.25]


def test_sampled_tokens_are_trained_as_they_were_sampled():
    assert len(make_tokenizer().encode("ab")) == 1
    (sample,) = play(Completion([ZERO, A, B], [-1.0] * 3, finished=False)).samples()
    assert sample.labels.tolist()[2:] == [ZERO, A, B]


@pytest.mark.parametrize(
    ("completion", "reason"),
    [
        (Completion([], [], False), Dropped.NO_TOKENS),
        (Completion([ZERO, EOS], [-1.0], True), Dropped.MISALIGNED_LOGPROBS),
        (Completion([ZERO, EOS], [-1.0, math.nan], True), Dropped.MISALIGNED_LOGPROBS),
        (Completion([ZERO, EOS], [None, -1.0], True), Dropped.MISALIGNED_LOGPROBS),
    ],
)
def test_a_faulty_completion_makes_the_episode_unusable(completion, reason):
    episode = play(completion)
    assert (episode.dropped, episode.score) == (reason, None)


def test_a_reply_is_limited_to_the_room_left_in_the_context():
    engine = ScriptedEngine()
    runner = make_runner(engine, tokenizer=make_tokenizer(None), max_context=5)
    asyncio.run(runner.run(make_prompts([[0]], ["xyz"])[0], 0))
    assert engine.requests[0].max_new_tokens == 2


def test_a_prompt_token_that_the_model_lacks_is_named():
    with pytest.raises(UserError, match="the token 'z'"):
        play(None, vocab=Z)
