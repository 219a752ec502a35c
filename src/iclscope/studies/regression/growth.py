"""The study `regression-growth`: how the threshold grows with size, training and the dimension.

Here M* is read from a phase diagram. At a given step, it is the task count at which dMMSE's weight
in the mixture nearest the model falls through a half. So one run at a constant rate serves every
length of training, where the paper needs two runs for each.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from iclscope.comparing.phase_diagram.records import MEMORISING
from iclscope.errors import UserError
from iclscope.report.many_runs.tables import Table, Value
from iclscope.report.style import GREEN, GREY, PALETTE, WIDTH, logarithmic
from iclscope.studies.base import Outcome, StudyClaim, StudyRow, StudySpec
from iclscope.studies.curves import BANDS, curve
from iclscope.studies.diagrams import DiagramRow, plan_rows, train_rows
from iclscope.studies.effects import Effect, effects_claim
from iclscope.studies.ladder import LADDER_MARKS, Ladder
from iclscope.studies.regression.crossing import crossing
from iclscope.studies.regression.design import PAPER_TASK, SIZES, dimension_settings
from iclscope.studies.regression.power_law import PowerLaw
from iclscope.studies.training import departures

Thresholds = Float[np.ndarray, "seeds rungs lengths"]


class _PaperModel(NamedTuple):
    layers: int
    width: int
    log2_threshold: float

    @property
    def label(self) -> str:
        return f"{self.layers} × {self.width}"

    @property
    def weights(self) -> int:
        return 12 * self.layers * self.width**2


# The smaller one's threshold is from a secondary source.
_PAPER_MODELS = (_PaperModel(4, 64, 11.5), _PaperModel(8, 128, 14.5))
_PAPER_PROMPTS = 500_000 * 256
_PAPER_DIM = 8
_LOWER_DIM = 4
_TASKS = (4, 12, 36)
_SETTINGS = [
    "train.steps=2000",
    "train.batch_size=64",
    "readings.every=250",
    "readings.growth=2",
    "readings.prompts=8",
    "laplace.prompts=8",
]
_FEWEST_LENGTHS = 3  # Two to fit the law, and one to test it.
_METHOD = "M* is the task count at which dMMSE's weight in the nearest mixture is a half."
_CAPTION = (
    f"Left: M* at D = {_PAPER_DIM}, with the paper's two values in green. If the power law has "
    f"predicted a new rung, its forecast for the smaller of those is in grey. {BANDS} Right: M* at "
    f"D = {_PAPER_DIM} over M* at D = {_LOWER_DIM}, at the last step. {LADDER_MARKS}"
)


class ThresholdRow(StudyRow):
    """log₂ M* on each seed, or null where it lies outside the task counts."""

    rung: str
    weights: int
    prompts: int
    log2_thresholds: list[float | None]


def run(spec: StudySpec) -> Outcome:
    """How does the threshold grow with a model's size, its training and the dimension?"""
    variants = {
        (dim, label, tasks): [*dimension_settings(dim, 2 * dim), *size, f"task.tasks={tasks}"]
        for dim in (_PAPER_DIM, _LOWER_DIM)
        for label, size in SIZES.items()
        for tasks in _TASKS
    }
    design = PAPER_TASK["laptop"]
    planned = plan_rows(spec, design.recipe, variants, [*design.settings, *_SETTINGS])
    _shared_steps(own[0].config.reading_steps for own in planned.values())
    rows = train_rows(spec, planned)
    firsts = {label: rows[_PAPER_DIM, label, _TASKS[0]][0].results for label in SIZES}
    sizes = {label: own.setup["weights"] for label, own in firsts.items()}
    *_, top = firsts.values()
    cells = [row.placed["cells"] for own in rows.values() for row in own]
    steps = _shared_steps([cell["step"] for cell in own] for own in cells)
    prompts = [step * top.setting("train.batch_size", int) for step in steps]

    def thresholds_at(dim: int) -> Thresholds:
        rungs = [[rows[dim, label, tasks] for tasks in _TASKS] for label in SIZES]
        return np.stack([_log2_thresholds(rung, steps) for rung in rungs], axis=1)

    law = PowerLaw(list(sizes.values()), prompts, thresholds_at(_PAPER_DIM))
    ladder = dimension_ladder(sizes, law.log2_thresholds, thresholds_at(_LOWER_DIM))
    claims = [
        *growth_claims(law),
        ladder.claim(),
        ladder.claim_at_the_top("the threshold rises with the dimension"),
    ]
    differences = [
        "M* is read from a phase diagram",
        f"D = {_LOWER_DIM} and {_PAPER_DIM}, not 8 to 32",
        *departures([top], ("model.layers", "model.width", "model.heads")),
    ]
    plotted = [*ladder.rows(), *_threshold_rows(law)]
    return Outcome(claims, _draw(law, ladder), _CAPTION, plotted, differences, [table_of(law)])


def dimension_ladder(sizes: Mapping[str, int], higher: Thresholds, lower: Thresholds) -> Ladder:
    """The ladder of the last M* in the higher dimension over that in the lower."""
    with np.errstate(invalid="ignore"):
        logs = math.log(2) * (higher - lower)[..., -1]
    name = f"M* at D = {_PAPER_DIM} over M* at D = {_LOWER_DIM}"
    return Ladder.of("dimension", sizes, [Effect.ratio(name, own, above=1) for own in logs.T])


