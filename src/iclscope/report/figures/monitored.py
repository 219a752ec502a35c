"""The figure of a `Monitor`'s run."""

from itertools import pairwise

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from iclscope.intervals import Z
from iclscope.report.figures.shared import column, split_colours, step_axis
from iclscope.report.style import BLUE, DASHED, GREEN, ORANGE, RED, WIDTH
from iclscope.runs.folder import Run

PHASE_COLOURS = {
    "untrained": "#d9d9d9",
    "learning": ORANGE,
    "memorising": RED,
    "generalising": GREEN,
}


def trajectory(run: Run) -> Figure:
    """The phase, the two signals that name it, and EU and AU, over training."""
    figure, unit = Figure(figsize=(WIDTH, 6.2)), "variance" if run.real else "nats"
    strip, *panels = figure.subplots(5, 1, sharex=True, height_ratios=[0.5, 3, 2, 2, 2])
    doubt, shift, epistemic, aleatoric = panels
    steps = run.series("seen", "step")
    marker = {"marker": "o", "markersize": 2.5 if len(steps) < 40 else 0}
    for split, colour in split_colours(run).items():
        rows, label = run.rows_of(split), run.setup["task"]["splits"][split]
        doubt.plot(steps, column(rows, "doubt"), color=colour, label=label, **marker)
        aleatoric.plot(steps, column(rows, "aleatoric"), color=colour, **marker)
        values, half = column(rows, "epistemic"), Z * column(rows, "epistemic_se")
        epistemic.plot(steps, values, color=colour, **marker)
        epistemic.fill_between(steps, values - half, values + half, color=colour, alpha=0.2, lw=0)
    shift.plot(steps, run.series("held_out", "shift"), color=BLUE, **marker)
    shift.axhline(run.setup["thresholds"]["shift"], color=RED, **DASHED)
    doubt.set(ylabel="Doubt", ylim=(-0.03, 1.04))
    shift.set(ylabel="Feature shift", ylim=(-0.004, None))
    epistemic.set(ylabel=f"EU ({unit})", ylim=(0, None))
    aleatoric.set(ylabel=f"AU ({unit})", ylim=(0, None), xlabel="Training step")
    _phase_strip(strip, steps, run.series("seen", "phase"))
    step_axis(aleatoric, run)
    figure.align_ylabels()
    figure.legend(loc="outside upper center", ncols=6, columnspacing=1.2, handlelength=1.4)
    return figure


def _phase_strip(panel: Axes, steps: list[int], phases: list[str]) -> None:
    """Each reading colours the steps that are nearer to it than to any other."""
    edges = [steps[0], *((a + b) / 2 for a, b in pairwise(steps)), max(1, steps[-1])]
    for phase, colour in PHASE_COLOURS.items():
        spans = [
            (a, b - a) for (a, b), p in zip(pairwise(edges), phases, strict=True) if p == phase
        ]
        panel.broken_barh(spans, (0, 1), color=colour, label=phase, linewidth=0.3)
    panel.set(ylim=(0, 1), yticks=[], ylabel="Phase")
    panel.grid(False)
