"""The EU peak, the collapse and the phase, from EU and AU alone, for our own runs.

Low EU means nothing by itself, since it is also low before learning starts. So each rule compares
a reading with the run's own past, or held-out prompts with training prompts.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

Phase = Literal["untrained", "learning", "memorising", "generalising"]

RISE = 1.5  # A peak is at least this many times an earlier reading,
FALL = 0.8  # and EU has since come down to this share of it.
COLLAPSE = 0.6  # EU has collapsed once it stays below this share of the peak.
UNSURE = 0.8  # AU above this share of the highest so far: nothing is learned yet.
SURE = 0.25  # AU below this share of it: the model is sure of its answers.
GAP = 10.0  # EU on held-out prompts this many times that on training prompts is a wide gap,
EXCESS = 0.07  # if their total uncertainty is also higher by this share of the highest AU.
SURE_AT_FIRST = 0.8  # With less doubt than this at every reading, a `Monitor` missed the start.


@dataclass(frozen=True)
class Signal:
    """Mean uncertainty at one step, on training prompts and on held-out ones. It has no label."""

    step: int
    seen_epistemic: float
    seen_aleatoric: float
    held_out_epistemic: float
    held_out_aleatoric: float


@dataclass(frozen=True)
class Events:
    eu_peak: int | None
    eu_collapse: int | None


class Timeline:
    """The events and the phase of the signals so far, which come in the order of their steps.

    `highest` is the signal with the most held-out EU of those that follow a rise. It is the peak
    once EU has fallen from it.
    """

    def __init__(self, signals: Iterable[Signal] = ()) -> None:
        self.highest: Signal | None = None
        self._lowest_eu, self._highest_au = math.inf, -math.inf
        self._low_since: int | None = None
        for signal in signals:
            self.add(signal)

    def add(self, signal: Signal) -> None:
        self._now, value = signal, signal.held_out_epistemic
        most = self.highest.held_out_epistemic if self.highest else -math.inf
        if value > max(most, RISE * self._lowest_eu):
            self.highest = signal
        if value >= COLLAPSE * most:
            self._low_since = None
        elif self._low_since is None:
            self._low_since = signal.step
        self._lowest_eu = min(self._lowest_eu, value)
        self._highest_au = max(self._highest_au, signal.seen_aleatoric)

    @property
    def events(self) -> Events:
        peak = self.highest
        if peak is None or self._now.held_out_epistemic > FALL * peak.held_out_epistemic:
            return Events(None, None)
        return Events(peak.step, self._low_since)

    @property
    def phase(self) -> Phase:
        now, highest = self._now, self._highest_au
        if now.seen_aleatoric >= UNSURE * highest:
            return "untrained"
        if now.seen_aleatoric > SURE * highest:
            return "learning"
        # A ratio alone misleads once EU on training prompts is nearly zero.
        excess = (now.held_out_epistemic - now.seen_epistemic) + (
            now.held_out_aleatoric - now.seen_aleatoric
        )
        if now.held_out_epistemic > GAP * now.seen_epistemic and excess > EXCESS * highest:
            return "memorising"
        sure = now.held_out_aleatoric <= SURE * highest
        return "generalising" if sure and self.events.eu_collapse is not None else "learning"
