import json
import math

import pytest
import torch

from megarl import UserError
from megarl.algorithms.experience import Experience
from megarl.algorithms.losses import value_term
from megarl.objective import Tokens, Values
from tests.support.batches import make_algorithm, make_batch
from tests.support.forking import run_ranks
from tests.support.oracle import make_row


def advantages(rows, mesh, values=None, **settings):
    algorithm = make_algorithm(**settings)
    return algorithm.advantages(algorithm.observe(make_batch(rows, mesh), None, None, values)).tolist()


def turns(episode, *sizes_and_rewards):
    """Separate samples, one a turn."""
    return [
        make_row(0, episode, [1, 2 + n], [7] * size, reward, n)
        for n, (size, reward) in enumerate(sizes_and_rewards)
    ]


@pytest.fixture
def losses(mesh):
    """Each token's loss under the algorithm's policy objective."""

    def compute(logprobs, advantages=0.0, old=None, rollout=None, reference=None, turn=None, **settings):
        def full(value, default):
            return torch.as_tensor(default if value is None else value, dtype=torch.float32).expand(
                len(logprobs)
            )

        old, batch = full(old, logprobs.detach()), make_batch(turns(0, (len(logprobs), 0)), mesh)
        experience = Experience(
            batch, batch.rewards, None, old, None if reference is None else full(reference, 0)
        )
        objective = make_algorithm(**settings).policy_objective(experience, full(advantages, 0))
        columns = {**objective.columns, "rollout_logprobs": full(rollout, old)}
        return objective.losses(
            Tokens(logprobs, torch.ones(len(logprobs)), columns, full(turn, 0).long())
        ).loss

    return compute


@pytest.fixture
def slopes(losses):
    def compute(logprobs, **given):
        return torch.autograd.grad(losses(logprobs.requires_grad_(), **given).sum(), logprobs)[0].tolist()

    return compute


def test_whitening_uses_the_mean_of_all_shards_even_with_an_empty_one():
    results = json.loads(run_ranks(3, "tests.support.whiten_shards").stdout)
    assert [result[:2] for result in results] == [[3, []], [3, [0, 2]], [3, [4, 6]]]
    spread = math.sqrt(20 / 3)
    assert results[1][2] + results[2][2] == pytest.approx([x / spread for x in (-3, -1, 1, 3)])


@pytest.mark.parametrize("observation", [1, 50])
def test_an_observation_of_any_length_is_not_discounted_over(mesh, observation):
    row = make_row(0, 0, [1] * (observation + 2), [5], 1)
    row["labels"][0], row["rewards"][0], row["rollout_logprobs"][0] = 4, 0, -1
    algorithm = make_algorithm(estimator="gae", gamma=0.5)
    experience = algorithm.observe(make_batch([row], mesh), None, None, torch.tensor([0.3, -2]))
    assert algorithm.value_targets(experience).tolist() == pytest.approx([0.5, 1])


def test_every_token_of_every_turn_gets_the_episodes_advantage(mesh):
    rows = turns(0, (3, 0), (1, 4)) + turns(1, (2, 0))
    assert advantages(rows, mesh, estimator="dr_grpo") == [2, 2, 2, 2, -2, -2]


@pytest.mark.parametrize("estimator", ["dr_grpo", "turn_returns"])
def test_a_three_turn_success_and_a_one_turn_failure_have_a_baseline_of_a_half(mesh, estimator):
    rows = turns(0, (1, 0), (1, 0), (1, 1)) + turns(1, (1, 0))
    assert advantages(rows, mesh, estimator=estimator) == [0.5, 0.5, 0.5, -0.5]


def test_turn_returns_credit_a_reward_to_its_turn_and_those_before(mesh):
    rows = turns(0, (2, 4), (1, 0)) + turns(1, (1, 0), (1, 4))
    assert advantages(rows, mesh, estimator="turn_returns", gamma=0.5) == [1, 1, -2, -1, 2]


def test_the_other_estimators_give_what_their_formulas_say(mesh):
    rows = turns(0, (1, 3)) + turns(1, (2, 0)) + turns(2, (1, 0))

    def whitened(values):
        values = torch.tensor(values)
        return pytest.approx(((values - values.mean()) / values.std()).tolist())

    assert advantages(rows, mesh, estimator="rloo") == [3, -1.5, -1.5, -1.5]
    assert advantages(rows, mesh, estimator="reinforce_baseline") == whitened([2.0, -1, -1, -1])
    assert advantages(turns(0, (3, 4)), mesh, estimator="reinforce_pp", gamma=0.5) == whitened([1.0, 2, 4])


def test_estimators_declare_whether_they_need_whole_groups():
    names = ["grpo", "dr_grpo", "rloo", "reinforce_baseline", "turn_returns", "reinforce_pp", "gae"]
    assert [make_algorithm(estimator=name).needs_groups for name in names] == [True] * 5 + [False] * 2


@pytest.mark.parametrize(
    ("mode", "weights"),
    [("token_mean", [1 / 4] * 4), ("episode_mean", [1 / 2, 1 / 6, 1 / 6, 1 / 6]), ("constant", [1 / 20] * 4)],
)
def test_aggregation_counts_episodes_not_samples(mesh, mode, weights):
    batch = make_batch(turns(0, (1, 0)) + turns(1, (2, 0), (1, 0)), mesh)
    objective = make_algorithm(aggregation=mode).policy_objective(
        Experience(batch, batch.rewards), batch.rewards
    )
    assert objective.weights(batch).tolist() == pytest.approx(weights)


