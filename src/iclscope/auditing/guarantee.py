"""Answering only when it is safe: a bound on the error among answered rows, and label sets.

Both hold for new rows that are drawn like the calibration rows, under the same model and prompt.
Each is worked out on the sample of rows and on the sample of texts, and the weaker is promised.
"""

import math
from collections.abc import Sequence
from typing import TypedDict

import numpy as np
from jaxtyping import Float
from scipy import stats

from iclscope.auditing.answers import Answers
from iclscope.auditing.split import Rows, Split

CONFIDENCE = 0.9
THRESHOLDS = 10

_EACH = (1 - CONFIDENCE) / THRESHOLDS  # The chance that one threshold's bound may fail.
_DISPROOF = 0.01  # The chance that new labels withdraw a promise that is true.


class Level(TypedDict):
    """A threshold on the risk, the test rows that it answers, their errors, and its bound."""

    threshold: float
    answered: int
    errors: int
    bound: float


class Calibration(TypedDict):
    """What the test rows support. `conformity` is 1 − p(true label) on each that has an answer."""

    confidence: float
    rows: int
    levels: list[Level]
    conformity: list[float]
    conformity_of_texts: list[float]


def calibrate(answers: Answers, split: Split) -> Calibration:
    """Bound the error at thresholds that the choosing rows fix, and score the label sets.

    The bounds are Clopper and Pearson's, and all hold at once with `CONFIDENCE`. So any one of
    them may be picked afterwards (Geifman and El-Yaniv 2017).
    """
    truth = split.truth
    wrong = answers.labels != truth

    def counts(rows: Rows, threshold: float) -> tuple[int, int]:
        answered = rows[answers.risks[rows] <= threshold]
        return len(answered), int(wrong[answered].sum())

    def level(threshold: float) -> Level:
        answered, errors = counts(split.test_rows, threshold)
        bound = max(_bound(answered, errors), _bound(*counts(split.test_texts, threshold)))
        return Level(threshold=threshold, answered=answered, errors=errors, bound=bound)

    def conformity(rows: Rows) -> list[float]:
        answered = rows[answers.labels[rows] >= 0]
        return sorted((1 - np.exp(answers.log_probs[answered, truth[answered]])).tolist())

    return Calibration(
        confidence=CONFIDENCE,
        rows=len(split.test_rows),
        levels=[level(threshold) for threshold in _thresholds(answers.risks[split.choosing])],
        conformity=conformity(split.test_rows),
        conformity_of_texts=conformity(split.test_texts),
    )


def select_level(levels: Sequence[Level], max_error: float) -> Level | None:
    """The level that answers most within the bound, if any is within it."""
    return next((level for level in reversed(levels) if level["bound"] <= max_error), None)


def rows_needed(max_error: float) -> int:
    """The fewest answered rows, none of them wrong, that support a bound."""
    return math.ceil(math.log(_EACH) / math.log1p(-max_error))


def set_threshold(scores: Sequence[float], coverage: float) -> float:
    """Split conformal prediction: a set holds each label whose 1 − p is at most this.

    `scores` are 1 − p(true label) on the calibration rows. If they are too few, it holds them all.
    """
    rank = _rank(len(scores), coverage)
    return sorted(scores)[rank - 1] if rank <= len(scores) else math.inf


def disproves_bound(errors: int, answered: int, bound: float) -> bool:
    """Whether new rows have too many errors for the true rate to be within the bound."""
    return bool(stats.binom.sf(errors - 1, answered, bound) <= _DISPROOF)


def disproves_coverage(misses: int, sets: int, coverage: float, calibrated_on: int) -> bool:
    """Whether new rows' sets miss too often, given that one calibration may be an unlucky one.

    Over calibrations, the number of misses is beta-binomial.
    """
    rank = _rank(calibrated_on, coverage)
    if rank > calibrated_on or not misses:
        return False
    return bool(stats.betabinom.sf(misses - 1, sets, calibrated_on + 1 - rank, rank) <= _DISPROOF)


def _thresholds(risks: Float[np.ndarray, " rows"]) -> list[float]:
    """The risks under which a tenth, two tenths, … of the rows lie. The last lets all through.

    These must not be the calibration rows. With none, the thresholds are evenly spaced.
    """
    shares = np.arange(1, THRESHOLDS) / THRESHOLDS
    known = risks[np.isfinite(risks)]
    return sorted({*(np.quantile(known, shares) if len(known) else shares / 2).tolist(), 1.0})


def _bound(answered: int, errors: int) -> float:
    if errors == answered:
        return 1.0
    return float(stats.beta.ppf(1 - _EACH, errors + 1, answered - errors))


def _rank(count: int, coverage: float) -> int:
    return math.ceil(round((count + 1) * coverage, 9))
