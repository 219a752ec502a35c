"""The figures of one reading: what is measured of a monitored model, before any rule judges it."""

import math
from dataclasses import dataclass
from typing import Any, cast

from jaxtyping import Float
from torch import Tensor, nn

from iclscope.calls.heads import Readout
from iclscope.calls.isolation import isolated_eval
from iclscope.calls.outputs import moments_of
from iclscope.errors import NonFiniteError
from iclscope.evaluation import skill
from iclscope.evaluation.evaluator import Case, Evaluator
from iclscope.evaluation.metrics import sharpness_metrics
from iclscope.evaluation.records import Metric, Metrics, ReadingRow
from iclscope.monitor.baseline import Baseline
from iclscope.monitor.cases import Cases, Positions, SplitName, fitted_and_scored
from iclscope.posteriors.base import Posterior
from iclscope.posteriors.ivon import IVON
from iclscope.posteriors.ivon_posterior import IVONPosterior
from iclscope.posteriors.laplace import LastLayerLaplace
from iclscope.uncertainty import decompose

# With many classes fewer positions are scored: as many as have so many logits, down to a floor.
_SKILL_LOGITS = 2**22
_FEWEST_FOR_SKILL = 1024
_SAMPLED_LOGITS = 2**17
_FEWEST_SAMPLED = 64
_FITTED_AT_ONCE = 2**23  # Logits.

_SMALLEST_ENTROPY = 0.05  # Nats. A model that always gives one answer has learned nothing.
# These are None without labels.
_NEED_LABELS: tuple[Metric, ...] = ("skill", "recalibrated_skill", "accuracy", "loss")


@dataclass(frozen=True)
class Sampling:
    """Where EU comes from: `ivon`, or with None last-layer Laplace. See `Monitor`'s arguments."""

    ivon: IVON | None = None
    samples: int = 16
    prior_precision: float | None = None
    total: float | None = None


def measure_rows(
    step: int, cases: Cases, sampling: Sampling, baseline: Baseline | None
) -> tuple[ReadingRow, ReadingRow]:
    """The seen and the held-out row of the model's present weights."""
    metrics, held_out_means = measure(cases, sampling)
    for own in metrics.values():
        _require_finite(own)
    seen = cast(ReadingRow, {"step": step, "split": "seen", **metrics["seen"]})
    held_out = cast(ReadingRow, {"step": step, "split": "held_out", **metrics["held_out"]})
    seen["regressor"] = held_out["regressor"] = cases.likelihood.real
    seen["bare"] = cases.likelihood.real and not cases.gives_variance
    if baseline:
        held_out["baseline_skill"] = baseline.skill
        held_out["baseline_pretrained"] = baseline.pretrained
        held_out["baseline_distance"] = baseline.distance(held_out_means)
        held_out["baseline_gap"] = baseline.gap(held_out_means)
        held_out["baseline_partial"] = cases.is_sample or bool(sampling.total)
    return seen, held_out


