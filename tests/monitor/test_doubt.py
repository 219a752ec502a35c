"""Doubt, which stands in for skill where the training prompts have no labels."""

import pytest
import torch
from scipy.stats import entropy

from iclscope.monitor.measuring import entropy_and_doubt, real_doubt


def test_doubt_is_conditional_over_marginal_entropy():
    logits = 2 * torch.randn(50, 4)
    p = logits.double().softmax(-1).numpy()
    plain = entropy(p, axis=1).mean()
    assert entropy_and_doubt(logits) == pytest.approx((plain, plain / entropy(p.mean(0))))


@pytest.mark.parametrize("margin", [0.0, 3.0, 12.0, 1e4])
def test_a_model_that_always_gives_one_answer_is_wholly_in_doubt(margin):
    logits = torch.tensor([margin, 0, 0]) + 0.05 * torch.randn(200, 3)
    assert entropy_and_doubt(logits)[1] > 0.99


def test_the_doubt_of_a_calibrated_regressor_is_one_less_r_squared():
    mean = 2 * torch.randn(20_000, 1)
    y = mean + torch.randn_like(mean)
    unexplained = ((y - mean).square().mean() / y.var()).item()
    assert real_doubt(mean, 1.0) == pytest.approx(unexplained, abs=0.01)
