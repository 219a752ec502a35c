"""95% intervals, and the verdict that they give on a claim."""

from typing import Literal, NamedTuple, TypedDict

import numpy as np
from numpy.typing import ArrayLike

Z = 1.96

Verdict = Literal["holds", "does not hold", "inconclusive"]


class Claim(TypedDict):
    """A statement that was put to a test: its verdict, the rule that gave it, and the evidence."""

    name: str
    verdict: Verdict
    rule: str
    evidence: str


class StoredEstimate(TypedDict):
    """An `Estimate` as JSON holds it. A number that does not exist is null."""

    value: float | None
    low: float | None
    high: float | None


class Estimate(NamedTuple):
    """A value with the two ends of its 95% interval."""

    value: float
    low: float
    high: float

    def within(self, low: float, high: float) -> "Estimate":
        """The same value, with its interval cut to the range that the quantity can take."""
        return Estimate(self.value, max(self.low, low), min(self.high, high))

    def widened_to(self, other: "Estimate") -> "Estimate":
        """The same value, with an interval that also holds the other's."""
        return Estimate(self.value, min(self.low, other.low), max(self.high, other.high))

    def record(self) -> StoredEstimate:
        value, low, high = (float(number) if np.isfinite(number) else None for number in self)
        return {"value": value, "low": low, "high": high}


def wilson_interval(share: ArrayLike, count: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """The Wilson interval of a proportion."""
    p, n = np.asarray(share, float), np.asarray(count, float)
    centre = (p + Z**2 / (2 * n)) / (1 + Z**2 / n)
    half = Z * np.sqrt(p * (1 - p) / n + (Z / (2 * n)) ** 2) / (1 + Z**2 / n)
    return centre - half, centre + half


def t_interval(values: ArrayLike, error: float = 0.05) -> tuple[float, float]:
    """Student's interval for the mean of independent values. One value bounds nothing."""
    x = np.asarray(values, float)
    if len(x) < 2:
        return -np.inf, np.inf
    return projected_t_interval(x, len(x), error)


def projected_t_interval(values: np.ndarray, count: int, error: float) -> tuple[float, float]:
    """The interval that `count` values would give, with the mean and the spread of these."""
    from scipy.stats import t

    half = t.ppf(1 - error / 2, count - 1) * values.std(ddof=1) / np.sqrt(count)
    return float(values.mean() - half), float(values.mean() + half)


def quantiles(values: ArrayLike) -> tuple[float, float]:
    """The middle 95% of the values themselves: their spread, not the doubt about their centre."""
    x = np.asarray(values, float)
    if len(x) < 2:
        return -np.inf, np.inf
    low, _, high = spread(x)
    return float(low), float(high)


def spread(values: ArrayLike) -> np.ndarray:
    """The 2.5% quantile, the median and the 97.5% quantile, along the first axis."""
    return np.quantile(np.asarray(values, float), [0.025, 0.5, 0.975], axis=0)


def judge(*intervals: tuple[float, float]) -> Verdict:
    """The verdict on a claim that some quantities are all positive, from an interval for each."""
    if all(low > 0 for low, _ in intervals):
        return "holds"
    return "does not hold" if any(high <= 0 for _, high in intervals) else "inconclusive"
