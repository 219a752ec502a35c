"""One figure for each of an audit's questions. Bars are 95% intervals."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from iclscope.auditing.report.advice import RISKS, Record
from iclscope.report.style import BLUE, GREY, RED, WIDTH, fonts_for

NAMES = {"answered", "examples", "order", "labels", "bias", "risk"}

_MOST_LABELS = 12
_TITLES = {"accuracy": "Accuracy", "loss": "Log-loss (nats)", "changed": "Answers that differ"}


def draw(summary: Record) -> dict[str, Figure]:
    """The figures that this audit has the measurements for."""
    figures = {"bias": _bias(summary)}
    if len(rows := summary["examples"]) > 1:
        ticks = [str(row["shots"]) for row in rows]
        figures["examples"] = _response(summary, rows, ticks, "Examples", f"{ticks[-1]} examples")
    if rows := summary["corruption"]:
        ticks = [f"{row['wrong']:.0%}" for row in rows]
        figures["labels"] = _response(summary, rows, ticks, "Wrong labels", "right labels")
    if summary["order"] and summary["order"]["accuracies"]:
        figures["order"] = _order(np.array(summary["order"]["accuracies"]))
    if summary["ranking"]["prediction"]:
        figures["risk"] = _risk(summary["ranking"])
    if selective := summary["chosen"]["selective"]:
        figures["answered"] = _answered(selective, summary["chosen"]["tested_on"])
    return figures


def _answered(selective: Record, rows: int) -> Figure:
    levels = [level for level in selective["levels"] if level["answered"]]
    answered, errors, bounds = (
        np.array([level[key] for level in levels], float) for key in ("answered", "errors", "bound")
    )
    figure = Figure((WIDTH, 2.6))
    axes, bounded = figure.subplots(), f"bound, with {selective['confidence']:.0%} confidence"
    axes.plot(answered / rows, bounds, "o-", color=RED, markersize=3, label=bounded)
    axes.plot(answered / rows, errors / answered, "o-", color=BLUE, markersize=3, label="found")
    axes.set(title="Error among answered rows", xlabel="Share answered, safest first")
    axes.set(xlim=(0, 1.02), ylim=(0, None))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(_percent)
    axes.legend(loc="lower right", bbox_to_anchor=(1, 0.97), borderaxespad=0, ncols=2)
    return figure


def _response(
    summary: Record, rows: Sequence[Record], ticks: list[str], name: str, reference: str
) -> Figure:
    measures = ("accuracy", "loss") if summary["labelled"] else ("changed",)
    figure = Figure((WIDTH, 2.3))
    for axes, measure in zip(
        figure.subplots(1, len(measures), squeeze=False)[0], measures, strict=True
    ):
        values, errors = _bars([row[measure] for row in rows])
        axes.errorbar(ticks, values, errors, color=BLUE, marker="o", markersize=4, capsize=2)
        title = _TITLES[measure] + (f" from those with {reference}" * (measure == "changed"))
        axes.set(title=title, xlabel=name)
        if measure == "loss":
            _reference(axes, np.log(len(summary["labels"])), "even guess")
            continue
        axes.yaxis.set_major_formatter(_percent)
        if measure == "accuracy":
            _reference(axes, summary["majority"], "commonest label")
    return figure


def _order(accuracies: np.ndarray) -> Figure:
    figure = Figure((WIDTH, 2.3))
    axes, (sets, orders) = figure.subplots(), accuracies.shape
    numbers = np.arange(1, sets + 1)
    places = numbers[:, None] + np.linspace(-0.08, 0.08, orders)
    axes.vlines(numbers, accuracies.min(1), accuracies.max(1), color="#dddddd", linewidth=6)
    axes.plot(places.ravel()[1:], accuracies.ravel()[1:], "o", color=BLUE, label="an order")
    axes.plot(places[0, 0], accuracies[0, 0], "D", color=RED, label="the first prompt")
    axes.set(title="Accuracy", xlabel="Set of examples", xticks=numbers[:: 1 + sets // 20])
    axes.set_xlim(0.5, sets + 0.5)
    axes.yaxis.set_major_formatter(_percent)
    figure.legend(loc="outside upper right", ncols=2)
    return figure


def _bias(summary: Record) -> Figure:
    bias = summary["bias"]
    shown = np.sort(np.argsort(bias["empty"])[-_MOST_LABELS:])
    series = [
        ("empty", "probability for an empty input", RED),
        ("predicted", "share of the answers", BLUE),
        ("true", "share of the true labels", GREY),
    ][: 3 if bias["true"] else 2]
    figure = Figure((WIDTH, 0.9 + 0.42 * len(shown)))
    axes, rows = figure.subplots(), np.arange(len(shown))
    for index, (key, label, colour) in enumerate(series):
        offset = 0.26 * (index - (len(series) - 1) / 2)
        axes.barh(rows + offset, np.array(bias[key])[shown], 0.24, color=colour, label=label)
    axes.set_yticks(rows, [_short(summary["labels"][index], index) for index in shown])
    axes.set(xlim=(0, 1), axisbelow=True)
    axes.invert_yaxis()
    axes.grid(axis="y", visible=False)
    axes.xaxis.set_major_formatter(_percent)
    figure.legend(loc="outside upper right", ncols=3)
    return figure


def _risk(rankings: Record) -> Figure:
    titles = {"prediction": "Errors of the first prompt", "consensus": "Errors of the consensus"}
    found = {titles[kind]: ranking for kind, ranking in rankings.items() if ranking}
    figure = Figure((WIDTH, 2.6))
    panels = figure.subplots(1, len(found), sharex=True, sharey=True, squeeze=False)[0]
    for axes, (title, ranking) in zip(panels, found.items(), strict=True):
        for name in ranking:
            label = RISKS[name]
            value, error = _bars([ranking[name]["auroc"]])
            colour = RED if name == "entropy" else BLUE
            axes.errorbar(
                value, [label], xerr=error, fmt="o", color=colour, markersize=4, capsize=2
            )
        axes.axvline(0.5, color=GREY, linestyle="--", linewidth=1)
        axes.set(title=title, xlabel="AUROC (0.5 is chance)")
    panels[0].invert_yaxis()
    return figure


def _bars(estimates: Sequence[Record]) -> tuple[Any, Any]:
    values, low, high = (
        np.array([estimate[key] for estimate in estimates], float)
        for key in ("value", "low", "high")
    )
    return values, np.abs([values - low, high - values])


def _reference(axes: Axes, level: float, name: str) -> None:
    axes.axhline(level, color=GREY, linestyle="--", linewidth=1, label=name)
    axes.legend(loc="lower right", bbox_to_anchor=(1, 0.97), borderaxespad=0)


def _percent(share: float, _: object) -> str:
    return f"{round(100 * share, 2):zg}%"


def _short(label: str, index: int) -> str:
    """A label that no font here can draw goes by its place in the page's table."""
    label = "".join(c if c.isprintable() else " " for c in label)
    if fonts_for(label) is None:
        return f"label {index + 1}"
    return label if len(label) <= 28 else f"{label[:27]}…"
