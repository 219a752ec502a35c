"""M* as a power of a model's weights times a power of its prompts, and how far to trust that."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np
from jaxtyping import Float

from iclscope.intervals import Estimate, all_of
from iclscope.studies.effects import Effect

_TOLERATED = (0.67, 1.5)  # A threshold that the law was not fitted to, over the law's value.


@dataclass(frozen=True)
class PowerLaw:
    """The law, fitted to each seed's thresholds by least squares.

    Attributes:
        weights: The size of each rung, rising.
        prompts: The lengths of training, rising.
        log2_thresholds: They are infinite where M* lay outside the task counts.
    """

    weights: Sequence[int]
    prompts: Sequence[int]
    log2_thresholds: Float[np.ndarray, "seeds rungs lengths"]

    def exponents(self) -> tuple[Effect, Effect]:
        """The power of the weights, and that of the prompts. Each is claimed to be positive."""
        _, of_weights, of_prompts = self._coefficients()
        return (
            Effect("The power of the weights", of_weights, above=0),
            Effect("The power of the training prompts", of_prompts, above=0),
        )

    def miss(self) -> Effect:
        """The top rung's last M*, over that of a law that saw neither its size nor its length."""
        blind = PowerLaw(self.weights[:-1], self.prompts[:-1], self.log2_thresholds[:, :-1, :-1])
        predicted = blind._predicted(self.weights[-1], self.prompts[-1])
        logs = math.log(2) * (self.log2_thresholds[:, -1, -1] - predicted)
        return Effect.ratio("The measured M* over the predicted", logs, *_TOLERATED)

    def lead(self) -> Effect:
        """By what factor the law misses that M* less than a forecast of no growth does.

        Where M* hardly grows, any law comes near it, so that a small miss alone shows nothing.
        """
        with np.errstate(invalid="ignore"):
            growth = self.log2_thresholds[:, -1, -1] - self.log2_thresholds[:, -2, -2]
        logs = math.log(2) * np.abs(growth) - np.abs(self.miss().sample)
        return Effect.ratio("The miss of no growth over the law's", logs, above=1)

    def predicts(self) -> bool:
        """Whether the law passed its test on a rung that it had not seen."""
        tests = self.miss(), self.lead()
        return all_of(test.verdict(test.estimate()) for test in tests) == "holds"

    def forecast(self, weights: int, prompts: int) -> Estimate | None:
        """log₂ M* of a larger model or a longer run, or None unless the law passed its test.

        The seeds' interval is widened by the worst miss that the test allows, once for each time
        that the forecast reaches as far past the data as the test did.
        """
        if not self.predicts():
            return None
        missed = self.miss().estimate()
        tested = self._reach(self.weights[-1], self.prompts[-1], last=-2)
        reach = self._reach(weights, prompts, last=-1) / tested
        margin = reach * max(-missed.low, missed.high) / math.log(2)
        value, low, high = Effect("", self._predicted(weights, prompts)).estimate()
        return Estimate(value, low - margin, high + margin)

    def _reach(self, weights: int, prompts: int, last: int) -> float:
        """The doublings of the weights or the prompts past those at `last`, whichever is more."""
        return math.log2(max(weights / self.weights[last], prompts / self.prompts[last], 1))

    def _predicted(self, weights: int, prompts: int) -> Float[np.ndarray, " seeds"]:
        return _terms(weights, prompts) @ self._coefficients()

    def _coefficients(self) -> Float[np.ndarray, "3 seeds"]:
        """They are NaN for a seed with a threshold that was not found."""
        terms = np.array([_terms(*point) for point in product(self.weights, self.prompts)])
        found = np.where(np.isfinite(self.log2_thresholds), self.log2_thresholds, np.nan)
        return np.linalg.pinv(terms) @ found.reshape(len(found), -1).T


def _terms(weights: int, prompts: int) -> Float[np.ndarray, " 3"]:
    return np.array([1, math.log2(weights), math.log2(prompts)])
