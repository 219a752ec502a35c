"""The peak and the collapse of epistemic uncertainty (EU) on held-out prompts.

Low EU means nothing by itself, since it is also low before learning starts. So each reading is
compared with the run's own past.
"""

import math
from dataclasses import dataclass

RISE = 1.5  # A peak is at least this many times an earlier reading,
FALL = 0.8  # and EU has since come down to this share of it.
COLLAPSE = 0.6  # EU has collapsed once it stays below this share of the peak.
ACCURATE = 0.9  # The accuracy of the event `accuracy_90`.


@dataclass(frozen=True)
class Events:
    """The steps of the peak and of the collapse, or None for one that has not happened."""

    eu_peak: int | None
    eu_collapse: int | None


class Timeline:
    """The events of the readings so far, which come in the order of their steps.

    `highest` is the step with the most EU of those that follow a rise. It is the peak once EU has
    fallen from it.
    """

    def __init__(self) -> None:
        self.highest: int | None = None
        self._least = math.inf
        self._most = -math.inf
        self._now = math.inf
        self._low_since: int | None = None

    def add(self, step: int, epistemic: float) -> None:
        """Add the held-out EU of the next reading."""
        if epistemic >= COLLAPSE * self._most:
            self._low_since = None
        elif self._low_since is None:
            self._low_since = step
        if epistemic > max(self._most, RISE * self._least):
            self.highest = step
            self._most = epistemic
        self._least = min(self._least, epistemic)
        self._now = epistemic

    @property
    def events(self) -> Events:
        """The peak and the collapse, as the readings so far show them."""
        if self.highest is None or self._now > FALL * self._most:
            return Events(None, None)
        return Events(self.highest, self._low_since)
