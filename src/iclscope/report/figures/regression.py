"""The figures of a run that is judged by its loss: real-valued answers, or a user's task."""

from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from iclscope.intervals import Z
from iclscope.report.figures.shared import column, finish, reference_style, split_colours, step_axis
from iclscope.report.style import BLUE, WIDTH, logarithmic
from iclscope.runs.folder import Run

_PARTS = {"loss": "Squared error", "epistemic": "EU", "aleatoric": "AU"}


def trajectory(run: Run) -> Figure:
    """For each split: the loss beside the estimators', and the distance from each of them."""
    task = run.setup["task"]
    tiers = 2 if task["references"] else 1
    figure = Figure(figsize=(WIDTH, 2.4 * tiers))
    columns = figure.subplots(
        tiers, len(task["splits"]), sharex=True, sharey="row", squeeze=False
    ).T
    for panels, (split, phrase) in zip(columns, task["splits"].items(), strict=True):
        loss, distance = panels[0], panels[-1]
        rows, steps = run.rows_of(split), run.series(split, "step")
        _with_band(loss, steps, rows, "loss", "model")
        for name, exact in run.setup["references"][split].items():
            style = _style(run, name)
            if exact["loss"] is not None:
                loss.axhline(exact["loss"], **style)
            distance.plot(steps, column(rows, run.distance_to(name)), color=style["color"])
        loss.set_title(f"{split}: {phrase}")
        step_axis(distance, run)
        distance.set_xlabel("Training step")
    columns[0][0].set(ylabel=_label(run, "loss") if run.real else "Loss (nats)")
    if run.real:
        columns[0][0].set_ylim(bottom=0)
    if task["references"]:
        label = "Δ from the model to each" if run.real else "KL(exact ‖ model) (nats)"
        columns[0][1].set_ylabel(label)
        for panel in columns[:, 1]:
            logarithmic(panel, "y")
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
        panel.set(xlabel="Training step", ylabel=_label(run, metric), ylim=(0, None))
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
    for panel, metric in zip(panels, _PARTS, strict=True):
        panel.set(ylabel=_label(run, metric), ylim=(0, None))
    panels[1].set_xlabel(sweep["label"])
    return finish(figure, run)


def _label(run: Run, metric: str) -> str:
    return _PARTS[metric] if run.custom else f"{_PARTS[metric]} / D"


def _style(run: Run, name: str) -> dict[str, Any]:
    if run.custom:
        return reference_style(name)
    return reference_style(name) | {"label": run.setup["task"]["references"][name]}


def _with_band(panel: Axes, x: list[float], rows: list[Any], metric: str, label: str) -> None:
    values = column(rows, metric)
    panel.plot(x, values, color=BLUE, label=label)
    if f"{metric}_se" in rows[0]:
        half = Z * column(rows, f"{metric}_se")
        panel.fill_between(x, values - half, values + half, color=BLUE, alpha=0.2, linewidth=0)
