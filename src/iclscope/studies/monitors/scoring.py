"""The monitor's rule, replayed on stored evaluations and scored against the held-out labels."""

from collections.abc import Callable, Sequence
from itertools import product
from typing import Literal, NotRequired, get_args

import numpy as np

from iclscope.evaluation.history import History
from iclscope.evaluation.phases import BEGUN, SLOPES, Slopes
from iclscope.evaluation.records import Phase, ReadingRow
from iclscope.monitor.best import BestStep
from iclscope.studies.base import StudyRow
from iclscope.studies.monitors.measuring import WatchedRow, WatchedRun

# The labels that a monitor is given.
Labels = Literal["all", "training", "none"]

# A run's phases are an array of indices into this, one for each evaluation.
PHASES: tuple[Phase, ...] = get_args(Phase)
UNTRAINED, LEARNING, MEMORISING, GENERALISING = range(len(PHASES))

# The slopes of one group are searched together. No run uses those of two groups.
_SLOPE_GROUPS: Sequence[dict[str, Sequence[float]]] = (
    {"classes": (1, 1.5, 2, 2.25, 2.5, 2.75, 3, 3.5, 4, 5)},
    {"numbers": (0.5, 1, 1.5, 2, 3), "shift": (0, 4, 8, 16, 32)},
    {"distance": (0, 0.25, 0.5, 0.75, 1)},
)
_FALSE_ALARM_WEIGHT = 4
OVERFITTING_LOSS = 0.02  # A run overfits if its last score is this far below its best.


class SignalRow(StudyRow):
    """How well one signal names the phases of all the runs.

    Attributes:
        signal: The monitor, or a rival.
        runs: The number of runs.
        final_right: The runs whose last phase it names rightly.
        readings_right: The share of a run's evaluations that it names rightly, on average.
        false_alarms: The `risky_readings` that it calls generalising.
        false_alarm_runs: The runs that have a false alarm.
        risky_readings: The evaluations at which the model has no held-out skill.
        fitted: For the monitor, the `slopes` that these runs would have chosen.
    """

    signal: str
    runs: int
    final_right: int
    readings_right: float
    false_alarms: int
    false_alarm_runs: int
    risky_readings: int
    fitted: NotRequired[dict[str, dict[str, float]]]


Choice = Literal["best", "last", "best_step", "validation"]


class CheckpointRow(StudyRow):
    """One run's held-out score, at the checkpoint that each `Choice` picks.

    Attributes:
        kind: The kind of run, and `seed` its seed.
        score: The name of the score.
        group: Whether the run overfits.
        best: The score at the best evaluation, and `last` that at the last.
        best_step: The score at the monitor's best step, or at the last if it `declined`.
        worst_cost: The most that going back would have lost, had the run ended at any evaluation.
        validation: The score at the last of the evaluations that a small validation set ranks best.
    """

    kind: str
    seed: int
    score: Literal["accuracy", "R²"]
    group: Literal["overfits", "does not overfit", "never above chance"]
    best: float
    last: float
    best_step: float
    declined: bool
    worst_cost: float
    validation: float


def replay(run: WatchedRun, labels: Labels, slopes: Slopes = SLOPES) -> list[ReadingRow]:
    """The held-out rows that a `Monitor` with those labels and slopes would have written."""
    history = History("seen", "held_out")
    for stored_seen, stored_held_out in zip(run.seen, run.held_out, strict=True):
        seen = stored_seen.copy()
        held_out = stored_held_out.copy()
        held_out["regressor"] = run.is_regressor
        if labels != "all":
            held_out["skill"] = None
        if labels == "none":
            seen["skill"] = None
            seen["recalibrated_skill"] = None
            held_out["baseline_skill"] = None
        verdict = history.judged(seen["step"], seen, held_out, slopes)
        judged: WatchedRow = {**held_out, **verdict}
        history.add([seen, judged])
    return history.rows[1::2]


def replayed_phases(run: WatchedRun, labels: Labels, slopes: Slopes = SLOPES) -> np.ndarray:
    """The phases that a `Monitor` with those labels and slopes would have named."""
    return np.array([PHASES.index(row["phase"]) for row in replay(run, labels, slopes)])


def true_phases(run: WatchedRun) -> np.ndarray:
    """The phases by all the labels."""
    return replayed_phases(run, "all")


def has_no_skill(run: WatchedRun) -> np.ndarray:
    """Whether `generalising` would be a false alarm, at each evaluation."""
    return np.array(run.skills) < BEGUN


