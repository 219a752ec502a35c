"""A learner's prediction for a batch of queries, in each form that it can be given."""

import math
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from iclscope.bayes_test.records import Form

Each = Float[Tensor, " batch"]
Steps = Float[Tensor, "batch steps"]
Outputs = Float[Tensor, "*batch outputs"]  # Log-probabilities, or a mean and a log-variance.

LEAST_LOG_PROB = math.log(
    1e-12
)  # A probability of zero counts as this, to keep a mean loss finite.
SAMPLES = 256  # Drawn from a density, for what it does not give in closed form.

_NEGLIGIBLE = 1e-3  # Probability that a server's upper bounds may hold.


@dataclass(frozen=True)
class Forecast:
    """A learner's prediction for each of a batch of queries.

    Attributes:
        outputs: Log-probabilities, or a mean and a log-variance.
        defined: False where a Bayesian has met an answer that it thought impossible. The outputs
            are then uniform, or those of N(0, 1).
        half: Whether the outputs could have come from half precision.
    """

    form: ClassVar[Form]

    outputs: Outputs
    defined: Bool[Tensor, " batch"]
    half: bool = False

    def log_prob(self, answers: Tensor) -> Each:
        """Return the log-probability or log-density of each answer, or NaN if it is unknown."""
        raise NotImplementedError

    def rank(self, answers: Tensor) -> Each:
        """Return the probability of an answer below each. Classes have no order, and get NaN."""
        return torch.full(answers.shape, torch.nan, dtype=torch.float64)

    def draw(self, count: int) -> Float[Tensor, "batch count"]:
        """Draw answers from the learner's own distribution, by the global generator."""
        raise NotImplementedError

    def could_be_gaussian(self) -> bool:
        """Whether nothing in the forecast shows that it is not the Gaussian with its moments."""
        return True


@dataclass(frozen=True)
class Probabilities(Forecast):
    """A probability for each class. Where `listed` is False, a server gave only an upper bound."""

    form = "probabilities"

    listed: Bool[Tensor, "batch classes"] | None = None

    def log_prob(self, answers: Tensor) -> Each:
        known = self.defined
        if self.listed is not None:
            bounded = (self.outputs.exp() * ~self.listed).sum(-1)
            known = known & (bounded < _NEGLIGIBLE) & self.listed.gather(1, answers[:, None])[:, 0]
        return self.outputs.gather(1, answers[:, None])[:, 0].where(known, torch.nan)


@dataclass(frozen=True)
class Moments(Forecast):
    """A mean and a variance. Its probabilities are those of the Gaussian that has them."""

    form: ClassVar[Form] = "moments"

    def log_prob(self, answers: Tensor) -> Each:
        squares = standardised(self.outputs, answers).square()
        log_density = -(squares + self.outputs[:, 1] + math.log(2 * math.pi)) / 2
        return log_density.where(self.defined, torch.nan)

    def rank(self, answers: Tensor) -> Each:
        return torch.special.ndtr(standardised(self.outputs, answers))


@dataclass(frozen=True, kw_only=True)
class Samples(Moments):
    """Answers that the learner drew, with their mean and variance."""

    form = "samples"

    samples: Float[Tensor, "batch samples"]

    def rank(self, answers: Tensor) -> Each:
        return _rank_among(self.samples, answers)

    def draw(self, count: int) -> Float[Tensor, "batch count"]:
        size, held = self.samples.shape
        return self.samples.gather(1, torch.randint(held, (size, count)))

    def could_be_gaussian(self) -> bool:
        """Whether their skewness and kurtosis are within five standard errors of a normal's."""
        count = self.samples.shape[1]
        z = standardised(self.outputs[:, None], self.samples) * math.sqrt(count / (count - 1))
        skewness = z.pow(3).mean().abs()
        excess = (z.pow(4).mean() - 3 * (count - 1) / (count + 1)).abs()
        error = 5 / math.sqrt(z.numel())
        return bool(skewness < error * math.sqrt(6) and excess < error * math.sqrt(24))


