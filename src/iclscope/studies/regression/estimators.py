"""The model beside dMMSE and ridge, as the number of tasks grows."""

import numpy as np
from matplotlib.figure import Figure

from iclscope.report.style import DASHED, GREY, WIDTH, logarithmic
from iclscope.studies.base import Outcome, StudyClaim, StudySpec
from iclscope.studies.curves import BANDS, curve
from iclscope.studies.effects import Effect, effects_claim
from iclscope.studies.regression.design import DESIGNS, Series, by_budget
from iclscope.studies.regression.panels import DMMSE, MODEL, RIDGE, table, tasks_axis

_CAPTION = f"Losses are against noisy targets, and all values are divided by D. {BANDS}"
_MATCH = 0.1
_GAP = ("generalising", "distance_memorising")


def run(spec: StudySpec) -> Outcome:
    budget = "steps" if spec.scale == "laptop" else "base"
    (series,) = by_budget(spec, DESIGNS, **{budget: DESIGNS[spec.scale].tasks})
    tasks, figure, rows = series.tasks, Figure(figsize=(WIDTH, 5)), []
    panels = figure.subplots(2, 2, sharex=True)
    for (loss, distance), split, words in zip(
        panels, ("train", "ood_val"), ("Seen tasks", "New tasks"), strict=True
    ):
        lines = {
            "model": (loss, series.final("loss", split), MODEL),
            "dMMSE": (loss, series.exact("memorising", "loss", split), DMMSE),
            "ridge": (loss, series.exact("generalising", "loss", split), RIDGE),
            "model from dMMSE": (distance, series.final("distance_memorising", split), DMMSE),
            "model from ridge": (distance, series.final("distance_generalising", split), RIDGE),
            "dMMSE from ridge": (distance, series.exact(*_GAP, split), GREY),
        }
        for name, (panel, values, colour) in lines.items():
            style = {} if "model" in name else {"band": False, **DASHED}
            curve(panel, tasks, values, colour, label=name, **style)
        rows += table(tasks, {name: line[1] for name, line in lines.items()}, split=split)
        loss.set(title=words, ylabel="Loss")
        distance.set(title=words, ylabel="Distance Δ")
        logarithmic(distance, "y")
    for top, bottom in panels.T:
        top.legend()
        tasks_axis(bottom, tasks)
    notes = [*series.departures(), series.budget]
    return Outcome(_claims(series), figure, _CAPTION, rows, notes)


def _claims(series: Series) -> list[StudyClaim]:
    tasks, third = series.tasks, max(1, len(series.tasks) // 3)
    few, many = f"M ≤ {tasks[third - 1]:,}", f"M ≥ {tasks[-third]:,}"
    seen = series.final("distance_memorising", "train")
    matching = np.log(seen / series.exact(*_GAP, "train"))[:, :third]
    leaving = np.log(seen / series.final("distance_generalising", "train"))[:, -third:]
    nearing = np.log(series.final("distance_generalising") / series.exact(*_GAP))[:, -third:]
    method = "Each seed's ratio is a geometric mean over a third of the task counts."
    return [
        effects_claim(name, paper, [effect], method)
        for name, paper, effect in (
            (
                "matches dMMSE",
                "With few tasks the model matches dMMSE.",
                Effect.ratio(
                    f"Δ(model, dMMSE) over Δ(ridge, dMMSE) on seen tasks, at {few}",
                    matching.mean(1),
                    below=_MATCH,
                ),
            ),
            (
                "leaves dMMSE",
                "With many tasks it leaves dMMSE, even on the tasks that it saw.",
                Effect.ratio(
                    f"Δ(model, dMMSE) over Δ(model, ridge) on seen tasks, at {many}",
                    leaving.mean(1),
                    above=1,
                ),
            ),
            (
                "nears ridge",
                "On new tasks it nears ridge faster than dMMSE does.",
                Effect.ratio(
                    f"Δ(model, ridge) over Δ(dMMSE, ridge) on new tasks, at {many}",
                    nearing.mean(1),
                    below=1,
                ),
            ),
        )
    ]
