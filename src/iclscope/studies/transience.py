"""The study `transience`: with few urns to learn from, is generalising only a passing stage?"""

from collections.abc import Mapping, Sequence

import numpy as np
from jaxtyping import Float
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from iclscope.comparing.phase_diagram.figures import count_colours, step_axis
from iclscope.comparing.phase_diagram.records import GENERALISING, MEMORISING, DiagramRun
from iclscope.report.style import GREY, WIDTH
from iclscope.studies.base import Outcome, StudyClaim, StudyRow, StudySpec
from iclscope.studies.diagrams import plan_rows, train_rows
from iclscope.studies.effects import Effect, effects_claim

BySeed = Float[np.ndarray, " seeds"]

FEW = (32, 64)
MANY = 512
EARLY_STEP = 68  # By here the model has just learned to count.
_STEPS = 4351  # A step of the geometric schedule.
_ACCOUNTED = (
    "A predictor accounts for its weight in the nearest mixture, times one less the remainder."
)
_CAPTION = (
    "Each line is one seed. Left: the weight of the memorising predictor, in the mixture of it and "
    "the generalising one that is nearest the model. Right: what that mixture leaves over."
)
_DEPARTURES = (
    "one layer of width 32, on 32 draws of 8 colours, trained by Muon at a constant rate",
    "the nearest mixture by squared distance, on seen and new urns together",
)


class TransienceRow(StudyRow):
    """One run at one step."""

    tasks: int
    seed: int
    step: int
    memorising: float
    remainder: float


def run(spec: StudySpec) -> Outcome:
    """Is generalising only transient with few tasks?"""
    variants = {tasks: [f"task.tasks={tasks}"] for tasks in (*FEW, MANY)}
    trained = train_rows(spec, plan_rows(spec, "urn", variants, [f"train.steps={_STEPS}"]))
    runs = {tasks: [row.placed for row in own] for tasks, own in trained.items()}

    figure = Figure(figsize=(WIDTH, 2.8))
    weight, remainder = figure.subplots(1, 2, width_ratios=(3, 2))
    _draw(weight, remainder, runs)
    figure.legend(loc="outside upper left", ncols=len(runs))
    rows = [
        TransienceRow(
            tasks=tasks,
            seed=own["seed"],
            step=cell["step"],
            memorising=cell["mixture"][MEMORISING],
            remainder=cell["remainder"],
        )
        for tasks, by_seed in runs.items()
        for own in by_seed
        for cell in own["cells"]
    ]
    return Outcome(claims_of(runs), figure, _CAPTION, rows, _DEPARTURES)


def claims_of(runs: Mapping[int, Sequence[DiagramRun]]) -> list[StudyClaim]:
    """Judge the claims, on each task count's runs in the order of their seeds."""
    effects = []
    for tasks in FEW:
        early = _accounted_for(runs[tasks], GENERALISING, EARLY_STEP)
        effects.append(Effect(f"With {tasks} tasks, generalising early", early, above=0.5))
        effects.append(Effect("Memorising's weight at the end", _last(runs[tasks]), above=0.5))
    lasting = _accounted_for(runs[MANY], GENERALISING, runs[MANY][0]["cells"][-1]["step"])
    fewer, more = (np.array([own["turn"] for own in runs[tasks]], float) for tasks in FEW)
    return [
        effects_claim(
            "transient with few tasks",
            "With few tasks, a model first generalises and later memorises.",
            effects,
            method=f"{_ACCOUNTED} Early is step {EARLY_STEP}.",
        ),
        effects_claim(
            "lasting with many",
            "With many tasks, it still generalises after as many steps.",
            [Effect(f"With {MANY} tasks, generalising at the end", lasting, above=0.5)],
            method=_ACCOUNTED,
        ),
        effects_claim(
            "superlinear delay",
            "Twice the tasks put the turn to memorising more than twice as late.",
            [Effect.ratio(f"The turn at {FEW[1]} tasks, over {FEW[0]}", np.log(more / fewer), 2)],
            method="The turn is the step from which memorising's weight stays above a half.",
        ),
    ]


def _accounted_for(runs: Sequence[DiagramRun], name: str, step: int) -> BySeed:
    """How much of the model one predictor accounts for, at the evaluation nearest a step."""
    cells = [min(own["cells"], key=lambda cell: abs(cell["step"] - step)) for own in runs]
    return np.array([cell["mixture"][name] * (1 - cell["remainder"]) for cell in cells])


def _last(runs: Sequence[DiagramRun]) -> BySeed:
    return np.array([own["cells"][-1]["mixture"][MEMORISING] for own in runs])


def _draw(weight: Axes, remainder: Axes, runs: Mapping[int, Sequence[DiagramRun]]) -> None:
    for tasks, colour in count_colours(list(runs)).items():
        for index, own in enumerate(runs[tasks]):
            cells = [cell for cell in own["cells"] if cell["step"] > 0]
            steps = [cell["step"] for cell in cells]
            weights = [cell["mixture"][MEMORISING] for cell in cells]
            label = None if index else f"{tasks} tasks"
            weight.plot(steps, weights, color=colour, linewidth=1, label=label)
            remainder.plot(steps, [cell["remainder"] for cell in cells], color=colour, linewidth=1)
    weight.axhline(0.5, color=GREY, linewidth=0.8)
    for panel, title in ((weight, "Weight of memorising"), (remainder, "Remainder")):
        panel.set(xscale="log", ylim=(0, 1), title=title)
        step_axis(panel)