@dataclass(frozen=True, kw_only=True)
class Density(Forecast):
    """A distribution like PyTorch's, which takes answers of the type and device of `like`."""

    form = "density"

    distribution: Any
    like: Tensor

    def log_prob(self, answers: Tensor) -> Each:
        inside, safe = self._within_support(answers)
        log_density = self.distribution.log_prob(safe).detach().cpu().double()
        return log_density.where(inside, -math.inf).where(self.defined, torch.nan)

    def rank(self, answers: Tensor) -> Each:
        inside, safe = self._within_support(answers)
        with suppress(AttributeError, NotImplementedError):  # Not every distribution has a cdf.
            outside = (answers > safe.cpu()).double()
            return self.distribution.cdf(safe).detach().cpu().double().where(inside, outside)
        return _rank_among(self.draw(SAMPLES), answers)

    def draw(self, count: int) -> Float[Tensor, "batch count"]:
        return self.distribution.sample((count,)).cpu().double().T

    def _within_support(self, answers: Tensor) -> tuple[Bool[Tensor, " batch"], Tensor]:
        """PyTorch raises for an impossible answer, so a sample takes its place."""
        answers = answers.to(self.like)
        inside = torch.ones_like(answers, dtype=torch.bool)
        with suppress(AttributeError, NotImplementedError):
            inside = self.distribution.support.check(answers)
        return inside.cpu(), answers.where(inside, self.like[0])


@dataclass(frozen=True)
class ForecastSequence:
    """A learner's forecast of every answer of some prompts, each from the examples before it.

    Attributes:
        log_probs: The log-probability that each forecast gave to the answer that came.
        ranks: The probability that it gave to the answers below that one.
        half: Whether every forecast could have come from half precision.
        gaussian: Whether every forecast could be a Gaussian.
    """

    outputs: Float[Tensor, "batch steps outputs"]
    answers: Tensor
    log_probs: Steps
    ranks: Steps
    defined: Bool[Tensor, "batch steps"]
    form: Form
    half: bool
    gaussian: bool

    @property
    def real(self) -> bool:
        """Whether the answers are real numbers, and not classes."""
        return self.form != "probabilities"

    @staticmethod
    def of(forecasts: Iterable[Forecast], answers: Tensor) -> "ForecastSequence":
        """Gather the forecasts, which come one at a time since a density can be large."""
        steps = []
        half = gaussian = True
        for forecast, answer in zip(forecasts, answers.unbind(1), strict=True):
            log_prob = forecast.log_prob(answer)
            steps.append((forecast.outputs, log_prob, forecast.rank(answer), forecast.defined))
            half &= forecast.half
            gaussian &= forecast.could_be_gaussian()
        outputs, log_probs, ranks, defined = (
            torch.stack(parts, 1) for parts in zip(*steps, strict=True)
        )
        return ForecastSequence(
            outputs, answers, log_probs, ranks, defined, forecast.form, half, gaussian
        )


def forecast_of(outputs: Outputs, real: bool, half: bool = False) -> Forecast:
    """Return the forecast that a model's or an exact predictor's outputs make."""
    outputs = outputs.cpu().double()
    if real:
        return Moments(outputs, outputs.isfinite().all(-1), half)
    defined = outputs.isfinite().any(-1)
    return Probabilities(outputs.where(defined[:, None], 0).log_softmax(-1), defined, half)


def standardised(outputs: Outputs, answers: Tensor) -> Tensor:
    """Return each real answer's distance from the mean, in standard deviations."""
    return (answers - outputs[..., 0]) / deviation(outputs)


def deviation(outputs: Outputs) -> Tensor:
    """Return the standard deviation of each forecast of a real answer."""
    return (outputs[..., 1] / 2).exp()


def divergence(exact: Outputs, outputs: Outputs, real: bool) -> Tensor:
    """Return KL(exact ‖ learner) in nats. For real answers, both are taken for Gaussians."""
    if real:
        log_ratio = exact[..., 1] - outputs[..., 1]
        return (log_ratio.expm1() - log_ratio + standardised(outputs, exact[..., 0]).square()) / 2
    gaps = exact.clamp(min=LEAST_LOG_PROB) - outputs.clamp(min=LEAST_LOG_PROB)
    return (exact.exp() * gaps).sum(-1).clamp(min=0)


def prediction_gap(first: Outputs, second: Outputs, real: bool) -> Tensor:
    """Return the total variation between two predictions. For real answers it is the gap of the
    means plus that of the spreads, in standard deviations."""
    if real:
        return standardised(first, second[..., 0]).abs() + (first - second)[..., 1].abs() / 2
    return (first.exp() - second.exp()).abs().sum(-1) / 2


def sensitivity(outputs: Outputs, real: bool) -> Tensor:
    """Return the `prediction_gap` that a relative error of 1 in each number would give."""
    if real:
        return 1 + outputs[..., 0].abs() / deviation(outputs)
    return torch.ones_like(outputs[..., 0])


def _rank_among(samples: Tensor, answers: Tensor) -> Each:
    below = (samples < answers[:, None]).sum(-1)
    return (below.double() + 0.5) / (samples.shape[1] + 1)
