"""The distributions that a model can predict, each with its loss, its scores and its uncertainty.

Code that holds a `Likelihood` need not ask whether answers are classes or numbers. Which one a
user's model has is for `calls/meaning.py` to say.

An output is met in three forms. The *outputs* of our models are one tensor, of logits or of a mean
and a log-variance. A *draw* is the distribution that one set of weights gives: logits, or a pair of
a mean and a variance. Its *point* is the part that is scored: the logits, or the mean.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any, Literal

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float
from torch import Tensor

from iclscope.errors import UserError, suggestion
from iclscope.prompts import Layout
from iclscope.uncertainty import (
    Uncertainty,
    Variance,
    decompose,
    decompose_variance,
    entropy,
    float64,
)

LikelihoodName = Literal["categorical", "bernoulli", "gaussian"]
Decomposition = Uncertainty | Variance
Each = Float[Tensor, "*batch"]  # One value for each answer.

# The variance's share of the loss. Its gradient then has little say in clipping.
_VARIANCE_WEIGHT = 0.1


class Likelihood(ABC):
    """The kind of distribution that a model's outputs describe.

    Attributes:
        name: What a user calls it.
        divergence_name: What the metrics call its `divergence`.
        real: Whether answers are numbers, so that a draw has a variance.
        independent: Whether each of a head's outputs answers a question of its own.
    """

    name: LikelihoodName
    divergence_name: Literal["kl", "distance"]
    real = False
    independent = True

    @abstractmethod
    def training_loss(self, outputs: Tensor, targets: Tensor) -> Float[Tensor, ""]:
        """The loss that training minimises, as a mean over a batch's answers."""

    @abstractmethod
    def draw(self, outputs: Tensor) -> Any:
        """The distribution that one of our models' outputs stands for."""

    @abstractmethod
    def point(self, prediction: Any) -> Tensor:
        """The logits or the mean of a draw, or of the mixture that a `Decomposition` describes."""

    @abstractmethod
    def split(self, draws: Iterable[Any]) -> Decomposition:
        """The equal mixture of `draws`, with its total, aleatoric and epistemic uncertainty."""

    @abstractmethod
    def spread(self, draw: Any) -> Each:
        """The uncertainty of one draw: its entropy, or its variance."""

    @abstractmethod
    def sample(self, draw: Any, generator: torch.Generator) -> Tensor:
        """One answer from each distribution."""

    @abstractmethod
    def loss(self, point: Tensor, targets: Tensor) -> Each:
        """The loss of each prediction: its cross-entropy, or its squared error."""

    @abstractmethod
    def divergence(self, exact: Tensor, point: Tensor) -> Each:
        """How far `point` is from an exact predictor's."""

    @abstractmethod
    def mean(self, point: Tensor) -> Float[Tensor, "*batch outputs"]:
        """The expected answer as a vector: class probabilities, or one number."""

    @abstractmethod
    def defined(self, point: Tensor) -> Bool[Tensor, "*batch"]:
        """Where there is a prediction at all. An exact predictor can find a prompt impossible."""

    @abstractmethod
    def curvature(
        self, outputs: Float[Tensor, "n outputs"], slopes: Float[Tensor, "n outputs"], dense: bool
    ) -> Tensor:
        """Σ J·H·J over the rows of a head's `outputs`: the matrix if `dense`, or its diagonal.

        H is the Hessian of the negative log-likelihood, at unit variance if there is one. J is
        diagonal, and holds the `slopes` of the outputs against what they are made from.
        """

    def credit(self, point: Tensor, targets: Tensor) -> Each | None:
        """The chance that the likeliest answer is right, or None where answers are numbers."""
        return None


class Categorical(Likelihood):
    """Logits over classes, scored by cross-entropy. Uncertainty is entropy, in nats."""

    name: LikelihoodName = "categorical"
    divergence_name = "kl"
    independent = False

    def training_loss(self, outputs: Tensor, targets: Tensor) -> Float[Tensor, ""]:
        return F.cross_entropy(outputs.flatten(0, 1), targets.flatten())

    def draw(self, outputs: Tensor) -> Tensor:
        return outputs

    def point(self, prediction: Tensor | Uncertainty) -> Tensor:
        return prediction.log_probs if isinstance(prediction, Uncertainty) else prediction

    def split(self, draws: Iterable[Tensor]) -> Uncertainty:
        return decompose(draws)

    def spread(self, draw: Tensor) -> Each:
        return entropy(self._log_probs(draw))

    def sample(self, draw: Tensor, generator: torch.Generator) -> Tensor:
        rows = draw.reshape(-1, draw.shape[-1]).softmax(-1)
        return torch.multinomial(rows, 1, generator=generator).view(draw.shape[:-1])

    def loss(self, point: Tensor, targets: Tensor) -> Each:
        return -_at(self._log_probs(point), targets)

    def divergence(self, exact: Tensor, point: Tensor) -> Each:
        """KL(exact ‖ point)."""
        log_p = self._log_probs(exact)
        log_q = self._log_probs(point)
        cross = -torch.where(log_p.isfinite(), log_p.exp() * log_q, 0).sum(-1)
        return (cross - entropy(log_p)).clamp(min=0)

    def mean(self, point: Tensor) -> Float[Tensor, "*batch outputs"]:
        return self._log_probs(point).exp()

    def defined(self, point: Tensor) -> Bool[Tensor, "*batch"]:
        return point.isfinite().any(-1)

    def curvature(self, outputs: Tensor, slopes: Tensor, dense: bool) -> Tensor:
        """H = diag p − ppᵀ."""
        scaled = outputs.softmax(-1) * slopes
        if dense:
            return (scaled * slopes).sum(0).diag() - scaled.T @ scaled
        return (scaled * (slopes - scaled)).sum(0)

    def credit(self, point: Tensor, targets: Tensor) -> Each:
        """Ties are broken at random, and no prediction counts as wrong."""
        point = float64(point)
        top = torch.isclose(point, point.amax(-1, keepdim=True), rtol=0, atol=1e-9)
        top &= point.isfinite()
        return _at(top, targets).double() / top.sum(-1).clamp(min=1)

    def _log_probs(self, point: Tensor) -> Tensor:
        point = float64(point)
        return torch.where(self.defined(point)[..., None], point.log_softmax(-1), point)


