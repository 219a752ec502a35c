"""What is measured of a prediction: its uncertainty, its score against the labels, and its distance
from the reference predictors. `records.Metrics` is the table of all metrics."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, cast

import numpy as np
import torch
from jaxtyping import Float, Int, Real
from torch import Tensor

from iclscope.evaluation import skill
from iclscope.evaluation.records import MetricFor, Metrics, RepeatedMetric, set_value
from iclscope.likelihoods import Decomposition, Likelihood
from iclscope.prompts import Condition, Tokens

_PARTS = ("total", "aleatoric", "epistemic")
_POLES = ("memorising", "generalising")
_SEQUENCES = 128  # Prompts behind a metric that needs the model's every answer.
_APART = 1e-6  # Predictors nearer than this, in mean squared distance, agree.
_LEAST_CEILING = 0.02  # An exact predictor with less skill is no yardstick.


@dataclass(frozen=True)
class Prediction:
    """The logits or the mean at each answer, with whichever parts of the uncertainty are known.

    Under a posterior, `point` is the model's own, and `averaged` the mean over the weights.
    """

    point: Tensor
    parts: Mapping[str, Tensor]
    averaged: Tensor | None = None

    @staticmethod
    def of(likelihood: Likelihood, given: Any, point: Tensor | None = None) -> "Prediction":
        """Make one from a draw of `likelihood`, or from a decomposition of its uncertainty.

        Real answers may also be given as their means alone, whose variance is then NaN.
        """
        if likelihood.real and isinstance(given, Tensor):
            given = given, torch.full_like(given, math.nan)
        own = likelihood.point(given)
        if not isinstance(given, Decomposition):
            return Prediction(own, {"total": likelihood.spread(given)})
        parts = {name: getattr(given, name) for name in _PARTS}
        return Prediction(own, parts) if point is None else Prediction(point, parts, own)

    @staticmethod
    def join(pieces: Iterable["Prediction"]) -> "Prediction":
        """Join the predictions for the pieces of one batch, on the CPU."""
        kept = list(pieces)
        columns = zip(*(piece._tensors() for piece in kept), strict=True)
        return kept[0]._rebuilt(torch.cat(column).cpu() for column in columns)

    @property
    def spread(self) -> Tensor:
        """The entropy or the variance that goes with `point`, without doubt about the weights."""
        return self.parts["total" if self.averaged is None else "aleatoric"]

    def last(self, count: int) -> "Prediction":
        """Keep each prompt's last answers. A prediction of the query alone gains that axis."""
        flat = self.parts["total"].ndim == 1
        return self._rebuilt(
            (t[:, None] if flat else t[:, -count:].clone()) for t in self._tensors()
        )

    def _tensors(self) -> list[Tensor]:
        averaged = [] if self.averaged is None else [self.averaged]
        return [self.point, *self.parts.values(), *averaged]

    def _rebuilt(self, tensors: Iterable[Tensor]) -> "Prediction":
        point, *rest = tensors
        averaged = None if self.averaged is None else rest.pop()
        return Prediction(point, dict(zip(self.parts, rest, strict=True)), averaged)