def rewards(run: WatchedRun) -> np.ndarray:
    """What naming each phase earns, as evaluations × phases. Thresholds are set to earn most.

    All the evaluations together weigh as much as the last one does alone, and a false alarm weighs
    as much as four right evaluations.
    """
    count = len(run.seen)
    reward = np.eye(len(PHASES))[true_phases(run)] / count
    reward[-1] *= 1 + count
    risky = has_no_skill(run)
    reward[risky, GENERALISING] = -_FALSE_ALARM_WEIGHT * reward.max(1)[risky]
    return reward


def skill_errors(run: WatchedRun) -> list[float]:
    """The estimated skill less the true one, at the evaluations that have an estimate."""
    estimates = [row["estimated_skill"] for row in replay(run, "training")]
    pairs = zip(estimates, run.skills, strict=True)
    return [estimate - skill for estimate, skill in pairs if estimate is not None]


def score_signal(
    signal: str, phases: Sequence[np.ndarray], runs: Sequence[WatchedRun]
) -> SignalRow:
    """Score the phases that a signal names for each run."""
    right = []
    alarms = []
    for named, run in zip(phases, runs, strict=True):
        right.append(named == true_phases(run))
        alarms.append(named[has_no_skill(run)] == GENERALISING)
    return SignalRow(
        signal=signal,
        runs=len(runs),
        final_right=int(np.count_nonzero([own[-1] for own in right])),
        readings_right=float(np.mean([own.mean() for own in right])),
        false_alarms=int(np.count_nonzero(np.concatenate(alarms))),
        false_alarm_runs=int(np.count_nonzero([own.any() for own in alarms])),
        risky_readings=sum(len(own) for own in alarms),
    )


def score_checkpoints(run: WatchedRun) -> CheckpointRow:
    """Score each way to pick a checkpoint of a run."""
    scores = run.scores
    named = _best_evaluations(run)
    costs = [scores[now] - scores[best] for now, best in enumerate(named) if best is not None]
    validation = [row["validation"] for row in run.held_out]
    last_best_validation = len(validation) - 1 - int(np.argmax(validation[::-1]))
    row = CheckpointRow(
        kind=run.kind,
        seed=run.seed,
        score="R²" if run.is_regressor else "accuracy",
        group="does not overfit",
        best=max(scores),
        last=scores[-1],
        best_step=scores[-1] if named[-1] is None else scores[named[-1]],
        declined=named[-1] is None,
        worst_cost=max(costs, default=0),
        validation=scores[last_best_validation],
    )
    if has_no_skill(run).all():
        row["group"] = "never above chance"
    elif row["best"] - row["last"] >= OVERFITTING_LOSS:
        row["group"] = "overfits"
    return row


def _best_evaluations(run: WatchedRun) -> list[int | None]:
    """After each evaluation, the index of the one that `best_step` names with no held-out label."""
    rows = replay(run, "training")
    index_of_step = {row["step"]: index for index, row in enumerate(rows)}
    best = BestStep()
    named = []
    for seen, held_out in zip(run.seen, rows, strict=True):
        best.add(seen, held_out)
        named.append(None if best.step is None else index_of_step[best.step])
    return named


class SlopeSearch:
    """A grid search for the monitor's slopes, which any subset of the runs can then decide.

    Args:
        runs: The runs.
        earnings: For a run, a function that gives what it earns under some slopes.
    """

    def __init__(
        self,
        runs: Sequence[WatchedRun],
        earnings: Callable[[WatchedRun], Callable[[Slopes], float]],
    ) -> None:
        self._runs = runs
        self._groups: list[tuple[list[dict[str, float]], np.ndarray]] = []
        by_run = [earnings(run) for run in runs]
        for group in _SLOPE_GROUPS:
            choices = [dict(zip(group, values, strict=True)) for values in product(*group.values())]
            earned = []
            for choice in choices:
                earned.append([earn(SLOPES._replace(**choice)) for earn in by_run])
            self._groups.append((choices, np.array(earned)))

    def best(self, include: Callable[[WatchedRun], bool] = lambda _: True) -> Slopes:
        """The slopes that earn most on the included runs. Of those that tie, it is the middle."""
        included = [include(run) for run in self._runs]
        chosen: dict[str, float] = {}
        for choices, earned in self._groups:
            totals = earned[:, included].sum(1)
            tied = np.flatnonzero(totals > totals.max() - 1e-9)
            chosen |= choices[tied[len(tied) // 2]]
        return SLOPES._replace(**chosen)


def earnings_without_labels(run: WatchedRun) -> Callable[[Slopes], float]:
    """A function that gives the `rewards` that the monitor earns on a run under some slopes."""
    reward = rewards(run)

    def earned(slopes: Slopes) -> float:
        named = replayed_phases(run, "training", slopes)
        return reward[np.arange(len(named)), named].sum()

    return earned
