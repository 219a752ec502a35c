"""What is measured of a prediction: its uncertainty, its score against the labels, and its distance
from the exact predictors. `docs/reference/files.md` defines each metric."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int, Real
from torch import Tensor

from iclscope.evaluation import skill
from iclscope.likelihoods import Decomposition, Likelihood
from iclscope.prompts import Condition, Tokens

Metrics = dict[str, float | None]

_PARTS = ("total", "aleatoric", "epistemic")
_POLES = ("memorising", "generalising")
_SEQUENCES = 128  # Prompts behind a metric that needs the model's every answer.
_APART = 1e-6  # Predictors nearer than this, in mean squared distance, agree.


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
        """From a draw of `likelihood`, or a split of its uncertainty."""
        own = likelihood.point(given)
        if not isinstance(given, Decomposition):
            return Prediction(own, {"total": likelihood.spread(given)})
        parts = {name: getattr(given, name) for name in _PARTS}
        return Prediction(own, parts) if point is None else Prediction(point, parts, own)

    @staticmethod
    def join(pieces: Iterable["Prediction"]) -> "Prediction":
        """The pieces of one batch, on the CPU."""
        kept = list(pieces)
        columns = zip(*(piece._tensors() for piece in kept), strict=True)
        return kept[0]._rebuilt(torch.cat(column).cpu() for column in columns)

    def last(self, count: int) -> "Prediction":
        """Of each prompt's answers. A prediction of the query alone may lack that axis."""
        flat = self.parts["total"].ndim == 1
        return self._rebuilt(
            (t[:, None] if flat else t[:, -count:].clone()) for t in self._tensors()
        )

    def _tensors(self) -> list[Tensor]:
        averaged = [] if self.averaged is None else [self.averaged]
        return [self.point, *self.parts.values(), *averaged]

    def _rebuilt(self, tensors: Iterable[Tensor]) -> "Prediction":
        point, *rest = tensors
        return Prediction(
            point, dict(zip(self.parts, rest, strict=False)), *rest[len(self.parts) :]
        )


class AnswerKey:
    """The labels of some prompts, and what their exact predictors answer."""

    def __init__(self, likelihood: Likelihood, condition: Condition) -> None:
        self.prompts = prompts = condition.prompts
        self._likelihood, self._sequence_loss = likelihood, condition.sequence_loss
        self._targets = prompts.targets[:, -prompts.scored :]
        self._exact: dict[str, Prediction] = {}
        self._early: dict[str, Tensor] = {}
        for name, predictor in condition.references.items():
            exact = Prediction.of(likelihood, predictor(prompts.tokens))
            self._exact[name] = exact.last(prompts.scored)
            if condition.compare_early:
                self._early[name] = exact.point[:_SEQUENCES].clone()

    def references(self) -> dict[str, Metrics]:
        """The exact predictors' own metrics."""
        whole = {"sequence_loss": self._sequence_loss(_SEQUENCES)} if self._sequence_loss else {}
        return {
            name: {
                **self._scores(exact),
                "undefined": mean(~self._likelihood.defined(exact.point)),
                **self._divergences(exact, but=name),
                **whole,
            }
            for name, exact in self._exact.items()
        }

    def grade(self, prediction: Prediction, every_answer: Callable[[Tokens], Tensor]) -> Metrics:
        """`every_answer` gives the predictor's point at all the answers of some prompts."""
        metrics = self._scores(prediction) | self._divergences(prediction)
        for name, exact in self._exact.items():
            if "epistemic" in exact.parts and "epistemic" in prediction.parts:
                defined = self._likelihood.defined(exact.point)
                ours, theirs = (p.parts["epistemic"][defined] for p in (prediction, exact))
                # Below this the exact value is rounding error, and its order means nothing.
                ranked = ours.numpy(), theirs.round(decimals=9).numpy()
                metrics[f"epistemic_correlation_{name}"] = rank_correlation(*ranked)
        first = self.prompts.tokens[:_SEQUENCES]
        if self._sequence_loss:
            every, targets = every_answer(first), self.prompts.targets[:_SEQUENCES]
            whole = every.shape[1] == targets.shape[1]
            metrics["sequence_loss"] = (
                mean(self._likelihood.loss(every, targets)) if whole else None
            )
        if self._exact.keys() >= set(_POLES):
            if self._early:
                model = every_answer(first)
                poles = [self._early[name][:, -model.shape[1] :] for name in _POLES]
            else:
                model, poles = prediction.point, [self._exact[name].point for name in _POLES]
            defined = torch.stack([self._likelihood.defined(p) for p in (model, *poles)]).all(0)
            means = (self._likelihood.mean(p)[defined] for p in (model, *poles))
            metrics["memorisation"] = memorisation(*means)
        return metrics

    def _scores(self, prediction: Prediction) -> Metrics:
        """An answer with no prediction counts as wrong, and has no part in the uncertainty."""
        likelihood, prompts, point = self._likelihood, self.prompts, prediction.point
        each = torch.arange(len(point))
        losses = likelihood.loss(point, self._targets).mean(1) / prompts.unit
        credit = likelihood.credit(point, self._targets)
        metrics: Metrics = {
            "prompts": len(point),
            "accuracy": mean(credit),
            "loss": mean(losses),
            "loss_se": standard_error(losses, each),
        }
        groups, answers = each.repeat_interleave(prompts.scored), self._targets.reshape(-1, 1)
        metrics |= skill_metrics(skill.means_of(likelihood, point.flatten(0, 1)), answers, groups)
        for name, member in prompts.subsets.items():
            metrics[f"prompts_{name}"] = int(member.sum())
            metrics[f"accuracy_{name}"] = mean(None if credit is None else credit[member])
        if (averaged := prediction.averaged) is not None:
            metrics["posterior_accuracy"] = mean(likelihood.credit(averaged, self._targets))
            metrics["posterior_loss"] = mean(
                likelihood.loss(averaged, self._targets) / prompts.unit
            )
        defined = likelihood.defined(point)
        parts = {name: part[defined] / prompts.unit for name, part in prediction.parts.items()}
        return metrics | uncertainty_metrics(Prediction(point, parts), defined.nonzero()[:, 0])

    def _divergences(self, prediction: Prediction, but: str | None = None) -> Metrics:
        """Each over the answers where that exact predictor is defined."""
        likelihood, metrics = self._likelihood, {}
        for name, exact in self._exact.items():
            if name != but:
                apart = likelihood.divergence(exact.point, prediction.point) / self.prompts.unit
                metric = f"{likelihood.divergence_name}_{name}"
                metrics[metric] = mean(apart[likelihood.defined(exact.point)])
        return metrics


