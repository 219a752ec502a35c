import math
import weakref

import mpmath
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import entropy
from torch.testing import assert_close

from iclscope import decompose


def test_agrees_with_scipy(device):
    logits = 3 * torch.randn(7, 4, 5, 6, dtype=torch.float64)
    p = logits.softmax(-1).numpy()
    total, aleatoric = entropy(p.mean(0), axis=-1), entropy(p, axis=-1).mean(0)
    u = decompose(logits.to(device))
    assert_close(u.total.cpu().numpy(), total)
    assert_close(u.aleatoric.cpu().numpy(), aleatoric)
    assert_close(u.epistemic.cpu().numpy(), total - aleatoric)
    assert_close(u.log_probs.exp().cpu().numpy(), p.mean(0))


def test_a_tiny_epistemic_part_survives_in_float32():
    logits = 1e-3 * torch.randn(16, 9)
    with mpmath.workdps(40):
        rows = [[mpmath.exp(v) for v in row] for row in logits.tolist()]
        rows = [[v / sum(row) for v in row] for row in rows]
        mean = [sum(column) / len(rows) for column in zip(*rows, strict=True)]
        kl = sum(p * mpmath.log(p / m) for row in rows for p, m in zip(row, mean, strict=True))
    u = decompose(logits)
    assert u.aleatoric > 2
    assert u.epistemic < 1e-6
    assert u.epistemic.item() == pytest.approx(float(kl) / len(rows), rel=1e-5)


def test_masked_classes_are_as_if_absent():
    logits = torch.randn(5, 3, 4)
    masked = torch.cat([logits, torch.full((5, 3, 2), -math.inf)], -1)
    assert_close(decompose(masked).epistemic, decompose(logits).epistemic)
    assert_close(decompose(masked).total, decompose(logits).total)


def test_certain_samples_that_all_disagree_reach_log_s():
    u = decompose(1e4 * torch.eye(6))
    assert u.aleatoric == 0
    assert u.epistemic.item() == pytest.approx(math.log(6))


@given(
    st.integers(1, 9),
    st.sampled_from([0, 1e-4, 1, 1e4]),
    st.sampled_from([torch.float16, torch.bfloat16, torch.float32]),
)
def test_bounds(samples, scale, dtype):
    u = decompose((scale * torch.randn(samples, 20, 5)).to(dtype))
    assert u.epistemic.dtype == torch.float32
    assert ((u.epistemic >= 0) & (u.epistemic <= math.log(samples) + 1e-6)).all()
    assert_close(u.total, u.aleatoric + u.epistemic)


def test_a_generator_is_consumed_one_sample_at_a_time():
    logits, alive = torch.randn(30, 4, 5), []

    def samples():
        for sample in logits:
            assert sum(reference() is not None for reference in alive) <= 2
            copy = sample.clone()
            alive.append(weakref.ref(copy))
            yield copy

    assert_close(decompose(samples()).epistemic, decompose(logits).epistemic)


@pytest.mark.parametrize(
    ("logits", "message"),
    [
        (torch.zeros(3), "samples × … × classes"),
        (torch.zeros(0, 3), "no samples"),
        ([], "no samples"),
        ([torch.zeros(2, 3), torch.zeros(1, 3)], "same inputs"),
        (torch.full((2, 3), math.nan), "NaN"),
        (torch.full((2, 3), -math.inf), "mask every class"),
    ],
)
def test_bad_input_is_named(logits, message):
    with pytest.raises(ValueError, match=message):
        decompose(logits)
