"""The figures of a run whose answers are classes."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from iclscope.intervals import Z, wilson
from iclscope.report.figures.shared import (
    HELD_OUT,
    SEEN,
    column,
    finish,
    note_departures,
    reference_style,
    split_colours,
    step_axis,
)
from iclscope.report.findings.classes import ENOUGH
from iclscope.report.grid import by_length, examples_axis, grid_legend
from iclscope.report.style import DASHED, PALETTE, SKY, WIDTH
from iclscope.runs.folder import Run
from iclscope.runs.formats import Row

_SUBSET = SKY
_EVENTS = {"eu_peak": "EU peak", "eu_collapse": "EU collapse", "accuracy_90": "accuracy 0.90"}
_UNCERTAINTIES = {"epistemic": "EU (nats)", "aleatoric": "AU (nats)"}


def trajectory(run: Run) -> Figure:
    """Accuracy, EU and AU over training, on held-out and on training prompts."""
    task = run.setup["task"]
    figure = Figure(figsize=(WIDTH, 5.2))
    panels = figure.subplots(3, 1, sharex=True, height_ratios=[3, 3, 2])
    for split, colour in ((task["seen"], SEEN), (task["held_out"], HELD_OUT)):
        rows, steps = run.rows_of(split), run.series(split, "step")
        _accuracy(panels[0], steps, rows, colour, f"{split}: {task['splits'][split]}")
        for panel, metric in zip(panels[1:], _UNCERTAINTIES, strict=True):
            _uncertainty(panel, steps, rows, metric, colour)
    panels[0].set_ylabel("Accuracy")
    for panel in panels[1:]:
        panel.set_ylim(bottom=0)
    _mark_events(panels, run)
    step_axis(panels[-1], run)
    panels[-1].set_xlabel("Training step")
    figure.align_ylabels()
    return finish(figure, run)


def splits(run: Run) -> Figure:
    """Each split's accuracy over training, beside the exact predictors on the same prompts."""
    task = run.setup["task"]
    figure = Figure(figsize=(WIDTH, 4.6))
    panels = figure.subplots(-(-len(task["splits"]) // 2), 2, sharex=True, sharey=True).flatten()
    for panel, (split, phrase) in zip(panels, task["splits"].items(), strict=False):
        rows, steps = run.rows_of(split), run.series(split, "step")
        _accuracy(panel, steps, rows, HELD_OUT, "model")
        for name, subset in task["subsets"].items():
            if rows[0][f"prompts_{name}"] >= ENOUGH:
                values = column(rows, f"accuracy_{name}")
                panel.plot(steps, values, color=_SUBSET, linewidth=1, label=f"model, on {subset}")
        for name, metrics in run.setup["references"][split].items():
            panel.axhline(metrics["accuracy"], **reference_style(name))
            if metrics["undefined"] > 0.5:
                panel.annotate(
                    f"undefined on {metrics['undefined']:.0%} of prompts",
                    (0.99, metrics["accuracy"]),
                    xycoords=panel.get_yaxis_transform(),
                    xytext=(0, 3),
                    textcoords="offset points",
                    ha="right",
                    fontsize=7,
                    color=reference_style(name)["color"],
                )
        panel.set_title(f"{split}: {phrase}")
        step_axis(panel, run)
        panel.set(xlabel="Training step", ylabel="Accuracy")
        panel.label_outer()
    return finish(figure, run)


def probe(run: Run, kind: str) -> Figure:
    """Accuracy, EU and AU against one property of the prompt, at the final weights."""
    sweep = run.probes[kind]
    rows, values = sweep["rows"], [row["value"] for row in sweep["rows"]]
    figure = Figure(figsize=(WIDTH, 2.6))
    panels = figure.subplots(1, 3, sharex=True)
    _accuracy(panels[0], values, rows, HELD_OUT, f"model on {sweep['split']}")
    panels[0].set_ylabel("Accuracy")
    for panel, metric in zip(panels[1:], _UNCERTAINTIES, strict=True):
        _uncertainty(panel, values, rows, metric, HELD_OUT)
    for panel in panels:
        panel.lines[0].set(marker="o", markersize=2.5)
        panel.set_xlabel(sweep["label"])
    for name in rows[0]["references"]:
        exact = [row["references"][name] for row in rows]
        panels[0].plot(values, column(exact, "accuracy"), **reference_style(name))
        entropy = np.where(column(exact, "undefined") > 0.5, np.nan, column(exact, "total"))
        panels[2].plot(values, entropy, **reference_style(name))
    for panel in panels[1:]:
        panel.set_ylim(bottom=0)
    return finish(figure, run)


def grid(run: Run) -> Figure:
    """The model beside the exact predictor, against the number and length of the examples."""
    figure, rows = Figure(figsize=(WIDTH, 5.2)), run.probes["grid"]["rows"]
    accuracy, distance, ours, theirs = panels = figure.subplots(2, 2, sharex=True).flatten()
    lines = by_length(rows)
    for line, colour in zip(lines.values(), PALETTE, strict=False):
        n, exact = [row["value"] for row in line], [row["references"]["memorising"] for row in line]
        _accuracy(accuracy, n, line, colour, "")
        distance.plot(n, column(line, "kl_memorising"), color=colour)
        _uncertainty(ours, n, line, "epistemic", colour)
        for panel, metric in ((accuracy, "accuracy"), (theirs, "epistemic")):
            panel.plot(n, column(exact, metric), color=colour, **DASHED)
    accuracy.set(title="Accuracy", ylabel="Accuracy")
    distance.set(title="Distance from the exact predictor", ylabel="KL(exact ‖ model) (nats)")
    ours.set_title("The model's uncertainty about its weights")
    theirs.set(title="Exact uncertainty about the concept", ylabel="Mutual information (nats)")
    for panel in panels:
        examples_axis(panel, [row["value"] for row in rows])
    for panel in panels[1:]:
        panel.set_ylim(bottom=0)
    for panel in panels[:2]:
        panel.set_xlabel("")
    grid_legend(figure, lines)
    return note_departures(figure, run)


def distance(run: Run) -> Figure:
    """How near the model comes to the exact predictor over training, on documents and prompts."""
    figure, task = Figure(figsize=(WIDTH, 2.9)), run.setup["task"]
    loss, kl = figure.subplots(1, 2, sharex=True)
    steps, exact = run.series(task["seen"], "step"), run.setup["references"][task["seen"]]
    loss.plot(steps, run.series(task["seen"], "sequence_loss"), color=SEEN)
    loss.axhline(exact["memorising"]["sequence_loss"], **reference_style("memorising"))
    for split, colour in split_colours(run).items():
        values = column(run.rows_of(split), "kl_memorising")
        kl.plot(steps, values, color=colour, label=f"{split}: {task['splits'][split]}")
    loss.set_ylabel("Loss on documents (nats a token)")
    kl.set(ylabel="KL(exact ‖ model) (nats)", ylim=(0, None))
    for panel in (loss, kl):
        step_axis(panel, run)
        panel.set_xlabel("Training step")
    return finish(figure, run)


def _accuracy(panel: Axes, x: list[float], rows: Sequence[Row], colour: str, label: str) -> None:
    accuracy = column(rows, "accuracy")
    panel.plot(x, accuracy, color=colour, label=label, marker="o" if len(x) == 1 else None)
    low, high = wilson(accuracy, column(rows, "prompts"))
    panel.fill_between(x, low, high, color=colour, alpha=0.2, linewidth=0)
    panel.set_ylim(-0.03, 1.04)


def _uncertainty(
    panel: Axes, x: list[float], rows: Sequence[Row], metric: str, colour: str
) -> None:
    values = column(rows, metric)
    panel.plot(x, values, color=colour, marker="o" if len(x) == 1 else None)
    if metric == "epistemic":
        half = Z * column(rows, "epistemic_se")
        panel.fill_between(x, values - half, values + half, color=colour, alpha=0.2, linewidth=0)
    panel.set_ylabel(_UNCERTAINTIES[metric])


def _mark_events(panels: Sequence[Axes], run: Run) -> None:
    """A line through every panel, and labels above the first, stacked where they would collide."""
    span = max(1, run.summary["steps"])
    events = sorted(
        (step, name) for name, step in run.summary["events"].items() if step is not None
    )
    level, previous = 0, -span
    for step, name in events:
        level = level + 1 if step - previous < 0.14 * span else 0
        previous = step
        for panel in panels:
            panel.axvline(step, color="#333333", linewidth=0.7, linestyle=(0, (3, 2)))
        panels[0].annotate(
            _EVENTS[name],
            (step, 1),
            xycoords=panels[0].get_xaxis_transform(),
            xytext=(0, 3 + 10 * level),
            textcoords="offset points",
            ha="right" if step > 0.93 * span else "center",
            fontsize=8,
        )
