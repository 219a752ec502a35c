import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax
from scipy.stats import multivariate_normal
from torch.testing import assert_close

from iclscope.tasks.regression import estimators
from iclscope.tasks.regression.estimators import best_width, dmmse, ridge, smoothed_dmmse
from iclscope.tasks.regression.laplace_prior import laplace_prior


def problem(seed, dim=3, noise=0.25, batch=3, length=6, tasks=7):
    generator = torch.Generator().manual_seed(seed)
    x, w, errors, seen = (
        torch.randn(shape, generator=generator, dtype=torch.float64)
        for shape in ((batch, length, dim), (batch, dim, 1), (batch, length), (tasks, dim))
    )
    return x, (x @ w)[..., 0] + math.sqrt(noise) * errors, seen


def each_prefix(x, y, moments):
    """`moments(X, y, query)` solved afresh at every prefix: the means, and the variances."""
    found = [
        [moments(a[:k], b[:k], a[k]) for k in range(len(a))]
        for a, b in zip(x.numpy(), y.numpy(), strict=True)
    ]
    return torch.tensor(found).unbind(-1)


def mixed(log_weights, means, variances=0):
    weights = softmax(log_weights)
    mean = weights @ means
    return mean, weights @ ((means - mean) ** 2 + variances)


@given(seed=st.integers(0, 999), dim=st.integers(1, 8), noise=st.sampled_from([1e-4, 0.25, 9]))
def test_dmmse_is_the_direct_sum(seed, dim, noise):
    x, y, seen = problem(seed, dim, noise)
    w = seen.numpy()
    mean, spread = each_prefix(
        x, y, lambda a, b, query: mixed(-((b - w @ a.T) ** 2).sum(1) / (2 * noise), w @ query)
    )
    found = dmmse(x, y, seen, noise)
    assert_close((found.mean, found.epistemic, found.total), (mean, spread, spread + noise))


@pytest.mark.parametrize("noise", [1e-4, 0.25])
def test_ridge_agrees_with_scikit_learn(noise):
    linear = pytest.importorskip("sklearn.linear_model")

    def moments(a, b, query):
        fit = linear.Ridge(alpha=noise, fit_intercept=False, solver="svd")
        mean = fit.fit(a, b).predict(query[None])[0] if len(a) else 0.0
        return mean, query @ np.linalg.solve(a.T @ a / noise + np.eye(3), query)

    x, y, _ = problem(0, noise=noise)
    found = ridge(x, y, noise)
    assert_close((found.mean, found.epistemic), each_prefix(x, y, moments))


def test_smoothed_dmmse_is_the_mixture_of_gaussian_posteriors():
    x, y, seen = problem(1)
    w, width = seen.numpy(), 0.6

    def moments(a, b, query):
        c = 0.25 * np.eye(len(a)) + width**2 * a @ a.T
        gain = width**2 * np.linalg.solve(c, a @ query)
        logs = [multivariate_normal(a @ v, c).logpdf(b) if len(a) else 0.0 for v in w]
        own = width**2 * (query @ query - gain @ a @ query)
        return mixed(np.array(logs), w @ query + (b - w @ a.T) @ gain, own)

    found = smoothed_dmmse(x, y, seen, 0.25, width)
    assert_close((found.mean, found.epistemic), each_prefix(x, y, moments))


def test_smoothed_dmmse_runs_from_dmmse_to_least_squares():
    x, y, seen = problem(2)
    assert_close(smoothed_dmmse(x, y, seen, 0.25, 1e-6).mean, dmmse(x, y, seen, 0.25).mean)
    solution = torch.linalg.lstsq(x[:, :-1], y[:, :-1, None]).solution
    wide = smoothed_dmmse(x, y, seen, 0.25, 1e3).mean[:, -1]
    assert_close(wide, (x[:, -1:] @ solution)[:, 0, 0], atol=1e-4, rtol=0)


@pytest.mark.parametrize("noise", [1e-4, 0.25])
def test_small_tiles_change_nothing(monkeypatch, noise):
    x, y, seen = problem(3, noise=noise, batch=5, tasks=50)
    whole = dmmse(x, y, seen, noise)
    monkeypatch.setattr(estimators, "_TASKS", 7)
    monkeypatch.setattr(estimators, "_TILE", 14)
    assert_close(vars(dmmse(x, y, seen, noise)), vars(whole))


def test_no_estimator_sees_the_answer_that_it_predicts():
    x, y, seen = problem(4)
    changed = y + torch.tensor([0, 0, 0, 5, 5, 5])
    for estimate in (
        lambda y: smoothed_dmmse(x, y, seen, 0.25, 0.3),
        lambda y: laplace_prior(x, y, 0.25, seed=0)[0],
    ):
        before, after = estimate(y).mean, estimate(changed).mean
        assert_close(before[:, :4], after[:, :4])
        assert not torch.allclose(before[:, 4], after[:, 4])


def test_the_best_width_around_the_origin_is_the_priors_own():
    x, y, _ = problem(5, noise=2.0, batch=3000)
    assert best_width(x, y, torch.zeros(1, 3), 2.0) == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("dim", [1, 2])
def test_the_laplace_prior_sampler_agrees_with_quadrature_within_its_own_error(dim):
    x, y, _ = problem(6, dim, noise=1.0, batch=40, length=4)
    axis = np.linspace(-9, 9, 301)
    w = np.stack(np.meshgrid(*[axis] * dim), -1).reshape(-1, dim)
    prior = -math.sqrt(2) * abs(w).sum(1)
    mean, spread = each_prefix(
        x, y, lambda a, b, query: mixed(prior - ((b - w @ a.T) ** 2).sum(1) / 2, w @ query)
    )
    found, error = laplace_prior(x, y, 1.0, seed=0, draws=100)
    miss = (found.mean - mean).square().mean()
    assert 0.6 < miss / error.square().mean() < 1.7
    assert miss < (ridge(x, y, 1.0).mean - mean).square().mean() / 20
    assert (found.epistemic / spread).mean() == pytest.approx(1, abs=0.02)
