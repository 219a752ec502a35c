"""Whether epistemic uncertainty marks the threshold, with no labels. The paper does not ask."""

import numpy as np
from matplotlib.figure import Figure

from iclscope.report.style import BLUE, GREY, RED, WIDTH
from iclscope.studies.base import Outcome, StudyClaim, StudySpec
from iclscope.studies.curves import BANDS, curve
from iclscope.studies.effects import Effect, effects_claim, rank_correlations
from iclscope.studies.regression.crossing import Threshold
from iclscope.studies.regression.design import DESIGNS, measure
from iclscope.studies.regression.panels import MARKS, mark, table, tasks_axis
from iclscope.training.recipes import parse_overrides

_CAPTION = (
    "Left: EU on new tasks over EU on seen tasks, which needs no query label. Right: the model's "
    f"position from ridge (0) to dMMSE (1), which needs the estimators. {BANDS} {MARKS}"
)
_POSTERIORS = {"Laplace": (), "IVON": ("posterior=ivon",)}


def run(spec: StudySpec) -> Outcome:
    design, asked = DESIGNS[spec.scale], parse_overrides(spec.overrides)
    posteriors = _POSTERIORS
    if asked.keys() & {"posterior", "train.optimizer"}:
        posteriors = {str(asked.get("posterior", "Laplace")): ()}
    variants = {
        (name, budget): ((*design.budgets[budget], *own), design.near)
        for name, own in posteriors.items()
        for budget in ("base", "steps")
    }
    series, tasks = measure(spec, variants), design.near
    figure, claims, rows = Figure(figsize=(WIDTH, 3.2)), [], []
    ratio, place = panels = figure.subplots(1, 2)
    for name, colour in zip(posteriors, (RED, BLUE), strict=False):
        long = series[name, "steps"]
        threshold = Threshold.between(series[name, "base"], long)
        columns = {p: long.final(p) / long.final(p, "train") for p in ("epistemic", "aleatoric")}
        columns["position"] = long.final("memorisation")
        curve(ratio, tasks, columns["epistemic"], colour, label=name)
        curve(place, tasks, columns["position"], colour)
        for panel in panels:
            mark(panel, threshold, colour)
            tasks_axis(panel, tasks)
        rows += table(tasks, columns, posterior=name)
        claims += _claims(name, threshold, np.log(columns["epistemic"]), columns["position"])
    ratio.axhline(1, color=GREY, linewidth=0.8)
    ratio.set_ylabel("EU on new tasks over seen tasks")
    ratio.legend()
    place.set(ylabel="Position on new tasks", ylim=(0, 1))
    first = next(iter(series.values()))
    return Outcome(claims, figure, _CAPTION, rows, [*first.departures(), long.budget])


def _claims(
    name: str, threshold: Threshold, gap: np.ndarray, position: np.ndarray
) -> list[StudyClaim]:
    halved = Threshold(threshold.tasks, gap - gap.max(1, keepdims=True) / 2)
    which = " (IVON)" * (name == "IVON")
    return [
        effects_claim(
            f"EU tracks memorisation{which}",
            f"{name}: the gap in EU between new and seen tasks narrows as the model leaves dMMSE.",
            [Effect("Its rank correlation with the position", rank_correlations(gap, position), 0)],
            method="The gap is EU on new tasks over EU on seen ones. Ranks are over task counts.",
        ),
        effects_claim(
            f"EU marks the threshold{which}",
            f"{name}: the gap in EU closes at the threshold.",
            [halved.over(threshold, "The second over the first", above=0.5, below=2)],
            method="The gap has closed where its logarithm falls through half of its greatest.",
            lead=f"By steps, {threshold}. By EU, {halved}.",
        ),
    ]
