"""Whether epistemic uncertainty marks the threshold, with no labels. The paper does not ask."""

import numpy as np
from matplotlib.figure import Figure

from iclscope.report.style import BLUE, GREY, ORANGE, WIDTH
from iclscope.studies.base import Claim, Outcome, Request
from iclscope.studies.curves import BANDS, curve
from iclscope.studies.effects import Effect, effects_claim, rank_correlations
from iclscope.studies.regression.crossing import Threshold, alike, pulls, ratio_in_words
from iclscope.studies.regression.design import by_budget
from iclscope.studies.regression.panels import MARKS, mark, table, tasks_axis

_CAPTION = (
    "Left: the model's uncertainty on new tasks over that on seen tasks, which needs no query "
    "label. Right: its position from ridge (0) to dMMSE (1), which needs the estimators. "
    f"{BANDS} {MARKS}"
)


def run(request: Request) -> Outcome:
    base, long = by_budget(request, "base", "steps")
    tasks, threshold = long.tasks, Threshold(long.tasks, pulls(base, long))
    epistemic, aleatoric = (
        long.final(part) / long.final(part, "train") for part in ("epistemic", "aleatoric")
    )
    position, gap = long.final("memorisation"), np.log(epistemic)
    halved = Threshold(tasks, gap - gap.max(1, keepdims=True) / 2)
    claims = [
        effects_claim(
            "EU tracks memorisation",
            "The gap in EU between new and seen tasks narrows as the model leaves dMMSE.",
            [Effect("Its rank correlation with the position", rank_correlations(gap, position), 0)],
            method="The gap is EU on new tasks over EU on seen ones. Ranks are over task counts.",
        ),
        Claim(
            "EU marks the threshold",
            "The gap in EU closes at the threshold.",
            "The gap has closed where its logarithm falls through half of its greatest. It holds "
            "if the 95% bootstrap interval of that M over M* lies between 0.5 and 2, and does not "
            "hold if it lies outside.",
            alike(threshold, halved),
            f"By steps, {threshold}. By EU, {halved}. {ratio_in_words(threshold, halved)}",
        ),
    ]

    figure = Figure(figsize=(WIDTH, 3.2))
    ratio, place = panels = figure.subplots(1, 2)
    curve(ratio, tasks, epistemic, BLUE, label="epistemic")
    curve(ratio, tasks, aleatoric, ORANGE, label="aleatoric")
    ratio.axhline(1, color=GREY, linewidth=0.8)
    ratio.set_ylabel("New tasks over seen tasks")
    ratio.legend()
    curve(place, tasks, position, BLUE)
    place.set(ylabel="Position on new tasks", ylim=(0, 1))
    for panel in panels:
        mark(panel, threshold)
        tasks_axis(panel, tasks)
    rows = table(tasks, {"epistemic": epistemic, "aleatoric": aleatoric, "position": position})
    return Outcome(claims, figure, _CAPTION, rows, [*long.departures(), long.budget])
