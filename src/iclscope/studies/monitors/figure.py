"""Each contender's scores, and the monitor's call beside the labels' at every reading."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from iclscope.intervals import wilson
from iclscope.report.figures import PHASE_COLOURS
from iclscope.report.style import BLUE, GREY, WIDTH, logarithmic
from iclscope.runs.formats import Row
from iclscope.studies.monitors.contenders import MONITOR
from iclscope.studies.monitors.fitting import PHASES
from iclscope.studies.monitors.scoring import Case


def draw(rows: Sequence[Row], cases: Sequence[Case], named: Sequence[np.ndarray]) -> Figure:
    figure = Figure(figsize=(WIDTH, 7.4))
    figure.set_layout_engine("constrained", w_pad=0.12)
    grid: Any = figure.add_gridspec(2, 1, height_ratios=[3, 4])
    _scores(grid[0].subgridspec(1, 4).subplots(sharey=True), rows)
    order = sorted(range(len(cases)), key=lambda i: (cases[i].family, cases[i].variant))
    panels = grid[1].subgridspec(1, 2).subplots(sharey=True)
    for panel, title, phases in zip(
        panels, ("By the labels", "By the monitor"), ([c.truth for c in cases], named), strict=True
    ):
        _phases(panel, np.stack([phases[i] for i in order]), [cases[i] for i in order])
        panel.set_title(title)
    keys = [Patch(color=colour, label=phase) for phase, colour in PHASE_COLOURS.items()]
    figure.legend(handles=keys, loc="outside lower right", ncols=4)
    return figure


def _scores(panels: Sequence[Axes], rows: Sequence[Row]) -> None:
    right, alarms, lead, cost = panels
    for place, row in enumerate(rows):
        style: Row = {"color": BLUE if row["signal"] == MONITOR else GREY, "markersize": 4}
        share = row["final_right"] / row["runs"]
        right.plot(100 * np.array(wilson(share, row["runs"])), [place] * 2, **style, linewidth=1)
        right.plot(100 * share, place, "o", **style)
        alarms.plot(row["false_alarms"], place, "o", **style)
        cost.plot(row["cost"], place, "o", **style)
        if row["lead"] is not None:
            lead.plot(100 * row["lead"], place, "o", **style)
    right.set_yticks(range(len(rows)), [row["signal"] for row in rows])
    right.set(title="Final phase right", xlabel="% of runs", ylim=(len(rows) - 0.5, -0.5))
    alarms.set(title="False alarms", xlabel=f"of {rows[0]['risky_readings']} readings")
    alarms.locator_params(axis="x", integer=True)
    lead.set(title="Lead", xlabel="% of training")
    cost.set(title="Cost", xlabel="× training time")
    logarithmic(cost, "x")
    cost.locator_params(axis="x", numticks=4)
    cost.minorticks_off()


def _phases(panel: Axes, phases: np.ndarray, cases: Sequence[Case]) -> None:
    colours = ListedColormap([PHASE_COLOURS[phase] for phase in PHASES])
    progress = np.linspace(0, 100, phases.shape[1])
    panel.pcolormesh(progress, np.arange(len(cases)), phases, cmap=colours, vmin=-0.5, vmax=3.5)
    ticks, labels, start = [], [], 0
    for label, group in groupby(f"{case.family}: {case.variant}" for case in cases):
        count = len(list(group))
        ticks.append(start + (count - 1) / 2)
        labels.append(label)
        panel.axhline((start := start + count) - 0.5, color="white")
    panel.set_yticks(ticks, labels)
    panel.set(xlabel="% of training", ylim=(len(cases) - 0.5, -0.5))
    panel.grid(False)
