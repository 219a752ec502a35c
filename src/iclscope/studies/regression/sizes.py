"""The study `regression-size`: ladders for two claims that fail in a small model.

On the paper's task and past its threshold, does a larger model come to beat a blurred memory, and
to follow a Laplace prior? The top rung is the paper's own small model.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from matplotlib.figure import Figure

from iclscope.report.style import DASHED, GREY, WIDTH
from iclscope.runs.folder import RunFolder
from iclscope.seeds import derive, stream
from iclscope.studies.base import Outcome, StudySpec
from iclscope.studies.effects import Effect
from iclscope.studies.ladder import LADDER_MARKS, Ladder
from iclscope.studies.regression.design import PAPER_TASK, SIZES
from iclscope.studies.seeds import chosen_seeds
from iclscope.studies.training import departures, plan_runs, reopen_run, train_all
from iclscope.tasks.regression.estimators import best_width, ridge, smoothed_dmmse
from iclscope.tasks.regression.laplace_prior import laplace_prior
from iclscope.tasks.regression.layouts import Inputs, Labels
from iclscope.tasks.regression.task import RegressionTask
from iclscope.training.trainer import Trainer

# The paper's models are also trained for far longer, so the steps double with each rung.
_RUNGS = {
    label: [*settings, f"train.steps={1000 * 2**rung}"]
    for rung, (label, settings) in enumerate(SIZES.items())
}
_PRIORS = ("gaussian", "laplace")
_TASKS = 4096  # Past 2^11.5, the threshold of the paper's own 4 × 64.
_SETTINGS = [
    "readings.prompts=8",  # The study scores the estimators once for all rungs.
    "readings.every=4000",
]
_PROMPTS = 1024
_WIDTH_PROMPTS = 256  # The width of the blur is tuned on so many others.
_CAPTION = (
    "Both panels are on new tasks. Left: the model's loss over that of smoothed dMMSE at its best "
    "width. No predictor can expect to do better than ridge. Right: with Laplace tasks, where the "
    f"model lies from ridge (0) to the Laplace-prior predictor (1). {LADDER_MARKS}"
)


class _LossRatios(NamedTuple):
    """The log of a loss over smoothed dMMSE's, on one seed: at each rung, and for ridge."""

    rungs: list[float]
    ridge: float


class _Place(NamedTuple):
    """A model of Laplace tasks: its `relative_distance`, and the log of its loss over ridge's."""

    position: float
    over_ridge: float


def run(spec: StudySpec) -> Outcome:
    """Is a small model why it neither beats a blurred memory nor follows a Laplace prior?"""
    gaussian, laplace = _train(spec)
    ratios = []
    places = []
    for number, (with_gaussian, with_laplace) in enumerate(zip(gaussian, laplace, strict=True), 1):
        spec.say(f"Scoring the estimators, for seed {number} of {len(gaussian)}.")
        ratios.append(_loss_ratios([reopen_run(spec, folder) for folder in with_gaussian]))
        places.append(_places([reopen_run(spec, folder) for folder in with_laplace]))

    runs = [folder.read() for folder in gaussian[0]]
    sizes = {label: own.setup["weights"] for label, own in zip(_RUNGS, runs, strict=True)}
    name = "The model's loss over smoothed dMMSE's"
    over_blur = [
        Effect.ratio(name, logs, below=1) for logs in np.transpose([r.rungs for r in ratios])
    ]
    of_ridge = Effect.ratio("Ridge's own", [own.ridge for own in ratios])
    name = "The model's relative distance from ridge (0) to the Laplace prior (1)"
    positions, over_ridge = np.transpose(places)
    to_laplace = [Effect(name, values, above=0.5) for values in positions]
    blur = Ladder.of("beats a blurred memory", sizes, over_blur)
    prior = Ladder.of("not ridge", sizes, to_laplace)

    claims = [
        blur.claim(),
        blur.claim_at_the_top(
            "the model beats the best smoothed dMMSE", of_ridge.summary("For ridge")
        ),
        prior.claim(),
        prior.claim_at_the_top(
            "the model is nearer the Laplace-prior predictor than ridge",
            Effect.ratio("", over_ridge[-1]).summary("Its loss over ridge's"),
        ),
    ]
    steps = [run.setting("train.steps", int) for run in runs]
    differences = [
        *departures(runs, ("model.layers", "model.width", "model.heads", "train.steps")),
        f"{steps[0]:,} to {steps[-1]:,} steps",
    ]
    figure = _draw(blur, of_ridge, prior)
    return Outcome(claims, figure, _CAPTION, [*blur.rows(), *prior.rows()], differences)


