"""Curves over seeds."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from numpy.typing import ArrayLike

from iclscope.intervals import quantile_band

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
    """Draw the mean of seeds × points, and return it."""
    values = np.asarray(by_seed, float)
    marks: dict[str, Any] = {"marker": "o", "markersize": 2.5} if band else {}
    panel.plot(x, values.mean(0), color=colour, **marks | style)
    if band:
        panel.fill_between(x, values.min(0), values.max(0), color=colour, alpha=0.15, linewidth=0)
    return values.mean(0).tolist()


def median_curve(
    panel: Axes, x: Sequence[float], by_seed: ArrayLike, colour: str, **style: Any
) -> list[float]:
    """Draw the median of seeds × points with its 95% quantile interval, and return the median."""
    low, median, high = quantile_band(by_seed)
    panel.plot(x, median, color=colour, **style)
    panel.fill_between(x, low, high, color=colour, alpha=0.15, linewidth=0)
    return median.tolist()
