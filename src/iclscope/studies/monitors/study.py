"""Whether the monitor can stand in for a validation set, on kinds of run that did not tune it."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from scipy.stats import binomtest

from iclscope.errors import UserError
from iclscope.evaluation.phases import BEGUN, Slopes
from iclscope.files.locking import sole_writer
from iclscope.intervals import Verdict, wilson
from iclscope.runs.formats import Row
from iclscope.studies.base import Claim, Outcome, Request
from iclscope.studies.monitors import scoring
from iclscope.studies.monitors.data import TEXTS
from iclscope.studies.monitors.figure import draw
from iclscope.studies.monitors.kinds import KINDS, UNSEEN
from iclscope.studies.monitors.measuring import VALIDATION_ROWS, Run, measured
from iclscope.studies.monitors.rivals import ENTROPY, EU, RIVALS, WITH_EU, named_by
from iclscope.studies.monitors.scoring import Labels, phases_of, replayed
from iclscope.studies.monitors.trials import Setting
from iclscope.studies.seeds import chosen_seeds
from iclscope.sweeps.placement import Placement

TUNING_SEEDS = (0, 1)
SCORING_SEEDS = (7, 8, 9)  # Seeds 2 to 6 had a part in the form of the rule.
MONITOR = "Monitor"
_KINDS, _RIGHT, _WON_BACK, _COST = 12, 0.9, 0.8, 0.01
_OVERFITS = 0.02  # The last reading scores this much less than the best.
_OVERFIT, _FITS, _LOST = "overfits", "does not overfit", "never above chance"
_CAPTION = (
    "Each scored run's phase by the labels, and by the monitor, which reads no held-out label and "
    "whose constants were set without that kind. On the right is what going back to an earlier "
    "reading gains over the last, on average over a kind's runs."
)
_PAIRED = (
    "Runs are compared by their number of right readings. It {} if a two-sided sign test over the "
    "runs gives p < 0.05 {}."
)

Calls = Mapping[str, Sequence[np.ndarray]]


def run(request: Request) -> Outcome:
    everything = _runs(request)
    tuning = [own for own in everything if own.seed in TUNING_SEEDS]
    runs = [own for own in everything if own.seed not in TUNING_SEEDS]
    search = scoring.slope_search(tuning)
    rises_given = cache(lambda slopes: scoring.rise_search(tuning, slopes))

    def slopes_for(own: Run, group: Callable[[Run], str] = lambda r: r.kind) -> Slopes:
        return search.best(lambda other: group(other) != group(own))

    def by(labels: Labels, slopes: Callable[[Run], Slopes]) -> list[np.ndarray]:
        return [phases_of(replayed(own, labels, slopes(own))) for own in runs]

    def choice(own: Run) -> Row:
        rises = rises_given(slopes := slopes_for(own)).best(lambda other: other.kind != own.kind)
        return _choice(own, scoring.best_reading(replayed(own, "training", slopes), rises))

    named = {
        MONITOR: by("training", slopes_for),
        "Monitor, set without the data set": by(
            "training", lambda own: slopes_for(own, lambda r: KINDS[r.kind].data)
        ),
        "Monitor, as it ships": by("training", lambda _: scoring.SLOPES),
        "Monitor, with no training labels": by("none", slopes_for),
    }
    rivals = {name: named_by(signals, tuning, runs) for name, signals in RIVALS.items()}
    scores = [
        {"signal": name, **scoring.score(own, runs)} for name, own in (named | rivals).items()
    ]
    slopes = search.best()
    scores[0]["fitted"] = {
        "slopes": slopes._asdict(),
        "rises": rises_given(slopes).best()._asdict(),
    }
    choices, wide = list(map(choice, runs)), len({own.kind for own in runs}) >= _KINDS
    claims = [
        _final_phase(scores[0], wide),
        _false_alarms(scores[0], wide),
        _won_back(choices, wide),
        _cost(choices, wide),
        _beats("EU against entropy", "EU tells more than plain entropy.", EU, rivals, runs),
        _beats("EU beside entropy", "EU adds to what plain entropy tells.", WITH_EU, rivals, runs),
        _unbeaten(named[MONITOR], rivals, runs),
    ]
    return Outcome(claims, draw(runs, named[MONITOR], choices), _CAPTION, scores + choices, [])


def _runs(request: Request) -> list[Run]:
    """Of the kinds whose data are at hand."""
    if request.scale != "laptop":
        raise UserError("No paper is behind this study, so it has one size. Leave --scale out.")
    if request.dry_run or request.placement != Placement():
        raise UserError(
            "This study watches each run from inside, so it trains them in turn, in this process. "
            "Leave out --dry-run and the flags that place runs."
        )
    seeds = chosen_seeds(request, SCORING_SEEDS)
    if shared := set(seeds) & set(TUNING_SEEDS):
        raise UserError(
            f"Seed {min(shared)} sets the thresholds, so it cannot also score them. "
            f"Give --seeds above {max(TUNING_SEEDS)}."
        )
    texts, kinds = Path(request.options.get("data", "")).expanduser(), dict(KINDS)
    if "data" not in request.options:
        request.say("The runs on text are left out. For those, pass --data.")
        kinds = {name: kind for name, kind in kinds.items() if kind.data not in TEXTS}
    elif missing := [path for path in TEXTS.values() if not (texts / path).is_file()]:
        raise UserError(f"{texts} has no {missing[0]}. Pass the folder that holds it as --data.")
    if not find_spec("sklearn"):
        request.say("The runs on tables and images are left out. For those, install scikit-learn.")
        kinds = {name: kind for name, kind in kinds.items() if not kind.on_table}
    device = [f"device={request.options['device']}"] if "device" in request.options else []
    planned = [(name, seed) for seed in TUNING_SEEDS for name in kinds if name not in UNSEEN]
    planned += [(name, seed) for seed in seeds for name in kinds]
    found = []
    request.folder.mkdir(parents=True, exist_ok=True)
    with sole_writer(request.folder, "study"):
        for number, (name, seed) in enumerate(planned, 1):
            request.say(f"Run {number} of {len(planned)}: {name}.")
            setting = Setting(seed, texts, [*request.overrides, *device])
            found.append(measured(name, setting, request.folder / "readings"))
    return found


def _choice(own: Run, chosen: int) -> Row:
    """The held-out score of each way to pick a reading. Validation takes the last of its best."""
    scores, validation = own.scores, [row["validation"] for row in own.held_out]
    group = _OVERFIT if max(scores) - scores[-1] >= _OVERFITS else _FITS
    return {
        "kind": own.kind,
        "seed": own.seed,
        "score": "R²" if own.real else "accuracy",
        "group": group if any(row["skill"] >= BEGUN for row in own.held_out) else _LOST,
        "best": max(scores),
        "last": scores[-1],
        "best_step": scores[chosen],
        "validation": scores[-1 - int(np.argmax(validation[::-1]))],
    }


def _verdict(holds: bool, wide: bool) -> Verdict:
    return "inconclusive" if not wide else "holds" if holds else "does not hold"


def _final_phase(row: Row, wide: bool) -> Claim:
    share = row["final_right"] / row["runs"]
    low, high = wilson(share, row["runs"])
    return Claim(
        "final phase",
        "The monitor names a run's final phase.",
        f"It holds if it is right in {_RIGHT:.0%} of the runs of at least {_KINDS} kinds.",
        _verdict(share >= _RIGHT, wide),
        f"Right in {row['final_right']} of {row['runs']} ({low:.0%} to {high:.0%}), and at "
        f"{row['readings_right']:.0%} of a run's readings.",
    )


def _false_alarms(row: Row, wide: bool) -> Claim:
    return Claim(
        "false alarms",
        "The monitor never says generalising while held-out skill is near chance.",
        f"It holds if it does so at no reading with a held-out skill under {BEGUN}.",
        _verdict(not row["false_alarms"], wide or bool(row["false_alarms"])),
        f"It does at {row['false_alarms']} of {row['risky_readings']:,} such readings, in "
        f"{row['false_alarm_runs']} of {row['runs']} runs.",
    )


def _gain(choices: Sequence[Row], way: str) -> float:
    return float(np.mean([row[way] - row["last"] for row in choices]))


def _won_back(choices: Sequence[Row], wide: bool) -> Claim:
    shares, words = [], []
    for score in ("accuracy", "R²"):
        if own := [row for row in choices if (row["group"], row["score"]) == (_OVERFIT, score)]:
            ours, theirs = (
                _gain(own, way) / _gain(own, "best") for way in ("best_step", "validation")
            )
            shares.append(ours)
            words.append(
                f"In {len(own)} runs the best {score} is {_gain(own, 'best'):.3f} above the last. "
                f"It wins back {ours:.0%}, and {VALIDATION_ROWS} labelled rows {theirs:.0%}."
            )
    return Claim(
        "best step",
        "On runs that overfit, best_step wins back most of what the last step has lost.",
        f"Over the runs that beat chance and end {_OVERFITS} or more below their best, it must win "
        f"back {_WON_BACK:.0%} of the summed loss, for classifiers and for regressors.",
        _verdict(min(shares, default=0) >= _WON_BACK, wide and bool(shares)),
        " ".join(words) or "No run overfits.",
    )


def _cost(choices: Sequence[Row], wide: bool) -> Claim:
    costs = [row["last"] - row["best_step"] for row in choices if row["group"] == _FITS] or [0]
    theirs = [row["last"] - row["validation"] for row in choices if row["group"] == _FITS] or [0]
    return Claim(
        "no harm",
        "On runs that do not overfit, best_step costs next to nothing.",
        f"It holds if no other run that beats chance scores over {_COST} less than its last step.",
        _verdict(max(costs) <= _COST, wide),
        f"In {len(costs)} runs it costs {np.mean(costs):.4f} on average and {max(costs):.3f} at "
        f"most. {VALIDATION_ROWS} labelled rows cost {np.mean(theirs):.4f} and {max(theirs):.3f}.",
    )


def _beats(name: str, words: str, signal: str, named: Calls, runs: Sequence[Run]) -> Claim:
    wins, losses, p = _compare(named[signal], named[ENTROPY], runs)
    return Claim(
        name,
        words,
        _PAIRED.format("holds", "in its favour, and does not hold if against"),
        _verdict(wins > losses, p < 0.05),
        f"{signal} does better than plain entropy in {wins} runs and worse in {losses} "
        f"(p = {p:.2g}).",
    )


def _unbeaten(ours: Sequence[np.ndarray], rivals: Calls, runs: Sequence[Run]) -> Claim:
    results = {name: _compare(own, ours, runs) for name, own in rivals.items()}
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
