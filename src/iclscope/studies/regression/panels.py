"""Plots and rows against the number of tasks M."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import NullLocator

from iclscope.report.style import BLUE, GREEN, GREY, RED
from iclscope.studies.regression.crossing import Threshold

MODEL_COLOUR = BLUE
DMMSE_COLOUR = RED
RIDGE_COLOUR = GREEN
MARKS = "An upright line is M*, and its shading is its interval over seeds."

BySeed = list[float | None]  # A cell of a row: each seed's value, which is null if not finite.

_SUPERSCRIPTS = str.maketrans("0123456789", "⁰¹²³⁴⁵⁶⁷⁸⁹")


def tasks_axis(panel: Axes, tasks: Sequence[int]) -> None:
    """Make M the x axis, with about five ticks at powers of two."""
    panel.set_xscale("log", base=2)
    first, last = np.log2([tasks[0], tasks[-1]]).round().astype(int)
    powers = range(first, last + 1, 1 + (last - first) // 5)
    if last < 13:
        labels = [f"{2**power:,}" for power in powers]
    else:
        labels = ["2" + str(power).translate(_SUPERSCRIPTS) for power in powers]
    panel.set_xticks([2**power for power in powers], labels)
    panel.xaxis.set_minor_locator(NullLocator())
    panel.set_xlabel("Pretraining tasks M")


def mark_threshold(panel: Axes, threshold: Threshold, colour: str = GREY) -> None:
    """Draw M* and its interval, if it was found."""
    if not threshold.is_found:
        return
    value, low, high = np.exp2(threshold.estimate())
    start = max(low, threshold.tasks[0])
    end = min(high, threshold.tasks[-1])
    panel.axvspan(start, end, color=colour, alpha=0.1, linewidth=0)
    panel.axvline(value, color=colour, linewidth=0.9)


def by_seed(table: np.ndarray, index: int) -> BySeed:
    """The column of seeds × task counts for one task count."""
    return [float(value) if np.isfinite(value) else None for value in table[:, index]]
