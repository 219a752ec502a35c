"""The monitor's phase beside the labels' at every evaluation, and what its best step gains."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from iclscope.report.figures import PHASE_COLOURS
from iclscope.report.style import BLUE, GREY, WIDTH
from iclscope.studies.monitors.claims import mean_gain
from iclscope.studies.monitors.measuring import VALIDATION_ROWS, WatchedRun
from iclscope.studies.monitors.scoring import PHASES, CheckpointRow, Choice, true_phases


class _Marker(NamedTuple):
    label: str
    shape: str
    colour: str
    size: float = 3.5


_MARKERS: dict[Choice, _Marker] = {
    "best": _Marker("the best evaluation", "|", "black", size=7),
    "validation": _Marker(f"{VALIDATION_ROWS} labelled rows", "x", GREY),
    "best_step": _Marker("best_step", "o", BLUE),
}


def draw(
    runs: Sequence[WatchedRun], monitor: Sequence[np.ndarray], checkpoints: Sequence[CheckpointRow]
) -> Figure:
    """The study's figure, with a line for each kind of run. `monitor` has each run's phases."""
    kinds = list(dict.fromkeys(run.kind for run in runs))
    figure = Figure(figsize=(WIDTH, 1.4 + 0.19 * len(kinds)))
    by_labels, by_monitor, gains = figure.subplots(1, 3, sharey=True)
    _draw_phases(by_labels, kinds, runs, [true_phases(run) for run in runs])
    _draw_phases(by_monitor, kinds, runs, monitor)
    _draw_gains(gains, kinds, checkpoints)
    by_labels.set_title("By the labels")
    by_monitor.set_title("By the monitor")
    by_labels.set_yticks(range(len(kinds)), kinds, fontsize=7)
    by_labels.set_ylim(len(kinds) - 0.5, -0.5)
    keys = [Patch(color=colour, label=phase) for phase, colour in PHASE_COLOURS.items()]
    figure.legend(handles=[*keys, *gains.lines], loc="outside lower center", ncols=4)
    return figure


def _draw_phases(
    panel: Axes, kinds: Sequence[str], runs: Sequence[WatchedRun], phases: Sequence[np.ndarray]
) -> None:
    colours = ListedColormap([PHASE_COLOURS[phase] for phase in PHASES])
    for line, kind in enumerate(kinds):
        seeds = np.stack([own for own, run in zip(phases, runs, strict=True) if run.kind == kind])
        across = np.linspace(0, 100, seeds.shape[1] + 1)
        down = np.linspace(line - 0.42, line + 0.42, len(seeds) + 1)
        panel.pcolormesh(across, down, seeds, cmap=colours, vmin=-0.5, vmax=len(PHASES) - 0.5)
    panel.set_xlabel("% of training")
    panel.grid(False)


def _draw_gains(panel: Axes, kinds: Sequence[str], checkpoints: Sequence[CheckpointRow]) -> None:
    by_kind = [[row for row in checkpoints if row["kind"] == kind] for kind in kinds]
    for choice, marker in _MARKERS.items():
        panel.plot(
            [mean_gain(rows, choice) for rows in by_kind],
            range(len(kinds)),
            linestyle="",
            marker=marker.shape,
            markersize=marker.size,
            color=marker.colour,
            label=marker.label,
        )
    panel.set_xscale("symlog", linthresh=0.1)
    panel.set_xticks([0, 0.1, 1], ["0", "0.1", "1"])
    panel.set(title="Gain over the last", xlabel="Accuracy, or R²")
