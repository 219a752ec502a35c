"""The monitor's phase beside the labels' at every reading, and what its best step gains."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from iclscope.report.figures import PHASE_COLOURS
from iclscope.report.style import BLUE, GREY, WIDTH
from iclscope.runs.formats import Row
from iclscope.studies.monitors.fitting import PHASES
from iclscope.studies.monitors.measuring import VALIDATION_ROWS, Run
from iclscope.studies.monitors.scoring import phases_of, replayed

_WAYS: dict[str, tuple[str, Row]] = {
    "best": ("the best reading", {"marker": "|", "color": "black", "markersize": 7}),
    "validation": (f"{VALIDATION_ROWS} labelled rows", {"marker": "x", "color": GREY}),
    "best_step": ("best_step", {"marker": "o", "color": BLUE}),
}


def draw(runs: Sequence[Run], named: Sequence[np.ndarray], choices: Sequence[Row]) -> Figure:
    kinds = list(dict.fromkeys(run.kind for run in runs))
    figure = Figure(figsize=(WIDTH, 1.4 + 0.19 * len(kinds)))
    labelled, ours, gains = figure.subplots(1, 3, sharey=True)
    _phases(labelled, kinds, runs, [phases_of(replayed(run, "all")) for run in runs])
    _phases(ours, kinds, runs, named)
    for way, (label, style) in _WAYS.items():
        means = [np.mean([c[way] - c["last"] for c in choices if c["kind"] == k]) for k in kinds]
        options: dict[str, Any] = {"markersize": 3.5, "linestyle": "", "label": label, **style}
        gains.plot(means, range(len(kinds)), **options)
    gains.set_xscale("symlog", linthresh=0.1)
    gains.set_xticks([0, 0.1, 1], ["0", "0.1", "1"])
    gains.set(title="Gain over the last", xlabel="Accuracy, or R²")
    labelled.set_title("By the labels")
    ours.set_title("By the monitor")
    labelled.set_yticks(range(len(kinds)), kinds, fontsize=7)
    labelled.set_ylim(len(kinds) - 0.5, -0.5)
    keys = [Patch(color=colour, label=phase) for phase, colour in PHASE_COLOURS.items()]
    figure.legend(handles=[*keys, *gains.lines], loc="outside lower center", ncols=4)
    return figure


def _phases(
    panel: Axes, kinds: Sequence[str], runs: Sequence[Run], named: Sequence[np.ndarray]
) -> None:
    colours = ListedColormap([PHASE_COLOURS[phase] for phase in PHASES])
    for place, kind in enumerate(kinds):
        rows = np.stack([own for own, run in zip(named, runs, strict=True) if run.kind == kind])
        across = np.linspace(0, 100, rows.shape[1] + 1)
        down = np.linspace(place - 0.42, place + 0.42, len(rows) + 1)
        panel.pcolormesh(across, down, rows, cmap=colours, vmin=-0.5, vmax=3.5)
    panel.set_xlabel("% of training")
    panel.grid(False)
