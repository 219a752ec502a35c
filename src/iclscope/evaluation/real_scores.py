"""The metrics of real-valued predictions. Each is a mean over the scored answers, over `unit`."""

import math

from jaxtyping import Float
from torch import Tensor

from iclscope.evaluation.scores import Metrics
from iclscope.prompts import Prompts
from iclscope.uncertainty import Variance

Answers = Float[Tensor, "batch answers"]


def score_real(mean: Answers, split: Variance, prompts: Prompts) -> Metrics:
    """The squared error of `mean`, and the split of the variance. There is no accuracy."""
    metrics: Metrics = {"prompts": len(mean), "accuracy": None}
    for name, values in {
        "loss": (mean - prompts.targets) ** 2,
        "total": split.total,
        "aleatoric": split.aleatoric,
        "epistemic": split.epistemic,
    }.items():
        each = _by_prompt(values, prompts)
        metrics[name] = each.mean().item()
        if name in ("loss", "epistemic"):
            metrics[f"{name}_se"] = each.std().item() / math.sqrt(len(each))
    return metrics


def distance(a: Answers, b: Answers, prompts: Prompts) -> float:
    """Δ: the mean squared difference of two predictions."""
    return _by_prompt((a - b) ** 2, prompts).mean().item()


def _by_prompt(values: Answers, prompts: Prompts) -> Float[Tensor, " batch"]:
    return values[:, -prompts.scored :].double().mean(1) / prompts.unit
