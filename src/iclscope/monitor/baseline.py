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
from iclscope.monitor.cases import FEWEST, Cases

_ROWS = 1024
_VALUES = 4096  # In an input that is compared as it stands.
_NARROWER = (0.5, 0.25, 0.25)  # The kernel's width in each fit after the first.
_ROWS_A_COLUMN = 10
_RIDGES = 10 ** torch.arange(-4, 3.1, 0.5)


@dataclass(frozen=True)
class Baseline:
    """A fitted baseline, and how far a model's held-out predictions are from its own.

    Attributes:
        skill: Its leave-one-out skill on the training labels.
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
    """For labelled prompts of one answer each. It compares their inputs, or the model's present
    features if those do better, as a pretrained model's may. Features that already fit the training
    labels may have memorised them, and are passed over."""
    if not cases.one_answer_each():
        return None
    seen, held_out = cases.both()
    seen = seen[~seen.answers.isnan().any(1)][:_ROWS]
    if min(len(seen), len(held_out)) < FEWEST or (seen.answers == seen.answers[0]).all():
        return None
    views = {}
    x, new = (cases.inputs(name, _VALUES) for name in ("seen", "held_out"))
    if x is not None and new is not None and x.shape[1] == new.shape[1]:
        views["inputs"] = x[seen.prompts], new[held_out.prompts]
    if (skill.skill(cases.means(cases.readout(), seen), seen.answers) or 0) < phases.CLEAR:
        views["features"] = seen.features.cpu().float(), held_out.features.cpu().float()
    classes, index = seen.answers.long().unique(return_inverse=True)
    real = cases.likelihood.real
    targets = seen.answers if real else F.one_hot(index).flatten(1).double()
    with isolated_eval(cases.model):
        fits = {
            view: kernel_ridge(x, targets, new)
            for view, (x, new) in views.items()
            if x.isfinite().all()
        }
        if real and "inputs" in fits:
            x, new = views["inputs"]
            fits["inputs"] = _on_relevant_columns(fits["inputs"], x, targets, new)
    if not fits:
        return None
    error, predicted, *_ = min(fits.values(), key=lambda fit: fit.error)
    means = predicted.unflatten(1, (-1, 1 if real else len(classes)))
    variance = targets.var(0, correction=0).sum().item()
    inputs_error = fits["inputs"].error if "inputs" in fits else variance
    return Baseline(
        skill=1 - error / variance,
        variance=variance,
        means=means,
        classes=None if real else classes,
        pretrained=(inputs_error - error) / variance >= phases.CLEAR,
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
    x, new, centre = x - x.mean(0), new - x.mean(0), y.mean(0)
    squares = torch.cdist(x, x).double().square()
    scale = width * squares.mean().clamp(min=1e-30)
    kernel = (-squares / scale).exp()
    values, basis = torch.linalg.eigh(kernel)
    turned, shares = basis.T @ (y - centre), basis.square()

    def solve(ridge: Tensor) -> tuple[float, Tensor]:
        inverse = 1 / (values.clamp(min=0) + ridge)
        weights = basis @ (inverse[:, None] * turned)
        return (weights / (shares @ inverse)[:, None]).square().sum(1).mean().item(), weights

    error, weights = min(map(solve, _RIDGES), key=lambda fit: fit[0])
    predicted = (-torch.cdist(new, x).double().square() / scale).exp() @ weights + centre
    return RidgeFit(error, predicted, weights, kernel)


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
        last, wide = fits[-1], x.double()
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
