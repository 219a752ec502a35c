"""When in training the model is nearest to ridge."""

import matplotlib
import numpy as np
from matplotlib.colors import to_hex
from matplotlib.figure import Figure

from iclscope.report.style import BLUE, DASHED, GREY, WIDTH, logarithmic
from iclscope.studies.base import Outcome, StudySpec
from iclscope.studies.curves import curve
from iclscope.studies.effects import Effect, effects_claim
from iclscope.studies.regression.crossing import longer_runs
from iclscope.studies.regression.design import MORE_SEEDS
from iclscope.studies.regression.panels import MARKS, mark, table, tasks_axis

_CAPTION = (
    "Left: the distance from ridge on new tasks through the longer runs, as means over seeds. "
    f"Right: the step t* at which each seed's is least. Nothing is smoothed. {MARKS}"
)
_REBOUND = 1.05  # The least of many noisy readings is a little below the last, with no real dip.
_EXPONENT, _MARGIN = 0.47, 0.15


def run(spec: StudySpec) -> Outcome:
    long, threshold = longer_runs(spec, designs=MORE_SEEDS)
    tasks = long.tasks
    steps = np.array(long.runs[0][0].series("ood_val", "step")[1:])
    paths = np.array(
        [[r.series("ood_val", "distance_generalising")[1:] for r in own] for own in long.runs]
    )
    best, rebound = steps[paths.argmin(-1)], np.log(paths[..., -1] / paths.min(-1))
    below, above = threshold.sides(tasks, rebound)
    fitted = np.log2(tasks) < threshold.place
    exponents = [exponent(np.compress(fitted, tasks), own[fitted]) for own in best]
    claims = [
        effects_claim(
            "dip below the threshold",
            "Below M*, the distance from ridge is least part-way through training.",
            [Effect.ratio("The last Δ over the least, below M*", below, above=_REBOUND)],
            lead=f"By steps, {threshold}.",
        ),
        effects_claim(
            "exponent",
            f"That step grows as t* ∝ M^{_EXPONENT}.",
            [Effect("The exponent", exponents, _EXPONENT - _MARGIN, _EXPONENT + _MARGIN)],
            method="Each seed's exponent is a least-squares fit of log t* on log M, below M*.",
        ),
        effects_claim(
            "no dip above the threshold",
            "Above M*, the distance falls to the end of training.",
            [Effect.ratio("The last Δ over the least, above M*", above, below=_REBOUND)],
        ),
    ]

    figure = Figure(figsize=(WIDTH, 3.4))
    course, when = figure.subplots(1, 2, width_ratios=[3, 2])
    shades = matplotlib.colormaps["viridis"](np.linspace(0, 0.9, len(tasks)))
    for i, count in enumerate(tasks):
        curve(course, steps.tolist(), paths[:, i], to_hex(shades[i]), False, label=f"{count:,}")
    course.set(xlabel="Training step", ylabel="Δ(model, ridge)")
    figure.legend(loc="outside left upper", title="M")
    for own in best:
        when.plot(tasks, own, "o", color=BLUE, markersize=3, alpha=0.5)
    if fitted.sum() > 1:
        x = np.compress(fitted, tasks)
        level = np.exp(np.mean(np.log(best[:, fitted] / x**_EXPONENT)))
        when.plot(x, level * x**_EXPONENT, color=GREY, label="the paper's slope", **DASHED)
        when.legend(loc="lower right")
    when.set_ylabel("t*")
    mark(when, threshold)
    tasks_axis(when, tasks)
    for panel, axis in ((course, "x"), (course, "y"), (when, "y")):
        logarithmic(panel, axis)  # type: ignore[arg-type]
    rows = table(tasks, {"best_step": best, "rebound": np.exp(rebound)})
    return Outcome(claims, figure, _CAPTION, rows, [*long.departures(), long.budget])


def exponent(tasks: np.ndarray, steps: np.ndarray) -> float:
    return float(np.polyfit(np.log(tasks), np.log(steps), 1)[0]) if len(tasks) > 1 else np.nan
