"""The Fisher information that each token of an example has about the transition matrix."""

import math
from collections.abc import Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from iclscope.tasks.hmm.mixture import Mixture
from iclscope.theory.prefixes import Prefixes

_NEGLIGIBLE = 1e-10  # Beside the largest value of its kind, this is rounding error.


def directions(mixture: Mixture, true: int) -> Float[Tensor, "d states states"]:
    """Coordinates for θ: an orthonormal basis of the other transition matrices less θ*'s."""
    gaps = (mixture.transition - mixture.transition[true]).flatten(1)
    _, values, basis = torch.linalg.svd(gaps, full_matrices=False)
    return basis[values > _NEGLIGIBLE].unflatten(1, (mixture.states, mixture.states))


def information(
    concept: Mixture,
    start: Float[Tensor, " states"],
    basis: Float[Tensor, "d states states"],
    levels: Sequence[Prefixes],
) -> Float[Tensor, "j d d"]:
    """I_j = E Σ_y ∇p(y | prefix) ∇p(y | prefix)ᵀ / p(y | prefix), for the tokens j = 2, 3, ….

    The derivatives ride along the forward recursion. I_j is infinite if a step along the basis
    makes an impossible token possible.
    """
    transition = concept.transition[0]
    emission = concept.emission[0]
    states = start[None]
    slopes = start.new_zeros(1, len(basis), len(start))
    matrices = []
    for level in levels[1:]:
        emitted = emission.T[level.tokens[:, -1]]
        states = states[level.parents] * emitted
        slopes = slopes[level.parents] * emitted[:, None]
        total = states.sum(-1, keepdim=True)
        states = states / total
        slopes = slopes / total[:, None]
        slopes = slopes - states[:, None] * slopes.sum(-1, keepdim=True)
        slopes = slopes @ transition + torch.einsum("ns,dst->ndt", states, basis)
        states = states @ transition
        gradient = slopes @ emission
        impossible = level.next[:, None] == 0
        scaled = torch.where(impossible, 0, gradient / level.next[:, None].sqrt())
        matrix = level.mean(scaled @ scaled.mT)
        opens = (impossible & (gradient.abs() > _NEGLIGIBLE)).any()
        matrices.append(torch.full_like(matrix, math.inf) if opens else matrix)
    return torch.stack(matrices)


def condition_number(matrices: Float[Tensor, "j d d"]) -> float:
    """γ: the largest eigenvalue at any position, over the smallest. Infinite if one is singular."""
    if not matrices.isfinite().all():
        return math.inf
    values = torch.linalg.eigvalsh(matrices)
    smallest, largest = values.min().item(), values.max().item()
    return largest / smallest if smallest > _NEGLIGIBLE * largest else math.inf
