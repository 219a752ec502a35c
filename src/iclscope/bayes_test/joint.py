"""The test of Bayes' rule: a prompt's joint probability must be the same in every equivalent order.

A learner's forecasts multiply to a probability for a whole prompt, Π p(yₜ | all before). By de
Finetti's theorem, and for walks Diaconis and Freedman's, that is the same in every order just when
the forecasts are a Bayesian's under some prior.

A Bayesian says nothing after an answer that it thought impossible. So only the examples before
such an answer are reordered.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeGuard

import torch
from jaxtyping import Bool, Float
from torch import Tensor, nn

from iclscope.bayes_test.calibration import calibration
from iclscope.bayes_test.forecasts import (
    ForecastSequence,
    Steps,
    divergence,
    sensitivity,
    standardised,
)
from iclscope.bayes_test.language import LanguageLearner
from iclscope.bayes_test.learners import UNDEFINED, FunctionLearner
from iclscope.bayes_test.orders import ORDERS, Examples, Order, reorder
from iclscope.bayes_test.priors import KnownBayesian, distance
from iclscope.bayes_test.records import Arithmetic, JointTest, Landmark, OrderGap
from iclscope.bayes_test.tolerance import PRECISIONS, Precision, judge_gap, mean_of
from iclscope.bayes_test.trial import ExampleTrial, Trial
from iclscope.errors import UserError
from iclscope.seeds import stream

PerPrompt = Float[Tensor, " prompts"]

# The largest gap, in nats an example, that noise or rounding may leave under a verdict of "holds".
# A learner whose probabilities are all within 1% of a Bayesian's cannot pass it.
RESOLUTION = 0.02
FEWEST = 8  # Prompts that must differ in an order, for that order to count as tested.

_IMPOSSIBLE = math.log(1e-5)  # Less may be a zero that was clamped, smoothed or rounded.
_UNDERFLOW = -100.0  # A log-density of −∞ may have been as much as this.
_SHARPENINGS = (1.1, 2.0)
_REPEATED = 4  # One prompt in so many is read twice, to measure noise.


@dataclass(frozen=True)
class Reordered:
    """The trial's first prompts in one order. Only the steps `within` each prompt were moved."""

    examples: Examples
    moved: Bool[Tensor, " prompts"]
    within: Bool[Tensor, "prompts steps"]


def run_joint_test(
    trial: Trial, learner: Any, again: Any, known: Sequence[KnownBayesian], with_landmarks: bool
) -> JointTest:
    """Read whole prompts in each order, and measure all that follows from those forecasts.

    Args:
        again: The learner for a second asking, or None if it always answers alike.
        known: The Bayesians from which the learner's distance is measured.
        with_landmarks: Whether to measure the gaps of some planted learners too.
    """
    drawn = trial.read(learner)
    if isinstance(learner, FunctionLearner):
        _check_defined(trial, drawn)
    arithmetic = _arithmetic(learner, drawn)
    precision = PRECISIONS[arithmetic]
    orders: dict[Order, Reordered] = {}
    reordered = []
    gaps = []
    noise_kl = 0.0
    if is_testable(trial):
        orders = reorderings(trial, drawn)
        noise = _Noise.measure(trial, again, trial.examples, drawn)
        noise_kl = noise.kl
        for order, prompts in orders.items():
            other = trial.read(learner, prompts.examples)
            reordered.append((prompts.examples, other))
            noise_gap = noise.gap_with(_Noise.measure(trial, again, prompts.examples, other))
            gaps.append(order_gap(order, prompts, drawn, other, noise_gap, precision))
    return {
        "form": drawn.form,
        "arithmetic": arithmetic,
        "gaussian": drawn.gaussian,
        "impossible": 1 - _possible_steps(drawn)[:, :-1].all(1).double().mean().item(),
        "orders": [gap for gap in gaps if gap],
        "distances": [distance(trial, one, drawn, reordered, noise_kl, precision) for one in known],
        "landmarks": _landmarks(trial, orders) if with_landmarks else [],
        "calibration": calibration(trial, drawn),
    }


def is_testable(trial: Trial) -> TypeGuard[ExampleTrial]:
    """Whether the trial has orders in which the joint probability of the answers is the same."""
    return type(trial) is ExampleTrial and trial.symmetry in ("examples", "transitions")


def reorderings(trial: ExampleTrial, drawn: ForecastSequence) -> dict[Order, Reordered]:
    """Return each other order of the part of the prompts that the learner finds possible."""
    assert trial.symmetry is not None
    examples = trial.examples.rows(slice(trial.prompts))
    within = _possible_steps(drawn)[: trial.prompts]
    ends = trial.first + within.sum(1)
    found = {}
    for order in ORDERS:
        generator = stream(trial.seed, "orders", order)
        other = reorder(examples, order, trial.symmetry, generator, trial.first, ends)
        found[order] = Reordered(other, other.differ_from(examples), within)
    return found


def _possible_steps(sequence: ForecastSequence) -> Bool[Tensor, "batch steps"]:
    """Mark the steps before the first whose answer was impossible, or of unknown probability."""
    least = -math.inf if sequence.real else _IMPOSSIBLE
    return (sequence.log_probs > least).cumprod(1).bool()


