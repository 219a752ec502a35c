"""Other signals that have been proposed for the phase, each under the best rule found for it.

Every rival has the same form of rule, a decision list:

    untrained if A; else memorising if B or C; else generalising if D; else learning

Each of A to D compares one feature of the signal with a threshold. A search picks the feature, the
side and the threshold, so no rival loses through a guess of ours about how to read it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from iclscope.studies.monitors.measuring import WatchedRun
from iclscope.studies.monitors.scoring import GENERALISING, LEARNING, MEMORISING, UNTRAINED, rewards

Signal = Literal["epistemic", "plain", "doubt", "shift", "norm"]
Features = Mapping[str, np.ndarray]  # Each has a value for each evaluation.

EU = "EU"
ENTROPY = "Plain entropy"
EU_AND_ENTROPY = "EU and entropy"
RIVALS: dict[str, Sequence[Signal]] = {
    EU: ["epistemic"],
    ENTROPY: ["plain"],
    EU_AND_ENTROPY: ["epistemic", "plain"],
    "Doubt and shift": ["doubt", "shift"],
    "Weight norm": ["norm"],
}

_TESTS = 4
_RESTARTS = 8


@dataclass(frozen=True)
class ThresholdTest:
    """Whether a feature is above a threshold, or else whether it is not."""

    feature: str
    above: bool
    threshold: float

    def __call__(self, features: Features) -> np.ndarray:
        return (features[self.feature] > self.threshold) == self.above


@dataclass(frozen=True)
class DecisionList:
    """The tests A to D. Called on features, it names the phase at each evaluation."""

    tests: Sequence[ThresholdTest]

    def __call__(self, features: Features) -> np.ndarray:
        return _decide([test(features) for test in self.tests])


def rival_phases(signals: Sequence[Signal], runs: Sequence[WatchedRun]) -> list[np.ndarray]:
    """The phases of each run, by a rule that was fitted to the runs of the other kinds.

    Entropies and variances are not alike, so regressors have a rule of their own.
    """
    features = [features_of(run, signals) for run in runs]
    run_rewards = [rewards(run) for run in runs]

    def rule_without(left_out: WatchedRun) -> DecisionList:
        others = [index for index, run in enumerate(runs) if run.kind != left_out.kind]
        alike = [index for index in others if runs[index].is_regressor == left_out.is_regressor]
        used = alike or others
        joined = {}
        for name in features[0]:
            joined[name] = np.concatenate([features[index][name] for index in used])
        return fit(joined, np.concatenate([run_rewards[index] for index in used]))

    one_of_each_kind = {run.kind: run for run in runs}
    rules = {kind: rule_without(run) for kind, run in one_of_each_kind.items()}
    return [rules[run.kind](own) for run, own in zip(runs, features, strict=True)]


def features_of(run: WatchedRun, signals: Sequence[Signal]) -> dict[str, np.ndarray]:
    """Features of some signals, each of which depends only on an evaluation and those before it."""
    features: dict[str, np.ndarray] = {}
    for signal in signals:
        held_out = np.array([row[signal] for row in run.held_out], float)
        # A signal that is not measured on seen prompts has its one value stand for both.
        pairs = zip(run.seen, held_out, strict=True)
        seen = np.array([row.get(signal, other) for row, other in pairs], float)
        highest_seen = np.maximum.accumulate(seen)
        features |= {
            f"{signal}: seen level": seen,
            f"{signal}: seen / first": _ratio(seen, seen[:1]),
            f"{signal}: seen / highest": _ratio(seen, highest_seen),
            f"{signal}: held out level": held_out,
            f"{signal}: held out / highest": _ratio(held_out, highest_seen),
            f"{signal}: held out / its peak": _ratio(held_out, np.maximum.accumulate(held_out)),
            f"{signal}: held out / seen": _ratio(held_out, seen),
            f"{signal}: gap / highest": _ratio(held_out - seen, highest_seen),
        }
    return features


def fit(features: Features, reward: np.ndarray) -> DecisionList:
    """The rule that earns the most `reward`, evaluations × phases, of several local searches."""
    generator = np.random.default_rng(0)
    found = [_coordinate_ascent(features, reward, generator) for _ in range(_RESTARTS)]
    return max(found, key=lambda rule: _earned(reward, rule(features)).sum())


def _coordinate_ascent(
    features: Features, reward: np.ndarray, generator: np.random.Generator
) -> DecisionList:
    """From random tests, replace one at a time by the best, until that gains nothing."""
    tests = []
    for name in generator.choice(list(features), _TESTS):
        above = generator.random() < 0.5
        tests.append(ThresholdTest(str(name), above, generator.choice(features[name])))
    best_total = -np.inf
    while True:
        for index in generator.permutation(_TESTS):
            outcomes = [test(features) for test in tests]
            outcomes[index] = np.ones(len(reward), bool)
            if_passed = _earned(reward, _decide(outcomes))
            outcomes[index] = np.zeros(len(reward), bool)
            if_failed = _earned(reward, _decide(outcomes))
            tests[index] = _best_test(features, if_passed - if_failed)
        rule = DecisionList(tests)
        total = _earned(reward, rule(features)).sum()
        if total <= best_total:
            return rule
        best_total = total


def _best_test(features: Features, gains: np.ndarray) -> ThresholdTest:
    """The test that passes the most gain. Its threshold is midway between two that matter."""
    matters = gains != 0
    best = ThresholdTest(next(iter(features)), True, np.inf)  # It passes nothing.
    best_gain = 0.0
    for name, feature in features.items():
        values, ranks = np.unique(feature[matters], return_inverse=True)
        thresholds = np.concatenate([[-np.inf], (values[1:] + values[:-1]) / 2, [np.inf]])
        gain_below = np.concatenate([[0], np.bincount(ranks, gains[matters], len(values)).cumsum()])
        gain_above = gain_below[-1] - gain_below
        for above, passed in ((True, gain_above), (False, gain_below)):
            if passed.max() > best_gain:
                best_gain = passed.max()
                best = ThresholdTest(name, above, float(thresholds[passed.argmax()]))
    return best


def _decide(outcomes: Sequence[np.ndarray]) -> np.ndarray:
    a, b, c, d = outcomes
    return np.select([a, b | c, d], [UNTRAINED, MEMORISING, GENERALISING], LEARNING)


def _earned(reward: np.ndarray, phases: np.ndarray) -> np.ndarray:
    return reward[np.arange(len(reward)), phases]


def _ratio(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    return numerator / np.maximum(np.abs(denominator), 1e-12)
