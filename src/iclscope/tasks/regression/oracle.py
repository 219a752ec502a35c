"""The Bayes estimators' losses on new tasks."""

import math
from collections.abc import Callable
from typing import Any

from iclscope.seeds import derive, stream
from iclscope.tasks.regression.estimators import best_width, dmmse, ridge, smoothed_dmmse
from iclscope.tasks.regression.laplace_prior import laplace_prior
from iclscope.tasks.regression.task import RegressionTask

_TUNING = 256  # Prompts that the width is tuned on, at most.


def score_estimators(
    task: RegressionTask, prompts: int, seed: int, say: Callable[[str], None]
) -> dict[str, Any]:
    """Each is a mean squared error against noisy targets, over D. None where it does not apply."""
    config, seen, noise = task.config, task.seen, task.config.noise_variance
    x, y = task.draw("ood_val", prompts, stream(seed, "readings", "ood_val"))
    found, width, sampling = {"ridge": ridge(x, y, noise)}, None, None
    if seen is not None:
        say(f"dMMSE over {len(seen):,} tasks.")
        found["dmmse"] = dmmse(x, y, seen, noise)
        say("Smoothed dMMSE.")
        others = task.draw("ood_val", min(prompts, _TUNING), stream(seed, "width"))
        width = best_width(*others, seen, noise)
        found["smoothed"] = smoothed_dmmse(x, y, seen, noise, width)
    if config.prior == "laplace":
        say("Sampling under the Laplace prior.")
        found["laplace"], error = laplace_prior(x, y, noise, derive(seed, "sampler"))
        sampling = error.square().mean().item() / config.dim
    losses = {name: (f.mean - y).square().mean(1) / config.dim for name, f in found.items()}
    return {
        **dict.fromkeys(("ridge", "dmmse", "smoothed", "laplace")),
        **{name: loss.mean().item() for name, loss in losses.items()},
        "errors": {name: loss.std().item() / math.sqrt(prompts) for name, loss in losses.items()},
        "variances": {name: f.total.mean().item() / config.dim for name, f in found.items()},
        "width": width,
        "sampling_error": sampling,
        "noise_floor": noise / config.dim,
        "prompts": prompts,
    }
