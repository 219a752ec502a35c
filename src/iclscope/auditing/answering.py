"""From a new row's scores to its answer or the reason for none, and the totals over a file."""

import math
from collections import Counter
from functools import lru_cache
from itertools import compress

import numpy as np

from iclscope.auditing import guarantee
from iclscope.auditing.choice import Answers
from iclscope.auditing.labels import resolve
from iclscope.auditing.predictor import Predictor
from iclscope.auditing.rows import Row, probabilities, unlisted
from iclscope.errors import UserError
from iclscope.llm.interface import Scores

_ASSUMES = (
    "The bound and the label sets hold if these rows are drawn like the audit's labelled ones."
)


class Rule:
    """What is made of a row's scores, given the error and the coverage that were asked for."""

    def __init__(
        self, predictor: Predictor, max_error: float | None, coverage: float | None
    ) -> None:
        calibration, self._predictor = predictor.record["calibration"], predictor
        count = len(calibration["conformity"])
        for flag, value, usual in (("--max-error", max_error, 0.05), ("--coverage", coverage, 0.9)):
            if value is not None and not 0 < value < 1:
                raise UserError(
                    f"{flag} {value} is not between 0 and 1. For {usual:.0%}, use {usual}."
                )
            if value is not None and not count:
                raise UserError(
                    f"{flag} needs labelled rows to calibrate on, and the audit scored none. "
                    "Audit a file that has labels."
                )
        self.notes = [_ASSUMES] if max_error or coverage else []
        self.guarantee, self._threshold, self._set_threshold = None, 1.0, None
        if max_error:
            level = guarantee.loosest(calibration["levels"], max_error)
            supported = min(level["bound"] for level in calibration["levels"])
            self._threshold = level["threshold"] if level else -1
            self.guarantee = {
                "max_error": max_error,
                "confidence": calibration["confidence"],
                "threshold": level and level["threshold"],
                "bound": level and level["bound"],
                "lowest_supported": supported,
                "calibration_rows": count,
            }
            if not level:
                self.notes = [
                    f"No row is answered: the audit's {count:,} test rows support no error under "
                    f"{math.ceil(1000 * supported) / 10:g}%. One of {100 * max_error:g}% needs at "
                    f"least {guarantee.rows_needed(max_error):,} answered rows with none wrong. "
                    "Raise --max-error, or audit more rows or a better model."
                ]
        if coverage:
            self._set_threshold = guarantee.set_threshold(calibration["conformity"], coverage)
            if self._set_threshold > 1:
                self.notes.append(
                    f"Every set holds every label: the audit's {count:,} test rows are too few for "
                    f"--coverage {coverage}."
                )
        self.columns = [
            *("prediction", "unanswered", "guess", "risk"),
            *["label_set"] * bool(coverage),
            *probabilities(predictor.labels, predictor.bias),
            "unlisted",
        ]

    def apply(self, scores: Scores | str) -> Row:
        row = dict.fromkeys(self.columns)
        if isinstance(scores, str):
            return row | {"unanswered": scores}
        labels, answers = self._predictor.labels, Answers(scores, self._predictor.bias)
        row |= probabilities(labels, np.exp(answers.log_probs[0]))
        row["unlisted"] = unlisted(labels, scores.exact[0])
        if self._set_threshold is not None:
            row["label_set"] = list(compress(labels, answers.sets(self._set_threshold)[0]))
        if answers.labels[0] < 0:
            return row | {"unanswered": "not listed"}
        row |= {"guess": labels[answers.labels[0]], "risk": float(answers.risks[0])}
        if answers.risks[0] > self._threshold:
            return row | {"unanswered": "too risky"}
        return row | {"prediction": row["guess"]}


class Counts:
    """Running totals of the rows, and of how they compare with any labels that the data has."""

    def __init__(self, predictor: Predictor) -> None:
        self._totals: Counter[str] = Counter()
        self._reasons: Counter[str] = Counter()
        self._stranger = ""
        cells = predictor.record["label_cells"]
        names = {name: name for name in predictor.labels if name not in cells.values()} | cells

        @lru_cache(1000)
        def meant(cell: str) -> str | None:
            """The label's name, or "" for one that the audit did not have, or None for no label."""
            try:
                labels = resolve([(cell, "")], names)
            except UserError:
                return ""
            return labels.names[labels.index[cell]] if cell in labels.index else None

        self._meant = meant

    def add(self, row: Row, cell: str, number: int) -> None:
        truth, answered = self._meant(cell) if cell else None, row["prediction"] is not None
        labels = row.get("label_set")
        if not answered:
            self._reasons[row["unanswered"]] += 1
        if truth == "":
            self._stranger = self._stranger or f"{cell[:60]!r} in row {number}"
        self._totals.update(
            items=1,
            answered=answered,
            strangers=truth == "",
            graded=answered and truth is not None,
            right=answered and row["prediction"] == truth,
            sets=labels is not None,
            set_sizes=len(labels or ()),
            graded_sets=labels is not None and truth is not None,
            covered=truth in (labels or ()),
        )

    def summary(self) -> Row:
        return {
            "items": self._totals["items"],
            "answered": int(self._totals["answered"]),
            "unanswered": dict(self._reasons),
            "graded": int(self._totals["graded"]),
            "accuracy": self._share("right", "graded"),
        }

    def sets(self, coverage: float | None) -> Row | None:
        size, covered = self._share("set_sizes", "sets"), self._share("covered", "graded_sets")
        return {"coverage": coverage, "mean_size": size, "covered": covered} if coverage else None

    def notes(self) -> list[str]:
        if not self._stranger:
            return []
        return [
            f"Rows with a label that the audit did not have count as wrong: "
            f"{self._totals['strangers']:,}, such as {self._stranger}."
        ]

    def _share(self, part: str, whole: str) -> float | None:
        return self._totals[part] / self._totals[whole] if self._totals[whole] else None
