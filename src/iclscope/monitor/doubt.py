"""Doubt: the share of the answer's entropy or variance that the prompt leaves open.

It needs no label. Where the training prompts have none, its fall stands in for their skill.
"""

from jaxtyping import Float
from torch import Tensor

from iclscope.uncertainty import decompose

_SMALLEST_ENTROPY = 0.05  # Nats. A model that always gives one answer has learned nothing.


def class_doubt(logits: Float[Tensor, "n *labels classes"]) -> tuple[float, float]:
    """H(y | x)/H(y) by the model's own predictions, and H(y | x), which is its plain entropy.

    The first is the share of the entropy that the prompt leaves open. It is 1 for a model that
    ignores its input, whatever the class balance, and 0 for a sure one.
    """
    # Taken as samples of one prediction, their mutual information is that of prompt and answer.
    split = decompose(logits)
    total = max(split.total.mean().item(), _SMALLEST_ENTROPY)
    return 1 - split.epistemic.mean().item() / total, split.aleatoric.mean().item()


def real_doubt(mean: Float[Tensor, "n outputs"], noise: float) -> float:
    """Var(y | x)/Var(y) by the model's own predictions, which is its estimate of 1 − R²."""
    return noise / (noise + mean.double().var(0, correction=0).mean().item())
