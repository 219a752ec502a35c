"""From a prompt's scores to its answers and their risks. The audit and `predict` share this."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy.special import log_softmax

from iclscope.auditing.report.advice import LOW_MASS
from iclscope.llm.interface import Scores

REFUSED, NOT_LISTED = "refused", "not listed"

_USUAL = 0.9  # The quantile of the labels' mass that is usual, even if most rows are refused.
_REFUSAL = 0.05  # The share of the usual mass under which a row counts as refused.


@dataclass(frozen=True)
class Answers:
    """What follows from a prompt's scores.

    Attributes:
        scores: The model's own, not normalised.
        bias: Taken from each label's score.
        least_mass: The model has refused a row if its labels together have less than this.
    """

    scores: Scores
    bias: Float[np.ndarray, " labels"]
    least_mass: float = 0

    @cached_property
    def log_probs(self) -> Float[np.ndarray, "items labels"]:
        return log_softmax(self.scores.log_probs.double().numpy() - self.bias, axis=-1)

    @cached_property
    def unanswered(self) -> list[str | None]:
        """Why each row has no answer, or None if it has one."""
        best = self.log_probs.argmax(-1)
        listed = self.scores.exact.numpy()[np.arange(len(best)), best]
        refused = label_mass(self.scores) < self.least_mass
        own = np.where(refused, REFUSED, np.where(listed, "", NOT_LISTED)).tolist()
        return [a or b or None for a, b in zip(self.scores.unscored, own, strict=True)]

    @cached_property
    def labels(self) -> Int[np.ndarray, " items"]:
        """−1 where a row has no answer."""
        answered = np.array([reason is None for reason in self.unanswered], bool)
        return np.where(answered, self.log_probs.argmax(-1), -1)

    @cached_property
    def risks(self) -> Float[np.ndarray, " items"]:
        """The probability of the other labels. With no answer it is past every threshold."""
        others = np.exp(np.sort(self.log_probs)[:, :-1]).sum(-1)
        return np.where(self.labels < 0, np.inf, others)

    def sets(self, threshold: float) -> Bool[np.ndarray, "items labels"]:
        """The labels whose 1 − p is within the threshold. A row with no answer rules out none."""
        return (1 - np.exp(self.log_probs) <= threshold) | (self.labels < 0)[:, None]


def label_mass(scores: Scores) -> Float[np.ndarray, " items"]:
    """The probability of all the labels together, or an upper bound on it."""
    return scores.log_probs.double().exp().sum(-1).clamp(max=1).numpy()


def least_mass(masses: Float[np.ndarray, " rows"]) -> float:
    """The mass on the labels under which a row is a refusal, from that of some ordinary rows.

    A model that seldom writes a label on any row can still rank them, and has no refusals to tell.
    """
    usual = float(np.quantile(masses, _USUAL)) if len(masses) else 0
    return _REFUSAL * usual if usual >= LOW_MASS else 0
