"""What a sample of the new rows shows: whether they have drifted, and what their labels say."""

from functools import cached_property
from itertools import compress
from typing import TypedDict

import numpy as np

from iclscope.auditing import drift
from iclscope.auditing.drift import DriftTest, Profile
from iclscope.auditing.guarantee import FixedSequence, GradedRows
from iclscope.auditing.new_rows import NO_LABEL, RowSample
from iclscope.auditing.predictor import PredictorRecord


class DriftSummary(TypedDict):
    """Whether the new rows differ from the audit's by enough to matter.

    Attributes:
        evidence: What moved, or else what was tested.
        untested: The tests that these rows or this predictor gave too little for.
        restored: Whether labels on the new rows gave a new bound.
    """

    detected: bool
    evidence: str
    tests: list[DriftTest]
    untested: list[str]
    restored: bool


class Review:
    """Compares the new rows with the audit's.

    Args:
        sample: A random sample of the new rows.
        labelled: One of those that have a label.

    Attributes:
        labelled: That sample, less the texts that had a part in the predictor.
        has_seen_labels: Whether there were any such texts.
    """

    def __init__(self, predictor: PredictorRecord, sample: RowSample, labelled: RowSample) -> None:
        self._predictor = predictor
        self._sample = sample
        self.labelled = self._unseen(labelled)
        self.has_seen_labels = len(self.labelled.texts) < len(labelled.texts)

    @cached_property
    def labelled_texts(self) -> RowSample:
        """The labelled rows, with each text once."""
        checksums = list(map(drift.checksum, self.labelled.texts))
        return self.labelled.subset(np.unique(checksums, return_index=True)[1])

    @cached_property
    def labels_are_random(self) -> bool:
        """Whether the labelled rows look like a random few, and not like the hard ones, say."""
        profiles = [_profile(self._unseen(self._unlabelled)), _profile(self.labelled)]
        if min(profile.texts for profile in profiles) < drift.FEWEST_ROWS:
            return True
        tests = drift.compare(profiles[0], profiles[1], self._predictor["labels"])
        return not any(test["moved"] for test in tests)

    def texts_among(self, marks: np.ndarray) -> int:
        """Count the different texts among the labelled rows that are marked."""
        return len(set(map(drift.checksum, compress(self.labelled.texts, marks))))

    def summary(self) -> DriftSummary:
        tests = self._tests()
        made = [test["name"] for test in tests]
        moved = {test["name"]: test["finding"] for test in tests if test["moved"]}
        if drift.WORDING in moved:  # Words that the audit never saw say nothing of a class.
            moved.pop(drift.CLASS_MIX, None)
        possible = list(drift.TESTS)
        if self._predictor["kind"] == "rival":
            possible.remove(drift.LABEL_MASS)
        return {
            "detected": bool(moved),
            "evidence": " ".join(moved.values()) or self._without_drift(made),
            "tests": tests,
            "untested": [name for name in possible if name not in made],
            "restored": False,
        }

    def sequence(self) -> FixedSequence:
        """Return the tests of a bound on the labelled rows. The audit's rows guide them."""
        calibration = self._predictor["calibration"]
        stored = (calibration["choosing"], calibration["test_rows"]) if calibration else ()
        guide = GradedRows.from_records(*stored)
        samples = [_graded(self.labelled), _graded(self.labelled_texts)]
        has_others = len(self._unlabelled.texts) >= len(self.labelled.texts) / 2
        return FixedSequence(samples, guide, _graded(self._unlabelled) if has_others else guide)

    @cached_property
    def _unlabelled(self) -> RowSample:
        return self._sample.subset(np.flatnonzero(self._sample.truth == NO_LABEL))

    def _unseen(self, sample: RowSample) -> RowSample:
        """The sample, less the texts that had a part in the predictor."""
        reference = self._predictor["reference"]
        return sample.subset(drift.unseen_rows(reference, sample.texts)) if reference else sample

    def _tests(self) -> list[DriftTest]:
        reference = self._predictor["reference"]
        calibration = self._predictor["calibration"]
        if not reference:
            return []
        new = _profile(self._unseen(self._sample))
        tests = drift.drift_tests(reference, new, self._predictor["labels"])
        if calibration and self.labels_are_random:
            texts = (len(calibration["test_texts"]["wrong"]), len(self.labelled_texts.texts))
            if min(texts) >= drift.FEWEST_ROWS:
                wrong = (np.array(calibration["test_rows"]["wrong"]), _graded(self.labelled).wrong)
                tests.append(drift.error_test(wrong, texts))
        return tests

    def _without_drift(self, made: list[str]) -> str:
        """Why no drift is reported, given the tests that were made."""
        if not self._predictor["reference"]:
            return (
                "Drift cannot be tested: this predictor holds too little of its audit's rows to "
                "compare their guesses, risks or words. Repeat the audit's command."
            )
        if not made:
            return (
                f"Drift cannot be tested: that takes {drift.FEWEST_ROWS} different texts among the "
                "audit's test rows, and as many new ones that had no part in the predictor."
            )
        evidence = f"The rows do not clearly differ from the audit's in: {', '.join(made)}."
        if drift.ERRORS not in made:
            evidence += " Only labels on some of them can show a change in what the labels mean."
        return evidence


def _profile(sample: RowSample) -> Profile:
    return Profile.of(sample.answers, sample.texts)


def _graded(sample: RowSample) -> GradedRows:
    return GradedRows.of(sample.answers, sample.truth)
