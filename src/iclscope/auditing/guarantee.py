"""Answering only when it is safe: a bound on the error among answered rows, and label sets.

Both hold for new rows that are drawn like the calibration rows, under the same model and prompt.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Bool, Float
from scipy import stats

CONFIDENCE = 0.9
THRESHOLDS = 10

Level = Mapping[str, Any]

_EACH = (1 - CONFIDENCE) / THRESHOLDS  # The chance that one threshold's bound may fail.


def fix_thresholds(risks: Float[np.ndarray, " rows"]) -> list[float]:
    """The risks under which a tenth, two tenths, … of the rows lie. The last lets all through.

    These must not be the calibration rows. With none, the thresholds are evenly spaced.
    """
    shares = np.arange(1, THRESHOLDS) / THRESHOLDS
    known = risks[np.isfinite(risks)]
    return sorted({*(np.quantile(known, shares) if len(known) else shares / 2).tolist(), 1.0})


def calibrate(
    thresholds: Sequence[float], risks: Float[np.ndarray, " rows"], wrong: Bool[np.ndarray, " rows"]
) -> list[dict[str, Any]]:
    """For each threshold, the rows that it answers, their errors, and a bound on the error rate.

    The bounds are Clopper and Pearson's, and all hold at once with `CONFIDENCE`. So any one of
    them may be picked afterwards (Geifman and El-Yaniv 2017).
    """
    levels = []
    for threshold in thresholds:
        answered, errors = int((risks <= threshold).sum()), int(wrong[risks <= threshold].sum())
        bound = stats.beta.ppf(1 - _EACH, errors + 1, answered - errors) if errors < answered else 1
        levels.append(
            {"threshold": threshold, "answered": answered, "errors": errors, "bound": float(bound)}
        )
    return levels


def loosest(levels: Sequence[Level], max_error: float) -> Level | None:
    """The level that answers most within the bound, if any is within it."""
    return next((level for level in reversed(levels) if level["bound"] <= max_error), None)


def rows_needed(max_error: float) -> int:
    """The fewest answered rows, none of them wrong, that support a bound."""
    return math.ceil(math.log(_EACH) / math.log1p(-max_error))


def set_threshold(scores: Sequence[float], coverage: float) -> float:
    """Split conformal prediction: a set holds each label whose 1 − p is at most this.

    `scores` are 1 − p(true label) on the calibration rows. If they are too few, it holds them all.
    """
    rank = math.ceil(round((len(scores) + 1) * coverage, 9))
    return sorted(scores)[rank - 1] if rank <= len(scores) else math.inf
