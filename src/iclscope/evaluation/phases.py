"""The EU peak, the collapse and the phase, from EU and AU alone, for our own runs.

Low EU means nothing by itself, since it is also low before learning starts. So each rule compares
a reading with the run's own past, or held-out prompts with training prompts.
"""

from collections.abc import Sequence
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


def find_events(history: Sequence[Signal]) -> Events:
    """The highest held-out EU that follows a rise, if it has since fallen, and its collapse."""
    values = [signal.held_out_epistemic for signal in history]
    risen, lowest = [], values[0]
    for index, value in enumerate(values):
        if value > RISE * lowest:
            risen.append(index)
        lowest = min(lowest, value)
    peak = max(risen, key=values.__getitem__, default=None)
    if peak is None or values[-1] > FALL * values[peak]:
        return Events(None, None)
    last_high = max(i for i, value in enumerate(values) if value >= COLLAPSE * values[peak])
    collapsed = last_high + 1 < len(history)
    return Events(history[peak].step, history[last_high + 1].step if collapsed else None)


def find_phase(history: Sequence[Signal]) -> Phase:
    """The phase at the last reading of `history`."""
    now = history[-1]
    highest = max(signal.seen_aleatoric for signal in history)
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
    collapsed = find_events(history).eu_collapse is not None
    return "generalising" if collapsed and now.held_out_aleatoric <= SURE * highest else "learning"
