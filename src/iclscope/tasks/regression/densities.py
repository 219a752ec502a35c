"""The whole predictive distributions of the estimators for which it is no Gaussian."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from iclscope.tasks.regression.estimators import Tasks
from iclscope.tasks.regression.laplace_prior import gibbs_draws
from iclscope.tasks.regression.layouts import Inputs, Labels

Queries = Float[Tensor, "batch d"]


@dataclass(frozen=True)
class GaussianMixture:
    """One mixture for each query, with the methods of a `torch.distributions.Distribution`.

    PyTorch's own draws from every component for each sample, which is too slow for many tasks.
    """

    log_weights: Float[Tensor, "batch components"]
    means: Float[Tensor, "batch components"]
    variances: Float[Tensor, "batch components"]

    @property
    def mean(self) -> Float[Tensor, " batch"]:
        return self._expected(self.means)

    @property
    def variance(self) -> Float[Tensor, " batch"]:
        return self._expected(self.variances + (self.means - self.mean[:, None]).square())

    def log_prob(self, y: Float[Tensor, " batch"]) -> Float[Tensor, " batch"]:
        log_normalisers = (2 * math.pi * self.variances).log()
        log_densities = -(self._standardised(y).square() + log_normalisers) / 2
        return (self.log_weights + log_densities).logsumexp(-1)

    def cdf(self, y: Float[Tensor, " batch"]) -> Float[Tensor, " batch"]:
        return self._expected(torch.special.ndtr(self._standardised(y)))

    def sample(self, shape: tuple[int]) -> Float[Tensor, "count batch"]:
        chosen = torch.multinomial(self.log_weights.exp(), shape[0], replacement=True)
        deviations = self.variances.gather(1, chosen).sqrt()
        return torch.normal(self.means.gather(1, chosen), deviations).T

    def _expected(self, values: Tensor) -> Tensor:
        return (self.log_weights.exp() * values).sum(-1)

    def _standardised(self, y: Tensor) -> Tensor:
        return (y[:, None] - self.means) / self.variances.sqrt()


def dmmse_density(
    x: Inputs, y: Labels, query: Queries, tasks: Tasks, noise_variance: float
) -> GaussianMixture:
    """Mix the tasks' own Gaussians, each weighted by its task's posterior probability."""
    weights = tasks.double().T
    means = query.double() @ weights
    squared_errors = torch.zeros_like(means)
    for inputs, answers in zip(x.double().unbind(1), y.unbind(1), strict=True):
        squared_errors += (answers[:, None] - inputs @ weights).square()
    log_weights = (-squared_errors / (2 * noise_variance)).log_softmax(-1)
    return GaussianMixture(log_weights, means, torch.full_like(means, noise_variance))


def laplace_prior_density(
    x: Inputs, y: Labels, query: Queries, noise_variance: float, seed: int
) -> GaussianMixture:
    """Mix, with equal weights, the Gaussians that the Gibbs sampler's draws of the scales give."""
    x, y = x.double(), y.double()
    gram = x.mT @ x / noise_variance
    moment = x.mT @ y[..., None] / noise_variance
    sides = torch.cat([moment, query.double()[..., None]], -1)
    draws = gibbs_draws(gram, sides, np.random.default_rng(seed))
    means, variances = (torch.cat(parts).T for parts in zip(*draws, strict=True))
    log_weights = torch.zeros_like(means).log_softmax(-1)
    return GaussianMixture(log_weights, means, variances + noise_variance)
