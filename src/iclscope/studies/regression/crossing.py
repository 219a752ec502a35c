"""The threshold M*: where more data stops pulling a model away from ridge, and pulls it closer."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from iclscope.intervals import t_interval
from iclscope.studies.base import StudySpec
from iclscope.studies.effects import Effect
from iclscope.studies.regression.design import DESIGNS, Design, Series, by_budget
from iclscope.studies.seeds import error_rate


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

    @staticmethod
    def between(less: Series, more: Series) -> "Threshold":
        """The pull is what more data adds to log Δ(model, ridge) on new tasks."""
        shared = more.final("distance_generalising")[:, np.isin(more.tasks, less.tasks)]
        return Threshold(less.tasks, np.log(shared / less.final("distance_generalising")))

    @property
    def place(self) -> float:
        return crossing(self.tasks, self.pull.mean(0))

    @property
    def found(self) -> bool:
        return math.isfinite(self.place)

    def by_seed(self) -> np.ndarray:
        """The jackknife's pseudo-values, centred on the place. Student's interval applies to them,
        and they pair by seed. They are NaN if some seeds' curves do not cross."""
        if (seeds := len(self.pull)) < 2:
            return np.array([self.place])
        if not np.isfinite([self.place, *(others := self._without_each())]).all():
            return np.full(seeds, np.nan)
        return self.place + (seeds - 1) * (others.mean() - others)

    def interval(self) -> tuple[float, float]:
        """An end that lies past the task counts, or is NaN, is infinite."""
        low, high = t_interval(self.by_seed(), error_rate())
        first, last = np.log2([self.tasks[0], self.tasks[-1]])
        return low if low >= first else -math.inf, high if high <= last else math.inf

    def over(self, other: "Threshold", name: str, **bounds: float) -> Effect:
        """This M* as a multiple of the other."""
        with np.errstate(invalid="ignore"):
            return Effect.ratio(name, math.log(2) * (self.by_seed() - other.by_seed()), **bounds)

    def sides(self, tasks: Sequence[int], values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each seed's mean of `values` below and above the threshold that the other seeds give.

        So no seed chooses the sides that it is judged on. A side with no task count is NaN.
        """
        means = np.full((2, len(values)), np.nan)
        for seed, place in enumerate(self._without_each() if len(values) > 1 else ()):
            below = np.log2(tasks) < place
            means[:, seed] = [
                values[seed, side].mean() if side.any() else np.nan for side in (below, ~below)
            ]
        return means[0], means[1]

    def __str__(self) -> str:
        if not self.found:
            return f"no threshold was found from M = {self.tasks[0]:,} to {self.tasks[-1]:,}"
        low, high = self.interval()
        start = f"{2**low:,.1f}" if math.isfinite(low) else f"under {self.tasks[0]:,}"
        end = f"{2**high:,.1f}" if math.isfinite(high) else f"over {self.tasks[-1]:,}"
        return f"M* = {2**self.place:,.1f} ({start} to {end})"

    def record(self) -> dict[str, float | None]:
        """M* and its interval, each null where it is outside the range."""
        counts = (2**x if math.isfinite(x) else None for x in (self.place, *self.interval()))
        return dict(zip(("threshold", "threshold_low", "threshold_high"), counts, strict=True))

    def _without_each(self) -> np.ndarray:
        rests = (np.delete(self.pull, seed, 0) for seed in range(len(self.pull)))
        return np.array([crossing(self.tasks, rest.mean(0)) for rest in rests])


def longer_runs(
    spec: StudySpec, most: float = math.inf, designs: Mapping[str, Design] = DESIGNS
) -> tuple[Series, Threshold]:
    """The runs with more steps, on up to `most` tasks, and the threshold that they give."""
    design = designs[spec.scale]
    tasks = [count for count in design.tasks if count <= max(most, *design.near)]
    base, long = by_budget(spec, designs, base=design.near, steps=tasks)
    return long, Threshold.between(base, long)
