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
_WIDTHS = (1e-3, 3.0)  # The range in which the best blur is looked for.


def dmmse(x: Inputs, y: Labels, tasks: Tasks, noise_variance: float) -> Variance:
    """Predict each y under a uniform prior on `tasks`."""
    return smoothed_dmmse(x, y, tasks, noise_variance, 0.0)


def ridge(x: Inputs, y: Labels, noise_variance: float) -> Variance:
    """Predict each y under the prior N(0, I)."""
    return smoothed_dmmse(x, y, x.new_zeros(1, x.shape[-1]), noise_variance, 1.0)


def smoothed_dmmse(
    x: Inputs, y: Labels, tasks: Tasks, noise_variance: float, width: float
) -> Variance:
    """Predict each y with each task blurred to N(wᵢ, width²·I). The work is in float64."""
    rows = max(1, min(_TILE // min(len(tasks), _TASKS), _FACTORS // x.shape[1] ** 2))
    means = []
    totals = []
    for inputs, labels in zip(x.double().split(rows), y.double().split(rows), strict=True):
        covariance = width**2 * inputs @ inputs.mT
        covariance.diagonal(dim1=1, dim2=2).add_(noise_variance)
        factor = torch.linalg.cholesky(covariance)
        data = torch.cat([-inputs, labels[..., None]], -1)
        whitened = torch.linalg.solve_triangular(factor, data, upper=False)
        error, spread = _error_moments(whitened, tasks)
        scale = factor.diagonal(dim1=1, dim2=2)
        means.append(labels - scale * error)
        totals.append(scale**2 * (1 + spread))
    return with_noise(torch.cat(means), torch.cat(totals) - noise_variance, noise_variance)


def ridge_weights(x: Inputs, y: Labels, noise_variance: float) -> Float[Tensor, "batch k d"]:
    """Give the posterior mean of w before each example, for the prior N(0, I): (XᵀX + σ²I)⁻¹Xᵀy."""
    return _solve_ridge(x, sum_before(x.double() * y.double()[..., None]), noise_variance)


def ridge_influence(x: Inputs, noise_variance: float) -> Float[Tensor, "batch k k"]:
    """Give the weight of each earlier y in ridge's prediction at each x: xᵀ(XᵀX + σ²I)⁻¹Xᵀ."""
    return (_solve_ridge(x, x.double(), noise_variance) @ x.double().mT).tril(-1)


def dmmse_weights(
    x: Inputs, y: Labels, tasks: Tasks, noise_variance: float
) -> Float[Tensor, "batch k d"]:
    """Give the posterior mean of w before each example, for a uniform prior on `tasks`."""
    pool = tasks.double()
    rows = max(1, _FACTORS // (x.shape[1] * len(pool)))
    means = []
    for inputs, labels in zip(x.double().split(rows), y.double().split(rows), strict=True):
        squared_errors = (labels[..., None] - inputs @ pool.T).square()
        log_likelihoods = -sum_before(squared_errors) / (2 * noise_variance)
        means.append(log_likelihoods.softmax(-1) @ pool)
    return torch.cat(means)


def sum_before(terms: Float[Tensor, "batch k *rest"]) -> Float[Tensor, "batch k *rest"]:
    """Sum, for each example, the terms of the examples before it."""
    return torch.cat([torch.zeros_like(terms[:, :1]), terms[:, :-1].cumsum(1)], 1)


def best_width(x: Inputs, y: Labels, tasks: Tasks, noise_variance: float) -> float:
    """Find the width of least squared error on these prompts, to about 2%."""
    from scipy.optimize import minimize_scalar

    def error(log_width: float) -> float:
        found = smoothed_dmmse(x, y, tasks, noise_variance, math.exp(log_width))
        return (found.mean - y).square().mean().item()

    bounds = tuple(map(math.log, _WIDTHS))
    return math.exp(minimize_scalar(error, bounds=bounds, options={"xatol": 0.02}).x)


def with_noise(mean: Labels, epistemic: Labels, noise_variance: float) -> Variance:
    """Add the noise, as the aleatoric part, to a variance that comes from doubt about w."""
    epistemic = epistemic.clamp(min=0)
    noise = torch.full_like(epistemic, noise_variance)
    return Variance(epistemic + noise, noise, epistemic, mean)


def _solve_ridge(
    x: Inputs, sides: Float[Tensor, "batch k d"], noise_variance: float
) -> Float[Tensor, "batch k d"]:
    """Multiply each side by (XᵀX + σ²I)⁻¹, where X holds the examples before that one."""
    _, length, dim = x.shape
    rows = max(1, _FACTORS // (length * dim**2))
    solutions = []
    for inputs, side in zip(x.double().split(rows), sides.split(rows), strict=True):
        precision = sum_before(inputs[..., :, None] * inputs[..., None, :])
        precision.diagonal(dim1=-2, dim2=-1).add_(noise_variance)
        solutions.append(torch.linalg.solve(precision, side))
    return torch.cat(solutions)


def _error_moments(
    whitened: Float[Tensor, "batch k d_and_y"], tasks: Tasks
) -> tuple[Labels, Labels]:
    """Give the mean and variance of e_k over the centres, weighted by exp(−½ Σ_{j<k} e_j²).

    Tasks come a tile at a time, and the sums so far are rescaled whenever a better task turns up.
    Each prefix adds one term to the last one's log-weights. They are in bits, as exp2 is quicker.
    """
    batch, length, _ = whitened.shape
    steps = whitened.transpose(0, 1).contiguous()
    # The highest log-weight so far, and relative to it the sums of 1, e and e² over the tasks.
    best = steps.new_full((length, batch), -math.inf)
    sums = steps.new_zeros(3, length, batch)
    # The same two, for one tile.
    peaks = torch.zeros_like(best)
    parts = torch.empty_like(sums)
    for tile in tasks.split(_TASKS):
        centres = F.pad(tile.to(steps), (0, 1), value=1).T.contiguous()
        logits = steps.new_zeros(batch, len(tile))
        errors = torch.zeros_like(logits)
        weights = torch.ones_like(logits)
        prefixes = zip(steps, peaks, *parts, strict=True)
        for k, (step, peak, mass, first, second) in enumerate(prefixes):
            if k > 0:
                logits.addcmul_(errors, errors, value=-0.5 / math.log(2))
                torch.amax(logits, 1, out=peak)
                torch.sub(logits, peak[:, None], out=weights).clamp_(min=_NEGLIGIBLE).exp2_()
            torch.mm(step, centres, out=errors)
            torch.sum(weights, 1, out=mass)
            torch.sum(weights.mul_(errors), 1, out=first)
            torch.sum(weights.mul_(errors), 1, out=second)
        top = torch.maximum(best, peaks)
        sums = sums * (best - top).exp2() + parts * (peaks - top).exp2()
        best = top
    mean, square = (sums[1:] / sums[0]).mT
    return mean, square - mean**2
