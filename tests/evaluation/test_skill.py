import math

import numpy as np
import pytest
import scipy.linalg
import torch

from iclscope.evaluation import skill
from iclscope.evaluation.metrics import standard_error
from iclscope.likelihoods import BERNOULLI, CATEGORICAL, GAUSSIAN


def test_shift_follows_the_generalised_eigenvalues():
    reference, seen, held_out = torch.randn(3, 400, 5, dtype=torch.float64)
    held_out = held_out * torch.tensor([1.3, 0.5, 1, 1, 1])
    a, b, c = ((x.T @ x / 400).numpy() for x in (reference, seen, held_out))
    ridge = 0.01 * np.trace(a) / 5 * np.eye(5)
    near, far = (np.mean(np.log(scipy.linalg.eigvalsh(m + ridge, a + ridge)) ** 2) for m in (b, c))
    expected = far - near - 16 / 400
    assert expected > 0.2
    assert skill.feature_shift(reference, seen, held_out) == pytest.approx(expected)


def test_like_sets_seldom_shift_and_constant_features_never_do():
    shifts = [skill.feature_shift(*torch.randn(3, 128, 32).relu()) for _ in range(40)]
    assert sum(shift > 0 for shift in shifts) <= 3
    assert skill.feature_shift(*torch.zeros(3, 16, 4)) == 0


def test_copies_within_a_prompt_do_not_narrow_the_error():
    values = torch.randn(30, dtype=torch.float64)
    error = standard_error(values.repeat_interleave(7), torch.arange(30).repeat_interleave(7))
    assert error == pytest.approx(values.std().item() / math.sqrt(30))


def test_skill_is_scikit_learns_r_squared_of_numbers_and_of_one_hot_classes():
    r2_score = pytest.importorskip("sklearn.metrics").r2_score
    logits, y = torch.randn(200, 4), torch.randint(3, (200,))
    logits[torch.arange(200), y] += 2
    expected = r2_score(np.eye(4)[y], logits.softmax(-1), multioutput="variance_weighted")
    # A class that never occurs has no variance, so scikit-learn leaves its error out.
    expected -= logits.softmax(-1)[:, 3].square().mean().item() / np.eye(4)[y].var(0).sum()
    assert skill.skill(skill.means_of(CATEGORICAL, logits), y[:, None]) == pytest.approx(expected)
    numbers = logits + torch.randn(200, 4) * torch.arange(4)
    expected = r2_score(numbers, logits, multioutput="variance_weighted")
    assert skill.skill(skill.means_of(GAUSSIAN, logits), numbers) == pytest.approx(expected)
    yes = (numbers > 0).double()
    expected = r2_score(yes, logits.sigmoid(), multioutput="variance_weighted")
    means = skill.means_of(BERNOULLI, BERNOULLI.draw(logits))
    assert skill.skill(means, yes) == pytest.approx(expected)


def test_answers_that_never_vary_give_no_skill():
    assert skill.skill(skill.means_of(CATEGORICAL, torch.randn(9, 3)), torch.ones(9, 1)) is None


def test_sharpness_is_the_skill_of_a_calibrated_model():
    means = skill.means_of(CATEGORICAL, 2 * torch.randn(40_000, 5) + torch.arange(5))
    drawn = torch.multinomial(means[:, 0], 1)
    assert skill.sharpness(means).mean() == pytest.approx(skill.skill(means, drawn), abs=0.015)


def test_recalibrated_skill_is_the_best_over_every_tempering():
    logits = torch.randn(500, 3)
    answers = torch.multinomial(logits.softmax(-1), 1)
    means = skill.means_of(CATEGORICAL, 4 * logits + torch.tensor([3.0, 0, 0]))
    shares, centred = answers[:, 0].bincount() / 500, means - means.mean(0)
    best = max(skill.skill(shares + a * centred, answers) for a in np.linspace(0, 1, 201))
    assert skill.skill(means, answers) < 0 < best
    assert skill.recalibrated_skill(means, answers) == pytest.approx(best, abs=1e-4)
    assert skill.recalibrated_skill(1 - means, answers) == 0