def skill_metrics(means: skill.Means, answers: Tensor | None, groups: Int[Tensor, " n"]) -> Metrics:
    """`answers` may be NaN where there is none, and `groups` has the prompt of each position."""
    parts = skill.sharpness(means)
    metrics = {"sharpness": mean(parts), "sharpness_se": standard_error(parts, groups)}
    if answers is None or not (known := ~answers.isnan().any(1)).any():
        return metrics | {"skill": None}
    if not known.all():
        means, answers = means[known], answers[known]
    return metrics | {"skill": skill.skill(means, answers)}


def uncertainty_metrics(prediction: Prediction, groups: Int[Tensor, " rows"]) -> Metrics:
    """The mean of each part of the uncertainty. `groups` has the prompt of each row."""
    metrics = {name: mean(part) for name, part in prediction.parts.items()}
    if (epistemic := prediction.parts.get("epistemic")) is not None:
        rows = epistemic.double()[..., None].flatten(1).mean(1)
        metrics["epistemic_se"] = standard_error(rows, groups)
    return metrics


def mean(values: Tensor | None) -> float | None:
    """None where there is nothing to average, or the mean is infinite."""
    value = math.nan if values is None else values.double().mean().item()
    return value + 0.0 if math.isfinite(value) else None  # Adding zero turns -0.0 into 0.0.


def standard_error(values: Float[Tensor, " n"], groups: Int[Tensor, " n"]) -> float | None:
    """Of a mean, where values of one group need not be independent."""
    distinct, index = groups.unique(return_inverse=True)
    sums = values.new_zeros(len(distinct)).index_add_(0, index, values - values.mean())
    correction = len(distinct) / max(1, len(distinct) - 1)
    return mean((correction * sums.square().sum()).sqrt() / len(values))


def rank_correlation(a: Real[np.ndarray, " n"], b: Real[np.ndarray, " n"]) -> float | None:
    """Spearman's. None where either side has one value only."""
    from scipy.stats import spearmanr  # Slow to import, and some runs have no use for it.

    if min(len(np.unique(a)), len(np.unique(b))) < 2:
        return None
    return float(spearmanr(a, b).statistic)


def memorisation(
    model: Float[Tensor, "queries outputs"],
    memorising: Float[Tensor, "queries outputs"],
    generalising: Float[Tensor, "queries outputs"],
) -> float | None:
    """½(1 + clip((d(f, g) − d(f, m)) / d(g, m), −1, 1)), from Wurgaft et al. 2025.

    It is 1 at m and 0 at g, and None where they agree. d is the mean squared distance between
    predictions, so this is how far along the line from g to m the model's projection lies, and an
    error that is square to that line does not move it.
    """

    def distance(a: Tensor, b: Tensor) -> float:
        return (a.double() - b.double()).square().sum(-1).mean().item()

    apart = distance(generalising, memorising)
    if not apart > _APART:  # With no queries it is NaN.
        return None
    lean = (distance(model, generalising) - distance(model, memorising)) / apart
    return (1 + min(1.0, max(-1.0, lean))) / 2
