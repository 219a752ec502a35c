"""One reading of a `Monitor`: the evaluator's figures on its cases, and what the user is told."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, get_args

from torch import Tensor, nn

from iclscope.calls.heads import Readout
from iclscope.calls.isolation import isolated_eval
from iclscope.calls.outputs import moments_of
from iclscope.errors import NonFiniteError
from iclscope.evaluation import skill
from iclscope.evaluation.evaluator import Case, Evaluator
from iclscope.evaluation.metrics import skill_metrics
from iclscope.evaluation.phases import Phase
from iclscope.monitor import doubt
from iclscope.monitor.cases import Cases, Positions
from iclscope.posteriors.base import Posterior
from iclscope.posteriors.ivon import IVON
from iclscope.posteriors.ivon_posterior import IVONPosterior
from iclscope.posteriors.laplace import LastLayerLaplace

# With many classes fewer are scored: as many as have so many logits, but no fewer than so many.
_BROAD, _SAMPLED = (2**22, 1024), (2**17, 64)
_FITTED_AT_ONCE = 2**23  # Logits.


@dataclass(frozen=True)
class Sampling:
    """Where EU comes from: `ivon`, or with None last-layer Laplace. See `Monitor`'s arguments."""

    ivon: IVON | None = None
    samples: int = 16
    prior_precision: float | None = None
    total: float | None = None


@dataclass(frozen=True)
class Reading:
    """A phase with its reason, and means over held-out prompts, or over seen ones where the name
    says so. `skill` is an estimate unless held-out labels were given. It is NaN where the evidence
    is too weak for one, and `reason` then says how many labelled rows would settle it.

    Only with those labels can `label_free_phase` differ from `phase`.
    `doubt` is the share of the answer's entropy or variance that the prompt leaves open, and
    `shift` how far held-out features lie from the training features. If the reading failed,
    `error` says why, the numbers are NaN and the phase is the last one known.
    """

    step: int
    phase: Phase
    total: float = math.nan
    aleatoric: float = math.nan
    epistemic: float = math.nan
    doubt: float = math.nan
    shift: float = math.nan
    seen_aleatoric: float = math.nan
    seen_epistemic: float = math.nan
    seen_doubt: float = math.nan
    error: str | None = None
    reason: str = ""
    label_free_phase: Phase | None = None
    skill: float = math.nan
    seen_skill: float = math.nan

    def scalars(self) -> dict[str, float]:
        """For a logger: `monitor/NAME` for each known number, and 0 or 1 for each phase."""
        numbers = {
            name: value
            for name, value in asdict(self).items()
            if isinstance(value, float) and not math.isnan(value)
        }
        numbers |= {phase: float(phase == self.phase) for phase in get_args(Phase)}
        return {f"monitor/{name}": value for name, value in numbers.items()}

    def __eq__(self, other: object) -> bool:
        """Two figures that are both unknown count as equal, though NaN equals nothing."""
        return isinstance(other, Reading) and repr(self) == repr(other)

    def __hash__(self) -> int:
        return hash(repr(self))

    def __str__(self) -> str:
        if self.error:
            return f"step {self.step:,}: no reading. {self.error}"
        other = self.label_free_phase
        beside = f" Without held-out labels: {other}." if other not in (None, self.phase) else ""
        return f"step {self.step:,}: {self.phase}. {self.reason}{beside}"


def reading_of(seen: Mapping[str, Any], held_out: Mapping[str, Any]) -> Reading:
    """From the two rows that are stored for a step. Those of earlier releases have no reason."""
    shared = ("aleatoric", "epistemic", "doubt")
    fields = {k: held_out[k] for k in ("step", "phase", "total", "shift", *shared)}
    if "reason" in held_out:
        fields |= {k: held_out[k] for k in ("reason", "label_free_phase")}
        figure = held_out["estimated_skill" if held_out["skill"] is None else "skill"]
        fields["skill"] = math.nan if figure is None else figure
        fields["seen_skill"] = held_out["training_skill"]
    return Reading(**fields, **{f"seen_{name}": seen[name] for name in shared})


