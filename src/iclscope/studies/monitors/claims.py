"""The study's claims about the monitor, each with its rule.

Most take `is_broad`, which says whether there are enough kinds of run to judge the monitor by.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from scipy.stats import binomtest

from iclscope.evaluation.phases import BEGUN, PRECISION
from iclscope.intervals import Verdict, estimate_proportion
from iclscope.studies.base import StudyClaim
from iclscope.studies.monitors.kinds import KINDS
from iclscope.studies.monitors.measuring import VALIDATION_ROWS, WatchedRun
from iclscope.studies.monitors.rivals import ENTROPY
from iclscope.studies.monitors.scoring import (
    OVERFITTING_LOSS,
    CheckpointRow,
    Choice,
    SignalRow,
    skill_errors,
    true_phases,
)

FEWEST_KINDS = 12
_FINAL_PHASES_RIGHT = 0.9
_ESTIMATES_RIGHT = 0.95
_LOSS_WON_BACK = 0.8
_MAX_COST = 0.01
_SIGNIFICANCE = 0.05
_COMPARED_BY = "Runs are compared by their number of right evaluations."
_SIGN_TEST = f"a two-sided sign test over the runs gives p < {_SIGNIFICANCE}"

PhasesBySignal = Mapping[str, Sequence[np.ndarray]]  # Each signal's phases of each run.


class _SignTest(NamedTuple):
    """In how many runs one signal is right more often than another, and in how many less often."""

    wins: int
    losses: int
    p: float

    def __str__(self) -> str:
        return f"in {self.wins} runs and worse in {self.losses} (p = {self.p:.2g})"


def final_phase(monitor: SignalRow, is_broad: bool) -> StudyClaim:
    """The claim that the monitor names a run's final phase."""
    right = estimate_proportion(monitor["final_right"] / monitor["runs"], monitor["runs"])
    return StudyClaim(
        name="final phase",
        paper="The monitor names a run's final phase.",
        rule=f"It holds if it is right in {_FINAL_PHASES_RIGHT:.0%} of the runs of at least "
        f"{FEWEST_KINDS} kinds.",
        verdict=_verdict(right.value >= _FINAL_PHASES_RIGHT, can_tell=is_broad),
        evidence=f"Right in {monitor['final_right']} of {monitor['runs']} ({right.low:z.0%} to "
        f"{right.high:.0%}), and at {monitor['readings_right']:.0%} of a run's evaluations.",
    )


def false_alarms(monitor: SignalRow, is_broad: bool) -> StudyClaim:
    """The claim that the monitor raises no false alarm, which a single one refutes."""
    has_any = monitor["false_alarms"] > 0
    return StudyClaim(
        name="false alarms",
        paper="The monitor never says generalising of a model that is at chance on held-out data, "
        "or worse.",
        rule=f"It holds if it does so at no evaluation with a held-out skill score under {BEGUN}.",
        verdict=_verdict(not has_any, can_tell=is_broad or has_any),
        evidence=f"It does at {monitor['false_alarms']} of {monitor['risky_readings']:,} such "
        f"evaluations, in {monitor['false_alarm_runs']} of {monitor['runs']} runs.",
    )


def estimated_skill(runs: Sequence[WatchedRun], is_broad: bool) -> StudyClaim:
    """The claim that the monitor's estimates of skill are near the truth.

    Runs with label noise are left out. Their estimate is of the skill on noisy labels, which is
    not measured.
    """
    clean = [run for run in runs if not KINDS[run.kind].has_noisy_labels]
    errors = [abs(error) for run in clean for error in skill_errors(run)]
    within = len([error for error in errors if error <= PRECISION])
    evaluations = sum(len(run.seen) for run in clean)
    return StudyClaim(
        name="estimated skill",
        paper="Where the monitor gives a held-out skill, it is near the skill by the labels.",
        rule=f"It holds if {_ESTIMATES_RIGHT:.0%} of them are within {PRECISION}, in runs with "
        "clean labels.",
        verdict=_verdict(within >= _ESTIMATES_RIGHT * len(errors), is_broad and bool(errors)),
        evidence=f"It gives one at {len(errors):,} of {evaluations:,} evaluations. {within:,} are "
        f"within {PRECISION}, and the worst is off by {max(errors, default=0):.2f}.",
    )


