"""The phase of a model in training. There is one rule, and it compares two skills.

The skill on held-out prompts is measured where there are labels, and otherwise estimated. A model
is surer of the prompts that it has memorised than of new ones, so the estimate takes the loss of
sharpness for a loss of skill. `reproduce monitors` sets the `Slopes` between the two.

An estimate always goes into the phase. It is told to the user only where it is *backed*: where a
baseline leaves little room for it, or where the model is plainly as sharp on held-out prompts.
"""

import math
from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

Phase = Literal["untrained", "learning", "memorising", "generalising"]
Figures = Mapping[str, Any]  # One split's row of a reading.

BEGUN = 0.05  # Skill below this is chance.
CLEAR = 0.1  # From here it is clearly not.
AMPLE = 0.2  # From here a lag can be told from the first guesses that training makes.
LEARNED = 0.7  # A skill that needs no more waiting.
HALFWAY = 0.5  # Of an exact predictor's skill: the least that counts once progress has levelled.
FITTED = 0.95
LAG, WIDE_LAG = 0.2, 0.5  # Shares of the training skill that held-out prompts lose.
LEVEL = 0.8  # Skill has levelled off if it had this share of its value two thirds of the way here.
FEWEST = 16  # Prompts on each side.
SURE = 0.36  # With no training labels, a smaller fall in doubt proves little,
SURE_AT_FIRST = 0.8  # and with less doubt than this from the start, that fall was missed.
SURE_ALONE = 0.9  # An estimate that stands even where a simple model finds nothing to learn.
SKEW = 0.1  # Probabilities are skewed if recalibrating them gains so much skill.
RARE = 0.2  # The variance of the classes is under this once one of them has nine rows in ten.
ROOM = 0.3  # The widest range of skills that a baseline may leave, for an estimate to be backed.
SLACK = 0.1  # How far an estimate may pass the most that a baseline allows.
PRECISION = 0.2  # Labelled rows settle a skill once its 95% interval is no wider on either side.

_UNCONFIRMED = "it fits its training labels better than a simple model of them can confirm"
_BARE = "a regressor with no variance of its own looks the same on signal and on noise"
_SLIGHT = "it has learned too little to tell, without labels, whether that carries over"
_UNLABELLED = "it has grown only a little surer, and seen has no labels to check that by"
_SKEWED = "its probabilities are skewed, as by a class-weighted loss"


class Slopes(NamedTuple):
    """The share of its skill that a model is taken to lose on held-out prompts, for each unit of
    what can be seen without their labels."""

    classes: float  # Of the share of sharpness that is lost.
    numbers: float  # The same, for sequences of numbers,
    shift: float  # and of the shift of their features.
    distance: float  # Of the distance from the baseline, for one number a prompt.


SLOPES = Slopes(classes=3.0, numbers=2.0, shift=32.0, distance=0.25)


class Judgement(NamedTuple):
    phase: Phase
    reason: str


@dataclass(frozen=True)
class Evidence:
    """What the rule is given.

    Attributes:
        seen: The skill on training prompts.
        held_out: The skill on held-out prompts.
        levelled: Whether `seen` has all but stopped rising.
        promising: Whether held-out skill is known to be above chance, or within easy reach of it.
        reach: The share of an exact predictor's held-out skill, if one is known.
        error: How much of the lag between the two skills may be chance.
        estimated: Whether `held_out` is an estimate.
        thin: Why no more than `learning` can be said, if so.
        backed: Whether `held_out` is sound enough to be told to the user.
        by_confidence: Whether both skills are only a gain in confidence, for want of labels.
        recalibrated: Whether both are skills after recalibration, since the model's are skewed.
        rare: Whether nearly all rows are of one class. Skill then hides how well a model ranks.
        potential: The held-out skill after recalibration, if it was measured.
        rows_needed: How many labelled rows would measure `held_out`, if that is known.
    """

    seen: float
    held_out: float
    levelled: bool
    promising: bool
    reach: float | None = None
    error: float = 0
    estimated: bool = False
    thin: str | None = None
    backed: bool = True
    by_confidence: bool = False
    recalibrated: bool = False
    rare: bool = False
    potential: float = 0
    rows_needed: int | None = None

    @property
    def lag(self) -> float:
        """The share of the training skill that held-out prompts lose."""
        return 1 - self.held_out / self.seen if self.seen >= BEGUN else 0


