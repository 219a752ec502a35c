"""Other signals that have been proposed for the phase, each under the best rule found for it."""

from collections.abc import Sequence

import numpy as np

from iclscope.studies.monitors.fitting import Rule, fit
from iclscope.studies.monitors.measuring import Run
from iclscope.studies.monitors.scoring import rewards

EU, ENTROPY, WITH_EU = "EU", "Plain entropy", "EU and entropy"
RIVALS = {
    EU: ("epistemic",),
    ENTROPY: ("plain",),
    WITH_EU: ("epistemic", "plain"),
    "Doubt and shift": ("doubt", "shift"),
    "Weight norm": ("norm",),
}


def named_by(signals: Sequence[str], runs: Sequence[Run]) -> list[np.ndarray]:
    """The phases of each run, by a rule that was set on the runs of the other kinds.

    Entropies and variances are not alike, so regressors have a rule of their own.
    """
    known = [(run, features_of(run, signals), rewards(run)) for run in runs]

    def rule_for(left_out: Run) -> Rule:
        others = [own for own in known if own[0].kind != left_out.kind]
        _, features, gains = zip(
            *([own for own in others if own[0].real == left_out.real] or others), strict=True
        )
        joined = {name: np.concatenate([own[name] for own in features]) for name in features[0]}
        return fit(joined, np.concatenate(gains))

    rules = {kind: rule_for(run) for kind, run in {run.kind: run for run in runs}.items()}
    return [rules[run.kind](features_of(run, signals)) for run in runs]


def features_of(run: Run, signals: Sequence[str]) -> dict[str, np.ndarray]:
    """Each is a function of the reading and its past. `highest` is on seen prompts."""
    found: dict[str, np.ndarray] = {}
    for signal in signals:
        held_out = np.array([row[signal] for row in run.held_out])
        seen = np.array([row.get(signal, v) for row, v in zip(run.seen, held_out, strict=True)])
        highest = np.maximum.accumulate(seen)
        features = {
            "seen level": seen,
            "seen / first": _ratio(seen, seen[:1]),
            "seen / highest": _ratio(seen, highest),
            "held out level": held_out,
            "held out / highest": _ratio(held_out, highest),
            "held out / its peak": _ratio(held_out, np.maximum.accumulate(held_out)),
            "held out / seen": _ratio(held_out, seen),
            "gap / highest": _ratio(held_out - seen, highest),
        }
        found |= {f"{signal}: {name}": column for name, column in features.items()}
    return found


def _ratio(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return a / np.maximum(np.abs(b), 1e-12)
