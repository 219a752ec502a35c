"""The monitor's rule on stored readings, and the search that sets its slopes."""

from collections.abc import Callable, Mapping, Sequence
from itertools import product
from typing import Any, Literal

import numpy as np

from iclscope.evaluation.history import History
from iclscope.evaluation.phases import BEGUN, SLOPES, Slopes
from iclscope.monitor.best import BestStep
from iclscope.runs.formats import Row
from iclscope.studies.monitors.fitting import GENERALISING, PHASES
from iclscope.studies.monitors.measuring import Run

Labels = Literal["all", "training", "none"]
Grid = Sequence[Mapping[str, Sequence[float]]]

# Constants in one dict are searched together. No run uses those of two dicts.
SLOPE_GRID: Grid = (
    {"classes": (1, 1.5, 2, 2.25, 2.5, 2.75, 3, 3.5, 4, 5)},
    {"numbers": (0.5, 1, 1.5, 2, 3), "shift": (0, 4, 8, 16, 32)},
    {"distance": (0, 0.25, 0.5, 0.75, 1)},
)


def replayed(run: Run, labels: Labels, slopes: Slopes = SLOPES) -> list[Row]:
    """The held-out rows that a `Monitor` with those labels would have written."""
    history = History("seen", "held_out")
    for seen, held_out in zip(run.seen, run.held_out, strict=True):
        held_out = held_out | {"regressor": run.real} | ({} if labels == "all" else {"skill": None})
        if labels == "none":
            seen = seen | {"skill": None, "recalibrated_skill": None}
            held_out = held_out | {"baseline_skill": None}
        history.add([seen, held_out | history.judged(seen["step"], seen, held_out, slopes)])
    return history.rows[1::2]


def phases_of(rows: Sequence[Row]) -> np.ndarray:
    return np.array([PHASES.index(row["phase"]) for row in rows])


def at_chance(run: Run) -> np.ndarray:
    """The readings at which `generalising` is a false alarm."""
    return np.array([row["skill"] < BEGUN for row in run.held_out])


def rewards(run: Run) -> np.ndarray:
    """Readings × phases. All the readings together weigh as much as the last one does alone, and a
    false alarm weighs four right readings."""
    reward = np.eye(len(PHASES))[phases_of(replayed(run, "all"))] / len(run.seen)
    reward[-1] *= 1 + len(run.seen)
    reward[at_chance(run), GENERALISING] = -4 * reward.max(1)[at_chance(run)]
    return reward


def best_readings(run: Run) -> list[int | None]:
    """After each reading, the index of the one that `best_step` names with no held-out label."""
    rows, best = replayed(run, "training"), BestStep()
    index = {row["step"]: place for place, row in enumerate(rows)}
    named = []
    for seen, held_out in zip(run.seen, rows, strict=True):
        best.add(seen, held_out)
        named.append(index.get(best.step))
    return named


def skill_errors(run: Run) -> list[float]:
    """The estimated skill less the true one, at the readings that give an estimate."""
    estimates = (row["estimated_skill"] for row in replayed(run, "training"))
    pairs = zip(estimates, run.held_out, strict=True)
    return [estimate - row["skill"] for estimate, row in pairs if estimate is not None]


class Search:
    """The value of each choice of constants on each run, from which any runs can choose."""

    def __init__(
        self, runs: Sequence[Run], usual: Any, grid: Grid, value: Callable[[Run, Any], float]
    ) -> None:
        self._runs, self._usual = runs, usual
        self._choices = [
            [dict(zip(group, values, strict=True)) for values in product(*group.values())]
            for group in grid
        ]
        self._values = [
            np.array([[value(run, usual._replace(**choice)) for run in runs] for choice in group])
            for group in self._choices
        ]

    def best(self, on: Callable[[Run], bool] = lambda _: True) -> Any:
        """Of choices that tie, the middle one."""
        used = [on(run) for run in self._runs]
        chosen: dict[str, float] = {}
        for choices, values in zip(self._choices, self._values, strict=True):
            totals = values[:, used].sum(1)
            tied = np.flatnonzero(totals > totals.max() - 1e-9)
            chosen |= choices[tied[len(tied) // 2]]
        return self._usual._replace(**chosen)


def slope_search(runs: Sequence[Run]) -> Search:
    known = {id(run): rewards(run) for run in runs}

    def value(run: Run, slopes: Slopes) -> float:
        named = phases_of(replayed(run, "training", slopes))
        return known[id(run)][np.arange(len(named)), named].sum()

    return Search(runs, SLOPES, SLOPE_GRID, value)


def score(named: Sequence[np.ndarray], runs: Sequence[Run]) -> Row:
    """Each run counts equally in `readings_right`."""
    right = [own == phases_of(replayed(run, "all")) for own, run in zip(named, runs, strict=True)]
    alarms = [(own == GENERALISING)[at_chance(run)] for own, run in zip(named, runs, strict=True)]
    return {
        "runs": len(runs),
        "final_right": sum(bool(own[-1]) for own in right),
        "readings_right": float(np.mean([own.mean() for own in right])),
        "false_alarms": sum(int(own.sum()) for own in alarms),
        "false_alarm_runs": sum(bool(own.any()) for own in alarms),
        "risky_readings": sum(map(len, alarms)),
    }
