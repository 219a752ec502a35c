"""More data for each task, by batch size and by steps."""

import numpy as np
from matplotlib.figure import Figure

from iclscope.report.style import BLUE, GREY, ORANGE, WIDTH, logarithmic
from iclscope.studies.base import Outcome, StudyClaim, StudySpec
from iclscope.studies.curves import BANDS, curve
from iclscope.studies.effects import Effect, effects_claim
from iclscope.studies.regression.crossing import Threshold
from iclscope.studies.regression.design import MORE_SEEDS, by_budget
from iclscope.studies.regression.panels import MARKS, mark, table, tasks_axis

_CAPTION = (
    "On new tasks: the distance from ridge at three budgets, the factor by which more data changes "
    f"it, and the change in the model's position from ridge (0) to dMMSE (1). {BANDS} {MARKS}"
)
_SIDES = (
    "M* is where the two budgets' curves of Δ(model, ridge) on new tasks cross. Each seed's change "
    "in Δ is averaged over the task counts on either side of the M* that the other seeds give."
)


def run(spec: StudySpec) -> Outcome:
    near = MORE_SEEDS[spec.scale].near
    base, *larger = by_budget(spec, MORE_SEEDS, base=near, batch=near, steps=near)
    tasks, figure = base.tasks, Figure(figsize=(WIDTH, 3.2))
    distance, factor, position = panels = figure.subplots(1, 3)
    curve(distance, tasks, base.final("distance_generalising"), GREY, label=base.budget)
    rows = table(tasks, {"distance": base.final("distance_generalising")}, budget=base.budget)
    claims, found = [], []
    for way, more, colour in zip(("batch size", "steps"), larger, (ORANGE, BLUE), strict=True):
        found.append(threshold := Threshold.between(base, more))
        columns = {
            "distance": more.final("distance_generalising"),
            "factor": np.exp(threshold.pull),
            "position_change": more.final("memorisation") - base.final("memorisation"),
        }
        for panel, values in zip(panels, columns.values(), strict=True):
            curve(panel, tasks, values, colour, label=more.budget if panel is distance else None)
        mark(factor, threshold, colour)
        rows += table(tasks, columns, budget=more.budget, **threshold.record())
        claims.append(_opposite(way, threshold))
    claims.append(
        effects_claim(
            "batch size and steps alike",
            "Batch size and steps give the same threshold.",
            [found[1].over(found[0], "The second over the first", above=0.5, below=2)],
            lead=f"By batch size, {found[0]}. By steps, {found[1]}.",
        )
    )

    logarithmic(distance, "y")
    factor.axhline(1, color=GREY, linewidth=0.8)
    position.axhline(0, color=GREY, linewidth=0.8)
    titles = ("Δ(model, ridge)", "Δ with more data, over base", "Move toward dMMSE")
    for panel, title in zip(panels, titles, strict=True):
        tasks_axis(panel, tasks)
        panel.set_title(title)
    figure.legend(loc="outside upper center", ncols=3)
    return Outcome(claims, figure, _CAPTION, rows, base.departures())


def _opposite(way: str, threshold: Threshold) -> StudyClaim:
    below, above = threshold.sides(threshold.tasks, threshold.pull)
    return effects_claim(
        f"threshold by {way}",
        f"More data, by {way}, pulls the model away from ridge below M*, and toward it above.",
        [Effect.ratio("Δ below M*", below, above=1), Effect.ratio("Δ above M*", above, below=1)],
        method=_SIDES,
        lead=f"By {way}, {threshold}.",
    )