def judge(evidence: Evidence) -> Judgement:
    phase, reason = _decide(evidence)
    if evidence.backed or evidence.rows_needed is None:
        return Judgement(phase, reason)
    return Judgement(
        phase,
        f"{reason} Its held-out skill cannot be told without labels: about "
        f"{evidence.rows_needed:,} labelled rows would measure it to within {PRECISION}.",
    )


def _decide(evidence: Evidence) -> Judgement:
    e, lag = evidence, evidence.lag
    if e.seen < BEGUN:
        return Judgement("untrained", _nothing_learned(e))
    if e.thin:
        return Judgement("learning", f"The evidence is thin: {e.thin}.")
    skills = _skills(e)
    if lag > LAG:
        if lag - e.error <= LAG:
            return Judgement("learning", f"{skills}, but these prompts are too few to be sure.")
        if e.levelled:
            return Judgement("memorising", f"{skills}, and training has levelled off.")
        if lag > WIDE_LAG and e.seen >= AMPLE and not e.promising:
            return Judgement("memorising", f"{skills}, with little sign that it carries over.")
        return Judgement("learning", f"{skills}, while training still improves.")
    level, least = (e.held_out, CLEAR) if e.reach is None else (e.reach, HALFWAY)
    if level >= LEARNED or (e.levelled and level >= least):
        carries = "carries" if e.backed else "seems to carry"
        return Judgement("generalising", f"{skills}, so what it has learned {carries} over.")
    if e.levelled:
        return Judgement("learning", f"{skills}, and it has stalled with most left to learn.")
    return Judgement("learning", f"{skills}, and it is still improving.")


def _nothing_learned(e: Evidence) -> str:
    if e.by_confidence:
        return "It has grown no surer of its training prompts, which have no labels to score it by."
    if e.recalibrated:
        return f"Even after recalibration, its skill on training prompts is only {e.seen:.2f}."
    if e.rare:
        return f"Its skill on training prompts is only {e.seen:.2f}."
    compared = "worse" if e.seen <= -BEGUN else "no better"
    return f"Its predictions score {compared} than chance on its training prompts."


def _skills(e: Evidence) -> str:
    """The two skills in words, with no figure or claim that the evidence does not back."""
    keeps_up = "lag behind" if e.lag > LAG else "keep up"
    if e.by_confidence:
        return f"It has grown surer of its training prompts, and held-out ones {keeps_up}"
    subject = "After recalibration, skill" if e.recalibrated else "Skill"
    start = f"{subject} is {e.seen:.2f} on training prompts and"
    if not e.backed:
        return f"{start} held-out ones seem to {keeps_up}"
    figure = f"{start} {'about ' * e.estimated}{e.held_out:.2f} on held-out ones"
    if e.held_out >= BEGUN or e.recalibrated:
        return figure
    if e.potential >= BEGUN or e.rare:
        return f"{figure} ({e.potential:.2f} after recalibration)"
    return f"{figure} ({'worse than' if e.held_out < 0 else 'near'} chance)"