def order_gap(
    order: Order,
    prompts: Reordered,
    drawn: ForecastSequence,
    other: ForecastSequence,
    noise: float,
    precision: Precision,
) -> OrderGap | None:
    """Judge one order against the drawn one. None if too few prompts could be compared."""
    count = len(prompts.within)
    gaps, known = _gaps(prompts.within, drawn.log_probs[:count], other, precision)
    compared = prompts.moved & known
    if int(compared.sum()) < max(min(FEWEST, count // 2), int(prompts.moved.sum()) / 2):
        return None
    errors = _sensitivity(drawn)[:count].square() + _sensitivity(other).square()
    scale = errors.where(prompts.within & _possible_steps(other), 0).sum(1).sqrt()[compared]
    gaps = gaps[compared]
    length = prompts.within[compared].sum(1).double().mean().item()
    verdict = judge_gap(gaps, gaps, scale, noise, precision)
    if verdict == "holds" and gaps.mean() > RESOLUTION * length:
        verdict = "inconclusive"
    return {
        "order": order,
        "verdict": verdict,
        "gap": mean_of(gaps).record(),
        "prompts": len(gaps),
        "examples": length,
        "rounding": precision.conceivable * scale.mean().item(),
        "noise": noise,
    }


@dataclass(frozen=True)
class _Noise:
    """What asking again shows: the variance of each prompt's log-probability, and the mean KL."""

    variance: PerPrompt
    kl: float

    @staticmethod
    def measure(
        trial: ExampleTrial, again: Any, examples: Examples, first: ForecastSequence
    ) -> "_Noise":
        """The repeated prompts change places in the batch, in case the learner seeds itself."""
        if again is None:
            return _Noise(torch.zeros(1, dtype=torch.float64), 0.0)
        rows = torch.arange(trial.prompts).roll(1)[: max(FEWEST, trial.prompts // _REPEATED)]
        second = trial.read(again, examples.rows(rows))
        both = _possible_steps(first)[rows] & _possible_steps(second)
        changes = (first.log_probs[rows] - second.log_probs).where(both, 0)
        kl = divergence(first.outputs[rows], second.outputs, first.real).mean().item()
        return _Noise(changes.square().sum(1) / 2, kl)

    def gap_with(self, other: "_Noise") -> float:
        """Return the mean gap that the noise of two orders gives, if it is Gaussian."""
        return math.sqrt(2 / math.pi) * (self.variance + other.variance).sqrt().mean().item()


def _arithmetic(learner: Any, sequence: ForecastSequence) -> Arithmetic:
    if sequence.half:
        return "half"
    return "full" if isinstance(learner, nn.Module | LanguageLearner) else "unknown"


def _check_defined(trial: Trial, sequence: ForecastSequence) -> None:
    """Refuse a NaN that no impossible answer excuses. Without every forecast, that is not known."""
    possible = _possible_steps(sequence)
    expected = torch.cat([torch.ones_like(possible[:, :1]), possible[:, :-1]], 1)
    unexcused = is_testable(trial) and (expected & ~sequence.defined).any()
    if unexcused or not sequence.defined.any():
        raise UserError(UNDEFINED)


def _landmarks(trial: Trial, orders: Mapping[Order, Reordered]) -> list[Landmark]:
    """Return the gaps of learners that depart from the exact predictor in known ways."""
    exact = trial.references.get(trial.task.bayesian or "")
    if not (exact and orders and isinstance(trial, ExampleTrial)):
        return []
    drawn = _planted(trial, exact, trial.examples.rows(slice(trial.prompts)))
    others = [_planted(trial, exact, prompts.examples) for prompts in orders.values()]
    found: list[Landmark] = []
    for name, total in drawn.items():
        gap = max((total - other[name]).abs().nanmean().item() for other in others)
        if math.isfinite(gap):
            found.append({"change": name, "gap": gap})
    return found


def _gaps(
    within: Bool[Tensor, "prompts steps"],
    drawn: Steps,
    other: ForecastSequence,
    precision: Precision,
) -> tuple[PerPrompt, Bool[Tensor, " prompts"]]:
    """Return the gap in each prompt's log-probability, and whether anything is known of it.

    Where the other order turns out impossible, its log-probability has only an upper bound.
    """
    total = drawn.where(within, 0).sum(1)
    possible = within & _possible_steps(other)
    reached = other.log_probs.where(possible, 0).sum(1)
    is_whole = possible.sum(1) == within.sum(1)
    stop = possible.sum(1, keepdim=True).clamp(max=within.shape[1] - 1)
    is_impossible = ~is_whole & ~other.log_probs.gather(1, stop)[:, 0].isnan()
    at_most = reached + (_UNDERFLOW if other.real else math.log(precision.expected))
    gaps = torch.where(is_whole, (total - reached).abs(), total - at_most)
    return gaps, is_whole | (is_impossible & (gaps > 0))


def _sensitivity(sequence: ForecastSequence) -> Steps:
    """Return how far a relative error of 1 in each forecast would move its log-probability."""
    if not sequence.real:
        return 1 + sequence.log_probs.abs()
    z = standardised(sequence.outputs, sequence.answers).abs()
    return 1 + z * sensitivity(sequence.outputs, real=True)


def _planted(trial: ExampleTrial, exact: Any, examples: Examples) -> dict[str, PerPrompt]:
    """Return the log-probability of each prompt under each planted learner."""
    whole = trial.read(exact, examples)
    found = {}
    for power in _SHARPENINGS:
        found[f"to the power {power:g}"] = _sharpened(whole, power).sum(1)
    middle = whole.log_probs.shape[1] // 2
    later = trial.read(exact, examples.columns(slice(middle, None)))
    restarted = torch.cat([whole.log_probs[:, :middle], later.log_probs], 1)
    return found | {"restarted halfway": restarted.sum(1)}


def _sharpened(sequence: ForecastSequence, power: float) -> Steps:
    if sequence.real:
        squares = standardised(sequence.outputs, sequence.answers).square()
        return sequence.log_probs + (math.log(power) - (power - 1) * squares) / 2
    log_probs = (power * sequence.outputs).log_softmax(-1)
    return log_probs.gather(-1, sequence.answers[..., None])[..., 0]