class AnswerKey:
    """The labels of some prompts, and what their reference predictors answer.

    `optimal` names the reference that is Bayes-optimal for the prompts, if one is. `yardstick`
    names the one whose skill a model's is set beside.
    """

    def __init__(
        self,
        likelihood: Likelihood,
        condition: Condition,
        optimal: str | None = None,
        yardstick: str | None = None,
    ) -> None:
        self.prompts = prompts = condition.prompts
        self._optimal = optimal
        self._yardstick = yardstick
        self._likelihood = likelihood
        self._sequence_loss = condition.sequence_loss
        self._targets = prompts.targets[:, -prompts.scored :]
        self._exact: dict[str, Prediction] = {}
        self._early: dict[str, Tensor] = {}
        for name, predictor in condition.references.items():
            exact = Prediction.of(likelihood, predictor(prompts.tokens))
            self._exact[name] = exact.last(prompts.scored)
            if condition.compare_early and name in _POLES:
                self._early[name] = exact.point[:_SEQUENCES].clone()

    @property
    def ceiling(self) -> float | None:
        """The yardstick's skill, or None unless it has some and is always defined."""
        unexplained = self._unexplained_at_ceiling
        return None if unexplained is None else mean(1 - unexplained)

    def references(self) -> dict[str, Metrics]:
        """Return each reference predictor's own metrics."""
        sequence_loss = self._sequence_loss(_SEQUENCES) if self._sequence_loss else None
        references = {}
        for name, exact in self._exact.items():
            metrics, _ = self._scores(exact)
            metrics["undefined"] = mean(~self._likelihood.defined(exact.point))
            metrics |= self._from_optimal(exact)
            metrics |= self._divergences(exact, but=name)
            if sequence_loss is not None:
                metrics["sequence_loss"] = sequence_loss
            references[name] = metrics
        return references

    def grade(self, prediction: Prediction, every_answer: Callable[[Tokens], Tensor]) -> Metrics:
        """Return a predictor's metrics. `every_answer` gives its output at all the answers."""
        metrics, unexplained = self._scores(prediction)
        at_ceiling = self._unexplained_at_ceiling
        gaps = unexplained if at_ceiling is None else unexplained - at_ceiling
        metrics["skill_gap_se"] = standard_error(gaps, torch.arange(len(gaps)))
        metrics |= self._from_optimal(prediction)
        metrics |= self._divergences(prediction)
        metrics |= self._epistemic_correlations(prediction)
        if self._sequence_loss:
            metrics["sequence_loss"] = self._loss_at_every_answer(every_answer)
        if self._exact.keys() >= set(_POLES):
            metrics["memorisation"] = self._memorisation(prediction, every_answer)
        return metrics

    def _scores(self, prediction: Prediction) -> tuple[Metrics, Float[Tensor, " prompts"]]:
        """The metrics that a model and a reference both have, and each prompt's part in 1 − skill.

        An answer with no prediction counts as wrong, and has no part in the uncertainty.
        """
        likelihood = self._likelihood
        prompts = self.prompts
        point = prediction.point
        prompt_ids = torch.arange(len(point))
        losses = likelihood.loss(point, self._targets).mean(1) / prompts.unit
        credit = likelihood.credit(point, self._targets)
        means = skill.means_of(likelihood, point.flatten(0, 1))
        unexplained = self._unexplained(means)
        metrics: Metrics = {
            "prompts": len(point),
            "accuracy": mean(credit),
            "loss": mean(losses),
            "loss_se": standard_error(losses, prompt_ids),
        }
        metrics |= sharpness_metrics(means, prompt_ids.repeat_interleave(prompts.scored))
        metrics["skill"] = mean(1 - unexplained)
        for name, members in prompts.subsets.items():
            accuracy = None if credit is None else mean(credit[members])
            set_value(metrics, MetricFor("prompts", name), int(members.sum()))
            set_value(metrics, MetricFor("accuracy", name), accuracy)
        if prediction.averaged is not None:
            averaged_losses = likelihood.loss(prediction.averaged, self._targets) / prompts.unit
            averaged_credit = likelihood.credit(prediction.averaged, self._targets)
            metrics["posterior_accuracy"] = mean(averaged_credit)
            metrics["posterior_loss"] = mean(averaged_losses)
        defined = likelihood.defined(point)
        parts = {name: part[defined] / prompts.unit for name, part in prediction.parts.items()}
        metrics |= uncertainty_metrics(Prediction(point, parts), defined.nonzero()[:, 0])
        return metrics, unexplained

    def _unexplained(self, means: skill.Means) -> Float[Tensor, " prompts"]:
        return skill.unexplained(means, self._targets.reshape(-1, 1)).view_as(self._targets).mean(1)

    @cached_property
    def _unexplained_at_ceiling(self) -> Float[Tensor, " prompts"] | None:
        exact = self._exact.get(self._yardstick or "")
        if exact is None or not self._likelihood.defined(exact.point).all():
            return None
        unexplained = self._unexplained(skill.means_of(self._likelihood, exact.point.flatten(0, 1)))
        return unexplained if 1 - unexplained.mean() >= _LEAST_CEILING else None

    def _from_optimal(self, prediction: Prediction) -> Metrics:
        """The KL from the Bayes-optimal predictor, and for real answers the distance from it."""
        if self._optimal not in self._exact:
            return {}
        exact = self._exact[self._optimal]
        defined = self._likelihood.defined(exact.point)
        prompt_ids = defined.nonzero()[:, 0]
        divergence = self._likelihood.divergence(exact.point, prediction.point)[defined]
        metrics: Metrics = {}
        if self._likelihood.real:
            distance = divergence / self.prompts.unit
            metrics["distance"] = mean(distance)
            metrics["distance_se"] = standard_error(distance, prompt_ids)
            kl = gaussian_kl(divergence, exact.spread[defined], prediction.spread[defined])
        else:
            kl = divergence
        return metrics | {"kl": mean(kl), "kl_se": standard_error(kl, prompt_ids)}

    def _divergences(self, prediction: Prediction, but: str | None = None) -> Metrics:
        """The divergence from each reference predictor, over the answers where that is defined."""
        likelihood = self._likelihood
        kind = cast(RepeatedMetric, likelihood.divergence_name)
        metrics: Metrics = {}
        for name, exact in self._exact.items():
            if name != but:
                divergence = likelihood.divergence(exact.point, prediction.point)
                defined = likelihood.defined(exact.point)
                value = mean((divergence / self.prompts.unit)[defined])
                set_value(metrics, MetricFor(kind, name), value)
        return metrics

    def _epistemic_correlations(self, prediction: Prediction) -> Metrics:
        """The rank correlation of EU with that of each exact predictor that has any."""
        metrics: Metrics = {}
        if "epistemic" not in prediction.parts or not self._ranked_exact:
            return metrics
        epistemic = prediction.parts["epistemic"].numpy()
        everywhere = _ranks(epistemic.ravel())
        for name, (defined, exact) in self._ranked_exact.items():
            own = everywhere if defined.all() else _ranks(epistemic[defined])
            set_value(metrics, MetricFor("epistemic_correlation", name), _correlation(own, exact))
        return metrics

    @cached_property
    def _ranked_exact(self) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        """For each exact predictor that has an EU: where it is defined, and its ranks there."""
        ranked = {}
        for name, exact in self._exact.items():
            if "epistemic" in exact.parts:
                defined = self._likelihood.defined(exact.point)
                ranked[name] = defined.numpy(), _exact_ranks(exact.parts["epistemic"][defined])
        return ranked

    def _loss_at_every_answer(self, every_answer: Callable[[Tokens], Tensor]) -> float | None:
        """None for a predictor that answers only the query."""
        points = every_answer(self.prompts.tokens[:_SEQUENCES])
        targets = self.prompts.targets[:_SEQUENCES]
        if points.shape[1] != targets.shape[1]:
            return None
        return mean(self._likelihood.loss(points, targets))

    def _memorisation(
        self, prediction: Prediction, every_answer: Callable[[Tokens], Tensor]
    ) -> float | None:
        if self._early:
            model = every_answer(self.prompts.tokens[:_SEQUENCES])
            poles = [self._early[name][:, -model.shape[1] :] for name in _POLES]
        else:
            model = prediction.point
            poles = [self._exact[name].point for name in _POLES]
        points = [model, *poles]
        defined = torch.stack([self._likelihood.defined(point) for point in points]).all(0)
        return memorisation(*(self._likelihood.mean(point)[defined] for point in points))


