import math

import pytest
import torch

from iclscope import decompose
from iclscope.monitor.scores import score_exact, score_model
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