class Progress:
    """The skill on training prompts at each reading so far."""

    def __init__(self) -> None:
        self._steps: list[int] = []
        self._skills: list[float] = []

    def add(self, step: int, skill: float) -> None:
        self._steps.append(step)
        self._skills.append(skill)

    def levelled(self, step: int, skill: float) -> bool:
        """Of a reading that is yet to be added. Skill runs straight between readings. The first
        stretch is no evidence, since most of learning can lie within it."""
        if not self._steps:
            return False
        then = step - (step - self._steps[0]) / 3
        index = bisect_left(self._steps, then)
        if index < 2:
            return False
        near = slice(index - 1, index + 1)
        ends = [*zip(self._steps[near], self._skills[near], strict=True), (step, skill)]
        (start, first), (end, last) = ends[:2]
        return first + (last - first) * (then - start) / (end - start) >= LEVEL * skill


def training_skill(seen: Figures) -> float:
    """By the training labels, or without them by how much surer the model has become. It is a
    share of the exact predictor's skill, where the row has that `ceiling`."""
    return seen.get("surer", 0) if seen.get("skill") is None else _share(seen)


def unskewed_skill(seen: Figures) -> float | None:
    """The training skill after recalibration, if the model's probabilities are skewed.

    Skill alone would call a model worse than chance for the weights in its loss, however well it
    tells the classes apart. With nothing to tell them apart by, it is simply worse than chance.
    """
    recalibrated = seen.get("recalibrated_skill")
    if recalibrated is None or recalibrated < BEGUN / 5 or recalibrated - seen["skill"] < SKEW:
        return None
    return recalibrated


def fit_of(judged: Figures) -> float:
    """The training skill that the phase of a held-out row rests on."""
    return judged.get("unskewed_training_skill") or judged["training_skill"]


def rows_needed(seen: Figures) -> int | None:
    """How many labelled rows measure a skill of 0 or more to within `PRECISION`, 19 times in 20.

    A row's squared error over the variance V has a mean of at most 1. For classes it lies in
    [0, 2/V], so its variance is at most 2/V − 1. For Gaussian errors its variance is at most 2.
    """
    if seen["regressor"]:
        spread = 2.0
    elif "class_variance" in seen:
        spread = 2 / max(seen["class_variance"], 0.002) - 1
    else:
        return None
    rows = spread * (1.96 / PRECISION) ** 2
    return 50 * math.ceil(rows / 50)


def measured(seen: Figures, held_out: Figures, levelled: bool) -> Evidence:
    """From the labels of both splits."""
    fitted, skill = training_skill(seen), _share(held_out)
    potential, unskewed = held_out.get("recalibrated_skill") or 0, unskewed_skill(seen)
    if unskewed is not None:
        fitted, skill = unskewed, potential
    return Evidence(
        fitted,
        skill,
        levelled,
        promising=max(skill, potential) >= CLEAR,
        reach=held_out.get("reach", skill if held_out.get("ceiling") else None),
        thin=_too_few(seen, held_out),
        recalibrated=unskewed is not None,
        rare=_is_rare(seen),
        potential=potential,
    )