class Bernoulli(Categorical):
    """One logit z for each yes-or-no question. A draw has it as two classes, (−z/2, z/2)."""

    name = "bernoulli"
    independent = True

    def training_loss(self, outputs: Tensor, targets: Tensor) -> Float[Tensor, ""]:
        return F.binary_cross_entropy_with_logits(outputs, targets.to(outputs).view_as(outputs))

    def draw(self, outputs: Tensor) -> Tensor:
        """A last axis of one logit gives way to the two classes. Any other is kept."""
        logits = outputs[..., 0] if outputs.ndim > 1 and outputs.shape[-1] == 1 else outputs
        largest = torch.finfo(logits.dtype).max  # A probability of 0 or 1 has an infinite logit.
        return torch.stack([-logits, logits], -1).clamp(-largest, largest) / 2

    def curvature(self, outputs: Tensor, slopes: Tensor, dense: bool) -> Tensor:
        """H = diag p(1 − p)."""
        diagonal = (outputs.sigmoid() * (-outputs).sigmoid() * slopes.square()).sum(0)
        return diagonal.diag() if dense else diagonal


class Gaussian(Likelihood):
    """A mean and a variance, scored by the mean's squared error. Uncertainty is variance."""

    name = "gaussian"
    divergence_name = "distance"
    real = True

    def training_loss(self, outputs: Tensor, targets: Tensor) -> Float[Tensor, ""]:
        """The mean learns by squared error. The log-variance learns those errors by a Gaussian
        likelihood, and passes no gradient back to the mean."""
        mean, log_variance = outputs.unbind(-1)
        errors = (mean - targets).square()
        fit = log_variance + errors.detach() * (-log_variance).exp()
        return (errors + _VARIANCE_WEIGHT * fit).mean()

    def draw(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        mean, log_variance = outputs.unbind(-1)
        return mean, log_variance.exp()

    def point(self, prediction: tuple[Tensor, Any] | Variance) -> Tensor:
        return prediction.mean if isinstance(prediction, Variance) else prediction[0]

    def split(self, draws: Iterable[tuple[Tensor, Tensor | float]]) -> Variance:
        return decompose_variance(draws)

    def spread(self, draw: tuple[Tensor, Tensor]) -> Each:
        return draw[1]

    def sample(self, draw: tuple[Tensor, Tensor], generator: torch.Generator) -> Tensor:
        mean, variance = draw
        return torch.normal(mean, variance.sqrt(), generator=generator)

    def loss(self, point: Tensor, targets: Tensor) -> Each:
        return (float64(point) - float64(targets)).square()

    def divergence(self, exact: Tensor, point: Tensor) -> Each:
        """Δ, the squared difference of the means."""
        return self.loss(point, exact)

    def mean(self, point: Tensor) -> Float[Tensor, "*batch outputs"]:
        return point[..., None]

    def defined(self, point: Tensor) -> Bool[Tensor, "*batch"]:
        return point.isfinite()

    def curvature(self, outputs: Tensor, slopes: Tensor, dense: bool) -> Tensor:
        diagonal = slopes.square().sum(0)
        return diagonal.diag() if dense else diagonal


CATEGORICAL = Categorical()
BERNOULLI = Bernoulli()
GAUSSIAN = Gaussian()
LIKELIHOODS: dict[str, Likelihood] = {own.name: own for own in (CATEGORICAL, BERNOULLI, GAUSSIAN)}


def likelihood_named(name: str) -> Likelihood:
    """The likelihood that a user's argument `likelihood` names."""
    if not isinstance(name, str) or name not in LIKELIHOODS:
        raise UserError(f"likelihood={name!r} is unknown. {suggestion(str(name), LIKELIHOODS)}")
    return LIKELIHOODS[name]


def likelihood_of(layout: Layout) -> Likelihood:
    """The likelihood of our own models, on a task of that layout."""
    return GAUSSIAN if layout.real else CATEGORICAL


def _at(values: Tensor, classes: Tensor) -> Tensor:
    return values.gather(-1, classes.to(values.device)[..., None])[..., 0]
