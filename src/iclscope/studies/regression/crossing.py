"""The threshold M*: where more data stops pulling a model away from ridge, and pulls it closer."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from iclscope.intervals import Verdict, judge
from iclscope.studies.regression.design import Series

_RESAMPLES = 2000


def pulls(less: Series, more: Series) -> np.ndarray:
    """Seeds × task counts: what more data adds to log Δ(model, ridge) on new tasks."""
    return np.log(more.final("distance_generalising") / less.final("distance_generalising"))


def crossing(tasks: Sequence[int], pull: np.ndarray) -> float:
    """log₂ M where `pull` turns from positive to negative, or ∓∞ if that is outside the range.

    Of several such turns it takes the one with most positive pull before it and most negative pull
    after it, and it interpolates in log M.
    """
    after = int(np.argmax(np.concatenate([[0], np.cumsum(pull)])))
    if after in (0, len(tasks)):
        return math.inf if after else -math.inf
    low, high = np.log2(tasks[after - 1 : after + 1])
    return float(low + (high - low) * pull[after - 1] / (pull[after - 1] - pull[after]))


@dataclass(frozen=True)
class Threshold:
    """`pull` is seeds × task counts. Places are in log₂ M."""

    tasks: Sequence[int]
    pull: np.ndarray

    @property
    def place(self) -> float:
        return crossing(self.tasks, self.pull.mean(0))

    @property
    def found(self) -> bool:
        return math.isfinite(self.place)

    def resampled(self) -> np.ndarray:
        """Its place over resamples of the seeds. Every threshold uses the same resamples."""
        seeds = len(self.pull)
        if seeds < 2:
            return np.full(_RESAMPLES, np.nan)
        chosen = np.random.default_rng(0).integers(seeds, size=(_RESAMPLES, seeds))
        return np.array([crossing(self.tasks, mean) for mean in self.pull[chosen].mean(1)])

    def sides(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each seed's mean of `values` below and above the threshold that the other seeds give.

        So no seed chooses the sides that it is judged on. A side with no task count is NaN.
        """
        means = np.full((2, len(values)), np.nan)
        for seed, own in enumerate(values if len(values) > 1 else ()):
            place = crossing(self.tasks, np.delete(self.pull, seed, 0).mean(0))
            below = np.log2(self.tasks) < place
            means[:, seed] = [
                own[side].mean() if side.any() else np.nan for side in (below, ~below)
            ]
        return means[0], means[1]

    def __str__(self) -> str:
        if not self.found:
            return f"no threshold was found from M = {self.tasks[0]:,} to {self.tasks[-1]:,}"
        low, high = percentiles(self.resampled())
        start = f"{2**low:,.1f}" if math.isfinite(low) else f"under {self.tasks[0]:,}"
        end = f"{2**high:,.1f}" if math.isfinite(high) else f"over {self.tasks[-1]:,}"
        return f"M* = {2**self.place:,.1f} ({start} to {end})"

    def record(self) -> dict[str, float | None]:
        """M* and its interval, each null where it is outside the range."""
        places = (self.place, *percentiles(self.resampled()))
        counts = (2**place if math.isfinite(place) else None for place in places)
        return dict(zip(("threshold", "threshold_low", "threshold_high"), counts, strict=True))


def shift(first: Threshold, second: Threshold) -> tuple[float, float]:
    """The 95% bootstrap interval of log₂ of the second M* over the first, paired by seed."""
    with np.errstate(invalid="ignore"):
        return percentiles(second.resampled() - first.resampled())


def alike(first: Threshold, second: Threshold) -> Verdict:
    """The verdict on a claim that the two are within a factor of 2."""
    low, high = shift(first, second)
    return judge((low + 1, high + 1), (1 - high, 1 - low))


def ratio_in_words(first: Threshold, second: Threshold) -> str:
    if not (first.found and second.found):
        return "Their ratio is not known."
    low, high = (f"{2**end:.2g}" if end < math.inf else "no bound" for end in shift(first, second))
    return f"Their ratio is {2 ** (second.place - first.place):.2g} ({low} to {high})."


def percentiles(values: np.ndarray) -> tuple[float, float]:
    """The middle 95%. A NaN could be anything, so it widens both ends."""
    low = np.quantile(np.where(np.isnan(values), -np.inf, values), 0.025, method="lower")
    high = np.quantile(np.where(np.isnan(values), np.inf, values), 0.975, method="higher")
    return float(low), float(high)
