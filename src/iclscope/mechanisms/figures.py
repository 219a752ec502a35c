"""The figures of an explanation."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from textwrap import fill

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure
from matplotlib.image import AxesImage
from matplotlib.ticker import MaxNLocator

from iclscope.mechanisms import claims
from iclscope.mechanisms.records import (
    AblationRow,
    DecodingRow,
    ExplainSummary,
    HeadRow,
    StepMeasurements,
    TaskVectorRow,
)
from iclscope.report.style import BLUE, DASHED, GREEN, GREY, ORANGE, PINK, RED, WIDTH, key
from iclscope.runs.results import Results

_LABEL_WIDTH = 52  # Characters on a line of a legend with two columns.
_ROW_HEIGHT = 0.15  # Inches for each site in a list of them.


@dataclass(frozen=True)
class HeadView:
    """One head's attention on one prompt, beside the mask of the pattern that it is shown for."""

    score: HeadRow
    attention: np.ndarray
    mask: np.ndarray


def rise(
    summary: ExplainSummary, last: StepMeasurements, results: Results, phrases: claims.Phrases
) -> Figure:
    """Draw the best head and the best probe through training, on one axis with accuracy and EU."""
    figure = Figure(figsize=(WIDTH, 3.3))
    panel = figure.subplots()
    split = summary["split"]
    has_accuracy = np.isfinite(results.series(split, "accuracy")).any()
    quality = results.series(split, "accuracy" if has_accuracy else "skill")
    panel.plot(results.steps, quality, color=BLUE, label="Accuracy" if has_accuracy else "Skill")
    eu = np.array(results.series(split, "epistemic"))
    if np.nan_to_num(eu).max() > 0:
        panel.plot(results.steps, eu / np.nanmax(eu), color=RED, label="EU, over its highest")
    if summary["heads"]:
        circuit = claims.leading_circuit(last)
        pattern = circuit["pattern"] if circuit else last["heads"][0]["pattern"]
        best = list(claims.best_scores(summary["heads"], pattern).values())
        label = f"The best head's attention on {phrases.pattern(pattern)}"
        steps = [row["step"] or 0 for row in best]
        scores = [row["score"] for row in best]
        panel.plot(steps, scores, color=GREEN, linewidth=2.2, label=fill(label, _LABEL_WIDTH))
        panel.axhline(best[-1]["uniform"], color=GREEN, label="Uniform attention", **DASHED)
    if summary["decoding"]:
        target = summary["decoding"][0]["target"]
        rows = [row for row in summary["decoding"] if row["target"] == target]
        r2 = [max(row["r2"] for row in rows if row["step"] == step) for step in summary["steps"]]
        label = f"The best R² of {phrases.target(target)}"
        panel.plot(summary["steps"], r2, color=PINK, label=fill(label, _LABEL_WIDTH))
    panel.set(xlabel="Step", ylim=(-0.03, 1.03), xlim=(0, summary["steps"][-1]))
    figure.legend(loc="outside upper left", ncols=2)
    return figure


def head_scores(last: StepMeasurements) -> Figure:
    """Draw a map of layer by head for each pattern, with a dot on the heads that stand out."""
    patterns = list(dict.fromkeys(row["pattern"] for row in last["heads"]))
    layers = list(dict.fromkeys(row["layer"] for row in last["heads"]))
    figure = Figure(figsize=(WIDTH, 1.1 + _ROW_HEIGHT * len(layers)))
    panels = figure.subplots(1, len(patterns), sharey=True, squeeze=False)[0]
    for panel, pattern in zip(panels, patterns, strict=True):
        rows = [row for row in last["heads"] if row["pattern"] == pattern]
        scores = np.reshape([row["score"] for row in rows], (len(layers), -1))
        image = _heat_map(panel, scores, "Greens")
        for row in claims.standing_heads(last["heads"], pattern):
            panel.plot(row["head"], layers.index(row["layer"]), "o", color=ORANGE, markersize=4)
        panel.set_title(f"{pattern}\nuniform: {rows[0]['uniform']:.2f}")
        panel.set_xlabel("Head")
        panel.xaxis.set_major_locator(MaxNLocator(4, integer=True))
    panels[0].set_yticks(range(len(layers)), map(str, layers))
    panels[0].set_ylabel("Layer")
    figure.colorbar(image, ax=panels, label="Score", aspect=8)
    return figure


