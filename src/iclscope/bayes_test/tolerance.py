"""Intervals over prompts, and the one rule for a gap that is zero for every Bayesian.

No computer gives exactly zero. So a gap is set beside what the learner's rounding could give, and
beside its noise, which is measured by asking it the same thing twice.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from iclscope.bayes_test.records import Arithmetic
from iclscope.intervals import Estimate, StoredEstimate, Verdict, estimate_mean

NOTHING = 1e-5  # A denominator below this is rounding.
REFUTING_ERROR = 0.01  # A learner is refuted by a 99% interval.
NOISE_EXPLAINS = 1.5  # A gap up to this multiple of the noise's own gap is noise.
NOISE_EXCLUDED = 3.0  # One above this multiple is not.

_COUNTEREXAMPLE = 10  # A measured gap of this many times the rounding needs no interval.
_RESAMPLES = 2000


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
    least = np.asarray(at_least, float)
    rounding = precision.conceivable * scale
    is_measured = noise == 0 and np.array_equal(at_least, at_most)
    if is_measured and least.mean() > _COUNTEREXAMPLE * rounding.mean():
        return "does not hold"
    if estimate_mean(least - rounding - NOISE_EXCLUDED * noise, error).low > 0:
        return "does not hold"
    explained = precision.expected * scale.mean() + NOISE_EXPLAINS * noise
    return "holds" if np.asarray(at_most, float).mean() <= explained else "inconclusive"


def bootstrap(statistic: Callable[..., np.ndarray], *columns: ArrayLike) -> Estimate:
    """Return a statistic of columns with a value for each prompt, with its percentile interval."""
    table = np.array(columns, float)
    prompts = table.shape[1]
    chosen = np.random.default_rng(0).integers(prompts, size=(_RESAMPLES, prompts))
    low, high = np.quantile(statistic(*table[:, chosen]), [0.025, 0.975])
    return Estimate(float(statistic(*table)), float(low), float(high))


def mean_of(values: ArrayLike) -> Estimate:
    """Return the mean with Student's interval, kept within the range of the values."""
    column = np.asarray(values, float)
    return estimate_mean(column).within(float(column.min()), float(column.max()))


def ratio(top: ArrayLike, bottom: ArrayLike) -> np.ndarray:
    """Return the ratio of two means along the last axis."""
    denominator = np.maximum(np.asarray(bottom, float).mean(-1), NOTHING)
    return np.asarray(top, float).mean(-1) / denominator


def as_share(estimate: Estimate) -> str:
    """Write an estimate like "12.5% (10.0% to 15.0%)"."""
    return f"{estimate.value:.1%} ({estimate.low:.1%} to {estimate.high:.1%})"


def as_number(stored: StoredEstimate) -> str:
    """Write an estimate like "0.12 (0.1 to 0.15)"."""
    value, low, high = map(rounded, Estimate.of(stored))
    return f"{value} ({low} to {high})"


def rounded(value: float) -> str:
    """Write a number with two significant figures, or whole from 10 up."""
    return f"{value:,.0f}" if abs(value) >= 10 else f"{value:.2g}"
