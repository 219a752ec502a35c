"""A run's readings so far, and their summary: its events, its phase and its last figures."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict
from itertools import groupby
from typing import Any

from iclscope.evaluation.phases import Signal, Timeline

Row = dict[str, Any]


class History:
    """A reading has a row for each split, two of which are `seen` and `held_out`. Adding one, or
    asking for the summary, takes no longer as the history grows."""

    def __init__(self, seen: str, held_out: str, rows: Iterable[Row] = ()) -> None:
        self.rows: list[Row] = []
        self.steps: list[int] = []
        self.timeline = Timeline()
        self._splits, self._accurate = (seen, held_out), None
        self._last: dict[str, Row] = {}
        for _, reading in groupby(rows, lambda row: row["step"]):
            self.add(list(reading))

    def add(self, reading: Sequence[Row]) -> None:
        self._last = {row["split"]: row for row in reading}
        seen, held_out = (self._last[name] for name in self._splits)
        parts = (row[part] for row in (seen, held_out) for part in ("epistemic", "aleatoric"))
        self.timeline.add(Signal(seen["step"], *parts))
        if self._accurate is None and (held_out["accuracy"] or 0) >= 0.9:
            self._accurate = held_out["step"]
        self.rows += reading
        self.steps.append(seen["step"])

    def summary(
        self, seconds: float, steps: int | None = None, planned_steps: int | None = None
    ) -> dict[str, Any]:
        """Rows may carry a phase of their own. Only `accuracy_90` reads a label."""
        return {
            "steps": steps or self.steps[-1],
            "planned_steps": planned_steps or self.steps[-1],
            "seconds": round(seconds, 2),
            "phase": self.rows[-1].get("phase") or self.timeline.phase,
            "events": {**asdict(self.timeline.events), "accuracy_90": self._accurate},
            "final": {
                split: {key: value for key, value in row.items() if key != "split"}
                for split, row in self._last.items()
            },
        }
