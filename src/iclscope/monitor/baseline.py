"""A second opinion from the training labels: kernel ridge regression, which cannot fool itself.

Its error on a training row that it has left out has a closed form, so its skill is known with no
held-out label. A model that gives the same held-out answers has about that skill too.
"""

from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from iclscope.calls.isolation import isolated_eval
from iclscope.evaluation import phases, skill
from iclscope.evaluation.skill import Means
from iclscope.monitor.cases import FEWEST, Cases, Positions

_MOST_ROWS = 1024
_MOST_VALUES = 4096  # In an input that is compared as it stands.
_NARROWER = (0.5, 0.25, 0.25)  # The kernel's width in each fit after the first.
_ROWS_A_COLUMN = 10
_RIDGES = 10 ** torch.arange(-4, 3.1, 0.5)


@dataclass(frozen=True)
class Baseline:
    """A fitted baseline, and how far a model's held-out predictions are from its own.

    Attributes:
        skill: Its leave-one-out skill score on the training labels.
        variance: The variance of the training answers.
        means: Its held-out predictions: a probability for each of `classes`, or one number.
        classes: The classes among the training answers, or None for a regressor.
        pretrained: Whether it owes its skill to the model's first features. Training changes
            those, so the model may then leave it behind by getting better.
    """

    skill: float
    variance: float
    means: Means
    classes: Int[Tensor, " classes"] | None
    pretrained: bool

    def gap(self, means: Means) -> float:
        """The mean squared distance between the predictions, as a share of the variance."""
        own = self.means[: len(means)]
        shared = means if self.classes is None else means[..., self.classes]
        squares = means.norm().square() - 2 * (shared * own).sum() + own.norm().square()
        return max(0.0, squares.item()) / len(means) / self.variance

    def distance(self, means: Means) -> float:
        """The share of the likeliest classes that differ, or for a regressor the `gap`."""
        if self.classes is None:
            return self.gap(means)
        own = self.classes[self.means[: len(means)].argmax(-1)]
        return (skill.guesses(means) != own).double().mean().item()


def fit_baseline(cases: Cases) -> Baseline | None:
    """The baseline for labelled prompts of one answer each, or None for any others.

    It works from their inputs, or from the model's present features if those do better, as a
    pretrained model's may.
    """
    if not cases.one_answer_each():
        return None
    seen, held_out = cases.both()
    seen = seen[~seen.answers.isnan().any(1)][:_MOST_ROWS]
    if min(len(seen), len(held_out)) < FEWEST or (seen.answers == seen.answers[0]).all():
        return None
    is_regression = cases.likelihood.real
    classes, index = seen.answers.long().unique(return_inverse=True)
    targets = seen.answers if is_regression else F.one_hot(index).flatten(1).double()
    with isolated_eval(cases.model):
        on_inputs = _fit_on_inputs(cases, seen, held_out, targets)
        on_features = _fit_on_features(cases, seen, held_out, targets)
    fits = [fit for fit in (on_inputs, on_features) if fit]
    if not fits:
        return None
    best = min(fits, key=lambda fit: fit.error)
    variance = targets.var(0, correction=0).sum().item()
    error_on_inputs = on_inputs.error if on_inputs else variance
    return Baseline(
        skill=1 - best.error / variance,
        variance=variance,
        means=best.predicted.unflatten(1, (-1, 1 if is_regression else len(classes))),
        classes=None if is_regression else classes,
        pretrained=(error_on_inputs - best.error) / variance >= phases.CLEAR,
    )


class RidgeFit(NamedTuple):
    """A kernel ridge regression at its best ridge."""

    error: float  # The mean squared error on a row that is left out.
    predicted: Float[Tensor, "m outputs"]
    weights: Float[Tensor, "n outputs"]
    kernel: Float[Tensor, "n n"]


