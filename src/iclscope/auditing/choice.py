"""Choosing a prompt on some of the labelled rows, and testing it on the others."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy.special import log_softmax, logsumexp

from iclscope.auditing import guarantee
from iclscope.auditing.data import shuffled
from iclscope.auditing.design import Prompt
from iclscope.auditing.estimates import balanced_share, share, share_difference
from iclscope.llm.interface import Scores

FEWEST = 40  # Labelled texts, below which no prompt is chosen and all of them test the first.

Rows = Int[np.ndarray, " rows"]

_ENOUGH, _PLENTY = 100, 500  # Rows to choose on. Past the first, a third are taken.
_DOMINANT = 2 / 3  # The share of one label, past which plain accuracy rewards always giving it.
_ERRORS = (0.05, 0.1, 0.2)  # The bounds for which the share answered is reported.


@dataclass(frozen=True)
class Tried:
    """A prompt's scores on the items, and on the empty inputs."""

    prompt: Prompt
    items: Scores
    empty: Scores


@dataclass(frozen=True)
class Answers:
    """What follows from a prompt's scores, once `bias` is taken from each label's."""

    scores: Scores
    bias: Float[np.ndarray, " labels"]

    @cached_property
    def log_probs(self) -> Float[np.ndarray, "items labels"]:
        return log_softmax(self.scores.log_probs.double().numpy() - self.bias, axis=-1)

    @cached_property
    def labels(self) -> Int[np.ndarray, " items"]:
        """−1 where the highest score is only a bound, so that the answer is not known."""
        best = self.log_probs.argmax(-1)
        return np.where(self.scores.exact.numpy()[np.arange(len(best)), best], best, -1)

    @cached_property
    def risks(self) -> Float[np.ndarray, " items"]:
        """The probability of the other labels. No threshold lets an unknown answer through."""
        others = np.exp(np.sort(self.log_probs)[:, :-1]).sum(-1)
        return np.where(self.labels < 0, np.inf, others)

    def sets(self, threshold: float) -> Bool[np.ndarray, "items labels"]:
        return 1 - np.exp(self.log_probs) <= threshold


@dataclass(frozen=True)
class Candidate:
    tried: Tried
    calibrated: bool
    answers: Answers


def candidates(prompts: Sequence[Tried]) -> Iterator[Candidate]:
    """Each prompt as it is, and with its prediction for empty inputs divided out."""
    for tried in prompts:
        yield Candidate(
            tried, False, Answers(tried.items, np.zeros(tried.items.log_probs.shape[1]))
        )
        if tried.empty.exact.all():
            each = log_softmax(tried.empty.log_probs.double().numpy(), axis=-1)
            yield Candidate(tried, True, Answers(tried.items, log_softmax(logsumexp(each, axis=0))))


class Choice:
    """The candidate that does best on the `choosing` rows, as judged by the `testing` rows.

    Args:
        offered: The first is taken if the rows are too few to choose.
        truth: Each item's label, or −1.
        rows: The items to use: those with a label, one for each text.
    """

    def __init__(
        self, offered: Sequence[Candidate], truth: Int[np.ndarray, " items"], rows: Rows, seed: int
    ) -> None:
        count = len(rows)
        size = min(count // 2, max(_ENOUGH, count // 3), _PLENTY) if count >= FEWEST else 0
        # Evenly spaced among the rows of each label, so that a rare one is on both sides.
        order = np.array(sorted(shuffled(rows.tolist(), seed, "split"), key=truth.item), int)
        taken = np.diff(np.arange(count + 1) * size // max(count, 1)) > 0
        self.choosing, self.testing = order[taken], order[~taken]
        self._truth, self._offered = truth, len(offered)
        self._counts = np.bincount(truth[self.choosing], minlength=1)
        self._balanced = bool(self._counts.max() > _DOMINANT * size)
        self.best = max(offered, key=self._merit) if size else offered[0]
        self._first = offered[0].answers

        answers, tested = self.best.answers, self.testing
        self.levels = guarantee.calibrate(
            guarantee.fix_thresholds(answers.risks[self.choosing]),
            answers.risks[tested],
            answers.labels[tested] != truth[tested],
        )
        # The testing rows pick the threshold, so the share that it answers is taken from others.
        apart = answers.risks[self.choosing if size else tested]
        for level in self.levels if len(apart) else ():
            level["share"] = share(apart <= level["threshold"]).record()
        self.conformity = sorted((1 - np.exp(answers.log_probs[tested, truth[tested]])).tolist())

    def summary(self) -> dict[str, Any]:
        """`accuracy` and all that follows it are of the testing rows, and None without any."""
        found = {
            "shots": len(self.best.tried.prompt),
            "calibrated": self.best.calibrated,
            "candidates": self._offered if len(self.choosing) else 1,
            "chosen_by": "balanced accuracy" if self._balanced else "accuracy",
            "chosen_on": len(self.choosing),
            "tested_on": len(self.testing),
            "rows_needed": FEWEST,
        }
        if not len(self.testing):
            keys = ("accuracy", "interval", "balanced", "majority", "over_majority", "over_first")
            return found | dict.fromkeys(keys) | {"selective": None}
        truth = self._truth[self.testing]
        right = self.best.answers.labels[self.testing] == truth
        commonest = truth == np.bincount(truth).argmax()
        accuracy = share(right)
        return found | {
            "accuracy": accuracy.value,
            "interval": [float(accuracy.low), float(accuracy.high)],
            "balanced": {**balanced_share(right, truth).record(), "chance": 1 / len(set(truth))},
            "majority": float(commonest.mean()),
            "over_majority": share_difference(right, commonest).record(),
            "over_first": share_difference(
                right, self._first.labels[self.testing] == truth
            ).record(),
            "selective": {
                "confidence": guarantee.CONFIDENCE,
                "levels": self.levels,
                "at": [
                    {
                        "max_error": error,
                        "rows_needed": guarantee.rows_needed(error),
                        "share": (guarantee.loosest(self.levels, error) or {}).get("share"),
                    }
                    for error in _ERRORS
                ],
            },
        }

    def _merit(self, candidate: Candidate) -> tuple[float, float]:
        """Accuracy, and among equals the log-probability of the true labels."""
        rows, answers = self.choosing, candidate.answers
        truth = self._truth[rows]
        weights = 1 / self._counts[truth] if self._balanced else np.ones(len(rows))
        right = float(weights @ (answers.labels[rows] == truth))
        return round(right, 9), weights @ answers.log_probs[rows, truth]