def gaussian_kl(
    squared_distance: Float[Tensor, " n"],
    exact_variance: Float[Tensor, " n"],
    variance: Float[Tensor, " n"],
) -> Float[Tensor, " n"]:
    """Return KL(exact ‖ model) for two Gaussians whose means are `squared_distance` apart.

    Where the exact distribution is no Gaussian, this is still the log-loss that the model has in
    excess of the best Gaussian prediction.
    """
    ratio = exact_variance.double() / variance.double()
    return (ratio - 1 - ratio.log() + squared_distance / variance) / 2


def sharpness_metrics(means: skill.Means, groups: Int[Tensor, " n"]) -> Metrics:
    """Return the sharpness of predictions at n positions. `groups` has the prompt of each."""
    sharpness = skill.sharpness(means)
    return {"sharpness": mean(sharpness), "sharpness_se": standard_error(sharpness, groups)}


def uncertainty_metrics(prediction: Prediction, groups: Int[Tensor, " rows"]) -> Metrics:
    """Return the mean of each part of the uncertainty. `groups` has the prompt of each row."""
    parts = prediction.parts
    metrics: Metrics = {"total": mean(parts["total"])}
    if "epistemic" in parts:
        row_means = parts["epistemic"].double()[..., None].flatten(1).mean(1)
        metrics["aleatoric"] = mean(parts["aleatoric"])
        metrics["epistemic"] = mean(parts["epistemic"])
        metrics["epistemic_se"] = standard_error(row_means, groups)
    return metrics


