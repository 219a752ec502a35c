"""Plots against the number of tasks."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import NullLocator

from iclscope.report.style import BLUE, GREEN, GREY, RED
from iclscope.studies.regression.crossing import Threshold

MODEL, DMMSE, RIDGE = BLUE, RED, GREEN
MARKS = "An upright line is M*, and its shading is its interval over seeds."
_RAISED = str.maketrans("0123456789", "⁰¹²³⁴⁵⁶⁷⁸⁹")


def tasks_axis(panel: Axes, tasks: Sequence[int]) -> None:
    panel.set_xscale("log", base=2)
    first, last = np.log2([tasks[0], tasks[-1]]).round().astype(int)
    powers = range(first, last + 1, 1 + (last - first) // 5)
    labels = (f"{2**p:,}" if last < 13 else "2" + str(p).translate(_RAISED) for p in powers)
    panel.set_xticks([2**p for p in powers], list(labels))
    panel.xaxis.set_minor_locator(NullLocator())
    panel.set_xlabel("Pretraining tasks M")


def mark(panel: Axes, threshold: Threshold, colour: str = GREY) -> None:
    if threshold.found:
        ends = np.clip(np.exp2(threshold.interval()), *np.take(threshold.tasks, [0, -1]))
        panel.axvspan(*ends, color=colour, alpha=0.1, linewidth=0)
        panel.axvline(2**threshold.place, color=colour, linewidth=0.9)


def table(
    tasks: Sequence[int], columns: Mapping[str, np.ndarray], **labels: Any
) -> list[dict[str, Any]]:
    """A row for each task count, with each seed's value of every column."""
    return [
        {**labels, "tasks": count} | {name: _plain(own[:, i]) for name, own in columns.items()}
        for i, count in enumerate(tasks)
    ]


def _plain(values: np.ndarray) -> list[float | None]:
    return [float(value) if np.isfinite(value) else None for value in values]
