"""The two label-free quantities behind the monitor's phase, beside the split of the uncertainty."""

import torch
from jaxtyping import Float
from torch import Tensor

from iclscope.uncertainty import decompose

_SMALLEST_ENTROPY = 0.05  # Nats. A model that always gives one answer has learned nothing.
_DIRECTIONS = 64
_POSITIONS_A_DIRECTION = 8
_RIDGE = 0.01  # Of the mean eigenvalue.
_CHANCE = 16  # Over n, about two standard deviations of the shift between like sets.


def class_doubt(logits: Float[Tensor, "n classes"]) -> tuple[float, float]:
    """H(y | x)/H(y) by the model's own predictions, and H(y | x), which is its plain entropy.

    The first is the share of the entropy that the prompt leaves open. It is 1 for a model that
    ignores its input, whatever the class balance, and 0 for a sure one.
    """
    # Taken as samples of one prediction, their mutual information is that of prompt and answer.
    split = decompose(logits)
    total = max(split.total.item(), _SMALLEST_ENTROPY)
    return 1 - split.epistemic.item() / total, split.aleatoric.item()


def real_doubt(mean: Float[Tensor, "n outputs"], noise: float) -> float:
    """Var(y | x)/Var(y) by the model's own predictions, which is its estimate of 1 − R²."""
    return noise / (noise + mean.double().var(0, correction=0).mean().item())


def feature_shift(
    reference: Float[Tensor, "m d"], seen: Float[Tensor, "n d"], held_out: Float[Tensor, "n d"]
) -> float:
    """How much further held-out features lie from `reference` than other training features do.

    The distance is the mean of log²λ over the eigenvalues of A⁻¹B, for second moments A of the
    reference and B of the other set, on the reference's leading directions. Last-layer EU grows
    with the mean of λ, in which a direction that swells hides one that shrinks. Here both count.
    The distance of `seen` is what sampling alone gives, so it is subtracted, with a margin.
    """
    values, basis = torch.linalg.eigh(_second_moment(reference))
    count = max(1, min(_DIRECTIONS, min(len(seen), len(reference)) // _POSITIONS_A_DIRECTION))
    values, basis = values[-count:].clamp(min=0), basis[:, -count:]
    ridge = _RIDGE * values.mean() + torch.finfo(torch.float32).tiny
    scale = (values + ridge).rsqrt()

    def distance(features: Tensor) -> float:
        whitened = _second_moment(features.double() @ basis * scale) + (ridge * scale**2).diag()
        return torch.linalg.eigvalsh(whitened).log().square().mean().item()

    return max(0.0, distance(held_out) - distance(seen) - _CHANCE / len(seen))


def _second_moment(features: Float[Tensor, "n d"]) -> Float[Tensor, "d d"]:
    wide = features.double()
    return wide.T @ wide / len(wide)
