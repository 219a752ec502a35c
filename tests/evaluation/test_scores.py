import math
from dataclasses import replace

import pytest
import torch

from iclscope import decompose
from iclscope.evaluation.scores import compare, score_exact, score_model
from iclscope.prompts import Prompts

PROMPTS = Prompts(
    torch.zeros(3, 2, 1, dtype=torch.long),
    torch.tensor([[1, 0], [0, 1], [0, 1]]),
    {"first": torch.tensor([True, False, False]), "none": torch.zeros(3, dtype=torch.bool)},
)


def test_ties_share_the_credit_and_undefined_counts_as_wrong():
    scores = score_exact(torch.tensor([[0.5, 0.5], [0, 1], [0, 0]]).log(), PROMPTS)
    assert scores["accuracy"] == pytest.approx(0.5)
    assert scores["undefined"] == pytest.approx(1 / 3)
    assert scores["total"] == pytest.approx(math.log(2) / 2)
    assert (scores["accuracy_first"], scores["accuracy_none"], scores["loss"]) == (0.5, None, None)


def test_the_mean_weights_and_the_posterior_are_scored_apart():
    logits = torch.tensor([[0.8, 0.2]] * 3).log()
    scores = score_model(logits, decompose(logits.flip(-1)[None]), PROMPTS)
    assert (scores["accuracy"], scores["posterior_accuracy"]) == pytest.approx((1 / 3, 2 / 3))
    assert scores["loss"] == pytest.approx(-math.log(0.8 * 0.2 * 0.2) / 3)


def test_the_kl_is_from_the_exact_predictor_where_that_is_defined():
    exact = torch.tensor([[1.0, 0.0], [0.25, 0.75], [0.0, 0.0]]).log()
    logits = torch.tensor([[0.5, 0.5], [0.25, 0.75], [0.9, 0.1]]).log() + 3
    found = compare(logits, decompose(logits[None]), exact, "seen")
    assert found == {"kl_seen": pytest.approx(math.log(2) / 2)}


@pytest.mark.parametrize(
    ("theirs", "expected"), [([1, 2, 4], 1), ([3, 1, 2], -0.5), ([1, 1, 1], None)]
)
def test_the_two_epistemic_parts_are_compared_by_rank(theirs, expected):
    logits = torch.zeros(3, 2)
    ours, exact = (
        replace(decompose(logits[None]), epistemic=torch.tensor(values) / 10)
        for values in ([1, 2, 3], theirs)
    )
    assert compare(logits, ours, exact, "a")["epistemic_correlation_a"] == pytest.approx(expected)
