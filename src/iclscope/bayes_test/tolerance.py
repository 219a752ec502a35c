"""Intervals over prompts, and the one rule for a gap that is zero for every Bayesian.

No computer gives exactly zero. So a gap is set beside what the learner's rounding could give, and
beside its noise, which is measured by asking it the same thing twice.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from iclscope.bayes_test.records import Arithmetic, Estimate
from iclscope.intervals import Verdict, t_interval

NOTHING = 1e-5  # A denominator below this is rounding.
REFUTING_ERROR = 0.01  # A learner is refuted by a 99% interval.

_COUNTEREXAMPLE = 10  # A measured gap of this many times the rounding needs no interval.
_RESAMPLES = 2000
NOISE_EXPLAINS = 1.5  # A gap up to this multiple of the noise's own gap is noise.
NOISE_EXCLUDED = 3.0  # One above this multiple is not.


@dataclass(frozen=True)
class Precision:
    """Relative errors in a prediction: what is `expected`, and the most that is `conceivable`."""

    expected: float
    conceivable: float


# Float32 loses three or four of its seven digits in an ill-conditioned solve. The spacing of
# bfloat16 is 2⁻⁷, and unknown arithmetic may have a step in it.
PRECISIONS: dict[Arithmetic, Precision] = {
    "full": Precision(expected=1e-4, conceivable=1e-3),
    "unknown": Precision(expected=1e-4, conceivable=2**-7),
    "half": Precision(expected=2**-7, conceivable=2**-5),
}


def judge_gap(
    at_least: ArrayLike,
    at_most: ArrayLike,
    scale: ArrayLike,
    noise: float,
    precision: Precision,
    error: float = REFUTING_ERROR,
) -> Verdict:
    """Decide whether a gap is zero, but for rounding and noise.

    Args:
        at_least: For each prompt, a lower bound on its gap.
        at_most: An upper bound. Where the gap is measured, the two are the same.
        scale: The gap that a relative error of 1 in each prediction would give, to first order.
        noise: The mean gap that the learner's own randomness gives.
        precision: The relative errors of the learner's arithmetic.
        error: The chance that the interval misses.
    """
    scale = np.asarray(scale, float)
    least, rounding = np.asarray(at_least, float), precision.conceivable * scale
    is_measured = noise == 0 and np.array_equal(at_least, at_most)
    if is_measured and least.mean() > _COUNTEREXAMPLE * rounding.mean():
        return "does not hold"
    if t_interval(least - rounding - NOISE_EXCLUDED * noise, error)[0] > 0:
        return "does not hold"
    explained = precision.expected * scale.mean() + NOISE_EXPLAINS * noise
    return "holds" if np.asarray(at_most, float).mean() <= explained else "inconclusive"


def all_of(verdicts: list[Verdict]) -> Verdict:
    """The verdict that every one of some claims holds. With no claims, nothing was tested."""
    if "does not hold" in verdicts:
        return "does not hold"
    return "holds" if set(verdicts) == {"holds"} else "inconclusive"


def bootstrap(statistic: Callable[..., np.ndarray], *columns: ArrayLike) -> Estimate:
    """A statistic of columns that have a value for each prompt, with its percentile interval."""
    table = np.array(columns, float)
    prompts = table.shape[1]
    chosen = np.random.default_rng(0).integers(prompts, size=(_RESAMPLES, prompts))
    low, high = np.quantile(statistic(*table[:, chosen]), [0.025, 0.975])
    return {"value": float(statistic(*table)), "low": float(low), "high": float(high)}


def mean_of(values: ArrayLike) -> Estimate:
    """With Student's interval, kept within the range of the values."""
    column = np.asarray(values, float)
    low, high = np.clip(t_interval(column), column.min(), column.max())
    return {"value": float(column.mean()), "low": float(low), "high": float(high)}


def ratio(top: ArrayLike, bottom: ArrayLike) -> np.ndarray:
    """The ratio of two means along the last axis."""
    means = (np.asarray(values, float).mean(-1) for values in (top, bottom))
    return next(means) / np.maximum(next(means), NOTHING)


def as_share(estimate: Estimate) -> str:
    return f"{estimate['value']:.1%} ({estimate['low']:.1%} to {estimate['high']:.1%})"


def as_number(estimate: Estimate) -> str:
    return (
        f"{rounded(estimate['value'])} ({rounded(estimate['low'])} to {rounded(estimate['high'])})"
    )


def rounded(value: float) -> str:
    """Two significant figures, or a whole number from 10 up."""
    return f"{value:,.0f}" if abs(value) >= 10 else f"{value:.2g}"
