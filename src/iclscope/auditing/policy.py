"""What `predict` answers and promises, given the error and the coverage that were asked for."""

import math
from collections.abc import Iterator
from itertools import compress
from typing import TypedDict

import numpy as np

from iclscope.auditing import guarantee
from iclscope.auditing.answers import Answers
from iclscope.auditing.new_rows import NO_TEXT
from iclscope.auditing.predictor import Predictor
from iclscope.auditing.rows import Row, probabilities, unlisted
from iclscope.auditing.totals import Totals
from iclscope.errors import UserError
from iclscope.llm.interface import Scores

TOO_RISKY, NO_BOUND = "too risky", "no bound"

_ROUNDING = 1e-3  # A copy of a test row may score so much lower, and must still be in its set.
_UNCALIBRATED = (
    "This predictor gives no bound, and its label sets rule out nothing: it comes from a release "
    "that did not calibrate on a plain random sample of the rows. Repeat the audit's command."
)


class Guarantee(TypedDict):
    """The promise on the answered rows. `threshold` and `bound` are None if no row is answered."""

    max_error: float
    confidence: float
    threshold: float | None
    bound: float | None
    lowest_supported: float
    calibration_rows: int


class AbstentionPolicy:
    """Turns scores into `predict`'s columns, and holds the promises that go with them.

    Attributes:
        columns: The names of the columns that it adds to a row.
        guarantee: None if no bound was asked for, or if none can be given for these rows.
        coverage: The share of rows whose label set holds the true label. None likewise.
        notes: What the user should know of the promises.
    """

    def __init__(
        self, predictor: Predictor, max_error: float | None, coverage: float | None
    ) -> None:
        calibration, self._predictor = predictor.calibration, predictor
        for flag, value, usual in (("--max-error", max_error, 0.05), ("--coverage", coverage, 0.9)):
            if value is not None and not 0 < value < 1:
                raise UserError(
                    f"{flag} {value} is not between 0 and 1. For {usual:.0%}, use {usual}."
                )
            if value is not None and calibration and not calibration["rows"]:
                raise UserError(
                    f"{flag} needs labelled rows to calibrate on, and the audit scored none. "
                    "Audit a file that has labels."
                )
        self.columns = [
            *("prediction", "unanswered", "guess", "risk"),
            *(["label_set"] if coverage else []),
            *probabilities(predictor.labels, predictor.bias),
            "unlisted",
        ]
        self.guarantee: Guarantee | None = None
        self.coverage: float | None = None
        self.notes: list[str] = []
        self._max_error, self._set_threshold = max_error, math.inf
        if calibration and max_error:
            self._promise_bound(calibration, max_error)
        if calibration and coverage:
            self._promise_coverage(calibration, coverage)
        if not calibration and (max_error or coverage):
            self.notes.append(_UNCALIBRATED)
        if predictor.warning:
            self.notes.append(predictor.warning)

    def apply(self, scores: Scores) -> Iterator[Row]:
        """Our columns for each row, as they stand unless `review` withdraws a promise."""
        predictor, labels = self._predictor, self._predictor.labels
        answers = Answers(scores, predictor.bias, predictor.least_mass)
        probs, exact = np.exp(answers.log_probs).tolist(), scores.exact.tolist()
        sets = answers.sets(self._set_threshold).tolist()
        for index, reason in enumerate(answers.unanswered):
            row: Row = dict.fromkeys(self.columns)
            if "label_set" in row and reason != NO_TEXT:
                row["label_set"] = list(compress(labels, sets[index]))
            if not scores.unscored[index]:
                row |= probabilities(labels, probs[index])
                row["unlisted"] = unlisted(labels, exact[index])
            if reason is None:
                row["guess"] = labels[answers.labels[index]]
                row["risk"] = float(answers.risks[index])
                reason = self._objection(row["risk"])
            yield row | {"prediction": None if reason else row["guess"], "unanswered": reason}

    def review(self, totals: Totals) -> None:
        """Withdraw each promise that the new rows' own labels disprove."""
        if self.guarantee and self.guarantee["bound"]:
            self._review_bound(self.guarantee, self.guarantee["bound"], totals)
        if self.coverage and (calibration := self._predictor.calibration):
            self._review_coverage(calibration, self.coverage, totals)
        if self.coverage or (self.guarantee and self.guarantee["bound"]):
            self.notes.append("What is promised holds if these rows are drawn like the audit's.")

    def revised(self, row: Row) -> Row:
        """A row from `apply`, less whatever rested on a promise that has been withdrawn."""
        if row["prediction"] is not None and (objection := self._objection(row["risk"])):
            row = row | {"prediction": None, "unanswered": objection}
        if row.get("label_set") is not None and not self.coverage:
            row = row | {"label_set": list(self._predictor.labels)}
        return row

    def _objection(self, risk: float) -> str | None:
        """Why a guess of this risk may not be an answer."""
        if not self._max_error:
            return None
        if not self.guarantee:
            return NO_BOUND
        threshold = self.guarantee["threshold"]
        return TOO_RISKY if threshold is None or risk > threshold else None

    def _promise_bound(self, calibration: guarantee.Calibration, max_error: float) -> None:
        level = guarantee.select_level(calibration["levels"], max_error)
        lowest = min(level["bound"] for level in calibration["levels"])
        self.guarantee = Guarantee(
            max_error=max_error,
            confidence=calibration["confidence"],
            threshold=level["threshold"] if level else None,
            bound=level["bound"] if level else None,
            lowest_supported=lowest,
            calibration_rows=calibration["rows"],
        )
        if not level:
            self.notes.append(
                f"No row is answered: the audit's {calibration['rows']:,} test rows support no "
                f"error under {math.ceil(1000 * lowest) / 10:g}%. One of {100 * max_error:g}% "
                f"needs at least {guarantee.rows_needed(max_error):,} answered rows, with "
                "different texts and none wrong. Raise --max-error, or audit more rows or a "
                "better model."
            )

    def _promise_coverage(self, calibration: guarantee.Calibration, coverage: float) -> None:
        samples = calibration["conformity"], calibration["conformity_of_texts"]
        threshold = max(guarantee.set_threshold(scores, coverage) for scores in samples)
        self.coverage = coverage
        self._set_threshold = 1 - (1 - threshold) * (1 - _ROUNDING)
        if threshold > 1:
            self.notes.append(
                f"Every set holds every label: the audit's {min(map(len, samples)):,} answered "
                f"test texts are too few for --coverage {coverage}."
            )

    def _review_bound(self, promise: Guarantee, bound: float, totals: Totals) -> None:
        errors, graded = totals.graded - totals.right, totals.graded
        if not guarantee.disproves_bound(errors, graded, bound):
            return
        found = f"{errors:,} of the {graded:,} labelled rows that it let through are wrong"
        if guarantee.disproves_bound(errors, graded, promise["max_error"]):
            self.guarantee = None
            self._withdraw(f"The bound is withdrawn, and no row is answered: {found}.")
        else:
            promise["bound"] = promise["max_error"]
            self.notes.append(f"The audit's bound of {bound:.1%} is widened to yours: {found}.")

    def _review_coverage(
        self, calibration: guarantee.Calibration, coverage: float, totals: Totals
    ) -> None:
        misses, sets = totals.graded_sets - totals.covered, totals.graded_sets
        calibrated_on = min(len(calibration["conformity"]), len(calibration["conformity_of_texts"]))
        if guarantee.disproves_coverage(misses, sets, coverage, calibrated_on):
            self.coverage = None
            self._withdraw(
                f"The label sets are withdrawn, and rule out nothing: {misses:,} of the {sets:,} "
                "with a label missed it."
            )

    def _withdraw(self, why: str) -> None:
        self.notes.append(f"{why} These rows are unlike the audit's, so audit some of them.")
