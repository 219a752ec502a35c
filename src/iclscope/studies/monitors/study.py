"""Whether the monitor can stand in for a validation set, on seeds that did not tune it."""

from collections.abc import Callable, Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from scipy.stats import binomtest

from iclscope.errors import UserError
from iclscope.evaluation.phases import BEGUN, PRECISION, SLOPES, Slopes
from iclscope.intervals import Verdict, wilson_interval
from iclscope.outputs import claim_folder
from iclscope.runs.formats import Row
from iclscope.studies.base import STUDY_FOLDER, Outcome, StudyClaim, StudySpec
from iclscope.studies.monitors import scoring
from iclscope.studies.monitors.data import TEXTS
from iclscope.studies.monitors.figure import draw
from iclscope.studies.monitors.kinds import KINDS
from iclscope.studies.monitors.measuring import VALIDATION_ROWS, Run, measured
from iclscope.studies.monitors.rivals import ENTROPY, EU, RIVALS, WITH_EU, named_by
from iclscope.studies.monitors.scoring import Labels, phases_of, replayed
from iclscope.studies.monitors.trials import Setting
from iclscope.studies.seeds import chosen_seeds
from iclscope.sweeps.placement import Placement

TUNING_SEEDS = (0, 1)  # They set the slopes.
SCORING_SEEDS = (7, 8, 9)  # Seeds 2 to 6 had a part in the form of the rule.
MONITOR = "Monitor"
_KINDS, _RIGHT, _WON_BACK, _COST = 12, 0.9, 0.8, 0.01
_WITHIN = 0.95  # The share of estimated skills that must be as good as measured ones.
_OVERFITS = 0.02  # The last reading scores this much less than the best.
_OVERFIT, _FITS, _LOST = "overfits", "does not overfit", "never above chance"
_CAPTION = (
    "Each run's phase by the labels, and by the monitor, which reads no held-out label. On the "
    "right is what going back to an earlier reading gains over the last, on average over a kind's "
    "runs. Where the monitor names no best step, the model stays at the last."
)
_PAIRED = (
    "Runs are compared by their number of right readings. It {} if a two-sided sign test over the "
    "runs gives p < 0.05 {}."
)

Calls = Mapping[str, Sequence[np.ndarray]]


def run(spec: StudySpec) -> Outcome:
    runs = _runs(spec)
    search = scoring.slope_search(runs)

    def by(labels: Labels, slopes: Callable[[Run], Slopes] = lambda _: SLOPES) -> list[np.ndarray]:
        return [phases_of(replayed(own, labels, slopes(own))) for own in runs]

    def set_without_its_data(own: Run) -> Slopes:
        return search.best(lambda other: KINDS[other.kind].data != KINDS[own.kind].data)

    named = {
        MONITOR: by("training"),
        "Monitor, with slopes set on the other data sets": by("training", set_without_its_data),
        "Monitor, with no training labels": by("none"),
    }
    rivals = {name: named_by(signals, runs) for name, signals in RIVALS.items()}
    scores = [
        {"signal": name, **scoring.score(own, runs)} for name, own in (named | rivals).items()
    ]
    scores[0]["fitted"] = {"slopes": search.best()._asdict()}
    choices, wide = list(map(_choice, runs)), len({own.kind for own in runs}) >= _KINDS
    claims = [
        _final_phase(scores[0], wide),
        _false_alarms(scores[0], wide),
        _estimates(runs, wide),
        _won_back(choices, wide),
        _cost(choices, wide),
        _beats("EU against entropy", "EU tells more than plain entropy.", EU, rivals, runs),
        _beats("EU beside entropy", "EU adds to what plain entropy tells.", WITH_EU, rivals, runs),
        _unbeaten(named[MONITOR], rivals, runs),
    ]
    return Outcome(claims, draw(runs, named[MONITOR], choices), _CAPTION, scores + choices, [])


