"""What moves the threshold: the dimension, weight decay and the model's capacity."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
from matplotlib.figure import Figure

from iclscope.report.style import GREY, PALETTE, WIDTH, logarithmic
from iclscope.studies.base import Outcome, StudySpec
from iclscope.studies.curves import BANDS, curve
from iclscope.studies.effects import effects_claim
from iclscope.studies.regression.crossing import Threshold
from iclscope.studies.regression.design import DESIGNS, SMALLER, Design, measure
from iclscope.studies.regression.panels import MARKS, mark, table, tasks_axis
from iclscope.training.recipes import parse_overrides

# By scale, in the order in which the paper has M* rising.
Variants = Mapping[str, Mapping[str, Sequence[str]]]

_CAPTION = (
    "Left: the distance from ridge on new tasks, at the base budget (dotted) and with more "
    f"data. Right: the second over the first, which is 1 at M*. {BANDS} {MARKS}"
)


def _dimensions(dims: Sequence[int], examples_each: int) -> dict[str, Sequence[str]]:
    """σ² = D/32 keeps the ratio of signal to noise."""
    keys = "task.dim={} task.examples={} task.noise_variance={}"
    return {f"D = {d}": keys.format(d, examples_each * d, d / 32).split() for d in dims}


DIMENSION: Variants = {"laptop": _dimensions((2, 4, 8), 1), "paper": _dimensions((8, 16, 32), 2)}
DECAY: Variants = {
    scale: {f"weight decay {value}": (f"{key}={value}",) for value in (most, 0)}
    for scale, key, most in (
        ("laptop", "muon.weight_decay", 0.3),
        ("paper", "adamw.weight_decay", 0.1),
    )
}
CAPACITY: Variants = {
    "laptop": {f"width {width}": (f"model.width={width}",) for width in (16, 32)},
    "paper": {f"4 layers of {w}": ("model.layers=4", f"model.width={w}") for w in (64, 128)},
}
# The paper's task. The runs with no decay are those of the threshold study.
_UP_TO_THRESHOLD = DESIGNS | {"laptop": replace(DESIGNS["laptop"], near=(8, 16, 32, 64))}


def dimension(spec: StudySpec) -> Outcome:
    found = _compare(spec, DIMENSION, "dimension", "The threshold rises with the dimension.")
    smaller = ["K = D ≤ 8"] if spec.scale == "laptop" else []
    return replace(found, departures=[*smaller, *found.departures])


def decay(spec: StudySpec) -> Outcome:
    paper = "Weight decay lowers the threshold."
    return _compare(spec, DECAY, "weight decay", paper, _UP_TO_THRESHOLD, "steps")


def capacity(spec: StudySpec) -> Outcome:
    return _compare(spec, CAPACITY, "capacity", "For a small model, capacity raises the threshold.")


def _compare(
    spec: StudySpec,
    by_scale: Variants,
    name: str,
    paper: str,
    designs: Mapping[str, Design] = SMALLER,
    way: str = "batch",
) -> Outcome:
    """`way` names the budget that has more data than the base."""
    design, variants = designs[spec.scale], by_scale[spec.scale]
    cells = {
        (label, budget): ((*design.budgets[budget], *settings), design.near)
        for label, settings in variants.items()
        for budget in ("base", way)
    }
    series, tasks = measure(spec, cells, designs), design.near
    figure, rows, found = Figure(figsize=(WIDTH, 3.2)), [], {}
    distance, factor = panels = figure.subplots(1, 2)
    for label, colour in zip(variants, PALETTE, strict=False):
        less, more = series[label, "base"], series[label, way]
        threshold = found[label] = Threshold.between(less, more)
        before, after = (own.final("distance_generalising") for own in (less, more))
        curve(distance, tasks, before, colour, band=False, linestyle=":", linewidth=1.1)
        curve(distance, tasks, after, colour, label=label)
        curve(factor, tasks, np.exp(threshold.pull), colour)
        mark(factor, threshold, colour)
        columns = {"distance_base": before, "distance": after}
        rows += table(tasks, columns, variant=label, **threshold.record())
    logarithmic(distance, "y")
    distance.set_ylabel("Δ(model, ridge)")
    factor.set_ylabel(f"Δ at {more.budget}\nover Δ at {less.budget}")
    factor.axhline(1, color=GREY, linewidth=0.8)
    for panel in panels:
        tasks_axis(panel, tasks)
    figure.legend(loc="outside upper center", ncols=len(variants))

    first, *_, last = variants
    each = " ".join(f"With {label}, {threshold}." for label, threshold in found.items())
    ratio = found[last].over(found[first], f"M* with {last} over M* with {first}", above=1)
    method = f"M* is found between {less.budget} and {more.budget}."
    claim = effects_claim(name, paper, [ratio], method=method, lead=each)
    return Outcome(
        [claim], figure, _CAPTION, rows, less.departures(*parse_overrides(variants[last]))
    )
