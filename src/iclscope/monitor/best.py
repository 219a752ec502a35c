"""The reading to go back to, where the evidence can tell.

A model fits what its examples share before it fits their noise. In between, its held-out answers
are nearest to the baseline's. So the best step is:

- an earlier one, if the model has since lost its fit, or moved clearly away from the baseline;
- else the last, if the estimate of its held-out skill is backed;
- else none.
"""

import math
from dataclasses import dataclass

from iclscope.evaluation.phases import CLEAR, RARE, ROOM, fit_of
from iclscope.evaluation.records import ReadingRow, value_of

_LOST_FIT = 0.1  # A fall in training skill that the noise of training does not explain.
_NEAR = 0.35  # Of the variance of the classes: the most answers that may differ from a baseline's.
_RISE = 1.5  # The best is past once the distance from the baseline is so many times its least.
_SLIGHT_RISE = 1.15  # So many times will do for a classifier,
_WIDENING = 2.0  # if its squared gap from the baseline has grown so many times as well.


@dataclass
class BestStep:
    """Follows the readings in turn. With held-out labels, it takes the most skill.

    Attributes:
        step: The best reading so far, or None if the evidence cannot tell.
        reserve: The held-out row of the reading to go back to, should there be cause.
        outgrew_baseline: Whether the model has ever been clearly better than the baseline.
    """

    step: int | None = None
    reserve: ReadingRow | None = None
    outgrew_baseline: bool = False

    @property
    def reserve_step(self) -> int | None:
        """The step of the `reserve`."""
        return self.reserve["step"] if self.reserve else None

    def add(self, seen: ReadingRow, held_out: ReadingRow) -> None:
        """Take the next reading into account, once its phase has been judged."""
        if self.reserve and is_worse(seen, held_out, self.reserve):
            self.step = self.reserve_step
        elif held_out["skill"] is not None:
            self.step = held_out["step"]
            self.reserve = held_out
        else:
            self.step = self._best_without_labels(seen, held_out)

    def _best_without_labels(self, seen: ReadingRow, row: ReadingRow) -> int | None:
        self.outgrew_baseline |= _outgrows_baseline(row)
        reserve = self.reserve
        is_backed = row["estimate_backed"]
        is_untrained = row["label_free_phase"] == "untrained"
        carries_over = is_backed and row["label_free_phase"] == "generalising"
        if not self._baseline_can_judge(seen, row):
            if is_backed and (reserve is None or fit_of(row) >= fit_of(reserve)):
                self.reserve = row
        elif is_untrained and not row["regressor"]:
            pass  # Its likeliest classes are an accident, however near the baseline's.
        elif reserve is None or _distance(row) <= _distance(reserve):
            self.reserve = row
        elif not carries_over and _has_drifted(seen, row, reserve):
            return reserve["step"]
        return row["step"] if is_backed or is_untrained else None

    def _baseline_can_judge(self, seen: ReadingRow, row: ReadingRow) -> bool:
        """Whether moving away from the baseline is a sign of getting worse."""
        baseline_skill = row.get("baseline_skill")
        if baseline_skill is None or row.get("baseline_pretrained") or self.outgrew_baseline:
            return False
        if row["regressor"]:
            # Even with no skill its numbers are the best guess, unless it saw little of the data.
            return not row["baseline_partial"]
        return baseline_skill >= CLEAR and seen["class_variance"] >= RARE


def is_worse(seen: ReadingRow, held_out: ReadingRow, other: ReadingRow) -> bool:
    """Whether a reading is shown to be worse than the one whose held-out row is `other`."""
    if seen["skill"] is None and held_out["label_free_phase"] != "untrained":
        return False  # With no labels at all, it may only have grown less sure.
    if held_out["skill"] is None or other["skill"] is None:
        return fit_of(held_out) < fit_of(other) - _LOST_FIT
    if held_out.get("unskewed_training_skill") and _recalibrated(held_out) > _recalibrated(other):
        return False  # Its loss skews its probabilities, and it tells the classes apart better.
    return held_out["skill"] < other["skill"]


def _outgrows_baseline(row: ReadingRow) -> bool:
    estimate = row["estimated_skill"]
    baseline_skill = row.get("baseline_skill")
    if estimate is None or baseline_skill is None:
        return False
    return min(estimate - baseline_skill, row["baseline_gap"]) > ROOM  # The gap limits any lead.


def _has_drifted(seen: ReadingRow, row: ReadingRow, nearest: ReadingRow) -> bool:
    distance = _distance(row)
    least = _distance(nearest)
    if row["regressor"]:
        return distance > _RISE * least
    if least > _NEAR * seen["class_variance"]:
        return False
    # Labels that are moved to one other class mislead the baseline's answers too, so that the
    # distance starts high. The probabilities still show the drift.
    has_widened = row["baseline_gap"] > _WIDENING * nearest.get("baseline_gap", math.inf)
    return distance > _RISE * least or (has_widened and distance > _SLIGHT_RISE * least)


def _distance(row: ReadingRow) -> float:
    return row.get("baseline_distance", math.inf)


def _recalibrated(row: ReadingRow) -> float:
    return value_of(row, "recalibrated_skill") or 0