def _runs(spec: StudySpec) -> list[Run]:
    """Of the kinds whose data are at hand."""
    if spec.dry_run or spec.placement != Placement():
        raise UserError(
            "This study watches each run from inside, so it trains them in turn, in this process. "
            "Leave out --dry-run and the flags that place runs."
        )
    seeds = chosen_seeds(spec, SCORING_SEEDS)
    if shared := set(seeds) & set(TUNING_SEEDS):
        raise UserError(
            f"Seed {min(shared)} sets the thresholds, so it cannot also score them. "
            f"Give --seeds above {max(TUNING_SEEDS)}."
        )
    texts, kinds = Path(spec.flags.data or "").expanduser(), dict(KINDS)
    if spec.flags.data is None:
        spec.say("The runs on text are left out. For those, pass --data.")
        kinds = {name: kind for name, kind in kinds.items() if kind.data not in TEXTS}
    elif missing := [path for path in TEXTS.values() if not (texts / path).is_file()]:
        raise UserError(f"{texts} has no {missing[0]}. Pass the folder that holds it as --data.")
    if not find_spec("sklearn"):
        spec.say("The runs on tables and images are left out. For those, install scikit-learn.")
        kinds = {name: kind for name, kind in kinds.items() if not kind.on_table}
    device = spec.device_override
    planned = [(name, seed) for seed in seeds for name in kinds]
    found = []
    with claim_folder(spec.folder, STUDY_FOLDER):
        for number, (name, seed) in enumerate(planned, 1):
            spec.say(f"Run {number} of {len(planned)}: {name}.")
            setting = Setting(seed, texts, [*spec.overrides, *device])
            found.append(measured(name, setting, spec.folder / "readings"))
    return found


def _choice(own: Run) -> Row:
    """The held-out score of each way to pick a reading. Validation takes the last of its best."""
    scores, validation = own.scores, [row["validation"] for row in own.held_out]
    named = scoring.best_readings(own)
    costs = [scores[now] - scores[best] for now, best in enumerate(named) if best is not None]
    group = _OVERFIT if max(scores) - scores[-1] >= _OVERFITS else _FITS
    return {
        "kind": own.kind,
        "seed": own.seed,
        "score": "R²" if own.real else "accuracy",
        "group": group if any(row["skill"] >= BEGUN for row in own.held_out) else _LOST,
        "best": max(scores),
        "last": scores[-1],
        "best_step": scores[-1 if named[-1] is None else named[-1]],
        "declined": named[-1] is None,
        "worst_cost": max(costs, default=0),  # Of going back, had the run ended at any reading.
        "validation": scores[-1 - int(np.argmax(validation[::-1]))],
    }


def _verdict(holds: bool, wide: bool) -> Verdict:
    return "inconclusive" if not wide else "holds" if holds else "does not hold"


def _final_phase(row: Row, wide: bool) -> StudyClaim:
    share = row["final_right"] / row["runs"]
    low, high = wilson_interval(share, row["runs"])
    return StudyClaim(
        name="final phase",
        paper="The monitor names a run's final phase.",
        rule=f"It holds if it is right in {_RIGHT:.0%} of the runs of at least {_KINDS} kinds.",
        verdict=_verdict(share >= _RIGHT, wide),
        evidence=f"Right in {row['final_right']} of {row['runs']} ({low:.0%} to "
        f"{high:.0%}), and at "
        f"{row['readings_right']:.0%} of a run's readings.",
    )


def _false_alarms(row: Row, wide: bool) -> StudyClaim:
    return StudyClaim(
        name="false alarms",
        paper="The monitor never says generalising while held-out skill is near chance.",
        rule=f"It holds if it does so at no reading with a held-out skill under {BEGUN}.",
        verdict=_verdict(not row["false_alarms"], wide or bool(row["false_alarms"])),
        evidence=f"It does at {row['false_alarms']} of {row['risky_readings']:,} such readings, in "
        f"{row['false_alarm_runs']} of {row['runs']} runs.",
    )


def _estimates(runs: Sequence[Run], wide: bool) -> StudyClaim:
    """Under label noise the estimate is of the skill on noisy labels, which is not measured."""
    clean = [own for own in runs if not KINDS[own.kind].noisy]
    errors = np.abs([error for own in clean for error in scoring.skill_errors(own)])
    readings, within = sum(len(own.seen) for own in clean), int((errors <= PRECISION).sum())
    return StudyClaim(
        name="estimated skill",
        paper="Where the monitor gives a held-out skill, it is near the skill by the labels.",
        rule=f"It holds if {_WITHIN:.0%} of them are within {PRECISION}, in runs with "
        "clean labels.",
        verdict=_verdict(within >= _WITHIN * len(errors), wide and len(errors) > 0),
        evidence=f"It gives one at {len(errors):,} of {readings:,} readings. {within:,} are within "
        f"{PRECISION}, and the worst is off by {max(errors, default=0):.2f}.",
    )


