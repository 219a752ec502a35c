"""The test of Bayes' rule: a prompt's joint probability must be the same in every equivalent order.

A learner's forecasts multiply to a probability for a whole prompt, Π p(yₜ | all before). By de
Finetti's theorem, and for walks Diaconis and Freedman's, that is the same in every order just when
the forecasts are a Bayesian's under some prior.

A Bayesian says nothing after an answer that it thought impossible. So only the examples before
such an answer are reordered.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from iclscope.bayes_test.forecasts import divergence, sensitivity, standardised
from iclscope.bayes_test.orders import ORDERS, Examples, Order, reorder
from iclscope.bayes_test.readings import Reading, Steps
from iclscope.bayes_test.records import Landmark, OrderGap
from iclscope.bayes_test.tolerance import Precision, judge_gap, mean_of
from iclscope.bayes_test.trial import ExampleTrial, Trial
from iclscope.seeds import stream

PerPrompt = Float[Tensor, " prompts"]

# The largest gap, in nats an example, that noise or rounding may leave under a verdict of "holds".
# A learner whose probabilities are all within 1% of a Bayesian's cannot pass it.
RESOLUTION = 0.02
FEWEST = 8  # Prompts that must differ in an order, for that order to count as tested.

_IMPOSSIBLE = math.log(1e-5)  # Less may be a zero that was clamped, smoothed or rounded.
_UNDERFLOW = -100.0  # A log-density of −∞ may have been as much as this.
_SHARPENINGS = (1.1, 2.0)


@dataclass(frozen=True)
class Reordered:
    """The trial's first prompts in one order. Only the steps `within` each prompt were moved."""

    examples: Examples
    moved: Bool[Tensor, " prompts"]
    within: Bool[Tensor, "prompts steps"]


def is_testable(trial: Trial) -> bool:
    """Whether the trial has orders in which the joint probability of the answers is the same."""
    return type(trial) is ExampleTrial and trial.symmetry in ("examples", "transitions")


def reorderings(trial: Trial, drawn: Reading) -> dict[Order, Reordered]:
    """Each other order of the part of the prompts that the learner finds possible."""
    if not (is_testable(trial) and isinstance(trial, ExampleTrial) and trial.symmetry):
        return {}
    examples = trial.examples.rows(slice(trial.prompts))
    within = possible_steps(drawn)[: trial.prompts]
    ends = trial.first + within.sum(1)
    found = {}
    for order in ORDERS:
        generator = stream(trial.seed, "orders", order)
        other = reorder(examples, order, trial.symmetry, generator, trial.first, ends)
        found[order] = Reordered(other, other.differ_from(examples), within)
    return found


def possible_steps(reading: Reading) -> Bool[Tensor, "batch steps"]:
    """The steps before the first whose answer was impossible, or whose probability is unknown."""
    least = -math.inf if reading.real else _IMPOSSIBLE
    return (reading.log_probs > least).cumprod(1).bool()


def order_gap(
    order: Order,
    prompts: Reordered,
    drawn: Reading,
    other: Reading,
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
    scale = errors.where(prompts.within & possible_steps(other), 0).sum(1).sqrt()[compared]
    gaps, length = gaps[compared], prompts.within[compared].sum(1).double().mean().item()
    verdict = judge_gap(gaps, gaps, scale, noise, precision)
    if verdict == "holds" and gaps.mean() > RESOLUTION * length:
        verdict = "inconclusive"
    return {
        "order": order,
        "verdict": verdict,
        "gap": mean_of(gaps),
        "prompts": len(gaps),
        "examples": length,
        "rounding": precision.conceivable * scale.mean().item(),
        "noise": noise,
    }


@dataclass(frozen=True)
class Noise:
    """From asking again: the variance of each prompt's log-probability, and the forecasts' KL."""

    variance: PerPrompt
    kl: float

    @staticmethod
    def between(first: Reading, rows: Int[Tensor, " prompts"], second: Reading) -> "Noise":
        both = possible_steps(first)[rows] & possible_steps(second)
        changes = (first.log_probs[rows] - second.log_probs).where(both, 0)
        kl = divergence(first.outputs[rows], second.outputs, first.real).mean().item()
        return Noise(changes.square().sum(1) / 2, kl)

    def gap_with(self, other: "Noise") -> float:
        """The mean gap that these two readings' noise gives, as that of a Gaussian."""
        return math.sqrt(2 / math.pi) * (self.variance + other.variance).sqrt().mean().item()


def landmarks(trial: Trial, orders: Mapping[Order, Reordered]) -> list[Landmark]:
    """The gaps of learners that depart from the exact predictor in known ways."""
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
    within: Bool[Tensor, "prompts steps"], drawn: Steps, other: Reading, precision: Precision
) -> tuple[PerPrompt, Bool[Tensor, " prompts"]]:
    """The gap in each prompt's log-probability, and whether anything is known of it.

    Where the other order turns out impossible, its log-probability has only an upper bound.
    """
    total = drawn.where(within, 0).sum(1)
    possible = within & possible_steps(other)
    reached = other.log_probs.where(possible, 0).sum(1)
    is_whole = possible.sum(1) == within.sum(1)
    stop = possible.sum(1, keepdim=True).clamp(max=within.shape[1] - 1)
    is_impossible = ~is_whole & ~other.log_probs.gather(1, stop)[:, 0].isnan()
    at_most = reached + (_UNDERFLOW if other.real else math.log(precision.expected))
    gaps = torch.where(is_whole, (total - reached).abs(), total - at_most)
    return gaps, is_whole | (is_impossible & (gaps > 0))


def _sensitivity(reading: Reading) -> Steps:
    """How far a relative error of 1 in the learner's numbers would move each log-probability."""
    if not reading.real:
        return 1 + reading.log_probs.abs()
    z = standardised(reading.outputs, reading.answers).abs()
    return 1 + z * sensitivity(reading.outputs, real=True)


def _planted(trial: ExampleTrial, exact: Any, examples: Examples) -> dict[str, PerPrompt]:
    """The log-probability of each prompt under each planted learner."""
    whole, found = trial.read(exact, examples), {}
    for power in _SHARPENINGS:
        found[f"to the power {power:g}"] = _sharpened(whole, power).sum(1)
    middle = whole.log_probs.shape[1] // 2
    later = trial.read(exact, examples.columns(slice(middle, None)))
    restarted = torch.cat([whole.log_probs[:, :middle], later.log_probs], 1)
    return found | {"restarted halfway": restarted.sum(1)}


def _sharpened(reading: Reading, power: float) -> Steps:
    if reading.real:
        squares = standardised(reading.outputs, reading.answers).square()
        return reading.log_probs + (math.log(power) - (power - 1) * squares) / 2
    log_probs = (power * reading.outputs).log_softmax(-1)
    return log_probs.gather(-1, reading.answers[..., None])[..., 0]
