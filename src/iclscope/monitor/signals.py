"""Doubt and shift, two quantities that need no label, and the phase that `Monitor` names by them.

The rule uses no EU. Doubt and the shift of the features tell memorising from generalising where
last-layer EU does not: in regression, and in classic grokking. `reproduce monitors` sets its
thresholds, and scores them.
"""

import math
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from iclscope.evaluation.phases import Phase
from iclscope.likelihoods import Likelihood
from iclscope.uncertainty import decompose

_SMALLEST_ENTROPY = 0.05  # Nats. A model that always gives one answer has learned nothing.
_DIRECTIONS = 64
_POSITIONS_A_DIRECTION = 8
_RIDGE = 0.01  # Of the mean eigenvalue.
_CHANCE = 16  # Over n, about two standard deviations of the shift between like sets.


class Thresholds(NamedTuple):
    """Doubt counts as a share of its highest, since a model can be sure before it has learned."""

    unsure: float  # Doubt on seen prompts above this: nothing is learned yet.
    gap: float  # Held-out prompts leave this much more doubt than seen ones: it is memorising.
    shift: float  # Or their features lie this much further from the training features.
    sure: float  # Doubt on held-out prompts up to this: the model answers them too.
    clear: float = 1.0  # And the gap and the shift must then be within this share of their bounds.


CLASSES = Thresholds(unsure=0.824, gap=0.103, shift=0.097, sure=0.638, clear=0.75)
NUMBERS = Thresholds(unsure=0.865, gap=math.inf, shift=0.007, sure=0.592)
# A regressor with no variance of its own has one noise level for all prompts. It then looks the
# same whether it has fitted the signal or the noise, so it is never called generalising.
BARE_NUMBERS = NUMBERS._replace(sure=-math.inf)


def thresholds_for(likelihood: Likelihood, own_variance: bool) -> Thresholds:
    if not likelihood.real:
        return CLASSES
    return NUMBERS if own_variance else BARE_NUMBERS


def name_phase(
    seen: float, held_out: float, highest: float, shift: float, bounds: Thresholds
) -> Phase:
    """From the doubt on each split, and the most on seen prompts so far, this reading included."""
    if seen >= bounds.unsure * highest:
        return "untrained"
    apart = max((held_out - seen) / (bounds.gap * highest), shift / bounds.shift)
    if apart > 1:
        return "memorising"
    answers = held_out <= bounds.sure * highest
    return "generalising" if answers and apart <= bounds.clear else "learning"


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
