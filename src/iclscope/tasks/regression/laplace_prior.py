"""The Bayes estimator for tasks with independent Laplace entries of unit variance.

It has no closed form. But such an entry is N(0, τ) with τ ~ Exp(1), so a Gibbs sampler can take
w and τ in turn (Park and Casella 2008). Given τ the prediction is exact, and only τ is averaged.
"""

import math
from collections.abc import Iterator

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from iclscope.tasks.regression.estimators import sum_before, with_noise
from iclscope.tasks.regression.layouts import Inputs, Labels
from iclscope.uncertainty import Variance

_CHAINS = 8
_BURN_IN = 8  # Draws of a chain that are thrown away.
_DRAWS = 24  # Draws of a chain that are kept.
_WORKING = 2**19  # Entries of precision matrices held at once.


def laplace_prior(
    x: Inputs, y: Labels, noise_variance: float, seed: int, draws: int = _DRAWS
) -> tuple[Variance, Labels]:
    """Give the prediction at every prefix, and the standard error of its mean.

    The error comes from the spread of 8 independent chains, each of `draws` kept draws.
    """
    rng = np.random.default_rng(seed)
    _, length, dim = x.shape
    rows = max(1, _WORKING // (_CHAINS * length * dim**2))
    pieces = zip(x.cpu().double().split(rows), y.cpu().double().split(rows), strict=True)
    moments = [_chain_moments(*piece, noise_variance, rng, draws) for piece in pieces]
    first, second = torch.cat(moments, 2)
    mean = first.mean(0)
    error = first.std(0) / math.sqrt(_CHAINS)
    return with_noise(mean, second.mean(0) - mean**2, noise_variance), error


def _chain_moments(
    x: Inputs, y: Labels, noise_variance: float, rng: np.random.Generator, draws: int
) -> Float[Tensor, "2 chains batch k"]:
    """Give each chain's estimate of the first two moments of xᵀw."""
    gram = sum_before(x[..., :, None] * x[..., None, :]) / noise_variance
    sides = torch.stack([sum_before(x * y[..., None]) / noise_variance, x], -1)
    sums = x.new_zeros(2, _CHAINS, *y.shape)
    for mean, variance in gibbs_draws(gram, sides, rng, draws):
        sums += torch.stack([mean, mean**2 + variance])
    return sums / draws


def gibbs_draws(
    gram: Float[Tensor, "*batch d d"],
    sides: Float[Tensor, "*batch d 2"],
    rng: np.random.Generator,
    draws: int = _DRAWS,
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield each chain's mean and variance of qᵀw, given each kept draw of τ.

    `gram` is XᵀX/σ², and the two columns of `sides` are Xᵀy/σ² and the query q.
    """
    shape = (_CHAINS, *gram.shape[:-1])
    precisions = gram.new_ones(shape)
    for draw in range(-_BURN_IN, draws):
        factor = torch.linalg.cholesky(gram + precisions.diag_embed())
        pull, query = torch.linalg.solve_triangular(factor, sides, upper=False).unbind(-1)
        if draw >= 0:
            yield (pull * query).sum(-1), query.square().sum(-1)
        noisy = pull + torch.from_numpy(rng.standard_normal(shape))
        w = torch.linalg.solve_triangular(factor.mT, noisy[..., None], upper=True)[..., 0]
        # 1/τ given w is inverse Gaussian. The bounds keep the draw and the next factor finite.
        centre = math.sqrt(2) / w.abs().clamp(min=1e-6)
        precisions = torch.from_numpy(rng.wald(centre.numpy(), 2)).clamp(min=1e-6)
