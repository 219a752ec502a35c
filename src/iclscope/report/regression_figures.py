"""The figures of a run with real-valued answers."""

from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from iclscope.intervals import Z
from iclscope.report.figures import column, finish, reference_style, split_colours, step_axis
from iclscope.report.style import BLUE, WIDTH, logarithmic
from iclscope.runs.folder import Run

_PARTS = {"loss": "Squared error / D", "epistemic": "EU / D", "aleatoric": "AU / D"}


def trajectory(run: Run) -> Figure:
    """For each split: the loss beside the estimators', and the distance from each of them."""
    figure, task = Figure(figsize=(WIDTH, 4.8)), run.setup["task"]
    columns = figure.subplots(2, len(task["splits"]), sharex=True, sharey="row").T
    for (loss, distance), (split, phrase) in zip(columns, task["splits"].items(), strict=True):
        rows, steps = run.rows_of(split), run.series(split, "step")
        _with_band(loss, steps, rows, "loss", "model")
        for name, exact in run.setup["references"][split].items():
            style = _style(run, name)
            loss.axhline(exact["loss"], **style)
            distance.plot(steps, column(rows, f"distance_{name}"), color=style["color"])
        loss.set_title(f"{split}: {phrase}")
        step_axis(distance, run)
        distance.set_xlabel("Training step")
        logarithmic(distance, "y")
    columns[0][0].set(ylabel=_PARTS["loss"], ylim=(0, None))
    columns[0][1].set_ylabel("Δ from the model to each")
    figure.align_ylabels()
    return finish(figure, run)


def uncertainty(run: Run) -> Figure:
    figure, task = Figure(figsize=(WIDTH, 2.8)), run.setup["task"]
    for panel, metric in zip(figure.subplots(1, 2), ("epistemic", "aleatoric"), strict=True):
        for split, colour in split_colours(run).items():
            label = f"{split}: {task['splits'][split]}"
            panel.plot(
                run.series(split, "step"), run.series(split, metric), color=colour, label=label
            )
        step_axis(panel, run)
        panel.set(xlabel="Training step", ylabel=_PARTS[metric], ylim=(0, None))
    return finish(figure, run)


def probe(run: Run, kind: str) -> Figure:
    """Beside AU is each estimator's whole predictive variance, which AU should match."""
    sweep, figure = run.probes[kind], Figure(figsize=(WIDTH, 2.7))
    rows, values = sweep["rows"], [row["value"] for row in sweep["rows"]]
    loss, _, variance = panels = figure.subplots(1, 3, sharex=True)
    for panel, metric in zip(panels, _PARTS, strict=True):
        _with_band(panel, values, rows, metric, f"model on {sweep['split']}")
        panel.lines[0].set(marker="o", markersize=2.5)
    for name in rows[0]["references"]:
        exact = [row["references"][name] for row in rows]
        loss.plot(values, column(exact, "loss"), **_style(run, name))
        variance.plot(values, column(exact, "total"), **_style(run, name))
    for panel, label in zip(panels, _PARTS.values(), strict=True):
        panel.set(ylabel=label, ylim=(0, None))
    panels[1].set_xlabel(sweep["label"])
    return finish(figure, run)


def _style(run: Run, name: str) -> dict[str, Any]:
    return reference_style(name) | {"label": run.setup["task"]["references"][name]}


def _with_band(panel: Axes, x: list[float], rows: list[Any], metric: str, label: str) -> None:
    values = column(rows, metric)
    panel.plot(x, values, color=BLUE, label=label)
    if f"{metric}_se" in rows[0]:
        half = Z * column(rows, f"{metric}_se")
        panel.fill_between(x, values - half, values + half, color=BLUE, alpha=0.2, linewidth=0)
