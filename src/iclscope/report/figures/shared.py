"""What the figures of every kind of run have in common."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, StrMethodFormatter

from iclscope.report.findings import departures_of
from iclscope.report.style import BLUE, GREEN, GREY, ORANGE, PINK, RED, WIDTH, footnote
from iclscope.runs.folder import Run
from iclscope.runs.formats import Row

HELD_OUT, SEEN = BLUE, GREY
_REFERENCES = {"memorising": (RED, (0, (1.5, 1.5))), "generalising": (GREEN, (0, (5, 2)))}


def position(run: Run) -> Figure:
    """Where the model stands between the two exact predictors, over training."""
    figure, task = Figure(figsize=(WIDTH, 2.8)), run.setup["task"]
    panel = figure.subplots()
    for split, colour in split_colours(run).items():
        values = np.array([row.get("memorisation") for row in run.rows_of(split)], dtype=float)
        if np.isfinite(values).any():
            label = f"{split}: {task['splits'][split]}"
            panel.plot(run.series(split, "step"), values, color=colour, label=label)
    panel.set_yticks([0, 0.5, 1], ["generalising: 0", "0.5", "memorising: 1"])
    panel.set(xlabel="Training step", ylim=(-0.04, 1.04))
    step_axis(panel, run)
    return finish(figure, run)


def column(rows: Sequence[Row], metric: str) -> np.ndarray:
    return np.array([row[metric] for row in rows], dtype=float)  # None becomes a gap in the line.


def split_colours(run: Run) -> dict[str, str]:
    task, spare = run.setup["task"], iter((PINK, ORANGE))
    fixed = {task["seen"]: SEEN, task["held_out"]: HELD_OUT}
    return {split: fixed.get(split) or next(spare) for split in task["splits"]}


def reference_style(name: str) -> dict[str, Any]:
    colour, dashes = _REFERENCES.get(name, ("#000000", "-."))
    label = f"exact {name} predictor"
    return {"color": colour, "linestyle": dashes, "linewidth": 1.2, "label": label}


def step_axis(panel: Axes, run: Run) -> None:
    panel.set_xlim(0, max(1, run.summary["steps"]))
    panel.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
    panel.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))


def finish(figure: Figure, run: Run) -> Figure:
    keys: dict[str, Any] = {}
    for panel in figure.axes:
        handles, labels = panel.get_legend_handles_labels()
        keys |= dict(zip(labels, handles, strict=True))
    figure.legend(keys.values(), keys, loc="outside upper center", ncols=3 if len(keys) == 3 else 2)
    return note_departures(figure, run)


def note_departures(figure: Figure, run: Run) -> Figure:
    if departures := departures_of(run):
        more = f" and {len(departures) - 4} more" if len(departures) > 4 else ""
        note = f"Departs from the paper: {', '.join(departures[:4])}{more}."
        footnote(figure, note)
    return figure
