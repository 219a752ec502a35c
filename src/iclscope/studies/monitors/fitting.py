"""One form of rule for every rival signal, and the search that sets its thresholds.

    untrained if A; else memorising if B or C; else generalising if D; else learning

Each of A to D compares one feature with a threshold. The search picks the feature, the side and the
threshold, so no rival loses through a guess of ours about how to read it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import get_args

import numpy as np

from iclscope.evaluation.phases import Phase

PHASES: tuple[Phase, ...] = get_args(Phase)
UNTRAINED, LEARNING, MEMORISING, GENERALISING = range(4)
_RESTARTS = 8

Features = Mapping[str, np.ndarray]  # One value a reading.


@dataclass(frozen=True)
class Test:
    feature: str
    above: bool
    threshold: float

    def __call__(self, features: Features) -> np.ndarray:
        return (features[self.feature] > self.threshold) == self.above


@dataclass(frozen=True)
class Rule:
    tests: Sequence[Test]

    def __call__(self, features: Features) -> np.ndarray:
        return _decide([test(features) for test in self.tests])


def fit(features: Features, rewards: np.ndarray) -> Rule:
    """Maximise the summed `rewards`, readings × phases, by exact steps on one test at a time."""
    generator, readings = np.random.default_rng(0), np.arange(len(rewards))

    def climb() -> tuple[float, Rule]:
        names = map(str, generator.choice(list(features), 4))
        tests = [Test(n, generator.random() < 0.5, generator.choice(features[n])) for n in names]
        reached = -np.inf
        while True:
            for index in generator.permutation(4):
                outcomes = [test(features) for test in tests]
                passed, failed = (
                    rewards[readings, _decide([*outcomes[:index], value, *outcomes[index + 1 :]])]
                    for value in (np.True_, np.False_)
                )
                tests[index] = _best_test(features, passed - failed)
            if (total := rewards[readings, Rule(tests)(features)].sum()) <= reached:
                return total, Rule(tests)
            reached = total

    return max((climb() for _ in range(_RESTARTS)), key=lambda found: found[0])[1]


def _decide(outcomes: Sequence[np.ndarray | np.bool_]) -> np.ndarray:
    a, b, c, d = np.broadcast_arrays(*outcomes)
    return np.select([a, b | c, d], [UNTRAINED, MEMORISING, GENERALISING], LEARNING)


def _best_test(features: Features, gains: np.ndarray) -> Test:
    """The test that passes the most gain. Its threshold is midway between readings that matter."""
    best, matter = (0.0, Test(next(iter(features)), True, np.inf)), gains != 0
    for name in features:
        values, index = np.unique(features[name][matter], return_inverse=True)
        below = np.concatenate([[0], np.bincount(index, gains[matter], len(values)).cumsum()])
        cuts = np.concatenate([[-np.inf], (values[1:] + values[:-1]) / 2, [np.inf]])
        for above, passed in ((True, below[-1] - below), (False, below)):
            if passed.max() > best[0]:
                best = passed.max(), Test(name, above, float(cuts[passed.argmax()]))
    return best[1]