def best_step(checkpoints: Sequence[CheckpointRow], is_broad: bool) -> StudyClaim:
    """The claim that going back to `best_step` undoes most of any overfitting."""
    shares = []
    sentences = []
    for score in ("accuracy", "R²"):
        rows = [row for row in checkpoints if row["group"] == "overfits" and row["score"] == score]
        if not rows:
            continue
        lost = mean_gain(rows, "best")
        by_monitor = mean_gain(rows, "best_step") / lost
        by_validation = mean_gain(rows, "validation") / lost
        declined = [row for row in rows if row["declined"]]
        shares.append(by_monitor)
        sentences.append(
            f"In the runs that overfit, the best {score} is {lost:.3f} above the last on average. "
            f"The monitor names no step in {len(declined)} of those {len(rows)}. Over all, it "
            f"{_wins_back(by_monitor)}, and a choice by {VALIDATION_ROWS} labelled rows "
            f"{_wins_back(by_validation)}."
        )
    return StudyClaim(
        name="best step",
        paper="On runs that overfit, best_step wins back most of what the last step has lost.",
        rule=f"Over the runs that beat chance and end {OVERFITTING_LOSS} or more below their best, "
        f"it must win back {_LOSS_WON_BACK:.0%} of the summed loss, for classifiers and for "
        "regressors.",
        verdict=_verdict(min(shares, default=0) >= _LOSS_WON_BACK, is_broad and bool(shares)),
        evidence=" ".join(sentences) or "No run overfits.",
    )


def no_harm(checkpoints: Sequence[CheckpointRow], is_broad: bool) -> StudyClaim:
    """The claim that going back to `best_step` never costs much."""
    named = [row for row in checkpoints if not row["declined"]]
    by_monitor = _worst_cost(named, "best_step")
    by_validation = _worst_cost(checkpoints, "validation")
    return StudyClaim(
        name="no harm",
        paper="Where the monitor names a best step, going back to it costs next to nothing.",
        rule=f"It holds if in no run that step scores over {_MAX_COST} less than the last.",
        verdict=_verdict(by_monitor <= _MAX_COST, can_tell=is_broad),
        evidence=f"It names one in {len(named)} of {len(checkpoints)} runs, at a cost of "
        f"{by_monitor:.3f} at most. {VALIDATION_ROWS} labelled rows cost {by_validation:.3f} at "
        "most.",
    )


def beats_entropy(
    name: str, statement: str, rival: str, rivals: PhasesBySignal, runs: Sequence[WatchedRun]
) -> StudyClaim:
    """The claim that one of the rivals names the phase better than plain entropy does."""
    test = _sign_test(rivals[rival], rivals[ENTROPY], runs)
    return StudyClaim(
        name=name,
        paper=statement,
        rule=f"{_COMPARED_BY} It holds if {_SIGN_TEST} in its favour, and does not hold if "
        "against.",
        verdict=_verdict(test.wins > test.losses, can_tell=test.p < _SIGNIFICANCE),
        evidence=f"{rival} does better than plain entropy {test}.",
    )


def no_better_rival(
    monitor: Sequence[np.ndarray], rivals: PhasesBySignal, runs: Sequence[WatchedRun]
) -> StudyClaim:
    """The claim that no rival is shown to name the phase better than the monitor does."""
    tests = {name: _sign_test(phases, monitor, runs) for name, phases in rivals.items()}
    best = max(tests, key=lambda name: tests[name].wins - tests[name].losses)
    is_beaten = any(test.wins > test.losses and test.p < _SIGNIFICANCE for test in tests.values())
    return StudyClaim(
        name="no better rival",
        paper="No rival is shown to beat the monitor's rule.",
        rule=f"{_COMPARED_BY} It does not hold if {_SIGN_TEST} for any rival.",
        verdict="does not hold" if is_beaten else "holds",
        evidence=f"The best, {best}, does better {tests[best]}.",
    )


def mean_gain(checkpoints: Sequence[CheckpointRow], choice: Choice) -> float:
    """What one way to pick a checkpoint gains over taking the last, on average."""
    return float(np.mean([row[choice] - row["last"] for row in checkpoints]))


def _worst_cost(checkpoints: Sequence[CheckpointRow], choice: Choice) -> float:
    """The most that one way to pick a checkpoint loses to the last. A gain is no cost."""
    return max([0.0, *(row["last"] - row[choice] for row in checkpoints)])


def _wins_back(share: float) -> str:
    if share < 0:
        return f"loses a further {-share:.0%} of that"
    return f"wins back {share:.0%} of that"


def _verdict(holds: bool, can_tell: bool) -> Verdict:
    if not can_tell:
        return "inconclusive"
    return "holds" if holds else "does not hold"


def _sign_test(
    first: Sequence[np.ndarray], second: Sequence[np.ndarray], runs: Sequence[WatchedRun]
) -> _SignTest:
    margins = []
    for by_first, by_second, run in zip(first, second, runs, strict=True):
        truth = true_phases(run)
        margins.append(np.count_nonzero(by_first == truth) - np.count_nonzero(by_second == truth))
    wins = len([margin for margin in margins if margin > 0])
    losses = len([margin for margin in margins if margin < 0])
    p = binomtest(wins, wins + losses).pvalue if wins + losses else 1.0
    return _SignTest(wins, losses, p)