def measure(
    cases: Cases, sampling: Sampling | None = None
) -> tuple[dict[str, Metrics], skill.Means]:
    """The metrics of each split at the model's present weights, and its held-out predictions."""
    with isolated_eval(cases.model):
        readout = cases.readout()
        all_seen, all_held_out = cases.both()
        fitted, seen, held_out = fitted_and_scored(all_seen, all_held_out)
        readout = readout.to(fitted.features.device)
        scored: dict[SplitName, Positions] = {"seen": seen, "held_out": held_out}
        metrics = _uncertainty_metrics(cases, sampling or Sampling(), readout, fitted, scored)
        shift = skill.feature_shift(fitted.features, seen.features, held_out.features)
        most = max(_FEWEST_FOR_SKILL, _SKILL_LOGITS // readout.link.outputs)
        for split, whole in zip(scored, (all_seen[:most], all_held_out[:most]), strict=True):
            own = metrics[split]
            means = cases.means(readout, whole)
            own.update(sharpness_metrics(means, whole.prompts))
            labelled = _labelled(means, whole.answers)
            own["skill"] = skill.skill(*labelled) if labelled else None
            outputs = readout(scored[split][:most].features)
            if cases.likelihood.real:
                own["plain"] = own["aleatoric"] or 0
                own["doubt"] = real_doubt(outputs, own["plain"])
            else:
                own["plain"], own["doubt"] = entropy_and_doubt(cases.likelihood.draw(outputs))
            own["shift"] = shift
            own["prompts"] = len(whole.prompts.unique())
            own["loss"] = own["accuracy"] = None
            if not cases.likelihood.real:
                own.update(_class_metrics(means, whole.answers))
        return metrics, means


def _labelled(
    means: skill.Means, answers: skill.Answers
) -> tuple[skill.Means, skill.Answers] | None:
    """The predictions and answers at the positions whose answer is not NaN, if there are any."""
    is_known = ~answers.isnan().any(1)
    if not is_known.any():
        return None
    return (means, answers) if is_known.all() else (means[is_known], answers[is_known])


def entropy_and_doubt(logits: Float[Tensor, "n *labels classes"]) -> tuple[float, float]:
    """A classifier's plain entropy H(y | x), and its doubt H(y | x)/H(y), with no label.

    Doubt is the share of the entropy that the prompt leaves open. It is 1 for a model that ignores
    its input, whatever the class balance, and 0 for a sure one.
    """
    # Taken as samples of one prediction, their mutual information is that of prompt and answer.
    uncertainty = decompose(logits)
    marginal = max(uncertainty.total.mean().item(), _SMALLEST_ENTROPY)
    return uncertainty.aleatoric.mean().item(), 1 - uncertainty.epistemic.mean().item() / marginal


def real_doubt(mean: Float[Tensor, "n outputs"], noise: float) -> float:
    """A regressor's doubt Var(y | x)/Var(y), which is its own estimate of 1 − R²."""
    return noise / (noise + mean.double().var(0, correction=0).mean().item())


def _uncertainty_metrics(
    cases: Cases,
    sampling: Sampling,
    readout: Readout,
    fitted: Positions,
    scored: dict[SplitName, Positions],
) -> dict[str, Metrics]:
    classes = readout.link.outputs
    most = max(_FEWEST_SAMPLED, _SAMPLED_LOGITS // classes)
    at_once = max(1, _FITTED_AT_ONCE // classes)
    posterior = _posterior(cases, sampling, readout, _shared_noise(cases, fitted))
    evaluator = Evaluator(cases.likelihood, posterior=posterior, samples=sampling.samples)
    return evaluator.read(
        {split: Case([(split, own[:most])], own[:most].prompts) for split, own in scored.items()},
        [("seen", fitted[start : start + at_once]) for start in range(0, len(fitted), at_once)],
    )


def _class_metrics(means: skill.Means, answers: skill.Answers) -> Metrics:
    """A classifier's own metrics. With no labels, its likeliest classes stand in for them."""
    labelled = _labelled(means, answers)
    if labelled is None:
        return {"class_variance": skill.class_variance(skill.guesses(means)).mean().item()}
    means, answers = labelled
    return {
        "accuracy": (skill.guesses(means) == answers).double().mean().item(),
        "recalibrated_skill": skill.recalibrated_skill(means, answers),
        "class_variance": skill.class_variance(answers).mean().item(),
    }


def _shared_noise(cases: Cases, fitted: Positions) -> Tensor | None:
    """A regressor's variance, if one serves for all positions."""
    if not cases.likelihood.real or cases.noise is not None:
        return cases.noise
    noise = fitted.noise.mean()
    if not 0 <= noise < math.inf:
        raise NonFiniteError(
            f"The model's variance or squared error is {noise.item()}. Check that it has not "
            "diverged, and that no target is NaN."
        )
    return None if cases.gives_variance else noise.clamp(min=1e-12)


def _posterior(
    cases: Cases, sampling: Sampling, readout: Readout, noise: Tensor | None
) -> Posterior:
    """The posterior to take EU from. Its batches are the name of a split, and some positions."""
    likelihood = cases.likelihood

    def from_features(readout: nn.Module, batch: tuple[SplitName, Positions]) -> Any:
        _, positions = batch
        outputs = readout(positions.features)
        if not cases.gives_variance:
            return outputs
        return outputs, positions.noise[:, None].to(outputs).expand_as(outputs)

    def from_inputs(_: nn.Module, batch: tuple[SplitName, Positions]) -> Any:
        """Run the whole model, since under IVON every draw has features and a head of its own."""
        split, positions = batch
        drawn = cases.to_score(split)[: len(positions)]
        drawn_readout = cases.head.readout(check=False).to(drawn.features.device)
        output = from_features(drawn_readout, (split, drawn))
        return moments_of(output, noise) if likelihood.real else likelihood.draw(output)

    if sampling.ivon:
        return IVONPosterior(sampling.ivon, cases.model, from_inputs, likelihood)
    return LastLayerLaplace(
        readout,
        readout.linear,
        sampling.prior_precision,
        noise_variance=noise,
        forward=from_features,
        likelihood=likelihood.name,
        total=sampling.total,
    )


def _require_finite(metrics: Metrics) -> None:
    for name, value in metrics.items():
        is_finite = isinstance(value, int | float) and math.isfinite(value)
        if not is_finite and name not in _NEED_LABELS:
            raise NonFiniteError("Its figures overflow. Check that the model has not diverged.")