def kernel_ridge(
    x: Float[Tensor, "n d"],
    y: Float[Tensor, "n outputs"],
    new: Float[Tensor, "m d"],
    width: float = 2.0,
) -> RidgeFit:
    """Fit `y` at the ridge λ with the least leave-one-out error, and predict at `new`.

    The kernel is exp(−‖a − b‖²/s), with s `width` times the mean squared distance. With
    A = (K + λI)⁻¹, the residual of row i when it is left out is (Ay)ᵢ/Aᵢᵢ.
    """
    new = new - x.mean(0)
    x = x - x.mean(0)
    centre = y.mean(0)
    squares = torch.cdist(x, x).double().square()
    scale = width * squares.mean().clamp(min=1e-30)
    kernel = (-squares / scale).exp()
    values, basis = torch.linalg.eigh(kernel)
    rotated_targets = basis.T @ (y - centre)
    squared_basis = basis.square()

    def solve(ridge: Tensor) -> tuple[float, Tensor]:
        inverse = 1 / (values.clamp(min=0) + ridge)
        weights = basis @ (inverse[:, None] * rotated_targets)
        left_out_residuals = weights / (squared_basis @ inverse)[:, None]
        return left_out_residuals.square().sum(1).mean().item(), weights

    error, weights = min(map(solve, _RIDGES), key=lambda fit: fit[0])
    predicted = (-torch.cdist(new, x).double().square() / scale).exp() @ weights + centre
    return RidgeFit(error, predicted, weights, kernel)


def _fit_on_inputs(
    cases: Cases, seen: Positions, held_out: Positions, targets: Float[Tensor, "n outputs"]
) -> RidgeFit | None:
    x = cases.inputs("seen", _MOST_VALUES)
    new = cases.inputs("held_out", _MOST_VALUES)
    if x is None or new is None or x.shape[1] != new.shape[1]:
        return None
    x = x[seen.prompts]
    new = new[held_out.prompts]
    if not x.isfinite().all():
        return None
    fit = kernel_ridge(x, targets, new)
    return _on_relevant_columns(fit, x, targets, new) if cases.likelihood.real else fit


def _fit_on_features(
    cases: Cases, seen: Positions, held_out: Positions, targets: Float[Tensor, "n outputs"]
) -> RidgeFit | None:
    """None if the model already fits the labels, since its features may have memorised them."""
    own_skill = skill.skill(cases.means(cases.readout(), seen), seen.answers) or 0
    x = seen.features.cpu().float()
    if own_skill >= phases.CLEAR or not x.isfinite().all():
        return None
    return kernel_ridge(x, targets, held_out.features.cpu().float())


def _on_relevant_columns(
    plain: RidgeFit,
    x: Float[Tensor, "n d"],
    y: Float[Tensor, "n outputs"],
    new: Float[Tensor, "m d"],
) -> RidgeFit:
    """Fit again with a narrower kernel, each column scaled by how much the last fit used it.

    A network learns to ignore columns, and a plain kernel cannot, so what the network rightly adds
    would look like noise. The scales are set on all the rows, which flatters the leave-one-out
    error a little. So there must be many rows a column, and the gain must be clear.
    """
    needed = plain.error - phases.CLEAR * y.var(0, correction=0).sum().item()
    if needed <= 0 or len(x) < _ROWS_A_COLUMN * x.shape[1]:
        return plain
    fits = [plain]
    for width in _NARROWER:
        last = fits[-1]
        wide = x.double()
        # Up to a constant, each output's gradient at row i is Σⱼ wⱼ·Kᵢⱼ·(xᵢ − xⱼ).
        gradients = (
            (last.kernel @ w)[:, None] * wide - last.kernel @ (w[:, None] * wide)
            for w in last.weights.T
        )
        relevance = reduce(torch.add, (own.square().mean(0) for own in gradients)).sqrt()
        scales = (relevance / relevance.max().clamp(min=1e-30)).float()
        x, new = x * scales, new * scales
        fits.append(kernel_ridge(x, y, new, width))
    best = min(fits, key=lambda fit: fit.error)
    return best if best.error <= needed else plain
