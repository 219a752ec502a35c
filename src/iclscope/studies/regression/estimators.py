"""The three studies that ask which estimator the model is, as the number of tasks grows.

They are `regression-diversity`, `regression-blur` and `regression-prior`.
"""

from collections.abc import Sequence
from typing import NamedTuple, TypedDict

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from iclscope.evaluation.records import MetricFor
from iclscope.report.style import GREY, PINK, WIDTH, logarithmic
from iclscope.runs.results import Results
from iclscope.studies.base import Outcome, StudyClaim, StudySpec
from iclscope.studies.curves import BANDS, curve, reference_curve
from iclscope.studies.effects import Effect, effects_claim
from iclscope.studies.regression.crossing import Threshold
from iclscope.studies.regression.design import (
    FROM_DMMSE,
    FROM_RIDGE,
    PAPER_TASK,
    SMALLER_TASK,
    Budget,
    Series,
    SeriesPlan,
    train_budgets,
    train_series,
)
from iclscope.studies.regression.panels import (
    DMMSE_COLOUR,
    MARKS,
    MODEL_COLOUR,
    RIDGE_COLOUR,
    BySeed,
    by_seed,
    mark_threshold,
    tasks_axis,
)
from iclscope.tasks.regression.oracle import score_estimators
from iclscope.tasks.regression.task import RegressionTask
from iclscope.training.config import parse

_MATCH = 0.1  # The model matches dMMSE within this share of ridge's distance from dMMSE.
# Tuning the width of the blur takes a dozen passes over the tasks.
_MAX_BLURRED_TASKS = {"laptop": 2**14, "paper": 2**20}
_LAPLACE_TASKS = {"laptop": (2, 8, 32, 256, 4096), "paper": [2**n for n in range(0, 21, 2)]}

# Each predictor's loss, and the distances between them.
DiversityRow = TypedDict(
    "DiversityRow",
    {
        "split": str,
        "tasks": int,
        "model": BySeed,
        "dMMSE": BySeed,
        "ridge": BySeed,
        "model from dMMSE": BySeed,
        "model from ridge": BySeed,
        "dMMSE from ridge": BySeed,
    },
)
# Each predictor's loss, and the best width of the blur.
BlurRow = TypedDict(
    "BlurRow",
    {
        "tasks": int,
        "model": BySeed,
        "smoothed dMMSE": BySeed,
        "dMMSE": BySeed,
        "ridge": BySeed,
        "width": BySeed,
    },
)
# The model's distance from each predictor. `apart` is that of the Laplace prior's from ridge.
PriorRow = TypedDict(
    "PriorRow",
    {"tasks": int, "dMMSE": BySeed, "Laplace prior": BySeed, "ridge": BySeed, "apart": BySeed},
)


class _Smoothed(NamedTuple):
    """The loss of smoothed dMMSE at its best width, and that width."""

    loss: float
    width: float


def diversity(spec: StudySpec) -> Outcome:
    """Is the model dMMSE, or ridge?"""
    design = PAPER_TASK[spec.scale]
    budget: Budget = "steps" if spec.scale == "laptop" else "base"
    series = train_budgets(spec, design, {budget: design.tasks})[budget]
    figure = Figure(figsize=(WIDTH, 5))
    on_seen, on_new = figure.subplots(2, 2, sharex=True)
    rows = _draw_split(on_seen, series, "train", "Seen tasks")
    rows += _draw_split(on_new, series, "ood_val", "New tasks")
    for upper, lower in zip(on_seen, on_new, strict=True):
        upper.legend()
        tasks_axis(lower, series.tasks)
    caption = f"Losses are against noisy targets, and all values are divided by D. {BANDS}"
    differences = [*series.departures(), series.budget]
    return Outcome(_diversity_claims(series), figure, caption, rows, differences)


def blur(spec: StudySpec) -> Outcome:
    """Is the model only a blurred memory of its tasks, which smoothed dMMSE would match?"""
    design = PAPER_TASK[spec.scale]
    tasks = [count for count in design.tasks if count <= _MAX_BLURRED_TASKS[spec.scale]]
    series = train_budgets(spec, design, {"base": design.near_threshold, "steps": tasks})
    longer = series["steps"]
    threshold = Threshold.between(series["base"], longer)
    spec.say("Tuning and scoring smoothed dMMSE.")
    scores = np.array([[_smoothed_dmmse(run) for run in runs] for runs in longer.runs])
    losses, widths = np.moveaxis(scores, -1, 0)
    _, above = threshold.means_by_side(tasks, np.log(longer.final("loss") / losses))
    claim = effects_claim(
        "beats a blurred memory",
        "Past the threshold the model beats the best smoothed dMMSE.",
        [Effect.ratio("Its loss over smoothed dMMSE's, above M*", above, below=1)],
        method="Both are scored on the same prompts from new tasks.",
        lead=f"By steps, {threshold}.",
    )
    figure, rows = _draw_blur(longer, losses, widths, threshold)
    caption = (
        "Losses on new tasks, against noisy targets, and the width that is best for smoothed dMMSE "
        f"on separate prompts. {BANDS} {MARKS}"
    )
    return Outcome([claim], figure, caption, rows, [*longer.departures(), longer.budget])