def estimated(
    seen: Figures, held_out: Figures, levelled: bool, slopes: Slopes = SLOPES
) -> Evidence:
    """With no held-out label. A `baseline` is a simple model of the training labels, whose own
    skill is known, and which was `partial` if it saw only some of them."""
    skill, baseline = training_skill(seen), held_out.get("baseline_skill")
    unknown = Evidence(
        skill,
        skill,
        levelled,
        promising=(baseline or 0) >= CLEAR,
        estimated=True,
        backed=False,
        by_confidence=seen["skill"] is None,
        rare=_is_rare(seen),
        rows_needed=rows_needed(seen),
    )
    if (unskewed := unskewed_skill(seen)) is not None:
        return replace(unknown, seen=unskewed, held_out=unskewed, recalibrated=True, thin=_SKEWED)
    if skill < BEGUN:  # It has fitted nothing, so both splits are alike to it.
        return replace(unknown, backed=not unknown.rare)

    guess, error = _by_sharpness(seen, held_out, slopes)
    guess, thin = skill * guess, None
    if baseline is not None and seen["regressor"]:
        # Whatever the model adds to the baseline may be signal or noise.
        guess, error = baseline - slopes.distance * held_out["baseline_distance"], 0
        unclear = held_out["baseline_partial"] or (baseline >= BEGUN and skill < FITTED)
        thin = _UNCONFIRMED if unclear and guess < (1 - LAG) * skill else None
    elif baseline is not None:
        # An answer that differs from the baseline's loses at most 2 in squared error.
        guess = max(guess, baseline - 2 * held_out["baseline_distance"] / seen["class_variance"])
        guess = min(guess, baseline + held_out["baseline_gap"] + SLACK)
        if baseline < BEGUN and guess < SURE_ALONE and not held_out["baseline_partial"]:
            guess, error = min(guess, baseline), 0
        elif guess >= (1 - LAG) * skill and baseline < (1 - WIDE_LAG) * skill:
            safe = guess >= (1 - LAG + error) * skill and (baseline >= BEGUN or guess >= SURE_ALONE)
            thin = None if safe else _UNCONFIRMED
    elif guess >= (1 - LAG) * skill:
        thin = _BARE if seen.get("bare") else _SLIGHT if guess < AMPLE else None
        thin = _UNLABELLED if seen["skill"] is None and guess < SURE else thin
    guess, thin = min(guess, skill), _too_few(seen, held_out) or thin
    reach = guess if seen.get("ceiling") else None
    evidence = replace(unknown, held_out=guess, reach=reach, error=error, thin=thin)
    return replace(evidence, backed=_is_backed(evidence, seen, held_out))


def _is_backed(evidence: Evidence, seen: Figures, held_out: Figures) -> bool:
    """Whether the estimate is sound enough to be given as a figure.

    If the model's predictions are a squared distance g from the baseline's, its skill is about the
    baseline's less g where that difference is noise, and plus g where it is signal. Where that
    leaves too much room, sharpness alone must show that held-out prompts keep up.
    """
    if evidence.held_out < BEGUN or _too_few(seen, held_out):
        return False
    most_lag = evidence.lag + evidence.error
    keeps_up = most_lag <= LAG and not evidence.thin
    if (baseline := held_out.get("baseline_skill")) is None:
        return keeps_up
    gap = held_out["baseline_gap"]
    least, most = baseline - gap, min(baseline + gap, evidence.seen)
    pinned = most - least <= ROOM and least - SLACK <= evidence.held_out
    if evidence.rare:  # A few rows then decide both the baseline's skill and the sharpness.
        return pinned and baseline >= LEARNED
    if pinned or seen["regressor"]:
        return pinned
    if evidence.held_out >= most + SLACK:
        return False
    # Once every training label is fitted, a model grows sharp everywhere, right or wrong.
    agrees = held_out["baseline_distance"] <= ROOM * seen["class_variance"] / 2
    return keeps_up and (evidence.seen < FITTED or agrees or most_lag <= LAG / 2)


def _is_rare(seen: Figures) -> bool:
    return seen["skill"] is not None and seen.get("class_variance", 1) < RARE


def _by_sharpness(seen: Figures, held_out: Figures, slopes: Slopes) -> tuple[float, float]:
    """The share of the training skill that held-out prompts keep, and its standard error."""
    sharp = max(seen["sharpness"], 1e-12)
    slope = slopes.numbers if seen["regressor"] else slopes.classes
    lag = slope * (1 - held_out["sharpness"] / sharp)
    lag += slopes.shift * held_out["shift"] if seen["regressor"] else 0
    return 1 - lag, slope * math.hypot(seen["sharpness_se"], held_out["sharpness_se"]) / sharp


def _share(row: Figures) -> float:
    return (row["skill"] or 0) / (row.get("ceiling") or 1)


def _too_few(seen: Figures, held_out: Figures) -> str | None:
    count = min(seen["prompts"], held_out["prompts"])
    return f"one side has only {count} prompts, and {FEWEST} are needed" if count < FEWEST else None
