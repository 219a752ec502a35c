"""Other signals that have been proposed for telling a run's phase."""

import math
from collections.abc import Callable

import torch
from jaxtyping import Float
from torch import Tensor, nn

from iclscope.uncertainty import entropy, float64


def weight_norm(model: nn.Module) -> float:
    return math.sqrt(sum(float64(w.detach()).square().sum().item() for w in model.parameters()))


def spectral_entropy(features: Float[Tensor, "n d"]) -> float:
    """The entropy of the eigenvalues of the features' covariance, as a share of log d."""
    values = torch.linalg.eigvalsh(float64(features).T.cov()).clamp(min=1e-300)
    return entropy((values / values.sum()).log()).item() / math.log(len(values))


def learning_coefficient(
    model: nn.Module,
    loss: Callable[[int], Tensor],
    generator: torch.Generator,
    *,
    steps: int,
    rate: float,
    inverse_temperature: float,
    localisation: float,
) -> float:
    """The local learning coefficient nβ·(E[L(w)] − L(w*)) of Lau et al. 2023. It needs labels.

    The mean is over the second half of one chain of stochastic gradient Langevin dynamics, on
    exp(−nβ·L(w) − ½γ‖w − w*‖²) with nβ the `inverse_temperature` and γ the `localisation`.
    `loss(step)` is the mean loss on that step's batch. L(w*) is taken on the same batches, so
    their noise cancels. The weights are put back.
    """
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    centre = [weight.detach().clone() for weight in weights]
    kept = range(steps // 2, steps)
    with torch.no_grad():
        excess = -sum(loss(step).item() for step in kept)
    try:
        for step in range(steps):
            with torch.enable_grad():
                value = loss(step)
                grads = torch.autograd.grad(value, weights, materialize_grads=True)
            excess += value.item() if step in kept else 0
            with torch.no_grad():
                for weight, grad, start in zip(weights, grads, centre, strict=True):
                    drift = inverse_temperature * grad + localisation * (weight - start)
                    noise = torch.randn(weight.shape, generator=generator).to(weight)
                    weight.add_(drift, alpha=-rate / 2).add_(noise, alpha=math.sqrt(rate))
    finally:
        with torch.no_grad():
            for weight, start in zip(weights, centre, strict=True):
                weight.copy_(start)
    return inverse_temperature * excess / len(kept)
