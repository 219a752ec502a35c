"""What `predict` answers and promises, given the error and the coverage that were asked for."""

import math
from collections.abc import Sequence
from typing import Literal, TypedDict

import numpy as np
from jaxtyping import Bool

from iclscope.auditing import guarantee
from iclscope.auditing.answers import Answers
from iclscope.auditing.guarantee import FixedSequence
from iclscope.auditing.predictor import PredictorRecord
from iclscope.auditing.report.words import percent, quoted
from iclscope.auditing.review import DriftSummary, Review
from iclscope.errors import UserError

TOO_RISKY = "too risky"
NO_BOUND = "no bound"
DRIFT = "drift"

CalibrationSource = Literal["audit", "new rows"]

_ROUNDING = 1e-3  # A copy of a test row may score so much lower, and must still be in its set.
_UNCALIBRATED = (
    "This predictor's audit did not calibrate on a plain random sample, so it gives no bound and "
    "no label sets of its own. Repeat the audit's command, or label some of these rows at random."
)


class Guarantee(TypedDict):
    """The promise on the answered rows.

    Attributes:
        bound: The most that their error is, or null if no row is answered.
        threshold: The highest risk that is answered. It is null with no bound, or one per class.
        per_class: If the bound holds for each label's answers, each label's threshold or null.
        lowest_supported: About the lowest bound on all answers together that would have passed.
        calibrated_on: Whose labelled rows the bound rests on.
    """

    max_error: float
    confidence: float
    threshold: float | None
    per_class: dict[str, float | None] | None
    bound: float | None
    lowest_supported: float
    calibration_rows: int
    calibrated_on: CalibrationSource