def attention(views: Sequence[HeadView]) -> Figure:
    """Draw each head's attention on a prompt, and below it that of the query alone."""
    figure = Figure(figsize=(WIDTH, 3.7))
    panels = figure.subplots(2, len(views), height_ratios=(5, 2), sharex=True, squeeze=False)
    for (whole, query), view in zip(panels.T, views, strict=True):
        length = len(view.attention)
        whole.imshow(view.attention, cmap="Greys", norm=PowerNorm(0.5, 0, 1), aspect="auto")
        rows, columns = view.mask.nonzero()
        whole.scatter(columns, rows, s=min(9, 100 / length), color=ORANGE, linewidths=0)
        whole.grid(False)
        whole.set_title(f"Head {claims.head_name(view.score)}: {view.score['pattern']}")
        colours = np.where(view.mask[-1], ORANGE, GREY)
        query.bar(range(length), view.attention[-1], color=colours, width=0.9)
        query.set_xlabel("Position attended to")
        for axis in (whole.yaxis, query.xaxis):
            axis.set_major_locator(MaxNLocator(6, integer=True))
    panels[0, 0].set_ylabel("Position that attends")
    panels[1, 0].set_ylabel("From the query")
    return figure


def decoding(rows: Sequence[DecodingRow]) -> Figure:
    """Draw one target's R² at each kind of position: a map of site by step, or for one step a dot
    for each site. Both controls are beside it."""
    kinds = list(dict.fromkeys(row["position"] for row in rows))
    sites = list(dict.fromkeys(row["site"] for row in rows))
    steps = list(dict.fromkeys(row["step"] for row in rows))
    figure = Figure(figsize=(WIDTH, 1.25 + _ROW_HEIGHT * len(sites)))
    panels = figure.subplots(1, len(kinds), sharey=True, squeeze=False)[0]
    image = None
    for panel, kind in zip(panels, kinds, strict=True):
        own = [row for row in rows if row["position"] == kind]
        if len(steps) > 1:
            image = _decoding_map(panel, own, steps, 15 // (len(kinds) + 1))
        else:
            _decoding_dots(panel, own)
        panel.set_title(f"At {claims.POSITIONS[kind]}" if len(kinds) < 3 else kind.capitalize())
    if image:
        panels[0].set_yticks(range(len(sites) + 1), [*sites, "the output"])
        figure.colorbar(image, ax=panels, label="R²", aspect=12)
    else:
        panels[0].set_yticks(range(len(sites)), sites)
        panels[0].invert_yaxis()
        keys = [
            key("The model", color=PINK, marker="o", markersize=3),
            key("Untrained", color=GREY, marker="x", markersize=4, linestyle=""),
            key("From the output", **DASHED),
        ]
        figure.legend(handles=keys, loc="outside upper right", ncols=3)
    return figure


def ablations(summary: ExplainSummary, last: StepMeasurements) -> Figure:
    """Draw what each ablation costs at the last step, and beside it at every step."""
    names = [_ablation_name(row) for row in last["ablations"]]
    steps = summary["steps"]
    figure = Figure(figsize=(WIDTH, 0.8 + _ROW_HEIGHT * len(names)))
    panels = figure.subplots(1, 2 if len(steps) > 1 else 1, sharey=True, squeeze=False)[0]
    increases = [row["loss_increase"] for row in last["ablations"]]
    _dots(panels[0], increases, [row["interval"] for row in last["ablations"]], BLUE)
    panels[0].axvline(0, color=GREY, linewidth=0.8)
    panels[0].set_xlabel("Increase in loss")
    if len(steps) > 1:
        found = {(_ablation_name(r), r["step"]): r["loss_increase"] for r in summary["ablations"]}
        table = np.array([[found.get((name, step), np.nan) for step in steps] for name in names])
        image = _heat_map(panels[1], table, "Blues", max(np.nanmax(table), 1e-6))
        _label_steps(panels[1], steps, 5)
        panels[0].set_title(f"At step {steps[-1]:,}")
        panels[1].set_title("Through training")
        figure.colorbar(image, ax=panels[1], label="Increase in loss")
    panels[0].set_yticks(range(len(names)), names)
    panels[0].set_ylim(len(names) - 0.5, -0.5)
    return figure


def task_vectors(rows: Sequence[TaskVectorRow]) -> Figure:
    """Draw how far each site moves a prediction toward its own task, and toward its own answer."""
    kinds = list(dict.fromkeys(row["into"] for row in rows))
    sites = list(dict.fromkeys(row["site"] for row in rows))
    figure = Figure(figsize=(WIDTH, 1.1 + _ROW_HEIGHT * len(sites)))
    panels = figure.subplots(1, len(kinds), sharey=True, sharex=True, squeeze=False)[0]
    for panel, kind in zip(panels, kinds, strict=True):
        own = [row for row in rows if row["into"] == kind]
        _dots(panel, [row["toward_task"] for row in own], [row["interval"] for row in own], GREEN)
        answers = [row["toward_answer"] for row in own]
        panel.plot(answers, range(len(own)), "x", color=GREY, markersize=4)
        panel.axvline(claims.LEAST_MOVE, color=GREY, **DASHED)
        panel.set_title(f"Into a prompt {claims.RECIPIENTS[kind]}")
        panel.set(xlabel="Share of the way moved", xlim=(-0.3, 1.2))
    panels[0].set_yticks(range(len(sites)), sites)
    panels[0].invert_yaxis()
    keys = [
        key("Toward the task", color=GREEN, marker="o", markersize=3),
        key("Toward the answer", color=GREY, marker="x", markersize=4, linestyle=""),
    ]
    figure.legend(handles=keys, loc="outside upper right", ncols=2)
    return figure


def _decoding_map(
    panel: Axes, rows: Sequence[DecodingRow], steps: Sequence[int | None], ticks: int
) -> AxesImage:
    """The untrained model is a column to the left of the steps, and the output a row below."""
    by_step = [[row for row in rows if row["step"] == step] for step in steps]
    columns = [[*(row["r2"] for row in own), own[0]["from_output"]] for own in by_step]
    untrained = [*(row["untrained"] for row in by_step[0]), np.nan]
    width = max(1, len(steps) // 10)
    image = _heat_map(panel, np.array([*[untrained] * width, *columns]).T, "RdPu")
    panel.axvline(width - 0.5, color="#333333", linewidth=0.8)
    panel.axhline(len(by_step[0]) - 0.5, color="#333333", linewidth=0.8)
    middle = ((width - 1) / 2, (len(by_step[0]) - 1) / 2)
    panel.text(*middle, "untrained", rotation=90, ha="center", va="center", fontsize=6.5)
    _label_steps(panel, steps, ticks, first_column=width)
    return image


def _decoding_dots(panel: Axes, rows: Sequence[DecodingRow]) -> None:
    _dots(panel, [row["r2"] for row in rows], [row["interval"] for row in rows], PINK)
    panel.plot([row["untrained"] for row in rows], range(len(rows)), "x", color=GREY, markersize=4)
    panel.axvline(rows[0]["from_output"], color="#333333", **DASHED)
    panel.set(xlabel="R²", xlim=(-0.08, 1.05))


def _dots(
    panel: Axes, values: Sequence[float], intervals: Sequence[Sequence[float]], colour: str
) -> None:
    lows, highs = np.transpose(intervals)
    panel.hlines(range(len(values)), lows, highs, color=colour, linewidth=1)
    panel.plot(values, range(len(values)), "o", color=colour, markersize=3)


def _heat_map(panel: Axes, table: np.ndarray, colours: str, highest: float = 1) -> AxesImage:
    panel.grid(False)
    return panel.imshow(
        table, cmap=colours, vmin=0, vmax=highest, aspect="auto", interpolation="none"
    )


def _label_steps(
    panel: Axes, steps: Sequence[int | None], ticks: int, first_column: int = 0
) -> None:
    shown = range(0, len(steps), math.ceil((len(steps) - 1) / max(1, ticks - 1)))
    panel.set_xticks(
        [first_column + index for index in shown], [f"{steps[index]:,}" for index in shown]
    )
    panel.set_xlabel("Step")


def _ablation_name(row: AblationRow) -> str:
    return row["site"] if row["head"] is None else f"head L{row['layer']}H{row['head']}"