def mean(values: Tensor | None) -> float | None:
    """Return the mean, or None if there is nothing to average or it is infinite."""
    value = math.nan if values is None else values.double().mean().item()
    return value + 0.0 if math.isfinite(value) else None  # Adding zero turns -0.0 into 0.0.


def standard_error(values: Float[Tensor, " n"], groups: Int[Tensor, " n"]) -> float | None:
    """Return the standard error of a mean, where one group's values need not be independent."""
    sums = groups.bincount(values - values.mean())
    count = int(groups.bincount().count_nonzero())
    return mean((count / max(1, count - 1) * sums.square().sum()).sqrt() / len(values))


def rank_correlation(a: Real[np.ndarray, " n"], b: Real[np.ndarray, " n"]) -> float | None:
    """Return Spearman's correlation, or None if either side has one value only."""
    return _correlation(_ranks(a), _ranks(b))


def _correlation(*ranks: Real[np.ndarray, " n"]) -> float | None:
    if any((own == own[:1]).all() or np.isnan(own).all() for own in ranks):
        return None
    return float(np.corrcoef(ranks)[1, 0])


def _ranks(values: Real[np.ndarray, " n"]) -> Real[np.ndarray, " n"]:
    """Ranks from 1, which ties share. SciPy has them too, but takes half a second to import."""
    _, groups, counts = np.unique(values, return_inverse=True, return_counts=True)
    ranks = (counts.cumsum() - (counts - 1) / 2)[groups]
    return np.where(np.isnan(values), np.nan, ranks)


def rank_correlation_with_exact(values: Tensor | None, exact: Tensor | None) -> float | None:
    """Return the rank correlation with exact values, or None if either side is missing."""
    if values is None or exact is None:
        return None
    return _correlation(_ranks(values.numpy()), _exact_ranks(exact))


def _exact_ranks(exact: Real[Tensor, " n"]) -> Real[np.ndarray, " n"]:
    """Past nine decimals an exact value is rounding error, and its order means nothing."""
    return _ranks(exact.round(decimals=9).numpy())


def memorisation(
    model: Float[Tensor, "queries outputs"],
    memorising: Float[Tensor, "queries outputs"],
    generalising: Float[Tensor, "queries outputs"],
) -> float | None:
    """Return the relative distance of Wurgaft et al. 2025, of a model f between g and m.

    It is ½(1 + clip((d(f, g) − d(f, m)) / d(g, m), −1, 1)): 1 at m, 0 at g, and None where the two
    agree. d is the mean squared distance between predictions, so this is how far along the line
    from g to m the model's projection lies, and an error orthogonal to that line does not move it.
    """

    def distance(a: Tensor, b: Tensor) -> float:
        return (a.double() - b.double()).square().sum(-1).mean().item()

    apart = distance(generalising, memorising)
    if not apart > _APART:  # With no queries it is NaN.
        return None
    lean = (distance(model, generalising) - distance(model, memorising)) / apart
    return (1 + min(1.0, max(-1.0, lean))) / 2
