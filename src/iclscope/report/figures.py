"""The figures of a run, sized for the text width of a paper."""

import textwrap
from collections.abc import Callable, Sequence
from functools import partial
from itertools import compress, pairwise, product
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, StrMethodFormatter

from iclscope.intervals import Z, wilson_interval
from iclscope.report.ceiling import at_ceiling, ceiling_of
from iclscope.report.findings import ENOUGH, copying_ceiling
from iclscope.report.grid import by_length, examples_axis, grid_legend
from iclscope.report.style import (
    BLUE,
    DASHED,
    GREEN,
    GREY,
    ORANGE,
    PALETTE,
    PINK,
    RED,
    SKY,
    WIDTH,
    logarithmic,
)
from iclscope.report.words import terms_of
from iclscope.runs.folder import Results
from iclscope.runs.formats import Row

PHASE_COLOURS = {
    "untrained": "#d9d9d9",
    "learning": ORANGE,
    "memorising": RED,
    "generalising": GREEN,
}
_HELD_OUT, _SEEN, _SUBSET = BLUE, GREY, SKY
_REFERENCES = {"memorising": (RED, (0, (1.5, 1.5))), "generalising": (GREEN, (0, (5, 2)))}
_UNLABELLED = ("task_epistemic", "epistemic", "aleatoric")
_EVENTS = {"eu_peak": "EU peak", "eu_collapse": "EU collapse", "accuracy_90": "accuracy 0.90"}


def figures_of(run: Results) -> dict[str, Callable[[], Figure]]:
    """What draws each figure that the run has the metrics for."""
    drawn: dict[str, Callable[..., Figure]] = {"trajectory": trajectory}
    if run.has("loss"):
        drawn["training"] = training
    if run.has("loss") and run.has("accuracy"):
        drawn["splits"] = splits
    if any(row.get("memorisation") is not None for row in run.rows):
        drawn["position"] = position
    for kind, sweep in run.probes.items():
        drawn[f"probe-{kind}"] = partial(grid if "length" in sweep["rows"][0] else probe, kind=kind)
    return {name: partial(draw, run) for name, draw in drawn.items()}


def trajectory(run: Results) -> Figure:
    """The score if there are labels, and the uncertainty, on held-out and on training prompts."""
    task, labels = run.setup["task"], terms_of(run).labels
    score = run.score if run.has("loss") else "skill" if run.has("reason") else "doubt"
    metrics = [score, *filter(run.has, _UNLABELLED)]
    strips = {"Phase": "phase"} if run.has("phase") else {}
    if run.last.get("skill") is not None:
        strips["No labels"] = "label_free_phase"
    heights = [0.4 * len(strips)] * bool(strips) + [3] * (len(metrics) - 1) + [2]
    figure = Figure(figsize=(WIDTH, min(6.4, 0.65 * sum(heights))))
    every = figure.subplots(len(heights), 1, sharex=True, height_ratios=heights)
    panels = dict(zip(metrics, every[-len(metrics) :], strict=True))
    for split, colour in ((task["seen"], _SEEN), (task["held_out"], _HELD_OUT)):
        rows, steps = run.rows_of(split), run.series(split, "step")
        if score == "skill":
            rows = [
                row | {"skill": skill} for row, skill in zip(rows, _skills(run, split), strict=True)
            ]
        for metric, panel in panels.items():
            _curve(panel, steps, rows, metric, colour, f"{split}: {task['splits'][split]}")
    for metric, panel in panels.items():
        _metric_axis(panel, metric, labels)
    _mark_ceiling(panels["epistemic"], run)
    if strips:
        named = {label: run.series(task["held_out"], key) for label, key in strips.items()}
        _phase_strips(every[0], steps, named)
    _mark_events(every, run)
    step_axis(every[-1], run)
    every[-1].set_xlabel("Training step")
    figure.align_ylabels()
    return _with_legend(figure)