def laplace_prior(spec: StudySpec) -> Outcome:
    """Does the model learn a Laplace prior too, under which ridge is not the Bayes estimator?"""
    design = SMALLER_TASK[spec.scale]
    budget = design.budgets["batch" if spec.scale == "laptop" else "base"]
    plan = SeriesPlan([*budget, "task.prior=laplace"], _LAPLACE_TASKS[spec.scale])
    series = train_series(spec, design, {"laplace": plan})["laplace"]
    distances = _PriorDistances(
        from_dmmse=series.final(FROM_DMMSE),
        from_laplace=series.final(MetricFor("distance", "generalising")),
        from_ridge=series.final(MetricFor("distance", "ridge")),
        laplace_from_ridge=series.exact("generalising", MetricFor("distance", "ridge")),
    )
    figure, rows = _draw_prior(series.tasks, distances)
    caption = (
        "Distances on new tasks with Laplace entries. The Laplace-prior estimator is sampled, "
        f"which adds a little to each distance from it. {BANDS}"
    )
    claims = _prior_claims(series.tasks, distances)
    return Outcome(claims, figure, caption, rows, [*series.departures(), series.budget])


def _diversity_claims(series: Series) -> list[StudyClaim]:
    third = max(1, len(series.tasks) // 3)
    few = f"M ≤ {series.tasks[third - 1]:,}"
    many = f"M ≥ {series.tasks[-third]:,}"
    seen_from_dmmse = series.final(FROM_DMMSE, "train")
    matching = np.log(seen_from_dmmse / series.exact("generalising", FROM_DMMSE, "train"))
    leaving = np.log(seen_from_dmmse / series.final(FROM_RIDGE, "train"))
    nearing = np.log(series.final(FROM_RIDGE) / series.exact("generalising", FROM_DMMSE))
    matches = Effect.ratio(
        f"Δ(model, dMMSE) over Δ(ridge, dMMSE) on seen tasks, at {few}",
        matching[:, :third].mean(1),
        below=_MATCH,
    )
    leaves = Effect.ratio(
        f"Δ(model, dMMSE) over Δ(model, ridge) on seen tasks, at {many}",
        leaving[:, -third:].mean(1),
        above=1,
    )
    nears = Effect.ratio(
        f"Δ(model, ridge) over Δ(dMMSE, ridge) on new tasks, at {many}",
        nearing[:, -third:].mean(1),
        below=1,
    )
    method = "Each seed's ratio is a geometric mean over a third of the task counts."
    return [
        effects_claim(
            "matches dMMSE", "With few tasks the model matches dMMSE.", [matches], method
        ),
        effects_claim(
            "leaves dMMSE",
            "With many tasks it leaves dMMSE, even on the tasks that it saw.",
            [leaves],
            method,
        ),
        effects_claim(
            "nears ridge", "On new tasks it nears ridge faster than dMMSE does.", [nears], method
        ),
    ]


def _draw_split(
    panels: Sequence[Axes], series: Series, split: str, title: str
) -> list[DiversityRow]:
    """Draw one split's losses and distances, and return the numbers drawn."""
    loss, distance = panels
    tasks = series.tasks
    model = series.final("loss", split)
    dmmse = series.exact("memorising", "loss", split)
    ridge = series.exact("generalising", "loss", split)
    curve(loss, tasks, model, MODEL_COLOUR, label="model")
    reference_curve(loss, tasks, dmmse, DMMSE_COLOUR, "dMMSE")
    reference_curve(loss, tasks, ridge, RIDGE_COLOUR, "ridge")
    loss.set(title=title, ylabel="Loss")

    from_dmmse = series.final(FROM_DMMSE, split)
    from_ridge = series.final(FROM_RIDGE, split)
    dmmse_from_ridge = series.exact("generalising", FROM_DMMSE, split)
    curve(distance, tasks, from_dmmse, DMMSE_COLOUR, label="model from dMMSE")
    curve(distance, tasks, from_ridge, RIDGE_COLOUR, label="model from ridge")
    reference_curve(distance, tasks, dmmse_from_ridge, GREY, "dMMSE from ridge")
    distance.set(title=title, ylabel="Distance Δ")
    logarithmic(distance, "y")
    return [
        {
            "split": split,
            "tasks": count,
            "model": by_seed(model, index),
            "dMMSE": by_seed(dmmse, index),
            "ridge": by_seed(ridge, index),
            "model from dMMSE": by_seed(from_dmmse, index),
            "model from ridge": by_seed(from_ridge, index),
            "dMMSE from ridge": by_seed(dmmse_from_ridge, index),
        }
        for index, count in enumerate(tasks)
    ]


def _smoothed_dmmse(run: Results) -> _Smoothed:
    """Score smoothed dMMSE on the prompts that the run was evaluated on."""
    # The model's keys are left out, since they may name a user's code.
    config = parse({k: value for k, value in run.settings.items() if not k.startswith("model.")})
    task = RegressionTask(config.task, config.seed)
    scores = score_estimators(task, config.readings.prompts, config.seed, lambda _: None)
    assert scores["smoothed"] is not None, "The study gives every run a finite set of tasks."
    assert scores["width"] is not None
    return _Smoothed(scores["smoothed"], scores["width"])


def _draw_blur(
    series: Series, smoothed: np.ndarray, widths: np.ndarray, threshold: Threshold
) -> tuple[Figure, list[BlurRow]]:
    tasks = series.tasks
    model = series.final("loss")
    dmmse = series.exact("memorising", "loss")
    ridge = series.exact("generalising", "loss")
    figure = Figure(figsize=(WIDTH, 3.2))
    loss, width = figure.subplots(1, 2)
    curve(loss, tasks, model, MODEL_COLOUR, label="model")
    reference_curve(loss, tasks, smoothed, PINK, "smoothed dMMSE")
    reference_curve(loss, tasks, dmmse, DMMSE_COLOUR, "dMMSE")
    reference_curve(loss, tasks, ridge, RIDGE_COLOUR, "ridge")
    loss.set_ylabel("Loss")
    curve(width, tasks, widths, PINK)
    width.set(ylabel="Best width s", ylim=(0, None))
    for panel in figure.axes:
        mark_threshold(panel, threshold)
        tasks_axis(panel, tasks)
    figure.legend(loc="outside upper center", ncols=4)
    return figure, [
        {
            "tasks": count,
            "model": by_seed(model, index),
            "smoothed dMMSE": by_seed(smoothed, index),
            "dMMSE": by_seed(dmmse, index),
            "ridge": by_seed(ridge, index),
            "width": by_seed(widths, index),
        }
        for index, count in enumerate(tasks)
    ]


class _PriorDistances(NamedTuple):
    """The model's distance from three predictors, and that between two, as seeds × task counts."""

    from_dmmse: np.ndarray
    from_laplace: np.ndarray
    from_ridge: np.ndarray
    laplace_from_ridge: np.ndarray


def _prior_claims(tasks: Sequence[int], distances: _PriorDistances) -> list[StudyClaim]:
    few = f"at M = {tasks[0]:,}"
    many = f"at M = {tasks[-1]:,}"
    over_dmmse = np.log(distances.from_laplace / distances.from_dmmse)
    over_ridge = np.log(distances.from_laplace / distances.from_ridge)
    numerator = "Δ(model, Laplace prior)"
    return [
        effects_claim(
            "moves to the Laplace prior",
            "With Laplace tasks, the model moves from dMMSE to the Laplace-prior predictor.",
            [
                Effect.ratio(f"{numerator} over Δ(model, dMMSE) {few}", over_dmmse[:, 0], above=1),
                Effect.ratio(f"The same {many}", over_dmmse[:, -1], below=1),
            ],
        ),
        effects_claim(
            "not ridge",
            "What it moves to is that predictor, and not ridge.",
            [Effect.ratio(f"{numerator} over Δ(model, ridge) {many}", over_ridge[:, -1], below=1)],
        ),
    ]


def _draw_prior(tasks: Sequence[int], distances: _PriorDistances) -> tuple[Figure, list[PriorRow]]:
    figure = Figure(figsize=(WIDTH, 3.2))
    distance, ratio = figure.subplots(1, 2)
    curve(distance, tasks, distances.from_dmmse, DMMSE_COLOUR, label="model from dMMSE")
    curve(distance, tasks, distances.from_laplace, PINK, label="model from Laplace prior")
    curve(distance, tasks, distances.from_ridge, RIDGE_COLOUR, label="model from ridge")
    reference_curve(distance, tasks, distances.laplace_from_ridge, GREY, "Laplace prior from ridge")
    distance.set_ylabel("Distance Δ")
    logarithmic(distance, "y")
    curve(ratio, tasks, distances.from_laplace / distances.from_ridge, PINK)
    ratio.axhline(1, color=GREY, linewidth=0.8)
    ratio.set_ylabel("Δ from the Laplace prior\nover Δ from ridge")
    for panel in figure.axes:
        tasks_axis(panel, tasks)
    figure.legend(loc="outside upper center", ncols=2)
    return figure, [
        {
            "tasks": count,
            "dMMSE": by_seed(distances.from_dmmse, index),
            "Laplace prior": by_seed(distances.from_laplace, index),
            "ridge": by_seed(distances.from_ridge, index),
            "apart": by_seed(distances.laplace_from_ridge, index),
        }
        for index, count in enumerate(tasks)
    ]
