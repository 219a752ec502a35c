"""The metrics of predictions for a batch of queries."""

import math

import torch
from jaxtyping import Float, Int
from torch import Tensor

from iclscope.prompts import Prompts
from iclscope.uncertainty import Uncertainty, entropy

Metrics = dict[str, float | None]


def score_model(
    logits: Float[Tensor, "batch classes"], split: Uncertainty, prompts: Prompts
) -> Metrics:
    """Accuracy and loss at the mean weights and under the posterior, and the mean uncertainty."""
    targets = prompts.targets[:, -1]
    return {
        **_labelled(logits.log_softmax(-1), prompts),
        "posterior_accuracy": _mean(_credit(split.log_probs, targets)),
        "posterior_loss": _mean(_loss(split.log_probs, targets)),
        "total": _mean(split.total),
        "aleatoric": _mean(split.aleatoric),
        "epistemic": _mean(split.epistemic),
        "epistemic_se": split.epistemic.std().item() / math.sqrt(len(targets)),
    }


def score_exact(log_probs: Float[Tensor, "batch classes"], prompts: Prompts) -> Metrics:
    """`undefined` is the share of queries with no prediction. They count as wrong, and have no
    part in the entropy. The loss is None where it is infinite."""
    defined = log_probs.isfinite().any(-1)
    return {
        **_labelled(log_probs, prompts),
        "total": _mean(entropy(log_probs[defined])),
        "undefined": _mean(~defined),
    }


def _labelled(log_probs: Float[Tensor, "batch classes"], prompts: Prompts) -> Metrics:
    targets = prompts.targets[:, -1]
    credit = _credit(log_probs, targets)
    metrics: Metrics = {
        "prompts": len(targets),
        "accuracy": _mean(credit),
        "loss": _mean(_loss(log_probs, targets)),
    }
    for name, member in prompts.subsets.items():
        metrics[f"prompts_{name}"] = int(member.sum())
        metrics[f"accuracy_{name}"] = _mean(credit[member])
    return metrics


def _credit(
    log_probs: Float[Tensor, "batch classes"], targets: Int[Tensor, " batch"]
) -> Float[Tensor, " batch"]:
    """The chance that the top class is right, with ties broken at random."""
    top = torch.isclose(log_probs, log_probs.amax(-1, keepdim=True), rtol=0, atol=1e-9)
    top &= log_probs.isfinite()
    return top.gather(-1, targets[:, None])[:, 0].double() / top.sum(-1).clamp(min=1)


def _loss(
    log_probs: Float[Tensor, "batch classes"], targets: Int[Tensor, " batch"]
) -> Float[Tensor, " batch"]:
    return -log_probs.gather(-1, targets[:, None])[:, 0]


def _mean(values: Tensor) -> float | None:
    """None where there is nothing to average, or the mean is infinite."""
    mean = values.double().mean().item()
    return mean + 0.0 if math.isfinite(mean) else None  # Adding zero turns -0.0 into 0.0.
