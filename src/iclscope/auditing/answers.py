"""What a predictor makes of some rows: its guesses and their risks, in the audit and afterwards."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cached_property

import numpy as np
from jaxtyping import Bool, Float, Int, Shaped
from scipy.special import log_softmax

from iclscope.llm.interface import REFUSED, Scores

NOT_LISTED = "not listed"
TOO_CLOSE = "too close"

LOW_MASS = 0.1  # A model whose labels have less than this together would rather write other words.

Rows = Int[np.ndarray, " rows"]  # Places in a list of rows.

_USUAL = 0.9  # The quantile of the labels' mass that is usual, even if most rows are refused.
_REFUSAL = 0.05  # The share of the usual mass under which a row counts as refused.


@dataclass(frozen=True)
class Answers:
    """A predictor's output for each of some rows.

    Attributes:
        log_probs: Normalised over the labels. They mean nothing where `scored` is False.
        reasons: Why a row has no guess, or the empty string if it has one.
        exact: False where a label's probability rests on an upper bound.
        too_close: Whether the guess may lead only by the luck of sampled replies.
        masses: The probability that a language model gave all the labels together, or else one.
    """

    log_probs: Float[np.ndarray, "rows labels"]
    reasons: Shaped[np.ndarray, " rows"]
    scored: Bool[np.ndarray, " rows"]
    exact: Bool[np.ndarray, "rows labels"]
    too_close: Bool[np.ndarray, " rows"]
    masses: Float[np.ndarray, " rows"]

    @staticmethod
    def from_logits(
        logits: Float[np.ndarray, "rows labels"], reasons: Sequence[str] | None = None
    ) -> "Answers":
        """Return the answers of a trained classifier. A row with a reason was not scored."""
        count = len(logits)
        given = np.array([""] * count if reasons is None else reasons, str)
        return Answers(
            log_probs=log_softmax(logits, axis=-1),
            reasons=given,
            scored=given == "",
            exact=np.ones(logits.shape, bool),
            too_close=np.zeros(count, bool),
            masses=np.ones(count),
        )

    @staticmethod
    def from_scores(
        scores: Scores, bias: Float[np.ndarray, " labels"], least_mass: float = 0
    ) -> "Answers":
        """Return the answers of a prompt.

        Args:
            bias: Taken from each label's score.
            least_mass: The model has refused a row if its labels together have less than this.
        """
        log_probs = log_softmax(scores.log_probs.double().numpy() - bias, axis=-1)
        exact = scores.exact.numpy()
        masses = label_mass(scores)
        is_listed = exact[np.arange(len(exact)), log_probs.argmax(-1)]
        scored = scores.scored.numpy()
        reasons = np.select(
            [~scored, masses < least_mass, ~is_listed],
            [np.array([reason or "" for reason in scores.unscored], str), REFUSED, NOT_LISTED],
            "",
        )
        return Answers(log_probs, reasons, scored, exact, scores.too_close.numpy(), masses)

    def __len__(self) -> int:
        return len(self.log_probs)

    @cached_property
    def guesses(self) -> Int[np.ndarray, " rows"]:
        """Each row's likeliest label, or −1 if it has no guess."""
        return np.where(self.reasons == "", self.log_probs.argmax(-1), -1)

    @cached_property
    def risks(self) -> Float[np.ndarray, " rows"]:
        """The probability of the labels other than the guess, or infinity with no guess."""
        others = np.exp(np.sort(self.log_probs)[:, :-1]).sum(-1)
        return np.where(self.guesses < 0, np.inf, others)

    @cached_property
    def answerable_risks(self) -> Float[np.ndarray, " rows"]:
        """The risks that a threshold sees. A guess that is too close is past every threshold."""
        return np.where(self.too_close, np.inf, self.risks)

    @cached_property
    def unanswered(self) -> list[str | None]:
        """Why each row gets no answer at any threshold, or None."""
        reasons = np.where((self.reasons == "") & self.too_close, TOO_CLOSE, self.reasons)
        return [reason or None for reason in reasons.tolist()]

    def sets(self, threshold: float) -> Bool[np.ndarray, "rows labels"]:
        """Mark the labels whose 1 − p is within the threshold. With no guess, none is ruled out."""
        return (1 - np.exp(self.log_probs) <= threshold) | (self.guesses < 0)[:, None]

    def arrays(self) -> list[np.ndarray]:
        """Return the attributes, in the order that the constructor takes them."""
        return [getattr(self, field.name) for field in fields(self)]

    def subset(self, rows: np.ndarray) -> "Answers":
        """Return the answers to these rows, which are places or a mask."""
        return Answers(*(array[rows] for array in self.arrays()))

    def joined(self, *others: "Answers") -> "Answers":
        """Return these answers followed by the others'."""
        parts = [answers.arrays() for answers in (self, *others)]
        return Answers(*map(np.concatenate, zip(*parts, strict=True)))

    def replaced(self, rows: Rows, other: "Answers") -> "Answers":
        """Return a copy in which the answers to `rows` are the other's."""
        places = np.arange(len(self))
        places[rows] = len(self) + np.arange(len(other))
        return self.joined(other).subset(places)


def label_mass(scores: Scores) -> Float[np.ndarray, " rows"]:
    """Return the probability of all the labels together, or an upper bound on it."""
    return scores.log_probs.double().exp().sum(-1).clamp(max=1).numpy()


def refusal_mass(masses: Float[np.ndarray, " rows"]) -> float:
    """Return the mass on the labels under which a row is a refusal, from that of ordinary rows.

    A model that seldom writes a label on any row can still rank them, and has no refusals to tell.
    """
    usual = float(np.quantile(masses, _USUAL)) if len(masses) else 0
    return _REFUSAL * usual if usual >= LOW_MASS else 0
