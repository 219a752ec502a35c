"""Tasks with Laplace entries, for which ridge is no longer the generalising estimator."""

import numpy as np
from matplotlib.figure import Figure

from iclscope.report.style import DASHED, GREY, PINK, WIDTH, logarithmic
from iclscope.studies.base import Outcome, StudySpec
from iclscope.studies.curves import BANDS, curve
from iclscope.studies.effects import Effect, effects_claim
from iclscope.studies.regression.design import SMALLER, measure
from iclscope.studies.regression.panels import DMMSE, RIDGE, table, tasks_axis

_CAPTION = (
    "Distances on new tasks with Laplace entries. The Laplace-prior estimator is sampled, which "
    f"adds a little to each distance from it. {BANDS}"
)
_TASKS = {"laptop": (2, 8, 32, 256, 4096), "paper": [2**power for power in range(0, 21, 2)]}


def run(spec: StudySpec) -> Outcome:
    budget = SMALLER[spec.scale].budgets["batch" if spec.scale == "laptop" else "base"]
    tasks = _TASKS[spec.scale]
    (series,) = measure(spec, {"": ((*budget, "task.prior=laplace"), tasks)}, SMALLER).values()
    dmmse, laplace, ridge = (
        series.final(f"distance_{name}") for name in ("memorising", "generalising", "ridge")
    )
    few, many = f"at M = {tasks[0]:,}", f"at M = {tasks[-1]:,}"
    over, lean = "Δ(model, Laplace prior) over Δ(model, ", np.log(laplace / dmmse)
    claims = [
        effects_claim(
            "moves to the Laplace prior",
            "With Laplace tasks, the model moves from dMMSE to the Laplace-prior predictor.",
            [
                Effect.ratio(f"{over}dMMSE) {few}", lean[:, 0], above=1),
                Effect.ratio(f"The same {many}", lean[:, -1], below=1),
            ],
        ),
        effects_claim(
            "not ridge",
            "What it moves to is that predictor, and not ridge.",
            [Effect.ratio(f"{over}ridge) {many}", np.log(laplace / ridge)[:, -1], below=1)],
        ),
    ]

    figure = Figure(figsize=(WIDTH, 3.2))
    distance, factor = panels = figure.subplots(1, 2)
    lines = {"dMMSE": (dmmse, DMMSE), "Laplace prior": (laplace, PINK), "ridge": (ridge, RIDGE)}
    for name, (values, colour) in lines.items():
        curve(distance, tasks, values, colour, label=f"model from {name}")
    apart = series.exact("generalising", "distance_ridge")
    curve(distance, tasks, apart, GREY, band=False, label="Laplace prior from ridge", **DASHED)
    curve(factor, tasks, laplace / ridge, PINK)
    factor.axhline(1, color=GREY, linewidth=0.8)
    factor.set_ylabel("Δ from the Laplace prior\nover Δ from ridge")
    distance.set_ylabel("Distance Δ")
    logarithmic(distance, "y")
    for panel in panels:
        tasks_axis(panel, tasks)
    figure.legend(loc="outside upper center", ncols=2)
    rows = table(tasks, {name: values for name, (values, _) in lines.items()} | {"apart": apart})
    return Outcome(claims, figure, _CAPTION, rows, [*series.departures(), series.budget])