def growth_claims(law: PowerLaw) -> list[StudyClaim]:
    """Whether M* grows with size and with training, and whether the law predicts a new rung."""
    of_weights, of_prompts = law.exponents()
    return [
        effects_claim("size", "M* grows with the model's size.", [of_weights], _METHOD),
        effects_claim("training", "M* grows with the length of training.", [of_prompts], _METHOD),
        effects_claim(
            "predicts a new rung",
            "A power law predicts M* for a larger model that is trained for longer.",
            [law.miss(), law.lead()],
            "The law is fitted without the top rung and without the last step. No growth predicts "
            "the M* of the largest model that it was fitted to, at the latest step.",
        ),
    ]


def table_of(law: PowerLaw) -> Table:
    """Our thresholds beside the paper's, and beside the law's if it may be extrapolated."""
    rows: list[list[Value]] = []
    for rung, (label, weights) in enumerate(zip(SIZES, law.weights, strict=True)):
        for length, prompts in enumerate(law.prompts):
            measured = Effect("", law.log2_thresholds[:, rung, length]).estimate()
            rows.append([f"Our {label}", weights, prompts, measured])
    for model in _PAPER_MODELS:
        place = [model.weights, _PAPER_PROMPTS]
        rows.append([f"The paper's {model.label}", *place, model.log2_threshold])
        if forecast := law.forecast(*place):
            rows.append([f"The law's {model.label}", *place, forecast])
    note = "The law is not extrapolated, since it was not shown to predict a new rung."
    if law.predicts():
        note = "The law's intervals grow with how far they reach past our runs."
    return Table(
        name="thresholds",
        caption=f"The threshold at D = {_PAPER_DIM}. {_METHOD}",
        titles=["Model", "Weights", "Training prompts", "log₂ M*"],
        rows=rows,
        notes=[note],
        places=1,
    )


def _threshold_rows(law: PowerLaw) -> list[ThresholdRow]:
    rows = []
    for rung, (label, weights) in enumerate(zip(SIZES, law.weights, strict=True)):
        for length, prompts in enumerate(law.prompts):
            by_seed = law.log2_thresholds[:, rung, length].tolist()
            found = [value if math.isfinite(value) else None for value in by_seed]
            rows.append(
                ThresholdRow(rung=label, weights=weights, prompts=prompts, log2_thresholds=found)
            )
    return rows


def _shared_steps(by_run: Iterable[Iterable[int]]) -> list[int]:
    """The steps after the start at which every run is measured. Too few are refused."""
    steps = sorted(set.intersection(*map(set, by_run)) - {0})
    if len(steps) < _FEWEST_LENGTHS:
        raise UserError(
            f"The law needs {_FEWEST_LENGTHS} evaluations after the start, and these runs have "
            f"{len(steps)}. Raise train.steps, or lower readings.every."
        )
    return steps


def _log2_thresholds(
    by_count: Sequence[Sequence[DiagramRow]], steps: Sequence[int]
) -> Float[np.ndarray, "seeds lengths"]:
    def weights_of(row: DiagramRow) -> list[float]:
        cells = row.placed["cells"]
        return [cell["mixture"][MEMORISING] for cell in cells if cell["step"] in steps]

    weights = np.array([[weights_of(row) for row in seeds] for seeds in by_count])
    return np.apply_along_axis(lambda own: crossing(_TASKS, own - 0.5), 0, weights)


def _draw(law: PowerLaw, ladder: Ladder) -> Figure:
    figure = Figure(figsize=(WIDTH, 3.4))
    left, right = figure.subplots(1, 2)
    _draw_growth(left, law)
    ladder.draw(right)
    right.set(title="The dimension", ylabel=ladder.top.name)
    return figure


def _draw_growth(panel: Axes, law: PowerLaw) -> None:
    found = np.where(np.isfinite(law.log2_thresholds), np.exp2(law.log2_thresholds), np.nan)
    colours = [colour for colour in PALETTE if colour != GREEN]
    for rung, (label, colour) in enumerate(zip(SIZES, colours, strict=False)):
        curve(panel, np.divide(law.prompts, 1e6).tolist(), found[:, rung], colour, label=label)
    millions = _PAPER_PROMPTS / 1e6
    for model in _PAPER_MODELS:
        place = (millions, 2**model.log2_threshold)
        panel.plot(*place, "x", color=GREEN)
        panel.annotate(f"{model.label}  ", place, ha="right", va="center", color=GREEN)
    smaller = _PAPER_MODELS[0]
    if forecast := law.forecast(smaller.weights, _PAPER_PROMPTS):
        value, low, high = np.exp2(forecast)
        panel.plot(millions, value, "o", color=GREY, markersize=4)
        panel.vlines(millions, low, high, color=GREY)
        words = f"The law's {smaller.label}  "
        panel.annotate(words, (millions, value), ha="right", va="center", color=GREY)
    panel.set(title="Size and training", xlabel="Millions of training prompts", ylabel="M*")
    # The view holds all that was looked at, even where no threshold was found.
    panel.update_datalim([(law.prompts[0] / 1e6, _TASKS[0])])
    logarithmic(panel, "x")
    logarithmic(panel, "y")
    panel.legend(loc="upper left")
