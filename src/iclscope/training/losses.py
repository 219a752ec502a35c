"""The mean loss over a batch's answers."""

import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

# The variance's share of the loss. Its gradient then has little say in clipping.
_VARIANCE_WEIGHT = 0.1


def cross_entropy(
    logits: Float[Tensor, "batch answers classes"], targets: Int[Tensor, "batch answers"]
) -> Float[Tensor, ""]:
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


def squared_error(
    outputs: Float[Tensor, "batch answers 2"], targets: Float[Tensor, "batch answers"]
) -> Float[Tensor, ""]:
    """The mean learns by squared error. The log-variance learns those errors by a Gaussian
    likelihood, and passes no gradient back to the mean."""
    mean, log_variance = outputs.unbind(-1)
    errors = (mean - targets).square()
    fit = log_variance + errors.detach() * (-log_variance).exp()
    return (errors + _VARIANCE_WEIGHT * fit).mean()
