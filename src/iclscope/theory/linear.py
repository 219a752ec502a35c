"""The Bayesian linear model of Qchohi and Rossi 2026: variational inference in closed form.

With A = XᵀX/σ² + I/τ², the Bures-Wasserstein flow takes a Gaussian N(μ, Σ) to the posterior:

    dμ/dt = b − Aμ        dΣ/dt = 2I − AΣ − ΣA

Along an eigenvector of XᵀX/n with eigenvalue ν, what is left to go decays as e^(−2at), where
a = (n/σ²)ν + 1/τ². The training risk weights that mode by ν and the population risk by 1, so the
slow modes hold back the population alone.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from jaxtyping import Float
from numpy import ndarray
from scipy.optimize import brentq
from scipy.special import entr, erf, erfinv, logsumexp

PEAK = 0.5  # The accuracy at which EU peaks.
LEARNED = 0.95  # The accuracy at which a transition is over.
_NODES = 20_000


@dataclass(frozen=True)
class Precisions:
    """How much the data and the prior weigh in the Bayesian linear model.

    Args:
        data: n/σ², the number of examples over the variance of their noise.
        prior: 1/τ², the precision of the Gaussian prior on each weight.
    """

    data: float = 1.0
    prior: float = 1e-4

    def rates(self, eigenvalues: Float[ndarray, " modes"]) -> Float[ndarray, " modes"]:
        """Compute how fast the flow settles along each eigenvector of XᵀX/n.

        Returns:
            The rate (n/σ²)ν + 1/τ² for each eigenvalue ν.
        """
        return self.data * eigenvalues + self.prior


@dataclass(frozen=True)
class Risk:
    """An excess risk L(t) = ½ Σ weights·e^(−2·rates·t), as half a mean squared residual."""

    weights: Float[ndarray, " modes"]
    rates: Float[ndarray, " modes"]

    def __call__(self, times: Float[ndarray, " times"]) -> Float[ndarray, " times"]:
        return np.exp(-2 * np.outer(times, self.rates)) @ self.weights / 2

    def accuracy(
        self, times: Float[ndarray, " times"], tolerance: float
    ) -> Float[ndarray, " times"]:
        """The chance that a Gaussian residual's square is under `tolerance`: erf √(ε/4L)."""
        with np.errstate(divide="ignore", over="ignore"):
            return erf(np.sqrt(tolerance / (4 * self(times))))

    def time_to(self, accuracy: float, tolerance: float) -> float | None:
        """When the accuracy rises through this value, or None if it starts above it."""
        level = math.log(tolerance) - math.log(4 * erfinv(accuracy) ** 2)

        def above(t: float) -> float:
            return logsumexp(-2 * self.rates * t, b=self.weights / 2) - level

        if not above(0) > 0:
            return None
        # No mode is slower than the slowest, which bounds the time.
        return brentq(above, 0, above(0) / self.rates.min(), xtol=1e-300, rtol=1e-13, maxiter=2000)


@dataclass(frozen=True)
class Modes:
    """Eigenvalues ν of XᵀX/n, and each one's part of ‖μ₀ − μ∞‖² + tr(Σ₀ − A⁻¹)."""

    eigenvalues: Float[ndarray, " modes"]
    excess: Float[ndarray, " modes"]
    precisions: Precisions

    @property
    def training(self) -> Risk:
        """The excess risk on the training inputs."""
        return Risk(self.eigenvalues * self.excess, self.precisions.rates(self.eigenvalues))

    @property
    def population(self) -> Risk:
        """The excess risk on new inputs of identity covariance."""
        return Risk(self.excess, self.precisions.rates(self.eigenvalues))


@dataclass(frozen=True)
class Flow:
    """The path on which variational inference takes a Gaussian to a linear model's posterior.

    Args:
        design: X, with one row of d inputs for each of n examples.
        targets: The target of each example.
        mean: μ₀, the mean of the Gaussian at the start.
        covariance: Σ₀, its covariance at the start.
        precisions: The weights of the data and of the prior.
    """

    design: Float[ndarray, "n d"]
    targets: Float[ndarray, " n"]
    mean: Float[ndarray, " d"]
    covariance: Float[ndarray, "d d"]
    precisions: Precisions

    def at(self, time: float) -> tuple[Float[ndarray, " d"], Float[ndarray, "d d"]]:
        """Follow the flow to a given time.

        Returns:
            The mean μ∞ + e^(−At)(μ₀ − μ∞), and the covariance A⁻¹ + e^(−At)(Σ₀ − A⁻¹)e^(−At).
        """
        _, basis, rates = self._spectrum
        mean, covariance = self.posterior
        decay = basis * np.exp(-rates * time) @ basis.T
        left = decay @ (self.covariance - covariance) @ decay
        return mean + decay @ (self.mean - mean), covariance + left

    @cached_property
    def posterior(self) -> tuple[Float[ndarray, " d"], Float[ndarray, "d d"]]:
        """The mean μ∞ and the covariance A⁻¹ of the exact posterior, at which the flow ends."""
        _, basis, rates = self._spectrum
        covariance = basis / rates @ basis.T
        noise_precision = self.precisions.data / len(self.design)
        return covariance @ self.design.T @ self.targets * noise_precision, covariance

    @property
    def modes(self) -> Modes:
        """The flow along each eigenvector, whose `training` and `population` are its two risks."""
        values, basis, _ = self._spectrum
        mean, covariance = self.posterior
        spread = (basis * ((self.covariance - covariance) @ basis)).sum(0)
        return Modes(values, ((self.mean - mean) @ basis) ** 2 + spread, self.precisions)

    @cached_property
    def _spectrum(self) -> tuple[ndarray, ndarray, ndarray]:
        values, basis = np.linalg.eigh(self.design.T @ self.design / len(self.design))
        values = values.clip(min=0)
        return values, basis, self.precisions.rates(values)


def even_modes(design: Float[ndarray, "n d"], precisions: Precisions) -> Modes:
    """The modes of any flow whose excess is 1, spread evenly. Its targets then change nothing."""
    values = np.linalg.eigvalsh(design.T @ design / len(design)).clip(min=0)
    return Modes(values, np.full(len(values), 1 / len(values)), precisions)


def marchenko_pastur(ratio: float, precisions: Precisions) -> Modes:
    """The modes of a standard normal design as d and n grow with d/n = `ratio` < 1.

    With ν = 1 + λ − 2√λ·cos θ the density is (2/π)·sin²θ/ν. That is smooth and periodic in θ, so
    the midpoint rule converges quickly, and its nodes crowd at the slow edge.
    """
    angles = (np.arange(_NODES) + 0.5) * math.pi / _NODES
    root = math.sqrt(ratio)
    values = (1 - root) ** 2 + 4 * root * np.sin(angles / 2) ** 2
    return Modes(values, 2 * np.sin(angles) ** 2 / values / _NODES, precisions)


def delay_formula(ratio: float, precisions: Precisions) -> float:
    """The gap between the two EU peaks as ε → 0: log(1/(1 − √λ)) / ((n/σ²)(1 − √λ)² + 1/τ²)."""
    edge = 1 - math.sqrt(ratio)
    return -math.log(edge) / (precisions.data * edge**2 + precisions.prior)


def epistemic(accuracy: Float[ndarray, " times"]) -> Float[ndarray, " times"]:
    """EU: the binary entropy of being within the tolerance, in nats."""
    return entr(accuracy) + entr(1 - accuracy)
