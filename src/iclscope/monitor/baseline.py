"""A second opinion from the training labels: kernel ridge regression, which cannot fool itself.

Its error on a training row that it has left out has a closed form, so its skill is known with no
held-out label. A model that gives the same held-out answers has about that skill too.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from iclscope.calls.isolation import undisturbed
from iclscope.evaluation import phases, skill
from iclscope.evaluation.skill import Answers
from iclscope.monitor.cases import FEWEST, Cases

_ROWS = 1024
_VALUES = 4096  # In an input that is compared as it stands.
_RIDGES = 10 ** torch.arange(-4, 3.1, 0.5)


@dataclass(frozen=True)
class Baseline:
    """`guesses` are for the held-out positions, and `variance` is that of the training answers."""

    skill: float
    guesses: Answers
    variance: float

    def distance(self, guesses: Answers) -> float:
        """The share of classes that differ, or the squared distance as a share of the variance."""
        apart = skill.disagreement(guesses, self.guesses[: len(guesses)])
        return apart / self.variance if guesses.is_floating_point() else apart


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
    views = []
    x, new = (cases.inputs(name, _VALUES) for name in ("seen", "held_out"))
    if x is not None and new is not None and x.shape[1] == new.shape[1]:
        views.append((x[seen.prompts], new[held_out.prompts]))
    if (skill.skill(cases.means(cases.readout(), seen), seen.answers) or 0) < phases.CLEAR:
        views.append((seen.features.cpu().float(), held_out.features.cpu().float()))
    classes, index = seen.answers.long().unique(return_inverse=True)
    real = cases.likelihood.real
    targets = seen.answers if real else F.one_hot(index).flatten(1).double()
    with undisturbed(cases.model):
        fits = [kernel_ridge(x, targets, new) for x, new in views if x.isfinite().all()]
    if not fits:
        return None
    error, predicted = min(fits, key=lambda fit: fit[0])
    guesses = predicted if real else classes[predicted.unflatten(1, (-1, len(classes))).argmax(-1)]
    variance = targets.var(0, correction=0).sum().item()
    return Baseline(1 - error / variance, guesses, variance)


def kernel_ridge(
    x: Float[Tensor, "n d"], y: Float[Tensor, "n outputs"], new: Float[Tensor, "m d"]
) -> tuple[float, Float[Tensor, "m outputs"]]:
    """The leave-one-out squared error at the best ridge λ, and the predictions at `new`.

    The kernel is exp(−‖a − b‖²/s), with s twice the mean squared distance. With A = (K + λI)⁻¹, the
    residual of row i when it is left out is (Ay)ᵢ/Aᵢᵢ.
    """
    x, new, centre = x - x.mean(0), new - x.mean(0), y.mean(0)
    squares = torch.cdist(x, x).double().square()
    scale = 2 * squares.mean().clamp(min=1e-30)
    values, basis = torch.linalg.eigh((-squares / scale).exp())
    turned, shares = basis.T @ (y - centre), basis.square()

    def solve(ridge: Tensor) -> tuple[float, Tensor]:
        inverse = 1 / (values.clamp(min=0) + ridge)
        weights = basis @ (inverse[:, None] * turned)
        return (weights / (shares @ inverse)[:, None]).square().sum(1).mean().item(), weights

    error, weights = min(map(solve, _RIDGES), key=lambda fit: fit[0])
    return error, (-torch.cdist(new, x).double().square() / scale).exp() @ weights + centre