def training(run: Results) -> Figure:
    """For each split: the loss beside the exact predictors', and the distance from each of them."""
    task, terms = run.setup["task"], terms_of(run)
    distances = [terms.divergence(name) for name in task["references"]]
    measured = any(row.get(distance) for row in run.rows for distance in distances)
    tiers, count = 1 + measured, len(task["splits"])
    figure = Figure(figsize=(WIDTH, 2.4 * tiers))
    columns = figure.subplots(tiers, count, sharex=True, sharey="row", squeeze=False).T
    for panels, (split, phrase) in zip(columns, task["splits"].items(), strict=True):
        rows, steps = run.rows_of(split), run.series(split, "step")
        loss = "sequence_loss" if "sequence_loss" in rows[0] else "loss"
        _curve(panels[0], steps, rows, loss, _HELD_OUT, "model")
        for name, exact in run.setup["references"][split].items():
            style = _reference_style(run, name)
            if exact[loss] is not None:
                panels[0].axhline(exact[loss], **style)
            if measured:
                panels[1].plot(steps, column(rows, terms.divergence(name)), **style)
        panels[0].set_title(textwrap.fill(f"{split}: {phrase}", 96 // count))
        step_axis(panels[-1], run, ticks=12 // count - 1)
        panels[-1].set_xlabel("Training step")
    _metric_axis(columns[0][0], "loss", terms.labels)
    if measured:
        columns[0][1].set_ylabel(terms.labels["divergence"])
        for panel in columns[:, 1]:
            logarithmic(panel, "y")
    figure.align_ylabels()
    return _with_legend(figure)


def splits(run: Results) -> Figure:
    """Each split's accuracy over training, beside the exact predictors on the same prompts."""
    task = run.setup["task"]
    tiers = -(-len(task["splits"]) // 2)
    figure = Figure(figsize=(WIDTH, 0.8 + 1.9 * tiers))
    panels = figure.subplots(tiers, 2, sharex=True, sharey=True).flatten()
    for panel, (split, phrase) in zip(panels, task["splits"].items(), strict=False):
        rows, steps = run.rows_of(split), run.series(split, "step")
        _curve(panel, steps, rows, "accuracy", _HELD_OUT, "model")
        for name, subset in task["subsets"].items():
            if rows[0][f"prompts_{name}"] >= ENOUGH:
                values = column(rows, f"accuracy_{name}")
                panel.plot(steps, values, color=_SUBSET, linewidth=1, label=f"model, on {subset}")
        for name, metrics in run.setup["references"][split].items():
            panel.axhline(metrics["accuracy"], **(style := _reference_style(run, name)))
            if metrics["undefined"] > 0.5:
                panel.annotate(
                    f"undefined on {metrics['undefined']:.0%} of prompts",
                    (0.99, metrics["accuracy"]),
                    xycoords=panel.get_yaxis_transform(),
                    xytext=(0, 3),
                    textcoords="offset points",
                    ha="right",
                    fontsize=7,
                    color=style["color"],
                )
        panel.set(title=f"{split}: {phrase}", xlabel="Training step")
        step_axis(panel, run)
        _metric_axis(panel, "accuracy", terms_of(run).labels)
        panel.label_outer()
    return _with_legend(figure)


def position(run: Results) -> Figure:
    """Where the model stands between the two exact predictors, from when it has begun to learn.
    Before that, a model that knows nothing can be nearer to either."""
    figure, task, spare = Figure(figsize=(WIDTH, 2.8)), run.setup["task"], iter((PINK, ORANGE))
    panel, fixed = figure.subplots(), {task["seen"]: _SEEN, task["held_out"]: _HELD_OUT}
    begun = _begun(run)
    for split, phrase in task["splits"].items():
        values, colour = column(run.rows_of(split), "memorisation"), fixed.get(split) or next(spare)
        if np.isfinite(values).any():
            values = np.where(begun, values, np.nan)
            steps, label = run.series(split, "step"), f"{split}: {phrase}"
            panel.plot(steps, values, ".-", color=colour, label=label, markersize=3)
    if not any(begun):
        panel.text(
            0.5, 0.5, "The model has not begun to learn.", transform=panel.transAxes, ha="center"
        )
    ends = (task["titles"].get(name, f"exact\n{name}") for name in ("generalising", "memorising"))
    panel.set_yticks([0, 1], [f"{name}: {place}" for place, name in enumerate(ends)])
    panel.set(xlabel="Training step", ylim=(-0.04, 1.04))
    step_axis(panel, run)
    return _with_legend(figure)


def probe(run: Results, kind: str) -> Figure:
    """The score, EU and AU against one property of the prompt. Beside AU is each exact predictor's
    whole uncertainty, which AU should match."""
    sweep, figure = run.probes[kind], Figure(figsize=(WIDTH, 2.7))
    rows, values = sweep["rows"], [row["value"] for row in sweep["rows"]]
    score, _, aleatoric = panels = figure.subplots(1, 3, sharex=True)
    metrics = (run.score, "epistemic", "aleatoric")
    for panel, metric in zip(panels, metrics, strict=True):
        _curve(panel, values, rows, metric, _HELD_OUT, f"model on {sweep['split']}")
        panel.lines[0].set(marker="o", markersize=2.5)
    for name in rows[0]["references"]:
        exact, style = [row["references"][name] for row in rows], _reference_style(run, name)
        score.plot(values, column(exact, run.score), **style)
        total = np.where(column(exact, "undefined") > 0.5, np.nan, column(exact, "total"))
        aleatoric.plot(values, total, **style)
    if kind == "context" and (ceiling := copying_ceiling(run, rows)):
        score.plot(values, ceiling, color=ORANGE, linewidth=1.2, label="ceiling for copying")
    for panel, metric in zip(panels, metrics, strict=True):
        _metric_axis(panel, metric, terms_of(run).labels)
    panels[1].set_xlabel(sweep["label"])
    if all(isinstance(value, int) for value in values):
        score.xaxis.set_major_locator(MaxNLocator(4, integer=True, steps=[1, 2, 5, 10]))
    return _with_legend(figure)


def grid(run: Results, kind: str) -> Figure:
    """The model beside the exact predictor, against the number and length of the examples."""
    figure, rows = Figure(figsize=(WIDTH, 5.2)), run.probes[kind]["rows"]
    accuracy, distance, ours, theirs = panels = figure.subplots(2, 2, sharex=True).flatten()
    lines, terms = by_length(rows), terms_of(run)
    for line, colour in zip(lines.values(), PALETTE, strict=False):
        n, exact = [row["value"] for row in line], [row["references"]["memorising"] for row in line]
        distance.plot(n, column(line, terms.divergence("memorising")), color=colour)
        for own, other, metric in ((accuracy, accuracy, "accuracy"), (ours, theirs, "epistemic")):
            _curve(own, n, line, metric, colour)
            other.plot(n, column(exact, metric), color=colour, **DASHED)
    accuracy.set_title("Accuracy")
    distance.set_title("Distance from the exact predictor")
    ours.set_title("The model's uncertainty about its weights")
    theirs.set_title("Exact uncertainty about the concept")
    labels = terms.labels | {"concept": "Mutual information (nats)"}
    for panel, metric in zip(
        panels, ("accuracy", "divergence", "epistemic", "concept"), strict=True
    ):
        examples_axis(panel, [row["value"] for row in rows])
        _metric_axis(panel, metric, labels)
    for panel in panels[:2]:
        panel.set_xlabel("")
    grid_legend(figure, lines)
    return figure


def column(rows: Sequence[Row], metric: str) -> np.ndarray:
    return np.array([row.get(metric) for row in rows], dtype=float)  # None leaves a gap in a line.


def step_axis(panel: Axes, run: Results, ticks: int = 6) -> None:
    panel.set_xlim(0, max(1, run.summary["steps"]))
    panel.xaxis.set_major_locator(MaxNLocator(ticks, integer=True, steps=[1, 2, 5, 10]))
    panel.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))


def _curve(
    panel: Axes, x: list[float], rows: Sequence[Row], metric: str, colour: str, label: str = ""
) -> None:
    """With its 95% interval over the prompts, where that is known."""
    values = column(rows, metric)
    panel.plot(x, values, color=colour, label=label, marker="o" if len(x) == 1 else None)
    half = Z * column(rows, f"{metric}_se")
    band = wilson_interval(values, column(rows, "prompts")) if metric == "accuracy" else None
    panel.fill_between(x, *band or (values - half, values + half), color=colour, alpha=0.2, lw=0)


def _metric_axis(panel: Axes, metric: str, labels: dict[str, str]) -> None:
    share = metric in ("accuracy", "doubt", "skill")
    panel.set(ylabel=labels[metric], ylim=(-0.03, 1.04) if share else (0, None))


def _reference_style(run: Results, name: str) -> dict[str, Any]:
    others = [own for own in run.setup["task"]["references"] if own not in _REFERENCES]
    colour, dashes = _REFERENCES.get(name) or (("#000000", PINK)[others.index(name) % 2], "-.")
    label = run.setup["task"]["titles"].get(name, f"exact {name.replace('_', ' ')} predictor")
    return {"color": colour, "linestyle": dashes, "linewidth": 1.2, "label": label}


def _with_legend(figure: Figure) -> Figure:
    keys: dict[str, Any] = {}
    for panel in figure.axes:
        handles, labels = panel.get_legend_handles_labels()
        keys |= dict(zip(labels, handles, strict=True))
    columns = 2 if len(keys) in (2, 4) else 3
    figure.legend(keys.values(), keys, loc="outside upper center", ncols=columns)
    return figure


def _begun(run: Results) -> list[bool]:
    """At each reading. Earlier releases named no phase for one."""
    rows = run.rows_of(run.setup["task"]["held_out"])
    return [row["phase"] != "untrained" if "phase" in row else row["step"] > 0 for row in rows]


def _skills(run: Results, split: str) -> list[float | None]:
    """As a `Monitor`'s phase took them. Below chance counts as chance."""
    measured = "estimated_skill" if run.last["skill"] is None else "skill"
    skills = run.series("held_out", "training_skill" if split == "seen" else measured)
    return [skill and max(0, skill) for skill in skills]


def _stretches(steps: list[int]) -> list[tuple[float, float]]:
    """For each reading, the steps that are nearer to it than to any other."""
    edges = [steps[0], *((a + b) / 2 for a, b in pairwise(steps)), max(1, steps[-1])]
    return list(pairwise(edges))


def _mark_ceiling(panel: Axes, run: Results) -> None:
    """Shade the readings at which EU measures the prior, under a line at its ceiling."""
    flags, ceiling = at_ceiling(run), ceiling_of(run)
    if not any(flags):
        return
    stretches = compress(_stretches(run.series(run.setup["task"]["seen"], "step")), flags)
    spans = [(start, end - start) for start, end in stretches]
    label = "EU measures the prior"
    panel.broken_barh(spans, (0, ceiling), color=PINK, alpha=0.2, linewidth=0, label=label)
    panel.axhline(ceiling, color=PINK, linewidth=1.2, label="the ceiling of EU")
    panel.set_ylim(0, 1.08 * ceiling)


def _phase_strips(panel: Axes, steps: list[int], strips: dict[str, list[str]]) -> None:
    """Each reading colours its own stretch of steps."""
    for (place, phases), phase in product(enumerate(strips.values()), PHASE_COLOURS):
        named = zip(_stretches(steps), phases, strict=True)
        if spans := [(a, b - a) for (a, b), own in named if own == phase]:
            style = {"color": PHASE_COLOURS[phase], "label": phase, "linewidth": 0.3}
            panel.broken_barh(spans, (place - 0.42, 0.84), **style)  # type: ignore[arg-type]
    panel.set_yticks(range(len(strips)), list(strips))
    panel.set_ylim(len(strips) - 0.5, -0.5)
    panel.grid(False)


def _mark_events(panels: Any, run: Results) -> None:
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