class AbstentionPolicy:
    """Decides which guesses are answers, and holds the promises that go with them.

    Its first promises are the audit's. `review` settles them, before any row is written.

    Attributes:
        guarantee: None if no bound was asked for, or if none can be given for these rows.
        coverage: The share of rows whose label set holds the true label, or None likewise.
        notes: What the user should know of the promises.
    """

    def __init__(
        self,
        predictor: PredictorRecord,
        max_error: float | None,
        coverage: float | None,
        per_class: bool,
        accept_drift: bool,
    ) -> None:
        _check_request(predictor, max_error, coverage, per_class)
        self._predictor = predictor
        self._labels = predictor["labels"]
        self._max_error = max_error
        self._asked_coverage = coverage
        self._per_class = per_class
        self._accept_drift = accept_drift

        self.guarantee: Guarantee | None = None
        self.coverage: float | None = None
        self._thresholds = np.full(len(self._labels), -1.0 if max_error else 1.0)
        self._objection = TOO_RISKY  # To a guess whose risk is past its threshold.
        self._set_threshold = math.inf
        self._set_rows = 0
        self._bound_notes: list[str] = []
        self._set_notes: list[str] = []
        self._drift_notes: list[str] = []

        calibration = predictor["calibration"]
        if calibration and max_error:
            self._promise_bound(guarantee.audit_sequence(calibration), "audit")
        if calibration and coverage:
            self._promise_coverage([calibration["conformity"], calibration["conformity_of_texts"]])
        if not calibration and (max_error or coverage):
            self._objection = NO_BOUND
            self._bound_notes.append(_UNCALIBRATED)

    @property
    def notes(self) -> list[str]:
        notes = [*self._drift_notes, *self._bound_notes, *self._set_notes]
        if self._predictor["warning"]:
            notes.append(self._predictor["warning"])
        if missed := self._predictor["missed"]:
            notes.append(f"In its audit this predictor missed most rows of {quoted(missed)}.")
        return notes

    @property
    def has_sets(self) -> bool:
        """Whether label sets were asked for, though their promise may be withdrawn."""
        return self._asked_coverage is not None

    def unanswered(self, answers: Answers) -> list[str | None]:
        """Return why each row's guess is not an answer, or None where it is."""
        within = guarantee.is_answered(answers, self._thresholds).tolist()
        return [
            reason or (None if is_within else self._objection)
            for reason, is_within in zip(answers.unanswered, within, strict=True)
        ]

    def sets(self, answers: Answers) -> Bool[np.ndarray, "rows labels"]:
        """Mark the labels that each row's set holds."""
        return answers.sets(self._set_threshold)

    def review(self, review: Review) -> DriftSummary:
        """Withdraw each promise that the new rows break, and renew it if their labels allow."""
        drift = review.summary()
        has_drifted = drift["detected"]
        is_uncalibrated = self._predictor["calibration"] is None
        bound_fault = self._bound_disproof(review)
        set_fault = self._coverage_disproof(review)
        if has_drifted:
            self._drift_notes.append(f"These rows differ from the audit's. {drift['evidence']}")
        elif not drift["tests"]:
            self._drift_notes.append(drift["evidence"])

        if review.has_seen_labels:
            self._drift_notes.append(
                "Some labelled rows helped to choose or train the predictor, so the accuracy here "
                "flatters it."
            )

        if self._accept_drift and (has_drifted or bound_fault or set_fault):
            self.guarantee = None
            self.coverage = None
            faults = " ".join(filter(None, (bound_fault, set_fault)))
            self._drift_notes.append(f"{faults} With --accept-drift, nothing is promised.".strip())
            return drift
        if has_drifted or bound_fault or (is_uncalibrated and self._max_error):
            drift["restored"] = self._renew_bound(review, bound_fault, has_drifted)
        if self._asked_coverage and (has_drifted or set_fault or is_uncalibrated):
            self._renew_coverage(review, set_fault)
        if self.coverage or (self.guarantee and self.guarantee["bound"]):
            is_renewed = has_drifted or drift["restored"]
            self._set_notes.append(_assumption(is_renewed, self.guarantee is not None))
        return drift

    def _promise_bound(self, sequence: FixedSequence, source: CalibrationSource) -> None:
        assert self._max_error
        labels = self._labels
        thresholds = guarantee.label_thresholds(
            sequence, self._max_error, len(labels), self._per_class
        )
        by_label = dict(zip(labels, thresholds.tolist(), strict=True))
        refused = [label for label, threshold in by_label.items() if threshold < 0]
        answers_some = len(refused) < len(labels)
        self._thresholds = thresholds
        self._objection = TOO_RISKY
        self.guarantee = {
            "max_error": self._max_error,
            "confidence": guarantee.CONFIDENCE,
            "threshold": float(thresholds[0]) if answers_some and not self._per_class else None,
            "per_class": {**by_label, **dict.fromkeys(refused)} if self._per_class else None,
            "bound": self._max_error if answers_some else None,
            "lowest_supported": sequence.lowest_error(),
            "calibration_rows": len(sequence.samples[0].risks),
            "calibrated_on": source,
        }
        self._bound_notes = []
        if refused:
            lead = "No row is answered" + (f" as {quoted(refused, 'or')}" if answers_some else "")
            self._bound_notes.append(f"{lead}: {self._shortfall(self.guarantee, sequence)}")

    def _shortfall(self, promise: Guarantee, sequence: FixedSequence) -> str:
        """Why the calibration rows let no row be answered, or none with some label."""
        whose = "test rows of the audit" if promise["calibrated_on"] == "audit" else "labelled rows"
        note = (
            f"the {promise['calibration_rows']:,} {whose} do not show an error under "
            f"{percent(promise['max_error'])}. That needs at least {self._rows_needed(sequence):,} "
            f"answered rows{' for a label' if self._per_class else ''}, with different texts and "
            "none wrong. Label more rows, or audit a better model."
        )
        if not self._per_class and promise["max_error"] < promise["lowest_supported"] < 1:
            note += (
                f" A bound of {promise['lowest_supported']:.1%} would have passed, but one that is "
                f"picked for passing has less than {promise['confidence']:.0%} confidence."
            )
        return note

    def _rows_needed(self, sequence: FixedSequence) -> int:
        assert self._max_error
        tests = sequence.given(0, len(self._labels)) if self._per_class else sequence
        return tests.rows_needed(self._max_error)

    def _promise_coverage(self, samples: Sequence[Sequence[float]]) -> None:
        assert self._asked_coverage
        self.coverage = self._asked_coverage
        threshold = max(guarantee.set_threshold(scores, self.coverage) for scores in samples)
        self._set_threshold = 1 - (1 - threshold) * (1 - _ROUNDING)
        self._set_rows = min(map(len, samples))
        self._set_notes = []
        if threshold > 1:
            self._set_notes.append(
                f"Every set holds every label: {self._set_rows:,} labelled texts with a guess are "
                f"too few for --coverage {self.coverage}."
            )

    def _bound_disproof(self, review: Review) -> str | None:
        """How the new rows' labels disprove the bound, if they do."""
        if not (self._max_error and self.guarantee):
            return None
        answers = review.labelled.answers
        answered = guarantee.is_answered(answers, self._thresholds)
        groups = {"that it let through": answered}
        if self._per_class:
            groups = {
                f"that it let through as “{name}”": answered & (answers.guesses == label)
                for label, name in enumerate(self._labels)
            }
        for words, rows in groups.items():
            wrong = answers.guesses[rows] != review.labelled.truth[rows]
            texts = review.texts_among(rows)
            errors = round(texts * wrong.sum() / max(1, len(wrong)))
            if guarantee.disproves_bound(errors, texts, self._max_error, len(groups)):
                return (
                    f"The audit's bound is withdrawn: {wrong.sum():,} of {len(wrong):,} labelled "
                    f"rows {words} are wrong."
                )
        return None

    def _coverage_disproof(self, review: Review) -> str | None:
        """How the new rows' labels disprove the coverage, if they do."""
        if not self.coverage:
            return None
        truth = review.labelled.truth
        missed = ~covered(self.sets(review.labelled.answers), truth)
        texts = len(review.labelled_texts.texts)
        misses = round(texts * missed.sum() / max(1, len(missed)))
        if not guarantee.disproves_coverage(misses, texts, self.coverage, self._set_rows):
            return None
        return (
            f"The audit's label sets are withdrawn: {missed.sum():,} of {len(missed):,} with a "
            "label missed it."
        )

    def _renew_bound(self, review: Review, fault: str | None, has_drifted: bool) -> bool:
        """Put a bound from the new rows' labels in place of the audit's, or else answer no row.

        Returns:
            Whether there is a new bound.
        """
        obstacle: str | None = "To get a bound, pass --max-error with some rows labelled at random."
        if self._max_error:
            obstacle = self._bound_from_labels(review)
        if obstacle is None:
            self._bound_notes = [*filter(None, [fault]), *self._bound_notes]
            return True

        self.guarantee = None
        self._thresholds = np.full(len(self._labels), -1.0)
        self._objection = DRIFT if has_drifted and not fault else NO_BOUND
        self._bound_notes = [_UNCALIBRATED]
        if has_drifted or fault:
            otherwise = "Or pass --accept-drift, to answer with no promise."
            self._bound_notes = [*filter(None, [fault]), f"{obstacle} {otherwise}"]
        return False

    def _bound_from_labels(self, review: Review) -> str | None:
        """Promise a bound that rests on the labelled new rows, or say what stands in the way."""
        sequence = review.sequence()
        labelled = len(review.labelled.texts)
        each = " for each label" if self._per_class else ""
        advice = (
            "To get a new bound, label some of these rows at random: at least "
            f"{self._rows_needed(sequence):,}{each}, and as a rule a few hundred."
        )
        if not labelled:
            return advice
        if not review.labels_are_random:
            return f"The labelled rows are unlike the others, and cannot stand for them. {advice}"
        self._promise_bound(sequence, "new rows")
        if not (self.guarantee and self.guarantee["bound"]):
            return self._bound_notes[0]
        self._bound_notes.insert(0, f"The bound rests on the labels of {labelled:,} of these rows.")
        return None

    def _renew_coverage(self, review: Review, fault: str | None) -> None:
        """Calibrate the sets on the new rows' labels, or else have them rule out nothing."""
        assert self._asked_coverage
        samples = [
            guarantee.conformity(sample.answers, sample.truth)
            for sample in (review.labelled, review.labelled_texts)
        ]
        thresholds = [guarantee.set_threshold(scores, self._asked_coverage) for scores in samples]
        # A set can hold only the audit's labels, so at 1 even a full set misses too often.
        if review.labels_are_random and max(thresholds) < 1:
            self._promise_coverage(samples)
            note = f"The label sets rest on the labels of {len(samples[0]):,} of these rows."
        else:
            self.coverage = None
            self._set_threshold = math.inf
            note = "The label sets rule out nothing."
        self._set_notes = [*filter(None, (fault, note))]


