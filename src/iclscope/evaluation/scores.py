"""The metrics of predictions for a batch of queries."""

import math

import numpy as np
import torch
from jaxtyping import Bool, Float, Int, Real
from torch import Tensor

from iclscope.prompts import Prompts
from iclscope.uncertainty import Uncertainty, entropy

Metrics = dict[str, float | None]
# An exact predictor's log-probabilities, with the split of their entropy if it knows one.
Exact = Float[Tensor, "batch classes"] | Uncertainty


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


def score_exact(exact: Exact, prompts: Prompts) -> Metrics:
    """`undefined` is the share of queries with no prediction. They count as wrong, and have no
    part in the entropy. The loss is None where it is infinite."""
    log_probs, defined = _prediction(exact)
    metrics = {
        **_labelled(log_probs, prompts),
        "total": _mean(entropy(log_probs[defined])),
        "undefined": _mean(~defined),
    }
    if isinstance(exact, Uncertainty):
        metrics["aleatoric"] = _mean(exact.aleatoric[defined])
        metrics["epistemic"] = _mean(exact.epistemic[defined])
    return metrics


def compare(
    logits: Float[Tensor, "batch classes"], split: Uncertainty, exact: Exact, name: str
) -> Metrics:
    """KL(exact ‖ model), and how alike the two rank the queries by epistemic uncertainty.

    Both are over the queries where the exact predictor is defined.
    """
    log_probs, defined = _prediction(exact)
    cross = -(log_probs.exp() * logits.double().log_softmax(-1)).sum(-1)
    metrics = {f"kl_{name}": _mean((cross - entropy(log_probs))[defined].clamp(min=0))}
    if isinstance(exact, Uncertainty):
        # Below this the exact value is rounding error, and its order means nothing.
        ours, theirs = split.epistemic[defined], exact.epistemic[defined].round(decimals=9)
        metrics[f"epistemic_correlation_{name}"] = rank_correlation(ours.numpy(), theirs.numpy())
    return metrics


def rank_correlation(a: Real[np.ndarray, " n"], b: Real[np.ndarray, " n"]) -> float | None:
    """Spearman's. None where either side has one value only."""
    from scipy.stats import spearmanr  # Slow to import, and most runs have no use for it.

    if min(len(np.unique(a)), len(np.unique(b))) < 2:
        return None
    return float(spearmanr(a, b).statistic)


def _prediction(exact: Exact) -> tuple[Float[Tensor, "batch classes"], Bool[Tensor, " batch"]]:
    log_probs = exact.log_probs if isinstance(exact, Uncertainty) else exact
    return log_probs, log_probs.isfinite().any(-1)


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
