import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.stats import spearmanr
from torch.distributions import Normal, kl_divergence

from iclscope import decompose
from iclscope.evaluation.metrics import AnswerKey, Prediction, memorisation, rank_correlation
from iclscope.likelihoods import CATEGORICAL, GAUSSIAN
from iclscope.prompts import Condition, Prompts

PROMPTS = Prompts(
    torch.zeros(3, 2, 1, dtype=torch.long),
    torch.tensor([[1, 0], [0, 1], [0, 1]]),
    {"first": torch.tensor([True, False, False]), "none": torch.zeros(3, dtype=torch.bool)},
)


def key(**exact):
    return AnswerKey(
        CATEGORICAL, Condition(PROMPTS, {n: lambda _, e=e: e for n, e in exact.items()})
    )


def grade(logits, split, **exact):
    return key(**exact).grade(Prediction.of(CATEGORICAL, split, logits).last(1), pytest.fail)


def test_ties_share_the_credit_and_undefined_counts_as_wrong():
    scores = key(a=torch.tensor([[0.5, 0.5], [0, 1], [0, 0]]).log()).references()["a"]
    assert scores["accuracy"] == pytest.approx(0.5)
    assert scores["undefined"] == pytest.approx(1 / 3)
    assert scores["total"] == pytest.approx(math.log(2) / 2)
    assert (scores["accuracy_first"], scores["accuracy_none"], scores["loss"]) == (0.5, None, None)


def test_the_mean_weights_and_the_posterior_are_scored_apart():
    logits = torch.tensor([[0.8, 0.2]] * 3).log()
    scores = grade(logits, decompose(logits.flip(-1)[None]))
    assert (scores["accuracy"], scores["posterior_accuracy"]) == pytest.approx((1 / 3, 2 / 3))
    assert scores["loss"] == pytest.approx(-math.log(0.8 * 0.2 * 0.2) / 3)


def test_the_kl_is_from_the_exact_predictor_where_that_is_defined():
    exact = torch.tensor([[1.0, 0.0], [0.25, 0.75], [0.0, 0.0]]).log()
    logits = torch.tensor([[0.5, 0.5], [0.25, 0.75], [0.9, 0.1]]).log() + 3
    found = grade(logits, decompose(logits[None]), seen=exact)
    assert found["kl_seen"] == pytest.approx(math.log(2) / 2)


@pytest.mark.parametrize(
    ("theirs", "expected"), [([1, 2, 4], 1), ([3, 1, 2], -0.5), ([1, 1, 1], None)]
)
def test_the_two_epistemic_parts_are_compared_by_rank(theirs, expected):
    logits = torch.zeros(3, 2)
    ours, exact = (
        replace(decompose(logits[None]), epistemic=torch.tensor(values) / 10)
        for values in ([1, 2, 3], theirs)
    )
    assert grade(logits, ours, a=exact)["epistemic_correlation_a"] == pytest.approx(expected)


@pytest.mark.parametrize("distinct", [2, 5, 10**6])
def test_the_rank_correlation_is_scipys_to_the_bit_with_or_without_ties(distinct):
    a, b = np.random.default_rng(0).integers(distinct, size=(2, 200)).astype(np.float32)
    assert rank_correlation(a, a + b) == spearmanr(a, a + b).statistic


@pytest.mark.parametrize(("along", "expected"), [(0, 0), (0.3, 0.3), (1, 1), (-2, 0), (3, 1)])
def test_the_position_is_the_projection_on_the_line_between_the_two(along, expected):
    g, m = torch.randn(2, 50, 3) * torch.tensor([1, 1, 0])
    aside = torch.randn(50, 3) * torch.tensor([0, 0, 1])
    assert memorisation(g.lerp(m, along) + aside, m, g) == pytest.approx(expected, abs=1e-6)


def test_it_is_undefined_where_the_two_agree_or_never_both_answer():
    f, g = torch.randn(2, 5, 3)
    assert memorisation(f, g, g) is None
    assert memorisation(f[:0], f[:0], g[:0]) is None


def test_the_kl_of_real_answers_is_that_between_two_gaussians():
    means, variances = torch.randn(2, 3, 2).double(), torch.rand(2, 3, 2).double() + 0.1
    prompts = Prompts(torch.zeros(3, 2, 1), torch.zeros(3, 2), scored=2, unit=4)
    references = {"best": lambda _: (means[0], variances[0]), "bare": lambda _: means[1]}
    real = AnswerKey(GAUSSIAN, Condition(prompts, references), optimal="best")
    found = real.grade(Prediction.of(GAUSSIAN, (means[1], variances[1])), pytest.fail)
    kl = kl_divergence(*map(Normal, means, variances.sqrt())).mean(1).numpy()
    assert (found["kl"], found["kl_se"]) == pytest.approx((kl.mean(), kl.std(ddof=1) / 3**0.5))
    assert found["distance"] == pytest.approx((means[0] - means[1]).square().mean().item() / 4)
    bare = real.references()["bare"]
    assert (bare["kl"], bare["distance"]) == (None, found["distance"])


def test_the_error_of_a_gap_in_skill_is_its_spread_over_fresh_prompts():
    generator = torch.Generator().manual_seed(0)

    def gap_and_error():
        exact, noise = torch.randn(2, 200, 3, generator=generator)
        answers = exact.softmax(-1).multinomial(1, generator=generator)
        prompts = Prompts(torch.zeros(200, 1, 1, dtype=torch.long), answers)
        own = AnswerKey(CATEGORICAL, Condition(prompts, {"a": lambda _: exact}), yardstick="a")
        scores = own.grade(Prediction.of(CATEGORICAL, exact + noise / 2).last(1), pytest.fail)
        return scores["skill"] - own.references()["a"]["skill"], scores["skill_gap_se"]

    gaps, errors = np.transpose([gap_and_error() for _ in range(150)])
    assert errors.mean() == pytest.approx(gaps.std(), rel=0.15)


@pytest.mark.parametrize(("strength", "is_yardstick"), [(2.0, True), (0.05, False)])
def test_a_gap_in_skill_is_paired_only_with_an_exact_predictor_that_has_some(
    strength, is_yardstick
):
    generator = torch.Generator().manual_seed(0)
    exact = strength * torch.randn(2000, 3, generator=generator)
    answers = exact.softmax(-1).multinomial(1, generator=generator)
    prompts = Prompts(torch.zeros(2000, 1, 1, dtype=torch.long), answers)
    own = AnswerKey(CATEGORICAL, Condition(prompts, {"a": lambda _: exact}), yardstick="a")
    scores = own.grade(Prediction.of(CATEGORICAL, exact).last(1), pytest.fail)
    assert own.ceiling == (scores["skill"] if is_yardstick else None)
    assert (scores["skill_gap_se"] == 0) == is_yardstick
