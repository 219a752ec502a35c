"""A `Monitor`'s readings so far, with what they say of the phase and of the best step."""

import math
from collections.abc import Sequence

from iclscope.evaluation.history import History
from iclscope.evaluation.records import Phase, ReadingRow, Summary
from iclscope.monitor.best import BestStep
from iclscope.monitor.reading import Reading, reading_of


class MonitorHistory:
    """Readings as pairs of rows, the seen one first. A stored row's verdict is never judged again.

    Attributes:
        best: The best reading so far.
        needed_step: The one reading before the last whose weights may still be needed.
    """

    def __init__(self, rows: Sequence[ReadingRow] = ()) -> None:
        self._history = History("seen", "held_out", rows)
        self._highest_doubt = max((row["doubt"] for row in rows[::2]), default=-math.inf)
        self.best = BestStep()
        self.needed_step: int | None = None
        if rows:
            last = rows[-1]
            reserve = self.held_out_row(last["reserve_step"])
            self.best = BestStep(last["best_step"], reserve, last["outgrew_baseline"])

    @property
    def rows(self) -> list[ReadingRow]:
        """All the rows. It is the same list after `add`, grown at its end."""
        return self._history.rows

    @property
    def last_step(self) -> int | None:
        """The step of the last reading, if there is one."""
        return self.rows[-1]["step"] if self.rows else None

    def readings(self) -> list[Reading]:
        """The rows as users see them."""
        return list(map(reading_of, self.rows[::2], self.rows[1::2]))

    def last_phases(self, count: int) -> list[Phase]:
        """The phases of the last `count` readings, or of all if there are fewer."""
        return [row["phase"] for row in self.rows[-2 * count :: 2]]

    def held_out_row(self, step: int | None) -> ReadingRow | None:
        """The held-out row of that step, if it was read."""
        return next((row for row in self.rows[1::2] if row["step"] == step), None)

    def before(self, step: int) -> "MonitorHistory":
        """The history that a reading at `step` goes on from: this one, unless it reaches so far."""
        if self.last_step is None or self.last_step < step:
            return self
        return MonitorHistory([row for row in self.rows if row["step"] < step])

    def judge(self, seen: ReadingRow, held_out: ReadingRow) -> None:
        """Write into two measured rows the phase that they would have as the next reading."""
        highest = max(self._highest_doubt, seen["doubt"])
        seen["surer"] = 1 - seen["doubt"] / highest if highest else 0.0
        held_out.update({**self._history.judged(seen["step"], seen, held_out)})
        seen["phase"] = held_out["phase"]

    def add(self, seen: ReadingRow, held_out: ReadingRow) -> Reading:
        """Judge two measured rows, and make them the last reading."""
        self.judge(seen, held_out)
        self._highest_doubt = max(self._highest_doubt, seen["doubt"])
        self.needed_step = self.best.reserve_step
        self.best.add(seen, held_out)
        held_out["best_step"] = self.best.step
        held_out["reserve_step"] = self.best.reserve_step
        held_out["outgrew_baseline"] = self.best.outgrew_baseline
        self._history.add([seen, held_out])
        return reading_of(seen, held_out)

    def summary(self, seconds: float) -> Summary:
        """Where the run stands, after so many seconds."""
        summary = self._history.summary(seconds)
        summary["best_step"] = self.best.step
        return summary
