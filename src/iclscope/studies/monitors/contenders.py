"""The signals that are compared, and the features that each offers to a rule."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from iclscope.evaluation.phases import Phase, Signal, Timeline
from iclscope.monitor.signals import CLASSES, NUMBERS, name_phase
from iclscope.runs.formats import Row


@dataclass(frozen=True)
class Contender:
    """`signals` are keys of a trial's rows, and `costs` keys of its seconds.

    With `fixed`, the rule is the one that the package ships.
    """

    signals: tuple[str, ...]
    costs: tuple[str, ...]
    fixed: Callable[[Sequence[Row], bool], Phase] | None = None


def _monitor(past: Sequence[Row], real: bool) -> Phase:
    seen, held_out = past[-1]["doubt"]
    highest = max(row["doubt"][0] for row in past)
    return name_phase(seen, held_out, highest, past[-1]["shift"], NUMBERS if real else CLASSES)


def _peak_and_gap(past: Sequence[Row], real: bool) -> Phase:
    def signal(row: Row) -> Signal:
        (seen_eu, held_out_eu), (seen_au, held_out_au) = row["epistemic"], row["aleatoric"]
        return Signal(row["step"], seen_eu, seen_au, held_out_eu, held_out_au)

    return Timeline(map(signal, past)).phase


MONITOR, EU, ENTROPY, WITH_EU = "Monitor: doubt and shift", "EU", "Plain entropy", "EU and entropy"
CONTENDERS = {
    MONITOR: Contender(("doubt", "shift"), ("reading",), _monitor),
    EU: Contender(("epistemic",), ("reading",)),
    "EU peak and gap (iclscope run)": Contender((), ("reading",), _peak_and_gap),
    ENTROPY: Contender(("plain",), ("features",)),
    WITH_EU: Contender(("epistemic", "plain"), ("reading",)),
    "Doubt alone": Contender(("doubt",), ("features",)),
    "Doubt, shift and EU": Contender(("doubt", "shift", "epistemic"), ("reading",)),
    "Weight norm": Contender(("norm",), ("norm",)),
    "Spectral entropy": Contender(("spectrum",), ("features", "spectrum")),
    "Ensemble of two": Contender(("ensemble",), ("twin", "ensemble")),
    "Ensemble and doubt": Contender(("ensemble", "doubt"), ("twin", "ensemble")),
    "Learning coefficient": Contender(("llc",), ("llc",)),
}
# The features behind the four thresholds of `monitor.signals`.
MONITOR_SLOTS = (
    ["doubt: seen / highest"],
    ["doubt: gap / highest"],
    ["shift"],
    ["doubt: held out / highest"],
)


def features_of(rows: Sequence[Row], signal: str) -> dict[str, np.ndarray]:
    """Each is a function of the reading and its past. `highest` is on seen prompts."""
    values = np.array([row[signal] for row in rows], float)
    if signal == "shift":
        return {signal: values}
    seen, *others = values.reshape(len(rows), -1).T
    highest = np.maximum.accumulate(seen)
    own = "seen " if others else ""
    found = {
        f"{own}level": seen,
        f"{own}/ first": _ratio(seen, seen[:1]),
        f"{own}/ highest": _ratio(seen, highest),
    }
    for held_out in others:
        found |= {
            "held out level": held_out,
            "held out / highest": _ratio(held_out, highest),
            "held out / its peak": _ratio(held_out, np.maximum.accumulate(held_out)),
            "held out / seen": _ratio(held_out, seen),
            "gap / highest": _ratio(held_out - seen, highest),
        }
    return {f"{signal}: {name}": column for name, column in found.items()}


def _ratio(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return a / np.maximum(np.abs(b), 1e-12)
