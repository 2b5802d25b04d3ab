import json

import torch

from tests.support import oracle
from tests.support.forking import run_ranks


def test_a_rank_that_does_not_train_generates_from_the_trainers_new_weights(models, tmp_path):
    run_ranks(3, "tests.support.generating_rank", models["llama"], tmp_path)
    tokens, logprobs = json.loads((tmp_path / "reply.json").read_text())
    row = oracle.make_row(0, 0, [5, 6, 7], tokens, 0)
    old, new = (
        oracle.token_scores(oracle.load_model(f), row, 1.0)[0] for f in (models["llama"], tmp_path / "hf")
    )
    torch.testing.assert_close(torch.tensor(logprobs), new, rtol=0, atol=2e-5)
    assert (new - old).abs().mean() > 0.05


def test_gathers_and_scatters_over_gloo_take_uneven_empty_and_strided_parts():
    run_ranks(4, "tests.support.gloo_collectives")
