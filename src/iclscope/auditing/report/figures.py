"""One figure for each of an audit's questions. Bars and bands are 95% intervals."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from iclscope.auditing.assessment import ContenderResult, SelectiveResult
from iclscope.auditing.estimates import from_stored
from iclscope.auditing.questions import BiasResult, CorruptionResult, RankingResult, ShotsResult
from iclscope.auditing.report.words import RISKS
from iclscope.auditing.summary import AuditFigures
from iclscope.intervals import StoredEstimate
from iclscope.report.style import BLUE, GREEN, GREY, ORANGE, RED, WIDTH, fonts_for

NAMES = {"curves", "answered", "examples", "order", "labels", "bias", "risk"}

_MOST_LABELS = 12
_LONGEST_NAME = 28
_TICKS = (10, 30, 100, 300, 1000, 3000, 10_000)


def draw(summary: AuditFigures) -> dict[str, Figure]:
    """Return the figures that this audit has the measurements for."""
    figures = {}
    chosen = summary["chosen"]
    if summary["worth"]:
        figures["curves"] = _curves(
            [summary["best_prompt"], *summary["rivals"]], chosen["majority"]
        )
    if chosen["selective"]:
        figures["answered"] = _answered(chosen["selective"], chosen["tested_on"])
    if len(summary["examples"]) > 1:
        by_shots = {str(result["shots"]): result for result in summary["examples"]}
        figures["examples"] = _response(
            summary, by_shots, "Examples", f"{summary['shots']} examples"
        )
    if summary["corruption"]:
        by_share = {f"{result['wrong']:.0%}": result for result in summary["corruption"]}
        figures["labels"] = _response(summary, by_share, "Wrong labels", "right labels")
    if summary["order"] and summary["order"]["accuracies"]:
        figures["order"] = _order(np.array(summary["order"]["accuracies"]))
    if summary["bias"]:
        figures["bias"] = _bias(summary["bias"], summary["labels"])
    if summary["ranking"]["prediction"]:
        figures["risk"] = _risk(summary["ranking"])
    return figures


def _curves(results: Sequence[ContenderResult], majority: float | None) -> Figure:
    """Accuracy against the number of labels, for the prompt and then for each of its rivals."""
    figure = Figure((WIDTH, 3))
    axes = figure.subplots()
    rival_colours = iter((BLUE, GREEN))
    for result in results:
        colour = {"prompt": RED, "blend": ORANGE}.get(result["kind"]) or next(rival_colours)
        labels = [point["labels"] for point in result["curve"]]
        values, errors = _bars([point["accuracy"] for point in result["curve"]])
        name = _short(result["name"].rpartition("/")[2], "encoder")
        axes.plot(labels, values, "o-", color=colour, markersize=4, label=name)
        if len(labels) == 1:
            axes.errorbar(labels, values, errors, color=colour, capsize=2)
        axes.fill_between(
            labels, values - errors[0], values + errors[1], color=colour, alpha=0.1, linewidth=0
        )
    axes.axhline(majority or 0, color=GREY, linestyle="--", linewidth=1, label="commonest label")
    most = max(result["curve"][-1]["labels"] for result in results)
    axes.set_xscale("symlog", linthresh=1, linscale=0.4)
    shots = [point["labels"] for point in results[0]["curve"]]
    ticks = sorted({0, *shots, *(tick for tick in _TICKS if 1.5 * shots[-1] < tick <= 1.3 * most)})
    axes.set_xticks(ticks, [f"{tick:,}" for tick in ticks])
    axes.set_xticks([], minor=True)
    axes.set(title="Accuracy on the test rows", xlim=(-0.3, 1.3 * most))
    axes.set_xlabel("Labelled rows: examples in the prompt, or rows trained on")
    axes.yaxis.set_major_formatter(_percent)
    figure.legend(loc="outside upper right", ncols=5)
    return figure


def _answered(selective: SelectiveResult, rows: int) -> Figure:
    levels = [level for level in selective["levels"] if level["answered"]]
    shares = [level["answered"] / rows for level in levels]
    errors = [level["errors"] / level["answered"] for level in levels]
    bounds = [level["bound"] for level in levels]
    figure = Figure((WIDTH, 2.6))
    axes = figure.subplots()
    together = f"bounds that all hold at once, with {selective['confidence']:.0%} confidence"
    axes.plot(shares, bounds, "o-", color=RED, markersize=3, label=together)
    axes.plot(shares, errors, "o-", color=BLUE, markersize=3, label="found")
    axes.set(title="Error among answered rows", xlabel="Share answered, safest first")
    axes.set(xlim=(0, 1.02), ylim=(0, None))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(_percent)
    axes.legend(loc="lower right", bbox_to_anchor=(1, 0.97), borderaxespad=0, ncols=2)
    return figure


def _response(
    summary: AuditFigures,
    results: Mapping[str, ShotsResult | CorruptionResult],
    name: str,
    reference: str,
) -> Figure:
    """Accuracy and log-loss at each tick, or with no labels, the answers that change."""
    figure = Figure((WIDTH, 2.3))

    def panel(axes: Axes, title: str, estimates: Sequence[StoredEstimate | None]) -> None:
        values, errors = _bars(list(filter(None, estimates)))
        axes.errorbar(
            list(results), values, errors, color=BLUE, marker="o", markersize=4, capsize=2
        )
        axes.set(title=title, xlabel=name)

    if summary["majority"] is None:
        shares = figure.subplots()
        title = f"Answers that differ from those with {reference}"
        panel(shares, title, [result["changed"] for result in results.values()])
    else:
        shares, losses = figure.subplots(1, 2)
        panel(shares, "Accuracy", [result["accuracy"] for result in results.values()])
        panel(losses, "Log-loss (nats)", [result["loss"] for result in results.values()])
        _reference(shares, summary["majority"], "commonest label")
        _reference(losses, np.log(len(summary["labels"])), "even guess")
    shares.yaxis.set_major_formatter(_percent)
    return figure


def _order(accuracies: np.ndarray) -> Figure:
    figure = Figure((WIDTH, 2.3))
    axes = figure.subplots()
    sets, orders = accuracies.shape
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


def _bias(bias: BiasResult, labels: Sequence[str]) -> Figure:
    shown = np.sort(np.argsort(bias["empty"])[-_MOST_LABELS:])
    series = [
        (bias["empty"], "probability for an empty input", RED),
        (bias["predicted"], "share of the answers", BLUE),
    ]
    if bias["true"]:
        series.append((bias["true"], "share of the true labels", GREY))
    figure = Figure((WIDTH, 0.9 + 0.42 * len(shown)))
    axes = figure.subplots()
    rows = np.arange(len(shown))
    for index, (shares, label, colour) in enumerate(series):
        offset = 0.26 * (index - (len(series) - 1) / 2)
        axes.barh(rows + offset, np.array(shares)[shown], 0.24, color=colour, label=label)
    axes.set_yticks(rows, [_short(labels[index], f"label {index + 1}") for index in shown])
    axes.set(xlim=(0, 1), axisbelow=True)
    axes.invert_yaxis()
    axes.grid(axis="y", visible=False)
    axes.xaxis.set_major_formatter(_percent)
    figure.legend(loc="outside upper right", ncols=3)
    return figure


def _risk(rankings: Mapping[str, dict[str, RankingResult] | None]) -> Figure:
    titles = {"prediction": "Errors of the first prompt", "consensus": "Errors of the consensus"}
    found = {titles[kind]: ranking for kind, ranking in rankings.items() if ranking}
    figure = Figure((WIDTH, 2.6))
    panels = figure.subplots(1, len(found), sharex=True, sharey=True, squeeze=False)[0]
    for axes, (title, ranking) in zip(panels, found.items(), strict=True):
        for name, result in ranking.items():
            value, error = _bars([result["auroc"]])
            colour = RED if name == "entropy" else BLUE
            axes.errorbar(
                value, [RISKS[name]], xerr=error, fmt="o", color=colour, markersize=4, capsize=2
            )
        axes.axvline(0.5, color=GREY, linestyle="--", linewidth=1)
        axes.set(title=title, xlabel="AUROC (0.5 is chance)")
    panels[0].invert_yaxis()
    return figure


def _bars(estimates: Sequence[StoredEstimate]) -> tuple[np.ndarray, np.ndarray]:
    """The values, and the lengths of their bars below and above. A missing end has no bar."""
    values, low, high = np.array(list(map(from_stored, estimates))).T
    lengths = np.abs([values - low, high - values])
    return values, np.where(np.isfinite(lengths), lengths, np.nan)


def _reference(axes: Axes, level: float, name: str) -> None:
    axes.axhline(level, color=GREY, linestyle="--", linewidth=1, label=name)
    axes.legend(loc="lower right", bbox_to_anchor=(1, 0.97), borderaxespad=0)


def _percent(share: float, _: object) -> str:
    return f"{round(100 * share, 2):zg}%"


def _short(name: str, otherwise: str) -> str:
    """A name that fits on a figure, or `otherwise` if no font here can draw it."""
    name = "".join(character if character.isprintable() else " " for character in name)
    if fonts_for(name) is None:
        return otherwise
    return name if len(name) <= _LONGEST_NAME else f"{name[: _LONGEST_NAME - 1]}…"