@pytest.mark.parametrize("loss", ["clipped", "cispo"])
@pytest.mark.parametrize("estimator", ["k1", "k2", "k3"])
def test_the_kl_terms_expected_gradient_is_that_of_the_divergence_that_the_docs_name(losses, estimator, loss):
    logits, reference = torch.tensor([0.2, -1, 0.9], requires_grad=True), torch.tensor([0.5, 0.3, 0.2]).log()
    policy = logits.log_softmax(0)
    terms = losses(policy, reference=reference, loss=loss, kl_coef=1, kl_estimator=estimator)
    (expected,) = torch.autograd.grad((policy.exp().detach() * terms).sum(), logits, retain_graph=True)
    reverse, forward = (
        (policy.exp() * (policy - reference)).sum(),
        (reference.exp() * (reference - policy)).sum(),
    )
    (named,) = torch.autograd.grad({"k1": 0 * reverse, "k2": reverse, "k3": forward}[estimator], logits)
    torch.testing.assert_close(expected, named, rtol=0, atol=1e-6)


class Fixed:
    def __init__(self, logprobs):
        self.logprobs = self.old_logprobs = lambda batch: torch.tensor(logprobs)


def test_kl_in_the_reward_is_not_also_in_the_loss_and_adapts_towards_its_target(mesh, losses):
    batch = make_batch(turns(0, (2, 1)) + turns(1, (1, 0)), mesh)
    for target, factor in ((0.01, 1.04), (100, 0.96), (None, 1)):
        algorithm = make_algorithm(kl_coef=0.5, kl_in="reward", kl_target=target or "null", kl_horizon=10)
        experience = algorithm.observe(batch, Fixed([-1.0, -1, -1]), Fixed([-3.0, -1, -2]))
        assert (experience.rewards.tolist(), experience.returns.tolist()) == ([-1, 1, -0.5], [0, -0.5])
        later = algorithm.observe(batch, Fixed([-1.0, -1, -1]), Fixed([-3.0, -1, -2]))
        assert later.metrics == pytest.approx({"reward/kl": 1, "reward/kl_coef": 0.5 * factor})
    assert not losses(torch.zeros(2), reference=-1, kl_coef=0.5, kl_in="reward").any()


def test_gspo_has_one_ratio_for_each_turn(slopes):
    found = slopes(torch.tensor([0.5, -0.3, 0.6]), advantages=1, old=0, turn=[4, 4, 5], loss="gspo")
    assert found == pytest.approx([-math.exp(0.1), -math.exp(0.1), 0])


def test_cispo_clips_the_weight_and_keeps_every_gradient(slopes):
    found = slopes(torch.tensor([2.0, 1, 0.1]).log(), advantages=1, old=0, loss="cispo")
    assert found == pytest.approx([-1.2, -1, -0.8])


@pytest.mark.parametrize(
    ("mode", "weights"), [("none", [1, 1, 1]), ("truncate", [2, 1.5, 0.1]), ("mask", [0, 1.5, 0])]
)
def test_importance_weights_correct_for_the_engine(slopes, mode, weights):
    engine = -torch.tensor([5, 1.5, 0.1]).log()
    assert slopes(torch.zeros(3), advantages=-1, rollout=engine, importance=mode) == pytest.approx(weights)


def test_a_value_that_has_moved_far_towards_its_target_is_clipped():
    values = torch.tensor([0.1, 0.9, -0.9], requires_grad=True)
    result = value_term(0.5, Values(values, {"old_values": torch.zeros(3), "value_targets": torch.ones(3)}))
    assert result.loss.tolist() == pytest.approx([0.405, 0.125, 1.805])
    assert torch.autograd.grad(result.loss.sum(), values)[0].tolist() == pytest.approx([-0.9, 0, -1.9])


def test_a_loss_that_returns_a_scalar_is_refused(losses, tmp_path):
    (tmp_path / "own.py").write_text("def loss(tokens, config):\n    return tokens.logprobs.mean()\n")
    with pytest.raises(UserError, match="one loss for each token"):
        losses(torch.zeros(3), loss=f"{tmp_path}/own.py:loss")


def test_returns_that_differ_only_by_the_rounding_of_their_turns_have_no_advantage(mesh):
    rows = [make_row(0, 0, [4], [5], reward, first_turn=n) for n, reward in enumerate([10.1, 20.2])]
    batch = make_batch([*rows, make_row(0, 1, [4], [5], 30.3)], mesh)
    algorithm = make_algorithm()
    assert algorithm.advantages(algorithm.observe(batch, None, None)).tolist() == [0, 0, 0]


def test_huge_rewards_have_the_advantages_of_small_ones(mesh):
    found = advantages([*turns(0, (1, 3e25)), *turns(1, (1, 1e25))], mesh)
    assert found == pytest.approx(advantages([*turns(0, (1, 3)), *turns(1, (1, 1))], mesh), rel=1e-5)
