"""Setting each contender's rule on some runs, and scoring it on others."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from iclscope.runs.formats import Row
from iclscope.studies.monitors.contenders import Contender, features_of
from iclscope.studies.monitors.fitting import (
    GENERALISING,
    MEMORISING,
    PHASES,
    UNTRAINED,
    Rule,
    fit,
)
from iclscope.studies.monitors.truth import true_phase

FALSE_ALARM, LAST_READING = 4, 4  # Each counts as this many ordinary readings, in the fit.

# By whether the outputs are real numbers.
Rules = Mapping[bool, Rule]
Slots = Sequence[Sequence[str]]


@dataclass(frozen=True)
class Case:
    """A measured run."""

    family: str
    variant: str
    seed: int
    rows: Sequence[Row]
    seconds: dict[str, float]

    @cached_property
    def truth(self) -> np.ndarray:
        return np.array([PHASES.index(true_phase(*row["skill"])) for row in self.rows])

    @property
    def real(self) -> bool:
        return self.family == "regression"

    @property
    def risky(self) -> np.ndarray:
        """The readings at which `generalising` is a false alarm."""
        return np.isin(self.truth, (UNTRAINED, MEMORISING))

    def features(self, signals: Sequence[str]) -> dict[str, np.ndarray]:
        return {k: v for signal in signals for k, v in features_of(self.rows, signal).items()}


def tune(cases: Sequence[Case], signals: Sequence[str], slots: Slots | None = None) -> Rules:
    """Entropies and variances are not alike, so each kind of output has a rule of its own."""
    return {
        real: _tune([c for c in cases if c.real == real], signals, slots)
        for real in sorted({case.real for case in cases})
    }


def _tune(cases: Sequence[Case], signals: Sequence[str], slots: Slots | None) -> Rule:
    rewards, features = [], [case.features(signals) for case in cases]
    for case in cases:
        reward = np.eye(len(PHASES))[case.truth]
        reward[-1] *= LAST_READING
        reward[case.risky, GENERALISING] = -FALSE_ALARM
        rewards.append(reward)
    joined = {name: np.concatenate([own[name] for own in features]) for name in features[0]}
    return fit(joined, np.concatenate(rewards), slots)


def calls(contender: Contender, rules: Rules, case: Case) -> np.ndarray:
    """The phase that it names at each reading."""
    if not contender.fixed:
        return rules[case.real](case.features(contender.signals))
    pasts = (case.rows[: n + 1] for n in range(len(case.rows)))
    return np.array([PHASES.index(contender.fixed(past, case.real)) for past in pasts])


def score(contender: Contender, named: Sequence[np.ndarray], cases: Sequence[Case]) -> Row:
    """`lead` is the median share of training by which the last, unbroken call of `generalising`
    comes before the labels', over the runs that end so by both. `cost` is the median of its CPU
    time over that of training, with a reading at each checkpoint."""
    pairs = list(zip(named, cases, strict=True))
    alarms = [int((own[case.risky] == GENERALISING).sum()) for own, case in pairs]
    failed = [bool(case.risky[-1]) for case in cases]
    leads = [
        (_onset(case.truth) - _onset(own)) / (len(own) - 1)
        for own, case in pairs
        if own[-1] == case.truth[-1] == GENERALISING
    ]
    costs = (
        sum(map(c.seconds.__getitem__, contender.costs)) / c.seconds["training"] for c in cases
    )
    return {
        "runs": len(cases),
        "final_right": sum(bool(own[-1] == case.truth[-1]) for own, case in pairs),
        "readings_right": float(np.concatenate([own == case.truth for own, case in pairs]).mean()),
        "false_alarms": sum(alarms),
        "false_alarm_runs": sum(map(bool, alarms)),
        "failed_runs": sum(failed),
        "failed_runs_alarmed": sum(bool(n) for n, bad in zip(alarms, failed, strict=True) if bad),
        "risky_readings": sum(int(case.risky.sum()) for case in cases),
        "lead": statistics.median(leads) if leads else None,
        "lead_runs": len(leads),
        "cost": statistics.median(costs),
    }


def _onset(phases: np.ndarray) -> int:
    return int(np.flatnonzero(phases != GENERALISING).max(initial=-1)) + 1
