"""A run's readings so far, and their summary: its events, its phase and its last figures."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict
from itertools import groupby
from typing import Any

from iclscope.evaluation import phases
from iclscope.evaluation.events import Timeline

Row = dict[str, Any]


class History:
    """A reading has a row for each split, two of which are `seen` and `held_out`. Adding one, or
    asking for the summary, takes no longer as the history grows."""

    def __init__(self, seen: str, held_out: str, rows: Iterable[Row] = ()) -> None:
        self.rows: list[Row] = []
        self.steps: list[int] = []
        self.timeline, self._progress = Timeline(), phases.Progress()
        self._splits, self._accurate = (seen, held_out), None
        self._last: dict[str, Row] = {}
        for _, reading in groupby(rows, lambda row: row["step"]):
            self.add(list(reading))

    def judged(
        self,
        step: int,
        seen: phases.Figures,
        held_out: phases.Figures,
        slopes: phases.Slopes = phases.SLOPES,
    ) -> Row:
        """What the rule says of the next reading, with and without held-out labels."""
        skill, unskewed = phases.training_skill(seen), phases.unskewed_skill(seen)
        levelled = self._progress.levelled(step, unskewed or skill)
        evidence = unlabelled = phases.estimated(seen, held_out, levelled, slopes)
        if None not in (seen["skill"], held_out["skill"]):
            evidence = phases.measured(seen, held_out, levelled)
        (phase, reason), other = phases.judge(evidence), phases.judge(unlabelled)
        is_skill = unlabelled.backed and not unlabelled.by_confidence
        return {
            "phase": phase,
            "reason": reason,
            "label_free_phase": other.phase,
            "label_free_reason": other.reason,
            "training_skill": skill,
            "unskewed_training_skill": unskewed,
            "estimated_skill": unlabelled.held_out if is_skill else None,
            "estimate_backed": unlabelled.backed,
        }

    def add(self, reading: Sequence[Row]) -> None:
        """Rows of earlier releases have no skill."""
        self._last = {row["split"]: row for row in reading}
        seen, held_out = (self._last[name] for name in self._splits)
        self.timeline.add(seen["step"], held_out["epistemic"])
        if "training_skill" in held_out:
            self._progress.add(seen["step"], phases.fit_of(held_out))
        if self._accurate is None and (held_out["accuracy"] or 0) >= 0.9:
            self._accurate = held_out["step"]
        self.rows += reading
        self.steps.append(seen["step"])

    def summary(
        self, seconds: float, steps: int | None = None, planned_steps: int | None = None
    ) -> dict[str, Any]:
        last = self._last[self._splits[1]]
        return {
            "steps": steps or self.steps[-1],
            "planned_steps": planned_steps or self.steps[-1],
            "seconds": round(seconds, 2),
            "phase": last.get("phase"),
            **{key: last.get(key) for key in ("reason", "label_free_phase")},
            "events": {**asdict(self.timeline.events), "accuracy_90": self._accurate},
            "final": {
                split: {key: value for key, value in row.items() if key != "split"}
                for split, row in self._last.items()
            },
        }
