"""The study `regression-uncertainty`: whether EU marks the threshold, with no labels.

The paper does not ask this.
"""

import numpy as np
from matplotlib.figure import Figure

from iclscope.evaluation.records import Metric
from iclscope.report.style import BLUE, GREY, RED, WIDTH
from iclscope.studies.base import Outcome, StudyClaim, StudyRow, StudySpec
from iclscope.studies.curves import BANDS, curve
from iclscope.studies.effects import Effect, effects_claim, rank_correlations
from iclscope.studies.regression.crossing import Threshold
from iclscope.studies.regression.design import PAPER_TASK, Series, SeriesPlan, train_series
from iclscope.studies.regression.panels import MARKS, BySeed, by_seed, mark_threshold, tasks_axis
from iclscope.training.recipes import parse_overrides

_CAPTION = (
    "Left: EU on new tasks over EU on seen tasks, which needs no query label. Right: the model's "
    f"relative distance from ridge (0) to dMMSE (1), which needs the estimators. {BANDS} {MARKS}"
)


class UncertaintyRow(StudyRow):
    """EU and AU on new tasks, each over its value on seen ones, and the relative distance."""

    posterior: str
    tasks: int
    epistemic: BySeed
    aleatoric: BySeed
    position: BySeed


def run(spec: StudySpec) -> Outcome:
    """Does EU mark the threshold?"""
    design = PAPER_TASK[spec.scale]
    tasks = design.near_threshold
    posteriors = _posteriors(spec)
    plans = {}
    for posterior, settings in posteriors.items():
        plans[posterior, "base"] = SeriesPlan([*design.budgets["base"], *settings], tasks)
        plans[posterior, "steps"] = SeriesPlan([*design.budgets["steps"], *settings], tasks)
    series = train_series(spec, design, plans)

    figure = Figure(figsize=(WIDTH, 3.2))
    ratio, relative_distance = figure.subplots(1, 2)
    claims = []
    rows = []
    for posterior, colour in zip(posteriors, (RED, BLUE), strict=False):
        longer = series[posterior, "steps"]
        threshold = Threshold.between(series[posterior, "base"], longer)
        claims += _claims(posterior, longer, threshold)
        rows += _rows(posterior, longer)
        curve(ratio, tasks, _new_over_seen(longer, "epistemic"), colour, label=posterior)
        curve(relative_distance, tasks, longer.final("memorisation"), colour)
        for panel in figure.axes:
            mark_threshold(panel, threshold, colour)
            tasks_axis(panel, tasks)
    ratio.axhline(1, color=GREY, linewidth=0.8)
    ratio.set_ylabel("EU on new tasks over seen tasks")
    ratio.legend()
    relative_distance.set(ylabel="Relative distance on new tasks", ylim=(0, 1))
    first = next(iter(series.values()))
    return Outcome(claims, figure, _CAPTION, rows, [*first.departures(), longer.budget])


def _posteriors(spec: StudySpec) -> dict[str, list[str]]:
    """The settings of each posterior: Laplace and IVON, unless the user has chosen one."""
    overrides = parse_overrides(spec.overrides)
    if "posterior" in overrides or "train.optimizer" in overrides:
        return {str(overrides.get("posterior", "Laplace")): []}
    return {"Laplace": [], "IVON": ["posterior=ivon"]}


def _new_over_seen(series: Series, metric: Metric) -> np.ndarray:
    return series.final(metric, "ood_val") / series.final(metric, "train")


def _claims(posterior: str, series: Series, threshold: Threshold) -> list[StudyClaim]:
    log_gaps = np.log(_new_over_seen(series, "epistemic"))
    correlations = rank_correlations(log_gaps, series.final("memorisation"))
    gap_closes = Threshold(threshold.tasks, log_gaps - log_gaps.max(1, keepdims=True) / 2)
    suffix = " (IVON)" if posterior == "IVON" else ""
    return [
        effects_claim(
            f"EU tracks memorisation{suffix}",
            f"{posterior}: the gap in EU between new and seen tasks narrows as the model leaves "
            "dMMSE.",
            [Effect("Its rank correlation with the relative distance", correlations, above=0)],
            method="The gap is EU on new tasks over EU on seen ones. Ranks are over task counts.",
        ),
        effects_claim(
            f"EU marks the threshold{suffix}",
            f"{posterior}: the gap in EU closes at the threshold.",
            [gap_closes.ratio_to(threshold, "The second over the first", above=0.5, below=2)],
            method="The gap has closed where its logarithm falls through half of its greatest.",
            lead=f"By steps, {threshold}. By EU, {gap_closes}.",
        ),
    ]


def _rows(posterior: str, series: Series) -> list[UncertaintyRow]:
    return [
        UncertaintyRow(
            posterior=posterior,
            tasks=count,
            epistemic=by_seed(_new_over_seen(series, "epistemic"), index),
            aleatoric=by_seed(_new_over_seen(series, "aleatoric"), index),
            position=by_seed(series.final("memorisation"), index),
        )
        for index, count in enumerate(series.tasks)
    ]
