"""The Bayes estimators in closed form. Each predicts every y from the examples before it.

All three are one prior: a uniform mixture of N(wᵢ, s²I). dMMSE has s = 0, and ridge has the one
centre 0 and s = 1. Given a centre, y is Gaussian with covariance C = σ²I + s²XXᵀ. If C = LLᵀ, the
entries of e = L⁻¹(y − Xwᵢ) are that centre's errors in predicting one y after another, each in
units of its standard deviation L_kk. So one Cholesky factor serves every prefix and every centre.
"""

import math

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from iclscope.tasks.regression.layouts import Inputs, Labels
from iclscope.uncertainty import Variance

Tasks = Float[Tensor, "tasks d"]

_TILE = 2**17  # Prompts × tasks worked on at once: a few such tensors stay in the cache.
_TASKS = 2**10  # The most tasks in a tile.
_FACTORS = 2**22  # Entries of Cholesky factors held at once.
_NEGLIGIBLE = -90.0  # Lower log-weights are raised to this. Underflow is slow, and changes nothing.
_WIDTHS = (1e-3, 3.0)


def dmmse(x: Inputs, y: Labels, tasks: Tasks, noise_variance: float) -> Variance:
    """The posterior mean for a uniform prior on `tasks`."""
    return smoothed_dmmse(x, y, tasks, noise_variance, 0.0)


def ridge(x: Inputs, y: Labels, noise_variance: float) -> Variance:
    """The posterior mean for the prior N(0, I)."""
    return smoothed_dmmse(x, y, x.new_zeros(1, x.shape[-1]), noise_variance, 1.0)


def smoothed_dmmse(
    x: Inputs, y: Labels, tasks: Tasks, noise_variance: float, width: float
) -> Variance:
    """The posterior mean with each task blurred to N(wᵢ, width²·I). The work is in float64."""
    rows = max(1, min(_TILE // min(len(tasks), _TASKS), _FACTORS // x.shape[1] ** 2))
    means, totals = [], []
    for inputs, labels in zip(x.double().split(rows), y.double().split(rows), strict=True):
        covariance = width**2 * inputs @ inputs.mT
        covariance.diagonal(dim1=1, dim2=2).add_(noise_variance)
        factor = torch.linalg.cholesky(covariance)
        data = torch.cat([-inputs, labels[..., None]], -1)
        error, spread = _error_moments(
            torch.linalg.solve_triangular(factor, data, upper=False), tasks
        )
        scale = factor.diagonal(dim1=1, dim2=2)
        means.append(labels - scale * error)
        totals.append(scale**2 * (1 + spread))
    return with_noise(torch.cat(means), torch.cat(totals) - noise_variance, noise_variance)


def best_width(x: Inputs, y: Labels, tasks: Tasks, noise_variance: float) -> float:
    """The width of least squared error on these prompts, to about 2%."""
    from scipy.optimize import minimize_scalar

    def error(log_width: float) -> float:
        found = smoothed_dmmse(x, y, tasks, noise_variance, math.exp(log_width))
        return (found.mean - y).square().mean().item()

    bounds = tuple(map(math.log, _WIDTHS))
    return math.exp(minimize_scalar(error, bounds=bounds, options={"xatol": 0.02}).x)


def with_noise(mean: Labels, epistemic: Labels, noise_variance: float) -> Variance:
    """An estimator's aleatoric part is the noise, and its epistemic part is doubt about w."""
    epistemic = epistemic.clamp(min=0)
    noise = torch.full_like(epistemic, noise_variance)
    return Variance(epistemic + noise, noise, epistemic, mean)


def _error_moments(
    whitened: Float[Tensor, "batch k d_and_y"], tasks: Tasks
) -> tuple[Labels, Labels]:
    """The mean and variance of e_k over the centres, weighted by exp(−½ Σ_{j<k} e_j²).

    Tasks come a tile at a time, and the sums so far are rescaled whenever a better task turns up.
    Each prefix adds one term to the last one's log-weights. They are in bits, as exp2 is quicker.
    """
    batch, length, _ = whitened.shape
    steps = whitened.transpose(0, 1).contiguous()
    best, sums = steps.new_full((length, batch), -math.inf), steps.new_zeros(3, length, batch)
    peaks, parts = torch.zeros_like(best), torch.empty_like(sums)
    for tile in tasks.split(_TASKS):
        centres = F.pad(tile.to(steps), (0, 1), value=1).T.contiguous()
        logits = steps.new_zeros(batch, len(tile))
        errors, weights = torch.zeros_like(logits), torch.ones_like(logits)
        for k, (step, peak, mass, first, second) in enumerate(
            zip(steps, peaks, *parts, strict=True)
        ):
            if k:
                logits.addcmul_(errors, errors, value=-0.5 / math.log(2))
                torch.amax(logits, 1, out=peak)
                torch.sub(logits, peak[:, None], out=weights).clamp_(min=_NEGLIGIBLE).exp2_()
            torch.mm(step, centres, out=errors)
            torch.sum(weights, 1, out=mass)
            torch.sum(weights.mul_(errors), 1, out=first)
            torch.sum(weights.mul_(errors), 1, out=second)
        top = torch.maximum(best, peaks)
        sums, best = sums * (best - top).exp2() + parts * (peaks - top).exp2(), top
    mean, square = (sums[1:] / sums[0]).mT
    return mean, square - mean**2
