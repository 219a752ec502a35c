"""The linear model's delay three ways: on a finite design, by quadrature, and by the formula."""

import math
from dataclasses import dataclass
from typing import TypedDict

import numpy as np
from jaxtyping import Float
from scipy.special import erfinv

from iclscope.errors import UserError
from iclscope.seeds import derive
from iclscope.theory import linear
from iclscope.theory.linear import LEARNED, PEAK, Modes, Precisions

_MAX_ENTRIES = 2**24
_MAX_COLUMNS = 4096
_RATIOS = 1e-4, 0.999
_SCALES = 1e-30, 1e30


class TransitionTimes(TypedDict):
    """When each EU peaks, and when each accuracy reaches 0.95. None if it starts above that."""

    training_peak: float | None
    training_95: float | None
    population_peak: float | None
    population_95: float | None


class TimesByMethod(TypedDict):
    """The times on the finite design, and by quadrature for a large Gaussian one."""

    sample: TransitionTimes
    quadrature: TransitionTimes


class DelayByMethod(TypedDict):
    """The time between the two EU peaks, by those two methods and by the limiting formula."""

    sample: float | None
    quadrature: float | None
    formula: float


class DelayRecord(TypedDict):
    """The result of `theory linear`. `design` is the shape n × d, and `figures` has their paths."""

    ratio: float
    tolerance: float
    data_precision: float
    prior_precision: float
    design: list[int]
    delay: DelayByMethod
    times: TimesByMethod
    figures: list[str]


@dataclass(frozen=True)
class Delay:
    """The modes of a finite design of that `shape`, and of the Gaussian limit at d/n = `ratio`."""

    ratio: float
    tolerance: float
    shape: tuple[int, ...]
    sample: Modes
    limit: Modes

    def record(self, figures: list[str]) -> DelayRecord:
        """The times and the delays, with the paths of any figures that were drawn of them."""
        precisions = self.limit.precisions
        sample = transitions(self.sample, self.tolerance)
        quadrature = transitions(self.limit, self.tolerance)
        return {
            "ratio": self.ratio,
            "tolerance": self.tolerance,
            "data_precision": precisions.data,
            "prior_precision": precisions.prior,
            "design": list(self.shape),
            "delay": {
                "sample": peak_delay(sample),
                "quadrature": peak_delay(quadrature),
                "formula": linear.delay_formula(self.ratio, precisions),
            },
            "times": {"sample": sample, "quadrature": quadrature},
            "figures": figures,
        }


def study_delay(
    design: Float[np.ndarray, "n d"],
    tolerance: float,
    precisions: Precisions,
    ratio: float | None = None,
) -> Delay:
    """Set a design beside the Gaussian limit at d/n = `ratio`, which by default is its own."""
    scales = {
        "tolerance": tolerance,
        "data-precision": precisions.data,
        "prior-precision": precisions.prior,
    }
    for flag, value in scales.items():
        if not _SCALES[0] <= value <= _SCALES[1]:
            raise UserError(
                f"--{flag} {value:g} is out of range. Choose a value from 1e-30 to 1e30."
            )
    ratio = ratio or design.shape[1] / design.shape[0]
    _check_ratio(ratio)
    sample = linear.even_modes(design, precisions)
    start = min(0.5, sample.training(np.zeros(1))[0])
    loosest = 4 * erfinv(PEAK) ** 2 * start
    if tolerance >= loosest:
        raise UserError(
            f"At --tolerance {tolerance:g} the accuracy is over ½ from the start, so EU only falls "
            f"and has no peak to delay. Choose a tolerance below {loosest:.2g}."
        )
    return Delay(ratio, tolerance, design.shape, sample, linear.marchenko_pastur(ratio, precisions))


def gaussian_design(ratio: float, columns: int | None, seed: int) -> Float[np.ndarray, "n d"]:
    """A standard normal design with d/n = `ratio`. By default d is 400, or the most that fit."""
    _check_ratio(ratio)
    most = min(_MAX_COLUMNS, math.isqrt(int(_MAX_ENTRIES * ratio)))
    columns = min(400, most) if columns is None else columns
    if not 1 <= columns <= most:
        raise UserError(
            f"--dim {columns} is out of range at this ratio. Choose one from 1 to {most}."
        )
    rows = max(columns + 1, round(columns / ratio))
    return np.random.default_rng(derive(seed, "design")).standard_normal((rows, columns))


def transitions(modes: Modes, tolerance: float) -> TransitionTimes:
    """When each EU peaks, and when each accuracy reaches 0.95."""
    return {
        "training_peak": modes.training.time_to(PEAK, tolerance),
        "training_95": modes.training.time_to(LEARNED, tolerance),
        "population_peak": modes.population.time_to(PEAK, tolerance),
        "population_95": modes.population.time_to(LEARNED, tolerance),
    }


def peak_delay(times: TransitionTimes) -> float | None:
    """The time from the peak of the training EU to the population's, if both have one."""
    early = times["training_peak"]
    late = times["population_peak"]
    return None if early is None or late is None else late - early


def _check_ratio(ratio: float) -> None:
    if ratio >= 1:
        raise UserError(
            f"The ratio d/n is {ratio:g}. From 1 up, the data leave some directions unseen or "
            "nearly so. Only the prior settles those, so the population never follows the "
            "training set, and there is no delay to compute. Use more rows than columns."
        )
    if not _RATIOS[0] <= ratio <= _RATIOS[1]:
        raise UserError(
            f"The ratio d/n is {ratio:g}. Choose one from {_RATIOS[0]} to {_RATIOS[1]}."
        )
