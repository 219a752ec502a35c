"""The Bayes estimators' losses on new tasks."""

import math
from typing import Literal, TypedDict

from iclscope.progress import Say
from iclscope.seeds import derive, stream
from iclscope.tasks.regression.estimators import best_width, dmmse, ridge, smoothed_dmmse
from iclscope.tasks.regression.laplace_prior import laplace_prior
from iclscope.tasks.regression.task import RegressionTask
from iclscope.uncertainty import Variance

_TUNING = 256  # Prompts that the width is tuned on, at most.


Estimator = Literal["ridge", "dmmse", "smoothed", "laplace"]


class EstimatorScores(TypedDict):
    """The result of `oracle regression`. Losses and variances are divided by the dimension D.

    Attributes:
        ridge: The mean squared error of ridge regression, against noisy targets.
        dmmse: That of the estimator for the seen tasks, or None if they are endless.
        smoothed: That of the same with each seen task blurred.
        laplace: That of the estimator under a Laplace prior, if that is the task's.
        errors: The standard error of each of those.
        variances: Each estimator's mean predicted variance.
        width: The blur of `smoothed`, tuned on other prompts.
        sampling_error: What sampling adds to the loss of `laplace`.
        noise_floor: What the targets' noise adds to every loss.
        prompts: How many prompts were scored.
    """

    ridge: float
    dmmse: float | None
    smoothed: float | None
    laplace: float | None
    errors: dict[Estimator, float]
    variances: dict[Estimator, float]
    width: float | None
    sampling_error: float | None
    noise_floor: float
    prompts: int


def score_estimators(task: RegressionTask, prompts: int, seed: int, say: Say) -> EstimatorScores:
    """Score every estimator that applies to the task, on so many prompts of new tasks."""
    dim = task.config.dim
    noise = task.config.noise_variance
    x, y = task.draw("ood_val", prompts, stream(seed, "readings", "ood_val"))
    predictions: dict[Estimator, Variance] = {"ridge": ridge(x, y, noise)}
    width = None
    sampling_error = None
    if task.seen is not None:
        say(f"dMMSE over {len(task.seen):,} tasks.")
        predictions["dmmse"] = dmmse(x, y, task.seen, noise)
        say("Smoothed dMMSE.")
        tuning = task.draw("ood_val", min(prompts, _TUNING), stream(seed, "width"))
        width = best_width(*tuning, task.seen, noise)
        predictions["smoothed"] = smoothed_dmmse(x, y, task.seen, noise, width)
    if task.config.prior == "laplace":
        say("Sampling under the Laplace prior.")
        predictions["laplace"], error = laplace_prior(x, y, noise, derive(seed, "sampler"))
        sampling_error = error.square().mean().item() / dim
    losses = {name: (own.mean - y).square().mean(1) / dim for name, own in predictions.items()}
    mean_losses = {name: loss.mean().item() for name, loss in losses.items()}
    return {
        "ridge": mean_losses["ridge"],
        "dmmse": mean_losses.get("dmmse"),
        "smoothed": mean_losses.get("smoothed"),
        "laplace": mean_losses.get("laplace"),
        "errors": {name: loss.std().item() / math.sqrt(prompts) for name, loss in losses.items()},
        "variances": {name: own.total.mean().item() / dim for name, own in predictions.items()},
        "width": width,
        "sampling_error": sampling_error,
        "noise_floor": noise / dim,
        "prompts": prompts,
    }
