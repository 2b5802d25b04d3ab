"""Reading SGLang's replies, and choosing where a request goes."""

import base64
import json

import numpy as np
import pytest

from megarl.engines.sglang.attention_ranks import AttentionRanks
from megarl.engines.sglang.replies import parse_reply, read_routes
from megarl.errors import RunError
from megarl.models.pretrained import Pretrained


def reply_with(chosen):
    meta_info = {
        "id": "a",
        "routed_experts": base64.b64encode(chosen.astype("int32").tobytes()).decode(),
        "n": 1,
    }
    reply = parse_reply(json.dumps({"meta_info": meta_info, "output_ids": [5]}, separators=",:").encode())
    assert reply["output_ids"] == [5] and isinstance(reply["meta_info"]["routed_experts"], memoryview)
    return reply["meta_info"]


@pytest.mark.parametrize("tokens", [1, 191, 192, 193, 1000])
def test_routes_of_any_length_are_read_whole_after_those_already_known(models, tokens):
    model = Pretrained(str(models["qwen3_moe"])).architecture
    chosen = np.random.default_rng(0).random((tokens, 4, 4)).argsort(2)[..., :2]
    (routes,) = read_routes(reply_with(chosen), model, 7, 7 + tokens).values()
    assert routes.dtype == np.int16 and not routes[:7].any()
    assert np.array_equal(routes[7:], np.sort(chosen, 2))
    with pytest.raises(RunError, match="did not return the experts of every token"):
        read_routes(reply_with(chosen), model, 6, 7 + tokens)
    chosen[-1, -1] = 0
    with pytest.raises(RunError, match="did not return the experts of every token"):
        read_routes(reply_with(chosen), model, 7, 7 + tokens)


def test_a_group_shares_an_attention_rank_and_each_episode_keeps_its_own():
    ranks = AttentionRanks(4)
    first = [ranks.rank_of(episode, b"prompt %d" % (episode // 8)) for episode in range(32)]
    assert first == [rank for rank in range(4) for _ in range(8)]
    assert [ranks.rank_of(episode, b"a later turn") for episode in range(32)] == first
    for episode in range(16, 24):
        ranks.close(episode)
    assert ranks.rank_of(99, b"another") == 2


def test_episodes_that_all_begin_alike_are_spread_over_the_attention_ranks():
    ranks = AttentionRanks(4)
    counts = np.bincount([ranks.rank_of(episode, b"the same opening") for episode in range(400)])
    assert len(counts) == 4 and counts.max() <= 110
