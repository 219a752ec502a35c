"""Which steps a `Monitor` reads. It follows from the steps alone, and never from a clock."""

import warnings
from typing import NotRequired, TypedDict

_SHORTEST_GAP = 4  # Steps.
_READINGS_A_DOUBLING = 4


class StepOrderWarning(UserWarning):
    """A step came before one that was already given."""


class Ticks(TypedDict):
    """The first and the last step that `tick` was given, and what is added to a step."""

    offset: int
    first: NotRequired[int]
    last: NotRequired[int]


class Cadence:
    """Readings come `every` so many steps, or with None at gaps that widen as the run goes on.

    That is every 4th step up to 32, every 8th up to 64, every 16th up to 128, and so on. A run of
    any length is then read throughout, and the number of readings grows with the log of its length.
    """

    def __init__(self, every: int | None) -> None:
        self.every = every
        self.ticks = Ticks(offset=0)
        self.last_read: int | None = None  # A reading that failed counts too.

    @property
    def last_tick(self) -> int:
        """The last step that `tick` was given, as it was counted."""
        return self.ticks.get("last", 0) + self.ticks["offset"]

    def counted(self, step: int) -> int:
        """Record a tick, and return its step, counted on from the last if it has started again."""
        ticks = self.ticks
        first = ticks.setdefault("first", step)
        last = ticks.get("last", step)
        if step <= first and step < last:
            if not ticks["offset"]:
                warnings.warn(
                    f"The step has started again, at {step:,} after {last:,}, and the Monitor "
                    "counts on from there. For a new run, make a new Monitor.",
                    StepOrderWarning,
                    stacklevel=3,
                )
            ticks["offset"] += last + 1 - step
        ticks["last"] = step
        return step + ticks["offset"]

    def is_due(self, step: int) -> bool:
        """Whether a planned step has come since the last reading, even one that `tick` skipped."""
        if self.last_read is None or step < self.last_read:
            return True
        return self._latest_planned(step) > self.last_read

    def _latest_planned(self, step: int) -> int:
        if self.every:
            return step - step % self.every
        start = self.ticks["first"] - self.ticks["first"] % _SHORTEST_GAP
        elapsed = max(step - start, 1)
        power_of_two = 1 << (elapsed.bit_length() - 1)
        gap = max(_SHORTEST_GAP, power_of_two // _READINGS_A_DOUBLING)
        return step - (step - start) % gap
