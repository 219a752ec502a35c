"""The reading to go back to, where the evidence can tell.

A model fits what its examples share before it fits their noise. In between, its held-out answers
are nearest to the baseline's. So the best step is:

- an earlier one, if the model has since lost its fit, or moved clearly away from the baseline;
- else the last, if the estimate of its held-out skill is backed;
- else none.
"""

import math

from iclscope.evaluation.phases import CLEAR, RARE, ROOM, fit_of
from iclscope.runs.formats import Row

_LOST_FIT = 0.1  # A fall in training skill that the noise of training does not explain.
_NEAR = 0.35  # Of the variance of the classes: the most answers that may differ from a baseline's.
# The best is past once the distance from the baseline is so many times its least. A slighter rise
# will do for a classifier whose squared gap from the baseline has widened so many times as well.
_RISE, _SLIGHT_RISE, _WIDENING = 1.5, 1.15, 2.0


def is_worse(seen: Row, row: Row, other: Row) -> bool:
    """Whether the reading of `seen` and its held-out `row` is shown to be worse than `other`."""
    if "training_skill" not in other:
        return False
    if seen["skill"] is None and row["label_free_phase"] != "untrained":
        return False  # With no labels at all, it may only have grown less sure.
    if row["skill"] is None or other["skill"] is None:
        return fit_of(row) < fit_of(other) - _LOST_FIT
    if row.get("unskewed_training_skill") and _potential(row) > _potential(other):
        return False  # Its loss skews its probabilities, and it tells the classes apart better.
    return row["skill"] < other["skill"]


class BestStep:
    """Follows the readings in turn. With held-out labels, it takes the most skill.

    Attributes:
        step: The best reading so far, or None if the evidence cannot tell.
        fallback: The one reading before the last whose weights may still be needed.
    """

    def __init__(self) -> None:
        self.step: int | None = None
        self.fallback: int | None = None
        self._candidate: Row | None = None  # The reading to go back to, should there be cause.
        self._outgrown = False  # Whether the model has ever been clearly better than the baseline.

    def add(self, seen: Row, held_out: Row) -> None:
        self.step = held_out["step"]
        self.fallback = self._candidate["step"] if self._candidate else None
        if "training_skill" not in held_out:  # Format 1 has no skills.
            return
        if held_out["skill"] is not None:
            self._add_labelled(seen, held_out)
        elif "estimate_backed" in held_out:
            self._add_unlabelled(seen, held_out)
        else:
            self._add_judged(held_out)

    def _add_labelled(self, seen: Row, row: Row) -> None:
        if self._candidate and is_worse(seen, row, self._candidate):
            self.step = self._candidate["step"]
        else:
            self._candidate = row

    def _add_unlabelled(self, seen: Row, row: Row) -> None:
        earlier = self._candidate
        if earlier and is_worse(seen, row, earlier):
            self.step = earlier["step"]
            return
        if row["estimated_skill"] is not None and row.get("baseline_skill") is not None:
            lead = row["estimated_skill"] - row["baseline_skill"]
            self._outgrown |= min(lead, row["baseline_gap"]) > ROOM  # The gap limits any lead.
        backed, untrained = row["estimate_backed"], row["label_free_phase"] == "untrained"
        carries_over = backed and row["label_free_phase"] == "generalising"
        if not self._baseline_can_judge(seen, row):
            if backed and (earlier is None or fit_of(row) >= fit_of(earlier)):
                self._candidate = row
        elif untrained and not row["regressor"]:
            return  # Its likeliest classes are an accident, however near the baseline's.
        elif earlier is None or _distance(row) <= _distance(earlier):
            self._candidate = row
        elif not carries_over and self._has_drifted(seen, row, earlier):
            self.step = earlier["step"]
            return
        if not (backed or untrained):
            self.step = None

    def _add_judged(self, row: Row) -> None:
        """A reading of a release that recorded too little to judge it again keeps its verdict."""
        self.step = row["best_step"]
        if "baseline_distance" in row and _distance(row) <= _distance(self._candidate or {}):
            self._candidate = row

    def _baseline_can_judge(self, seen: Row, row: Row) -> bool:
        """Whether moving away from the baseline is a sign of getting worse."""
        if row.get("baseline_skill") is None or row.get("baseline_pretrained") or self._outgrown:
            return False
        if row["regressor"]:
            # Even with no skill its numbers are the best guess, unless it saw little of the data.
            return not row["baseline_partial"]
        return row["baseline_skill"] >= CLEAR and seen["class_variance"] >= RARE

    def _has_drifted(self, seen: Row, row: Row, nearest: Row) -> bool:
        distance, least = _distance(row), _distance(nearest)
        if row["regressor"]:
            return distance > _RISE * least
        if least > _NEAR * seen["class_variance"]:
            return False
        # Labels that are moved to one other class mislead the baseline's answers too, so that the
        # distance starts high. The probabilities still show the drift.
        widened = row["baseline_gap"] > _WIDENING * nearest.get("baseline_gap", math.inf)
        return distance > _RISE * least or (widened and distance > _SLIGHT_RISE * least)


def _distance(row: Row) -> float:
    return row.get("baseline_distance", math.inf)


def _potential(row: Row) -> float:
    return row.get("recalibrated_skill") or 0
