import math

import numpy as np
import pytest
import scipy.linalg
import torch
from scipy.stats import entropy
from torch import nn

from iclscope.evaluation.metrics import standard_error
from iclscope.monitor import rivals, signals
from iclscope.monitor.signals import BARE_NUMBERS, CLASSES, NUMBERS, name_phase


def test_doubt_is_conditional_over_marginal_entropy():
    logits = 2 * torch.randn(50, 4)
    p = logits.double().softmax(-1).numpy()
    plain = entropy(p, axis=1).mean()
    assert signals.class_doubt(logits) == pytest.approx((plain / entropy(p.mean(0)), plain))


@pytest.mark.parametrize("margin", [0.0, 3.0, 12.0, 1e4])
def test_a_model_that_always_gives_one_answer_is_wholly_in_doubt(margin):
    logits = torch.tensor([margin, 0, 0]) + 0.05 * torch.randn(200, 3)
    assert signals.class_doubt(logits)[0] > 0.99


def test_the_doubt_of_a_calibrated_regressor_is_one_less_r_squared():
    mean = 2 * torch.randn(20_000, 1)
    y = mean + torch.randn_like(mean)
    unexplained = ((y - mean).square().mean() / y.var()).item()
    assert signals.real_doubt(mean, 1.0) == pytest.approx(unexplained, abs=0.01)


def test_shift_follows_the_generalised_eigenvalues():
    reference, seen, held_out = torch.randn(3, 400, 5, dtype=torch.float64)
    held_out = held_out * torch.tensor([1.3, 0.5, 1, 1, 1])
    a, b, c = ((x.T @ x / 400).numpy() for x in (reference, seen, held_out))
    ridge = 0.01 * np.trace(a) / 5 * np.eye(5)
    near, far = (np.mean(np.log(scipy.linalg.eigvalsh(m + ridge, a + ridge)) ** 2) for m in (b, c))
    expected = far - near - 16 / 400
    assert expected > 0.2
    assert signals.feature_shift(reference, seen, held_out) == pytest.approx(expected)


def test_like_sets_seldom_shift_and_constant_features_never_do():
    shifts = [signals.feature_shift(*torch.randn(3, 128, 32).relu()) for _ in range(40)]
    assert sum(shift > 0 for shift in shifts) <= 3
    assert signals.feature_shift(*torch.zeros(3, 16, 4)) == 0


def test_copies_within_a_prompt_do_not_narrow_the_error():
    values = torch.randn(30, dtype=torch.float64)
    error = standard_error(values.repeat_interleave(7), torch.arange(30).repeat_interleave(7))
    assert error == pytest.approx(values.std().item() / math.sqrt(30))


@pytest.mark.parametrize(
    ("seen", "held_out", "highest", "shift", "bounds", "phase"),
    [
        (0.97, 0.97, 1, 0, CLASSES, "untrained"),
        (0.1, 0.1, 0.1, 0, CLASSES, "untrained"),  # Sure of itself from the start.
        (0.75, 0.75, 1, 0, CLASSES, "learning"),
        (0.0, 0.4, 1, 0, CLASSES, "memorising"),
        (0.2, 0.2, 1, 0.5, CLASSES, "memorising"),
        (0.2, 0.2, 1, 0.09, CLASSES, "learning"),  # Too near to memorising.
        (0.2, 0.29, 1, 0, CLASSES, "learning"),
        (0.2, 0.2, 1, 0.05, CLASSES, "generalising"),
        (0.2, 0.2, 1, 0.05, NUMBERS, "memorising"),
        (0.2, 0.2, 1, 0, NUMBERS, "generalising"),
        (0.0, 0.0, 1, 0, BARE_NUMBERS, "learning"),
    ],
)
def test_the_rule(seen, held_out, highest, shift, bounds, phase):
    assert name_phase(seen, held_out, highest, shift, bounds) == phase


def test_spectral_entropy_counts_the_directions_in_use():
    features = torch.randn(20_000, 4) @ torch.linalg.qr(torch.randn(16, 4)).Q.T
    assert rivals.spectral_entropy(features) == pytest.approx(math.log(4) / math.log(16), abs=1e-3)


def test_weight_norm_counts_a_tied_weight_once(gpt2):
    expected = nn.utils.parameters_to_vector(gpt2.parameters()).norm().item()
    assert rivals.weight_norm(gpt2) == pytest.approx(expected)


def test_the_learning_coefficient_is_half_the_directions_that_matter():
    model = nn.Linear(100, 1, bias=False)
    centre = model.weight.detach().clone()
    estimate = rivals.learning_coefficient(
        model,
        lambda _: 1 + (model.weight - centre)[0, :40].square().sum() / 2,
        torch.Generator().manual_seed(0),
        steps=1500,
        rate=1e-4,
        inverse_temperature=1000.0,
        localisation=1.0,
    )
    assert estimate == pytest.approx(20, rel=0.12)
    assert torch.equal(model.weight, centre)
