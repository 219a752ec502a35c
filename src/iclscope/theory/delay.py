"""The linear model's delay three ways: on a finite design, by quadrature, and by the formula."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Float
from scipy.special import erfinv

from iclscope.errors import UserError
from iclscope.seeds import derive
from iclscope.theory import linear
from iclscope.theory.linear import LEARNED, PEAK, Modes, Precisions

_MAX_ENTRIES, _MAX_COLUMNS = 2**24, 4096
_RATIOS = 1e-4, 0.999
_SCALES = 1e-30, 1e30

Times = dict[str, float | None]


@dataclass(frozen=True)
class Delay:
    ratio: float
    tolerance: float
    shape: tuple[int, ...]
    sample: Modes
    limit: Modes

    def record(self) -> dict[str, Any]:
        precisions = self.limit.precisions
        times = {
            "sample": transitions(self.sample, self.tolerance),
            "quadrature": transitions(self.limit, self.tolerance),
        }
        delays = {name: peak_delay(found) for name, found in times.items()}
        return {
            "ratio": self.ratio,
            "tolerance": self.tolerance,
            "data_precision": precisions.data,
            "prior_precision": precisions.prior,
            "design": list(self.shape),
            "delay": delays | {"formula": linear.delay_formula(self.ratio, precisions)},
            "times": times,
        }


def study_delay(
    design: Float[np.ndarray, "n d"],
    tolerance: float,
    precisions: Precisions,
    ratio: float | None = None,
) -> Delay:
    """`ratio` is that of the quadrature and the formula. By default it is the design's own d/n."""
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
    if tolerance >= (loosest := 4 * erfinv(PEAK) ** 2 * start):
        raise UserError(
            f"At --tolerance {tolerance:g} the accuracy is over ½ from the start, so EU only falls "
            f"and has no peak to delay. Choose a tolerance below {loosest:.2g}."
        )
    return Delay(ratio, tolerance, design.shape, sample, linear.marchenko_pastur(ratio, precisions))


def gaussian_design(ratio: float, columns: int | None, seed: int) -> Float[np.ndarray, "n d"]:
    """By default with 400 columns, or as many as fit."""
    _check_ratio(ratio)
    most = min(_MAX_COLUMNS, math.isqrt(int(_MAX_ENTRIES * ratio)))
    columns = min(400, most) if columns is None else columns
    if not 1 <= columns <= most:
        raise UserError(
            f"--dim {columns} is out of range at this ratio. Choose one from 1 to {most}."
        )
    rows = max(columns + 1, round(columns / ratio))
    return np.random.default_rng(derive(seed, "design")).standard_normal((rows, columns))


def transitions(modes: Modes, tolerance: float) -> Times:
    """When each EU peaks, and when each accuracy reaches 0.95."""
    return {
        f"{name}_{event}": risk.time_to(accuracy, tolerance)
        for name, risk in (("training", modes.training), ("population", modes.population))
        for event, accuracy in (("peak", PEAK), ("95", LEARNED))
    }


def peak_delay(times: Times) -> float | None:
    early, late = times["training_peak"], times["population_peak"]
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
