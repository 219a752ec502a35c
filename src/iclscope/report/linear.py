"""The Bayesian linear model's four panels, and its curves beside a trained model's."""

from pathlib import Path
from typing import Any, Literal

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from iclscope.errors import UserError
from iclscope.report.figures import step_axis
from iclscope.report.style import (
    BLUE,
    DASHED,
    GREY,
    RED,
    WIDTH,
    footnote,
    key,
    logarithmic,
    save_figure,
    styled,
)
from iclscope.runs.folder import Results
from iclscope.theory import linear
from iclscope.theory.delay import Delay, gaussian_design, peak_delay, transitions

_RATIOS = np.linspace(0.05, 0.95, 37)
_SAMPLED = _RATIOS[2::4]
_COLUMNS = 200  # Of the finite designs that are drawn along the ratios.
_SIDES = {"training": GREY, "population": BLUE}
_LEARNED: dict[Literal["training_95", "population_95"], str] = {
    "training_95": GREY,
    "population_95": BLUE,
}
_DOTS: dict[str, Any] = {"linestyle": "none", "marker": "o", "markersize": 3}


def write_figures(delay: Delay, seed: int, run: Results | None, folder: Path) -> list[Path]:
    """Save each figure as a PDF and a PNG, and return the paths of the PDFs."""
    if run and not run.has("accuracy"):
        raise UserError(f"{run.name} has no accuracy to draw. Pass a run of grok as --beside.")
    with styled():
        drawn = {"linear": four_panels(delay, seed)}
        if run:
            drawn["linear-beside"] = beside(delay, run)
        for name, figure in drawn.items():
            save_figure(figure, folder, name, shared=True)
    return [folder / f"{name}.pdf" for name in drawn]


def four_panels(delay: Delay, seed: int) -> Figure:
    """Accuracy and EU through time, and the times of the transitions at each ratio d/n."""
    figure = Figure(figsize=(WIDTH, 5.2))
    precisions = delay.limit.precisions
    accuracy, uncertainty, times, gaps = figure.subplots(2, 2).flatten()
    _curves(accuracy, uncertainty, delay)
    accuracy.set(title=f"Accuracy at λ = {delay.ratio:.3g}", xlabel="Time")
    uncertainty.set_title("Epistemic uncertainty")

    limits = [linear.marchenko_pastur(ratio, precisions) for ratio in _RATIOS]
    samples = [linear.even_modes(gaussian_design(r, _COLUMNS, seed), precisions) for r in _SAMPLED]
    for ratios, spectra, style in ((_RATIOS, limits, {}), (_SAMPLED, samples, _DOTS)):
        found = [transitions(modes, delay.tolerance) for modes in spectra]
        for event, colour in _LEARNED.items():
            times.plot(ratios, np.array([t[event] for t in found], float), color=colour, **style)
        gaps.plot(ratios, np.array(list(map(peak_delay, found)), float), color="#333333", **style)
    gaps.plot(_RATIOS, [linear.delay_formula(r, precisions) for r in _RATIOS], color=RED, **DASHED)
    times.set(title="Time to an accuracy of 0.95", ylabel="Time")
    gaps.set(title="Delay between the EU peaks", ylabel="Time")
    for panel in (times, gaps):
        panel.set(xlabel="λ = d/n", xlim=(0, 1))
        logarithmic(panel, "y")
    keys = [key(side, color=colour) for side, colour in _SIDES.items()]
    keys += [key("quadrature"), key("finite design", **_DOTS), key("formula", color=RED, **DASHED)]
    figure.legend(handles=keys, loc="outside upper center", ncols=len(keys))
    rows, columns = delay.shape
    footnote(
        figure,
        f"ε = {delay.tolerance:g}, n/σ² = {precisions.data:g}, 1/τ² = {precisions.prior:g}. The "
        f"finite design is {rows:,} × {columns:,} above, and Gaussian with d = {_COLUMNS} below.",
    )
    return figure


def beside(delay: Delay, run: Results) -> Figure:
    """A trained model's curves beside the linear model's.

    Only the shapes compare: the two have different clocks, and different meanings of EU.
    """
    figure = Figure(figsize=(WIDTH, 4.6))
    (ours, theirs), (our_eu, their_eu) = figure.subplots(2, 2, sharex="col")
    for split, colour in zip((run.seen, run.held_out), _SIDES.values(), strict=True):
        ours.plot(run.steps, run.series(split, "accuracy"), color=colour)
        our_eu.plot(run.steps, run.series(split, "epistemic"), color=colour)
    _curves(theirs, their_eu, delay)
    step_axis(our_eu, run)
    ours.set(title="Trained model", ylabel="Accuracy", ylim=theirs.get_ylim())
    our_eu.set(xlabel="Training step", ylabel="EU (nats)", ylim=(0, None))
    theirs.set_title(f"Linear model, λ = {delay.ratio:.3g} and ε = {delay.tolerance:g}")
    labels = "training", f"{run.held_out}, or the population"
    keys = [key(label, color=colour) for label, colour in zip(labels, _SIDES.values(), strict=True)]
    figure.legend(
        handles=[*keys, key("finite design", **_DOTS)], loc="outside upper center", ncols=3
    )
    return figure


def _curves(accuracy: Axes, uncertainty: Axes, delay: Delay) -> None:
    """The quadrature as lines and the finite design as dots, until all of them have settled."""
    events: list[float] = []
    for modes in (delay.limit, delay.sample):
        found = transitions(modes, delay.tolerance).values()
        events += [time for time in found if isinstance(time, float)]
    times = np.geomspace(min(events) / 30, 2 * max(events), 240)
    for modes, at, style in ((delay.limit, times, {}), (delay.sample, times[::6], _DOTS)):
        for side, colour in _SIDES.items():
            right = getattr(modes, side).accuracy(at, delay.tolerance)
            accuracy.plot(at, right, color=colour, **style)
            uncertainty.plot(at, linear.epistemic(right), color=colour, **style)
    accuracy.set(ylabel="Accuracy", ylim=(-0.03, 1.04))
    uncertainty.set(xlabel="Time", ylabel="EU (nats)")
    for panel in (accuracy, uncertainty):
        logarithmic(panel, "x")