def measure(
    cases: Cases, sampling: Sampling | None = None
) -> tuple[dict[str, dict[str, Any]], skill.Means]:
    """The figures of each split at the model's present weights, and its held-out predictions."""
    sampling, likelihood = sampling or Sampling(), cases.likelihood
    with isolated_eval(cases.model):
        readout, both = cases.readout(), cases.both()
        fitted, seen, held_out = cases.positions(both)
        readout, classes = readout.to(fitted.features.device), len(readout.link.scale)
        broad, few = (max(fewest, logits // classes) for logits, fewest in (_BROAD, _SAMPLED))
        sets = {"seen": seen, "held_out": held_out}
        posterior = _posterior(cases, sampling, readout, _noise(cases, fitted))
        rows = max(1, _FITTED_AT_ONCE // classes)
        figures: dict[str, Any] = Evaluator(likelihood, None, posterior, sampling.samples).read(
            {name: Case([(name, own[:few])], own[:few].prompts) for name, own in sets.items()},
            [("fitted", fitted[start : start + rows]) for start in range(0, len(fitted), rows)],
        )
        shift = skill.feature_shift(fitted.features, seen.features, held_out.features)
        for (name, own), whole in zip(sets.items(), both, strict=True):
            outputs, plain = readout(own[:broad].features), figures[name]["aleatoric"] or 0
            if likelihood.real:
                left = doubt.real_doubt(outputs, plain)
            else:
                left, plain = doubt.class_doubt(likelihood.draw(outputs))
            whole = whole[:broad]
            means = cases.means(readout, whole)
            figures[name] |= skill_metrics(means, whole.answers, whole.prompts)
            figures[name] |= {"plain": plain, "doubt": left, "shift": shift}
            figures[name] |= {"prompts": len(whole.prompts.unique()), "loss": None}
            figures[name]["accuracy"] = None
            if not likelihood.real:
                figures[name] |= _class_figures(means, whole.answers)
        return figures, means


def _class_figures(means: skill.Means, answers: skill.Answers) -> dict[str, float | None]:
    """With no labels, the model's own likeliest classes stand in for the `class_variance`."""
    guesses, known = skill.guesses(means), ~answers.isnan().any(1)
    if not known.any():
        return {"class_variance": skill.class_variance(guesses).mean().item()}
    if not known.all():
        means, guesses, answers = means[known], guesses[known], answers[known]
    return {
        "accuracy": (guesses == answers).double().mean().item(),
        "recalibrated_skill": skill.recalibrated_skill(means, answers),
        "class_variance": skill.class_variance(answers).mean().item(),
    }


def _noise(cases: Cases, fitted: Positions) -> Tensor | None:
    """A regressor's variance, if one serves for all positions."""
    if not cases.likelihood.real or cases.noise is not None:
        return cases.noise
    if not 0 <= (noise := fitted.noise.mean()) < math.inf:
        raise NonFiniteError(
            f"The model's variance or squared error is {noise.item()}. Check that it has not "
            "diverged, and that no target is NaN."
        )
    return None if cases.varies else noise.clamp(min=1e-12)


def _posterior(
    cases: Cases, sampling: Sampling, readout: Readout, noise: Tensor | None
) -> Posterior:
    """Of batches that are the name of a set, and some of its positions."""
    likelihood = cases.likelihood

    def from_features(readout: nn.Module, batch: tuple[str, Positions]) -> Any:
        outputs, own = readout(batch[1].features), batch[1].noise[:, None]
        return (outputs, own.to(outputs).expand_as(outputs)) if cases.varies else outputs

    def from_inputs(_: nn.Module, batch: tuple[str, Positions]) -> Any:
        """Under IVON every draw has features and a head of its own."""
        name, scored = batch
        again = cases.to_score(name)[: len(scored)]
        output = from_features(
            cases.head.readout(check=False).to(again.features.device), (name, again)
        )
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
