"""What `iclscope bayes` found: in words, as a figure, and as a page."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from iclscope.files.atomic import write_atomically
from iclscope.report.figures import column
from iclscope.report.style import BLUE, DASHED, GREEN, GREY, WIDTH, render, save_figure, styled
from iclscope.report.words import TERMS, Terms
from iclscope.runs.formats import write_record

Record = Mapping[str, Any]

_FAULTS = {
    "exchangeable": "the order of its examples matters",
    "martingale": "it expects its own answers to change its mind",
    "contracts": "new examples do not count for less as they add up",
}
_NEAR = 0.1  # Of the exact predictor's fall in loss: a remainder above this is no fit.
_LOW_MASS = 0.5


def finding(summary: Record) -> dict[str, Any]:
    """`finding` is the headline and what it is nearest. `notes` must be read before quoting it."""
    verdicts = {claim["name"]: claim["verdict"] for claim in summary["claims"]}
    faults = [words for name, words in _FAULTS.items() if verdicts.get(name) == "does not hold"]
    unsettled = [name for name, verdict in verdicts.items() if verdict == "inconclusive"]
    learns, notes = verdicts.get("learns"), []
    if learns == "does not hold":
        headline = "This learner does not learn from its examples, so it is not Bayesian"
    elif faults:
        start = "learns in context, but is" if learns == "holds" else "is"
        headline = f"This learner {start} not Bayesian: {'; '.join(faults)}"
    elif learns != "holds":
        headline = "It is not clear that this learner learns from its examples"
    elif len(verdicts) == 1:
        headline = "This learner learns in context. This task supports no other test"
    elif unsettled:
        headline = f"This learner learns in context, and may be Bayesian: {unsettled[0]} is open"
    else:
        headline = f"This learner is Bayesian by all {len(verdicts)} tests that apply"
    if learns != "holds" and "holds" in map(verdicts.get, ("exchangeable", "martingale")):
        notes.append(
            "A constant is exchangeable and a martingale, so those claims mean nothing unless "
            "learns holds."
        )
    if unsettled:
        notes.append(f"More --prompts may settle {' and '.join(unsettled)}.")
    if summary["task_uncertainty"]["rows"] and verdicts.get("martingale") != "holds":
        notes.append(
            "The uncertainty about the task assumes a martingale, which this learner "
            + (
                "is not."
                if verdicts.get("martingale") == "does not hold"
                else "is not shown to be."
            )
        )
    if (names := summary["names"]) and names["mass"] < _LOW_MASS:
        notes.append(
            f"The names get only {names['mass']:.0%} of the probability, so the model would rather "
            "write something else. Try another --template, --separator or --names."
        )
    if names and names["bounded"]:
        notes.append(
            f"In {names['bounded']:.0%} of the replies the server did not list every name, and an "
            "upper bound stood in for the missing ones."
        )
    nearest = " ".join(filter(None, [_place(summary), _prior(summary)]))
    return {
        "headline": headline,
        "finding": f"{headline}. {nearest}".strip(),
        "notes": [*notes, *summary["notes"]],
    }


def write_diagnosis(summary: Record, folder: Path) -> dict[str, str]:
    """Returns where the folder and the page are."""
    write_record(folder / "summary.json", summary)
    with styled():
        images = {"bayes": save_figure(figure(summary), folder / "figures", "bayes")}
    page = render("bayes.html.jinja", images=images, terms=_terms(summary), **summary)
    write_atomically(folder / "report.html", page)
    return {"dir": str(folder), "report": str(folder / "report.html")}


def figure(summary: Record) -> Figure:
    """The learner beside the exact predictor, against the number of examples."""
    rows, rolled, terms = summary["rows"], summary["task_uncertainty"]["rows"], _terms(summary)
    curves = [
        (rows, "loss", "exact_loss", terms.loss + terms.unit),
        (rows, "weight", "exact_weight", "Weight of one more example"),
        (rolled, "estimate", "exact_rollouts", "Task uncertainty" + terms.unit),
    ]
    curves = [curve for curve in curves if curve[0] and curve[0][0][curve[1]] is not None]
    drawn = bool(summary["prior"] and summary["prior"]["frequencies"])
    count = len(curves) + drawn
    whole = Figure(figsize=(WIDTH, 4.8 if count == 4 else 2.7))
    panels = whole.subplots(*(2, 2) if count == 4 else (1, count), squeeze=False).flatten()
    for panel, (own, ours, theirs, label) in zip(panels, curves, strict=False):
        places = np.log2(1 + column(own, "examples"))
        panel.plot(places, column(own, ours), color=BLUE, marker="o", markersize=3, label="learner")
        if own[0][theirs] is not None:
            panel.plot(places, column(own, theirs), color=GREEN, label="exact predictor", **DASHED)
        if own[0].get("exact") is not None:
            panel.plot(
                places, column(own, "exact"), ":", color=GREY, label="exact, with no horizon"
            )
        panel.set_xticks(places, [row["examples"] for row in own])
        panel.set(xlabel="Examples before the query", ylabel=label)
    if drawn:
        _histogram(panels[-1], summary["prior"])
    keys = {line.get_label(): line for panel in panels[: len(curves)] for line in panel.lines}
    whole.legend(keys.values(), map(str, keys), loc="outside upper center", ncols=3)
    return whole


def _terms(summary: Record) -> Terms:
    """A run's Δ is divided by its task's unit, and these gaps are not."""
    terms = TERMS[summary["likelihood"]]
    symbol = terms.symbol.replace("Δ", "mean squared gap")
    return replace(terms, titles=summary["titles"], symbol=symbol)


def _histogram(panel: Axes, prior: Record) -> None:
    """The exact predictor's count of the first class is beta-binomial."""
    from scipy.stats import betabinom

    draws, alpha, others = prior["draws"], prior["alpha"], len(prior["mean"]) - 1
    edges = np.unique(np.linspace(0, draws + 1, 9).round())
    counts = np.histogram(np.round(np.array(prior["frequencies"])[:, 0] * draws), edges)[0]
    exact = np.diff(betabinom(draws, alpha, alpha * others).cdf(edges - 1))
    widths = np.diff(edges := edges / (draws + 1))
    panel.stairs(counts / counts.sum() / widths, edges, color=BLUE, fill=True, alpha=0.5)
    panel.stairs(exact / widths, edges, color=GREEN, baseline=None, **DASHED)
    panel.set(xlabel=f"Share of the first class in {draws} draws of its own", ylabel="Density")


def _place(summary: Record) -> str | None:
    if not (place := summary["place"]):
        return None
    terms, rows = _terms(summary), summary["rows"]
    left = f"a {terms.symbol} of {place['remainder']:.2g}"
    if place["remainder"] > _NEAR * abs(rows[0]["exact_loss"] - rows[-1]["exact_loss"]):
        return f"It is none of the task's exact predictors: the nearest mix of them leaves {left}."
    shares = sorted(place["weights"].items(), key=lambda pair: -pair[1])
    if shares[0][1] > 0.95:
        return f"It is nearest {terms.title(shares[0][0])}, at {left}."
    mix = " and ".join(f"{w:.0%} {terms.title(name)}" for name, w in shares if w >= 0.05)
    return f"It is nearest a mix of {mix}, at {left}."


def _prior(summary: Record) -> str | None:
    if not (prior := summary["prior"]):
        return None
    mean = ", ".join(f"{share:.2f}" for share in prior["mean"])
    return (
        f"The nearest Dirichlet prior has the mean ({mean}) and the strength of "
        f"{prior['strength']:.3g} draws, and leaves a KL of {prior['remainder']:.2g}."
    )
