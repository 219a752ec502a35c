"""The monitor against its rivals, with thresholds set on some seeds and scored on others."""

from collections.abc import Mapping, Sequence

import numpy as np
from scipy.stats import binomtest

from iclscope.files.locking import sole_writer
from iclscope.intervals import Verdict, wilson
from iclscope.runs.formats import Row
from iclscope.studies.base import Claim, Outcome, Request
from iclscope.studies.monitors import truth
from iclscope.studies.monitors.contenders import (
    CONTENDERS,
    ENTROPY,
    EU,
    MONITOR,
    MONITOR_SLOTS,
    WITH_EU,
)
from iclscope.studies.monitors.design import TUNING_SEEDS, trials
from iclscope.studies.monitors.figure import draw
from iclscope.studies.monitors.measuring import measured
from iclscope.studies.monitors.scoring import Case, calls, score, tune

_RUNS, _RIGHT = 30, 0.9
_CAPTION = (
    "Above: each signal on runs that did not set its thresholds, with 95% intervals. A false alarm "
    "is `generalising` said of an untrained or memorising model. Lead is the median of how long "
    "before the labels a signal says `generalising` for good. Cost is for a reading at every "
    f"checkpoint. Below: a row for each run. {truth.RULE}"
)
_PAIRED = (
    "Runs are compared by their number of right readings. It {} if a two-sided sign test over the "
    "runs gives p < 0.05 {}."
)

Calls = Mapping[str, Sequence[np.ndarray]]


def run(request: Request) -> Outcome:
    planned, cases = trials(request), []
    request.folder.mkdir(parents=True, exist_ok=True)
    with sole_writer(request.folder, "study"):
        for number, trial in enumerate(planned, 1):
            request.say(f"Run {number} of {len(planned)}: {trial.family}, {trial.variant}.")
            cases.append(Case(trial.family, trial.variant, trial.config.seed, **measured(trial)))
    tuning = [case for case in cases if case.seed in TUNING_SEEDS]
    scored = [case for case in cases if case.seed not in TUNING_SEEDS]
    rows, named = [], {}
    for name, contender in CONTENDERS.items():
        # The monitor is scored as it ships. Its rule is fitted only to show the thresholds' source.
        slots = MONITOR_SLOTS if name == MONITOR else None
        rules = tune(tuning, contender.signals, slots) if contender.signals else {}
        named[name] = [calls(contender, rules, case) for case in scored]
        fitted = {"numbers" if real else "classes": str(rule) for real, rule in rules.items()}
        rows.append({"signal": name, **score(contender, named[name], scored), "fitted": fitted})
    claims = [
        _final_phase(rows[0]),
        _false_alarms(rows[0]),
        _beats("EU against entropy", "EU tells more than plain entropy.", EU, named, scored),
        _beats("EU beside entropy", "EU adds to what plain entropy tells.", WITH_EU, named, scored),
        _unbeaten(named, scored),
    ]
    return Outcome(claims, draw(rows, scored, named[MONITOR]), _CAPTION, rows, [])


def _final_phase(row: Row) -> Claim:
    share = row["final_right"] / row["runs"]
    low, high = wilson(share, row["runs"])
    verdict: Verdict = "holds" if share >= _RIGHT else "does not hold"
    return Claim(
        "final phase",
        "The monitor names a run's final phase.",
        f"It holds if it is right in {_RIGHT:.0%} of at least {_RUNS} runs.",
        verdict if row["runs"] >= _RUNS else "inconclusive",
        f"Right in {row['final_right']} of {row['runs']} ({low:.0%} to {high:.0%}), and at "
        f"{row['readings_right']:.0%} of all readings.",
    )


def _false_alarms(row: Row) -> Claim:
    verdict: Verdict = "holds" if row["runs"] >= _RUNS else "inconclusive"
    return Claim(
        "false alarms",
        "The monitor never calls an untrained or a memorising model generalising.",
        f"It holds if it does so at no reading of at least {_RUNS} runs.",
        "does not hold" if row["false_alarms"] else verdict,
        f"It does at {row['false_alarms']} of {row['risky_readings']} such readings, in "
        f"{row['false_alarm_runs']} of {row['runs']} runs. Of the {row['failed_runs']} runs that "
        f"end untrained or memorising, it does in {row['failed_runs_alarmed']}.",
    )


def _beats(name: str, words: str, signal: str, named: Calls, cases: Sequence[Case]) -> Claim:
    wins, losses, p = _compare(named[signal], named[ENTROPY], cases)
    verdict: Verdict = "holds" if wins > losses else "does not hold"
    return Claim(
        name,
        words,
        _PAIRED.format("holds", "in its favour, and does not hold if against"),
        verdict if p < 0.05 else "inconclusive",
        f"{signal} does better than plain entropy in {wins} runs and worse in {losses} "
        f"(p = {p:.2g}).",
    )


def _unbeaten(named: Calls, cases: Sequence[Case]) -> Claim:
    results = {name: _compare(own, named[MONITOR], cases) for name, own in named.items()}
    del results[MONITOR]
    best = max(results, key=lambda name: results[name][0] - results[name][1])
    beaten = any(wins > losses and p < 0.05 for wins, losses, p in results.values())
    return Claim(
        "no better rival",
        "No rival is shown to beat the monitor's rule.",
        _PAIRED.format("does not hold", "for any rival"),
        "does not hold" if beaten else "holds",
        "The best, {}, does better in {} runs and worse in {} (p = {:.2g}).".format(
            best, *results[best]
        ),
    )


def _compare(
    first: Sequence[np.ndarray], second: Sequence[np.ndarray], cases: Sequence[Case]
) -> tuple[int, int, float]:
    """The runs in which `first` is right more often, and less often, and the sign test's p."""
    margins = [
        (a == case.truth).sum() - (b == case.truth).sum()
        for a, b, case in zip(first, second, cases, strict=True)
    ]
    wins, losses = (sum(bool(sign * margin > 0) for margin in margins) for sign in (1, -1))
    return wins, losses, binomtest(wins, wins + losses).pvalue if wins + losses else 1.0