def _gain(choices: Sequence[Row], way: str) -> float:
    return float(np.mean([row[way] - row["last"] for row in choices]))


def _won_back(choices: Sequence[Row], wide: bool) -> StudyClaim:
    shares, words = [], []
    for score in ("accuracy", "R²"):
        if own := [row for row in choices if (row["group"], row["score"]) == (_OVERFIT, score)]:
            ours, theirs = (
                _gain(own, way) / _gain(own, "best") for way in ("best_step", "validation")
            )
            shares.append(ours)
            words.append(
                f"In {len(own)} runs the best {score} is {_gain(own, 'best'):.3f} above the last. "
                f"It names no step in {sum(row['declined'] for row in own)} of them. Over all it "
                f"wins back {ours:.0%}, and {VALIDATION_ROWS} labelled rows {theirs:.0%}."
            )
    return StudyClaim(
        name="best step",
        paper="On runs that overfit, best_step wins back most of what the last step has lost.",
        rule=f"Over the runs that beat chance and end {_OVERFITS} or more below their "
        "best, it must win "
        f"back {_WON_BACK:.0%} of the summed loss, for classifiers and for regressors.",
        verdict=_verdict(min(shares, default=0) >= _WON_BACK, wide and bool(shares)),
        evidence=" ".join(words) or "No run overfits.",
    )


def _cost(choices: Sequence[Row], wide: bool) -> StudyClaim:
    answered = [row for row in choices if not row["declined"]]
    ours = max((row["last"] - row["best_step"] for row in answered), default=0)
    theirs = max(row["last"] - row["validation"] for row in choices)
    return StudyClaim(
        name="no harm",
        paper="Where the monitor names a best step, going back to it costs next to nothing.",
        rule=f"It holds if in no run that step scores over {_COST} less than the last.",
        verdict=_verdict(ours <= _COST, wide),
        evidence=f"It names one in {len(answered)} of {len(choices)} runs, at a cost of "
        f"{ours:.3f} at most. "
        f"{VALIDATION_ROWS} labelled rows cost {theirs:.3f} at most.",
    )


def _beats(name: str, words: str, signal: str, named: Calls, runs: Sequence[Run]) -> StudyClaim:
    wins, losses, p = _compare(named[signal], named[ENTROPY], runs)
    return StudyClaim(
        name=name,
        paper=words,
        rule=_PAIRED.format("holds", "in its favour, and does not hold if against"),
        verdict=_verdict(wins > losses, p < 0.05),
        evidence=f"{signal} does better than plain entropy in {wins} runs and worse in {losses} "
        f"(p = {p:.2g}).",
    )


def _unbeaten(ours: Sequence[np.ndarray], rivals: Calls, runs: Sequence[Run]) -> StudyClaim:
    results = {name: _compare(own, ours, runs) for name, own in rivals.items()}
    best = max(results, key=lambda name: results[name][0] - results[name][1])
    beaten = any(wins > losses and p < 0.05 for wins, losses, p in results.values())
    return StudyClaim(
        name="no better rival",
        paper="No rival is shown to beat the monitor's rule.",
        rule=_PAIRED.format("does not hold", "for any rival"),
        verdict="does not hold" if beaten else "holds",
        evidence="The best, {}, does better in {} runs and worse in {} (p = {:.2g}).".format(
            best, *results[best]
        ),
    )


def _compare(
    first: Sequence[np.ndarray], second: Sequence[np.ndarray], runs: Sequence[Run]
) -> tuple[int, int, float]:
    """The runs in which `first` is right more often, and less often, and the sign test's p."""
    truths = (phases_of(replayed(own, "all")) for own in runs)
    margins = [
        (a == truth).sum() - (b == truth).sum()
        for a, b, truth in zip(first, second, truths, strict=True)
    ]
    wins, losses = (sum(bool(sign * margin > 0) for margin in margins) for sign in (1, -1))
    return wins, losses, binomtest(wins, wins + losses).pvalue if wins + losses else 1.0
