"""A run's readings so far, and their summary: its events, its phase and its last figures."""

from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import cast

from iclscope.evaluation import phases
from iclscope.evaluation.events import ACCURATE, Timeline
from iclscope.evaluation.records import (
    FinalRow,
    PhaseInputs,
    PhaseVerdict,
    ReadingRow,
    Summary,
    number_of,
)


class History:
    """The readings of a run. Adding one, or asking for the summary, takes constant time.

    Args:
        seen: The split that training draws from.
        held_out: The split that tests generalisation.
        rows: The readings so far, each with a row for every split.
    """

    def __init__(self, seen: str, held_out: str, rows: Iterable[ReadingRow] = ()) -> None:
        self.rows: list[ReadingRow] = []
        self.steps: list[int] = []
        self.timeline = Timeline()
        self._seen = seen
        self._held_out = held_out
        self._training_skill = phases.SkillCurve()
        self._first_accurate: int | None = None
        self._last: dict[str, ReadingRow] = {}
        for _, reading in groupby(rows, lambda row: row["step"]):
            self.add(list(reading))

    def judged(
        self,
        step: int,
        seen: PhaseInputs,
        held_out: PhaseInputs,
        slopes: phases.Slopes = phases.SLOPES,
    ) -> PhaseVerdict:
        """Return what the rule says of the next reading, with and without held-out labels."""
        skill = phases.training_skill(seen)
        unskewed = phases.unskewed_skill(seen)
        levelled = self._training_skill.levelled(step, unskewed or skill)
        estimate = phases.estimated(seen, held_out, levelled, slopes)
        has_labels = seen["skill"] is not None and held_out["skill"] is not None
        best = phases.judge(phases.measured(seen, held_out, levelled) if has_labels else estimate)
        label_free = phases.judge(estimate)
        is_quotable = estimate.backed and not estimate.by_confidence
        return {
            "phase": best.phase,
            "reason": best.reason,
            "label_free_phase": label_free.phase,
            "label_free_reason": label_free.reason,
            "training_skill": skill,
            "unskewed_training_skill": unskewed,
            "estimated_skill": estimate.held_out if is_quotable else None,
            "estimate_backed": estimate.backed,
        }

    def add(self, reading: Sequence[ReadingRow]) -> None:
        """Add the rows of one step, which follows all the steps so far."""
        self._last = {row["split"]: row for row in reading}
        step = self._last[self._seen]["step"]
        held_out = self._last[self._held_out]
        self.timeline.add(step, number_of(held_out, "epistemic"))
        if held_out.get("training_skill") is not None:
            self._training_skill.add(step, phases.fit_of(held_out))
        if self._first_accurate is None and number_of(held_out, "accuracy") >= ACCURATE:
            self._first_accurate = step
        self.rows += reading
        self.steps.append(step)

    def summary(
        self, seconds: float, steps: int | None = None, planned_steps: int | None = None
    ) -> Summary:
        """Return where the run stands. The two counts default to the last reading's step."""
        last = self._last[self._held_out]
        events = self.timeline.events
        return {
            "steps": steps or self.steps[-1],
            "planned_steps": planned_steps or self.steps[-1],
            "seconds": round(seconds, 2),
            "phase": last["phase"],
            "reason": last["reason"],
            "label_free_phase": last["label_free_phase"],
            "events": {
                "eu_peak": events.eu_peak,
                "eu_collapse": events.eu_collapse,
                "accuracy_90": self._first_accurate,
            },
            "final": {split: _without_split(row) for split, row in self._last.items()},
        }


def _without_split(row: ReadingRow) -> FinalRow:
    return cast(FinalRow, {key: value for key, value in row.items() if key != "split"})
