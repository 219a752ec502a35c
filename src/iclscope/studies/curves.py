"""Curves that sum up several seeds."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from numpy.typing import ArrayLike

from iclscope.intervals import quantile_band
from iclscope.report.style import DASHED

BANDS = "Lines are means over seeds, and bands run from the lowest seed to the highest."
QUANTILES = "Lines are medians over seeds, and bands are 95% quantile intervals."


def curve(
    panel: Axes,
    x: Sequence[float],
    by_seed: ArrayLike,
    colour: str,
    band: bool = True,
    **style: Any,
) -> list[float]:
    """Draw the mean of seeds × points, and return it. `band` adds markers and the seeds' range."""
    values = np.asarray(by_seed, float)
    if band:
        style = {"marker": "o", "markersize": 2.5, **style}
    panel.plot(x, values.mean(0), color=colour, **style)
    if band:
        panel.fill_between(x, values.min(0), values.max(0), color=colour, alpha=0.15, linewidth=0)
    return values.mean(0).tolist()


def reference_curve(
    panel: Axes, x: Sequence[float], by_seed: ArrayLike, colour: str, label: str | None = None
) -> list[float]:
    """Draw the mean of seeds × points as a dashed line, for an exact predictor, and return it."""
    return curve(panel, x, by_seed, colour, band=False, label=label, **DASHED)


def median_curve(
    panel: Axes, x: Sequence[float], by_seed: ArrayLike, colour: str, **style: Any
) -> list[float]:
    """Draw the median of seeds × points with its 95% quantile interval, and return the median."""
    low, median, high = quantile_band(by_seed)
    panel.plot(x, median, color=colour, **style)
    panel.fill_between(x, low, high, color=colour, alpha=0.15, linewidth=0)
    return median.tolist()