def relative_distance(model: Labels, start: Labels, end: Labels, end_error: Labels) -> float:
    """Where predictions lie from `start` (0) to `end` (1). Past a half, they are nearer the end.

    It is their projection on the line between the two. Unlike a ratio of the two distances, it does
    not move with the model's own error. `end_error` is the standard error of a sampled `end`, which
    would lengthen the line.
    """
    line = end - start
    return float(((model - start) * line).sum() / (line.square() - end_error.square()).sum())


def _train(spec: StudySpec) -> list[list[tuple[RunFolder, ...]]]:
    """Train every rung under each prior, and return the folders as priors × seeds × rungs."""
    design = PAPER_TASK["laptop"]
    variants = {
        (prior, label): [*settings, f"task.prior={prior}", f"task.tasks={_TASKS}"]
        for label, settings in _RUNGS.items()
        for prior in _PRIORS
    }
    base = [*design.settings, *_SETTINGS]
    planned = plan_runs(spec, design.recipe, variants, chosen_seeds(spec), base)
    folders = train_all(spec, planned, reports=False)
    return [
        list(zip(*(folders[prior, label] for label in _RUNGS), strict=True)) for prior in _PRIORS
    ]


def _loss_ratios(rungs: Sequence[Trainer]) -> _LossRatios:
    task, x, y = _new_prompts(rungs[0])
    assert task.seen is not None, "The study gives every run a finite set of tasks."
    noise = task.config.noise_variance
    others = task.draw("ood_val", _WIDTH_PROMPTS, stream(task.seed, "width"))
    blurred = smoothed_dmmse(x, y, task.seen, noise, best_width(*others, task.seen, noise)).mean
    of_models = [_log_loss_ratio(_predictions(own, task, x, y), blurred, y) for own in rungs]
    return _LossRatios(of_models, _log_loss_ratio(ridge(x, y, noise).mean, blurred, y))


def _places(rungs: Sequence[Trainer]) -> list[_Place]:
    """An untrained model lies near 0 on the line too. Only its loss tells it from ridge."""
    task, x, y = _new_prompts(rungs[0])
    noise = task.config.noise_variance
    of_ridge = ridge(x, y, noise).mean
    sampled, error = laplace_prior(x, y, noise, derive(task.seed, "sampler"))
    places = []
    for trainer in rungs:
        own = _predictions(trainer, task, x, y)
        position = relative_distance(own, of_ridge, sampled.mean, error)
        places.append(_Place(position, _log_loss_ratio(own, of_ridge, y)))
    return places


def _log_loss_ratio(predictions: Labels, others: Labels, y: Labels) -> float:
    return float(((predictions - y).square().sum() / (others - y).square().sum()).log())


def _new_prompts(trainer: Trainer) -> tuple[RegressionTask, Inputs, Labels]:
    """A run's task, and the prompts of new tasks on which every rung of its seed is scored."""
    task = trainer.task
    assert isinstance(task, RegressionTask)
    return task, *task.draw("ood_val", _PROMPTS, stream(task.seed, "sizes"))


@torch.no_grad()
def _predictions(trainer: Trainer, task: RegressionTask, x: Inputs, y: Labels) -> Labels:
    tokens = task.codec.encode(x, y).to(trainer.hardware.device)
    return trainer.model.eval()(tokens)[..., 0].cpu()


def _draw(blur: Ladder, of_ridge: Effect, prior: Ladder) -> Figure:
    figure = Figure(figsize=(WIDTH, 3.2))
    left, right = figure.subplots(1, 2)
    ridge_ratio = float(of_ridge.as_shown(of_ridge.estimate().value))
    left.axhline(ridge_ratio, color=GREY, label="ridge", **DASHED)
    blur.draw(left)
    left.set(title="A blurred memory", ylabel="Loss over smoothed dMMSE's")
    left.legend()
    prior.draw(right)
    right.set(title="A Laplace prior", ylabel="From ridge (0) to the Laplace prior (1)")
    return figure
