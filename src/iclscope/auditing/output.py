"""The rows that `predict` gives back, and their totals."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import compress
from typing import TypedDict

import numpy as np

from iclscope.auditing.answers import Answers
from iclscope.auditing.columns import (
    CellValue,
    TableRow,
    probability_columns,
    renamed,
    unlisted,
)
from iclscope.auditing.new_rows import NO_LABEL, NO_TEXT, NewRows, truth_of
from iclscope.auditing.policy import AbstentionPolicy, covered
from iclscope.files.tables import unused


class SetSummary(TypedDict):
    """The label sets.

    Attributes:
        coverage: The share of rows whose set is promised to hold the true label, or null.
        covered: The share of the labelled rows whose set does.
    """

    coverage: float | None
    mean_size: float | None
    covered: float | None


class Totals(TypedDict):
    """Counts of the rows, and how they compare with any labels in the data.

    Attributes:
        unanswered: The number of rows left unanswered, by reason.
        graded: The number of answered rows that have a label, of which `accuracy` is right.
    """

    items: int
    answered: int
    unanswered: dict[str, int]
    graded: int
    accuracy: float | None
    sets: SetSummary | None


class RowWriter:
    """Puts our columns beside the user's, and counts the rows as they pass."""

    def __init__(self, new: NewRows, policy: AbstentionPolicy, labels: Sequence[str]) -> None:
        self._new = new
        self._policy = policy
        self._labels = labels
        self._reasons: Counter[str | None] = Counter()
        self._right = _Mean()
        self._set_size = _Mean()
        self._covered = _Mean()

    def rows(self) -> Iterator[TableRow]:
        """Yield every row, in the data's order. Call it once."""
        for chunk, answers in self._new.answered_chunks():
            ours = self._columns(answers, truth_of(chunk))
            names = [*_own_names(self._new.columns, list(ours)), *ours]
            for row, values in zip(chunk, zip(*ours.values(), strict=True), strict=True):
                yield dict(zip(names, (*row.cells, *values), strict=True))

    def totals(self) -> Totals:
        """Return the totals of the rows that have been yielded."""
        sets: SetSummary = {
            "coverage": self._policy.coverage,
            "mean_size": self._set_size.value,
            "covered": self._covered.value,
        }
        return {
            "items": self._reasons.total(),
            "answered": self._reasons[None],
            "unanswered": {reason: count for reason, count in self._reasons.items() if reason},
            "graded": self._right.count,
            "accuracy": self._right.value,
            "sets": sets if self._policy.has_sets else None,
        }

    def _columns(self, answers: Answers, truth: np.ndarray) -> dict[str, Sequence[CellValue]]:
        labels = self._labels
        reasons = self._policy.unanswered(answers)
        is_answered = np.array([reason is None for reason in reasons])
        self._reasons.update(reasons)
        self._right.add((answers.guesses == truth)[is_answered & (truth != NO_LABEL)])

        guesses = [labels[guess] for guess in answers.guesses.tolist()]
        columns: dict[str, Sequence[CellValue]] = {
            "prediction": _where(is_answered, guesses),
            "unanswered": reasons,
            "guess": _where(answers.guesses >= 0, guesses),
            "risk": _where(answers.guesses >= 0, answers.risks.tolist()),
        }
        if self._policy.has_sets:
            columns["label_set"] = self._label_sets(answers, truth)
        probs = np.exp(answers.log_probs).T.tolist()
        for name, values in zip(probability_columns(labels), probs, strict=True):
            columns[name] = _where(answers.scored, values)
        bounded = [unlisted(labels, exact) for exact in answers.exact.tolist()]
        columns["unlisted"] = _where(answers.scored, bounded)
        return columns

    def _label_sets(self, answers: Answers, truth: np.ndarray) -> list[CellValue]:
        sets = self._policy.sets(answers)
        has_text = answers.reasons != NO_TEXT
        self._set_size.add(sets[has_text].sum(-1))
        self._covered.add(covered(sets, truth)[has_text & (truth != NO_LABEL)])
        return _where(has_text, [list(compress(self._labels, marks)) for marks in sets.tolist()])


class _Mean:
    """The mean of values that come a few at a time."""

    def __init__(self) -> None:
        self.count = 0
        self._total = 0

    def add(self, values: np.ndarray) -> None:
        self.count += len(values)
        self._total += int(values.sum())

    @property
    def value(self) -> float | None:
        return self._total / self.count if self.count else None


def _where(marks: np.ndarray, values: Sequence[CellValue]) -> list[CellValue]:
    """The values, with an empty cell wherever a row is not marked."""
    return [value if mark else None for mark, value in zip(marks.tolist(), values, strict=True)]


def _own_names(columns: Mapping[str, str], ours: Sequence[str]) -> list[str]:
    """For each of the data's columns, its own name unless another column has it."""
    keys: dict[str, str] = {}
    for key, name in columns.items():
        keys[unused(name or key, keys)] = key
    return list(renamed(keys, ours))