def covered(sets: Bool[np.ndarray, "rows labels"], truth: np.ndarray) -> Bool[np.ndarray, " rows"]:
    """Mark the rows whose set holds the true label. No set holds one that the audit lacked."""
    return sets[np.arange(len(truth)), truth.clip(0)] & (truth >= 0)


def _assumption(is_renewed: bool, has_bound: bool) -> str:
    drawn = "these rows are drawn like the audit's"
    if is_renewed:
        drawn = "the labelled rows were drawn at random from these"
    named = ", and --max-error was not picked because it passed" if has_bound else ""
    return f"What is promised holds if {drawn}{named}."


def _check_request(
    predictor: PredictorRecord, max_error: float | None, coverage: float | None, per_class: bool
) -> None:
    calibration = predictor["calibration"]
    for flag, value, usual in (("--max-error", max_error, 0.05), ("--coverage", coverage, 0.9)):
        guarantee.check_share(flag, value, usual)
        if value is not None and calibration and not calibration["rows"]:
            raise UserError(
                f"{flag} needs labelled rows to calibrate on, and the audit scored none. "
                "Audit a file that has labels."
            )
    if per_class and max_error is None:
        raise UserError(
            "--per-class bounds the error of each label's answers, and no bound is named. "
            "Add one, such as --max-error 0.05."
        )
