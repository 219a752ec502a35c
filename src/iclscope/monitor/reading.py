"""One reading of a `Monitor`: the evaluator's figures on its cases, and what the user is told."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any, get_args

from torch import Tensor, nn

from iclscope.calls.heads import Readout
from iclscope.calls.isolation import undisturbed
from iclscope.calls.outputs import moments_of
from iclscope.errors import NonFiniteError
from iclscope.evaluation.evaluator import Case, Evaluator
from iclscope.evaluation.phases import Phase
from iclscope.monitor import signals
from iclscope.monitor.cases import Cases, Positions
from iclscope.posteriors.base import Posterior
from iclscope.posteriors.ivon import IVON
from iclscope.posteriors.ivon_posterior import IVONPosterior
from iclscope.posteriors.laplace import LastLayerLaplace

# With many classes fewer are scored: as many as have so many logits, but no fewer than so many.
_FOR_DOUBT, _FOR_SAMPLING = (2**22, 1024), (2**17, 64)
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
    """Means over held-out prompts, or over seen ones where the name says so.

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

    def scalars(self) -> dict[str, float]:
        """For a logger: `monitor/NAME` for each number, and 0 or 1 for each phase."""
        numbers = {name: value for name, value in asdict(self).items() if isinstance(value, float)}
        numbers |= {phase: float(phase == self.phase) for phase in get_args(Phase)}
        return {f"monitor/{name}": value for name, value in numbers.items()}

    def __str__(self) -> str:
        if self.error:
            return f"step {self.step:,}: no reading. {self.error}"
        return (
            f"step {self.step:,}: {self.phase}. Seen, held out: doubt {self.seen_doubt:.2f}, "
            f"{self.doubt:.2f}; EU {self.seen_epistemic:.2g}, {self.epistemic:.2g}. "
            f"Shift {self.shift:.2f}."
        )


def reading_of(seen: Mapping[str, Any], held_out: Mapping[str, Any]) -> Reading:
    """From the two rows that are stored for a step."""
    shared = ("aleatoric", "epistemic", "doubt")
    reading = Reading(**{k: held_out[k] for k in ("step", "phase", "total", "shift", *shared)})
    return replace(reading, **{f"seen_{name}": seen[name] for name in shared})


def measure(cases: Cases, sampling: Sampling | None = None) -> dict[str, dict[str, Any]]:
    """The figures of each split, at the model's present weights."""
    sampling, likelihood = sampling or Sampling(), cases.likelihood
    with undisturbed(cases.model):
        readout, (fitted, seen, held_out) = cases.readout(), cases.positions()
        readout, classes = readout.to(fitted.features.device), len(readout.link.scale)
        sets = {"seen": seen, "held_out": held_out}
        broad, scored = (
            {name: own[: max(fewest, logits // classes)] for name, own in sets.items()}
            for logits, fewest in (_FOR_DOUBT, _FOR_SAMPLING)
        )
        posterior = _posterior(cases, sampling, readout, _noise(cases, fitted))
        rows = max(1, _FITTED_AT_ONCE // classes)
        figures: dict[str, Any] = Evaluator(likelihood, None, posterior, sampling.samples).read(
            {name: Case([(name, own)], own.prompts) for name, own in scored.items()},
            [("fitted", fitted[start : start + rows]) for start in range(0, len(fitted), rows)],
        )
        shift = signals.feature_shift(fitted.features, seen.features, held_out.features)
        for name, own in broad.items():
            outputs, plain = readout(own.features), figures[name]["aleatoric"] or 0
            if likelihood.real:
                doubt = signals.real_doubt(outputs, plain)
            else:
                doubt, plain = signals.class_doubt(likelihood.draw(outputs))
            count = len(own.prompts.unique())
            figures[name] |= {"prompts": count, "plain": plain, "doubt": doubt, "shift": shift}
        return figures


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
