"""One learner beside the exact predictor. Bands and bars are 95% intervals over prompts."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Literal

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import ArrayLike
from scipy.stats import betabinom

from iclscope.bayes_test.records import ImpliedPrior, LearnerSummary, LearningRow
from iclscope.bayes_test.tolerance import rounded
from iclscope.bayes_test.verdicts import gives_its_distribution
from iclscope.intervals import Estimate, StoredEstimate, Z
from iclscope.report.style import BLUE, DASHED, GREEN, GREY, WIDTH, key
from iclscope.report.words import Terms

Painter = Callable[[Axes], None]

_LONGEST_NAME = 50
_PER_ROW_HEIGHT = 2.35


def verdicts(summary: LearnerSummary, terms: Terms) -> Figure:
    """Draw the evidence on Bayes' rule above, and that on the prior's fit below."""
    painters: list[Painter] = []
    joint = summary["splits"][0]["joint"]
    if joint["orders"] and (gives_its_distribution(joint) or summary["bayesian"]["gap"]):
        painters.append(partial(_gaps, summary))
    if summary["positions"]:
        painters.append(partial(_positions, summary))
    painters += [partial(_loss, summary["rows"], terms), partial(_calibration, summary)]
    return _panels(summary, painters)


def prior(summary: LearnerSummary, terms: Terms) -> Figure | None:
    """Draw what the learner does with examples of its own. None if that was not measured."""
    painters: list[Painter] = []
    if summary["rows"][-1]["weight"] is not None:
        painters.append(partial(_weight, summary["rows"]))
    if summary["task_uncertainty"]["rows"]:
        painters.append(partial(_task_uncertainty, summary, terms))
    if summary["prior"] and summary["prior"].get("frequencies"):
        painters.append(partial(_histogram, summary["prior"]))
    return _panels(summary, painters) if painters else None


def _band(panel: Axes, x: ArrayLike, values: ArrayLike, intervals: ArrayLike, colour: str) -> None:
    panel.plot(x, values, color=colour, marker="o", markersize=3)
    panel.fill_between(x, *np.transpose(intervals), color=colour, alpha=0.18, linewidth=0)


def estimates(
    panel: Axes, x: ArrayLike, points: Sequence[StoredEstimate], colour: str = BLUE
) -> None:
    """Draw a line through some estimates, in a band of their intervals."""
    table = np.reshape([Estimate.of(point) for point in points], (-1, 3))
    _band(panel, x, table[:, 0], table[:, 1:], colour)


def _examples_axis(panel: Axes, examples: Sequence[int]) -> np.ndarray:
    """Label an axis on which examples double, and return their places on it."""
    places = np.log2(1 + np.array(examples))
    has_room = np.append(np.diff(places) > 0.45, True)
    panel.set_xticks(places[has_room], np.array(examples)[has_room])
    panel.set_xlabel("Examples before the query")
    return places


def _panels(summary: LearnerSummary, painters: Sequence[Painter]) -> Figure:
    rows, columns = (2, 2) if len(painters) == 4 else (1, len(painters))
    figure = Figure(figsize=(WIDTH, 0.35 + _PER_ROW_HEIGHT * rows))
    panels = figure.subplots(rows, columns, squeeze=False).flatten()
    for paint, panel in zip(painters, panels, strict=True):
        paint(panel)
    name = summary["learner"]
    name = name if len(name) <= _LONGEST_NAME else f"…{name[-_LONGEST_NAME:]}"
    keys = [key(name, color=BLUE, marker="o", markersize=3)]
    if summary["rows"][0]["exact_loss"] is not None:
        keys.append(key("the exact predictor", color=GREEN, **DASHED))
    # Labels are given apart, since a legend leaves out one that begins with an underscore.
    labels = [f" {line.get_label()}" for line in keys]
    figure.legend(keys, labels, loc="outside upper center", ncols=len(keys))
    return figure


def _gaps(summary: LearnerSummary, panel: Axes) -> None:
    joint = summary["splits"][0]["joint"]
    bars = [(order["order"], Estimate.of(order["gap"]), BLUE) for order in joint["orders"]]
    for landmark in joint["landmarks"]:
        gap = Estimate(landmark["gap"], landmark["gap"], landmark["gap"])
        bars.append((f"the exact one,\n{landmark['change']}", gap, GREY))
    for place, (_, gap, colour) in enumerate(bars):
        panel.barh(place, gap.value, 0.6, color=colour, alpha=0.75)
        panel.plot([gap.low, gap.high], [place, place], color="#222222", linewidth=1)
        label = f" {rounded(gap.value)}"
        panel.text(gap.high, place, label, verticalalignment="center", fontsize=7.5)
    panel.set_yticks(range(len(bars)), [label for label, *_ in bars], fontsize=7.5)
    panel.invert_yaxis()
    panel.grid(False, axis="y")
    panel.set_xlim(0, 1.25 * max(1e-3, *(gap.high for _, gap, _ in bars)))
    panel.set(title="Does order matter?", xlabel="Gap in log-probability (nats)")


def _positions(summary: LearnerSummary, panel: Axes) -> None:
    points = summary["positions"]
    places = [point["position"] + 1 for point in points]
    estimates(panel, places, [point["weight"] for point in points])
    if points[0]["exact_weight"] is not None:
        exact = np.array([point["exact_weight"] for point in points], float)
        panel.plot(places, exact, color=GREEN, **DASHED)
    low, high = panel.get_ylim()
    panel.set_ylim(min(0, low), max(1.15 * high, 1e-3))
    panel.xaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
    panel.set(title="How much does each position count?", ylabel="Weight of an example")
    panel.set_xlabel("Its position in the prompt")


def _loss(rows: Sequence[LearningRow], terms: Terms, panel: Axes) -> None:
    places = _examples_axis(panel, [row["examples"] for row in rows])
    losses = [row["loss"] for row in rows]
    _band(panel, places, losses, [row["loss_interval"] for row in rows], BLUE)
    panel.plot(places, np.array([row["exact_loss"] for row in rows], float), color=GREEN, **DASHED)
    panel.set(title="Does it learn?", ylabel=terms.loss + terms.unit)


def _calibration(summary: LearnerSummary, panel: Axes) -> None:
    joint = summary["splits"][0]["joint"]
    stated = joint["calibration"]["stated"]
    middle = float(np.mean(stated or [0.5]))
    panel.axline((middle, middle), slope=1, color=GREY, linestyle=":", linewidth=1)
    estimates(panel, stated, joint["calibration"]["observed"])
    panel.set_title("Is it calibrated?")
    if joint["form"] == "probabilities":
        panel.set(xlabel="Confidence in its likeliest answer", ylabel="How often that is right")
    else:
        panel.set(xlabel="Probability of a central interval", ylabel="Share of answers within it")


def _weight(rows: Sequence[LearningRow], panel: Axes) -> None:
    places = _examples_axis(panel, [row["examples"] for row in rows])
    weights = np.array([row["weight"] for row in rows], float)
    _band(panel, places, weights, np.array([row["weight_interval"] for row in rows], float), BLUE)
    exact = np.array([row["exact_weight"] for row in rows], float)
    panel.plot(places, exact, color=GREEN, **DASHED)
    panel.set_ylabel("Weight of one more example")


def _task_uncertainty(summary: LearnerSummary, terms: Terms, panel: Axes) -> None:
    rows = summary["task_uncertainty"]["rows"]

    def column(
        name: Literal["estimate", "standard_error", "exact", "exact_rollouts"],
    ) -> np.ndarray:
        return np.array([row[name] for row in rows], float)

    places = _examples_axis(panel, [row["examples"] for row in rows])
    intervals = column("estimate")[:, None] + Z * column("standard_error")[:, None] * [-1, 1]
    _band(panel, places, column("estimate"), intervals.clip(0), BLUE)
    panel.plot(places, column("exact_rollouts"), color=GREEN, **DASHED)
    if rows[0]["exact"] is not None:
        panel.plot(places, column("exact"), ":", color=GREY, label="exact, no horizon")
        panel.set_ylim(0, 1.25 * panel.get_ylim()[1])
        panel.legend(handlelength=1.2, loc="upper right")
    panel.set_ylabel("Task uncertainty" + terms.unit)


def _histogram(prior: ImpliedPrior, panel: Axes) -> None:
    """The exact predictor's count of the first class is beta-binomial."""
    draws = prior["draws"]
    alpha = prior["alpha"]
    others = len(prior["mean"]) - 1
    edges = np.unique(np.linspace(0, draws + 1, 9).round())
    counts = np.histogram(np.round(np.array(prior["frequencies"])[:, 0] * draws), edges)[0]
    exact = np.diff(betabinom(draws, alpha, alpha * others).cdf(edges - 1))
    shares = edges / (draws + 1)
    widths = np.diff(shares)
    panel.stairs(counts / counts.sum() / widths, shares, color=BLUE, fill=True, alpha=0.5)
    panel.stairs(exact / widths, shares, color=GREEN, baseline=None, **DASHED)
    panel.set(xlabel=f"Share of the first class\nin {draws} draws of its own", ylabel="Density")
