"""The phase of a model in training. There is one rule, and it compares two skills.

The skill on held-out prompts is measured where there are labels, and otherwise estimated. A model
is surer of the prompts that it has memorised than of new ones, so the estimate takes the loss of
sharpness for a loss of skill. `reproduce monitors` sets the `Slopes` between the two.
"""

import math
from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import dataclass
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

_UNCONFIRMED = "it fits its training labels better than a simple model of them can confirm"
_BARE = "a regressor with no variance of its own looks the same on signal and on noise"
_SLIGHT = "it has learned too little to tell, without labels, whether that carries over"
_UNLABELLED = "it has grown only a little surer, and seen has no labels to check that by"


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
    """

    seen: float
    held_out: float
    levelled: bool
    promising: bool
    reach: float | None = None
    error: float = 0
    estimated: bool = False
    thin: str | None = None

    @property
    def lag(self) -> float:
        """The share of the training skill that held-out prompts lose."""
        return 1 - self.held_out / self.seen if self.seen >= BEGUN else 0


def judge(evidence: Evidence) -> Judgement:
    e, lag = evidence, evidence.lag
    if e.seen < BEGUN:
        return Judgement("untrained", "It does no better than chance on its training prompts.")
    held_out = f"{'about ' * e.estimated}{e.held_out:.2f}" if e.held_out >= BEGUN else "near chance"
    skills = f"Skill is {e.seen:.2f} on training prompts and {held_out} on held-out ones"
    if e.thin:
        return Judgement("learning", f"The evidence is thin: {e.thin}.")
    if lag > LAG:
        if lag - e.error <= LAG:
            return Judgement("learning", f"The evidence is thin. {skills}, which may be chance.")
        if e.levelled:
            return Judgement("memorising", f"{skills}, and training has levelled off.")
        if lag > WIDE_LAG and e.seen >= AMPLE and not e.promising:
            return Judgement("memorising", f"{skills}, so little of it carries over.")
        return Judgement("learning", f"{skills}, which lag while training still improves.")
    level, least = (e.held_out, CLEAR) if e.reach is None else (e.reach, HALFWAY)
    if level >= LEARNED or (e.levelled and level >= least):
        return Judgement("generalising", f"{skills}, so what it has learned carries over.")
    if e.levelled:
        return Judgement("learning", f"{skills}, and it has stalled with most left to learn.")
    return Judgement("learning", f"{skills}, and it is still improving.")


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


def measured(seen: Figures, held_out: Figures, levelled: bool) -> Evidence:
    """From the labels of both splits."""
    skill = _share(held_out)
    reach = held_out.get("reach", skill if held_out.get("ceiling") else None)
    thin = _too_few(seen, held_out)
    return Evidence(training_skill(seen), skill, levelled, skill >= CLEAR, reach, thin=thin)


def estimated(
    seen: Figures, held_out: Figures, levelled: bool, slopes: Slopes = SLOPES
) -> Evidence:
    """With no held-out label. A `baseline` is a simple model of the training labels, whose own
    skill is known, and which was `partial` if it saw only some of them."""
    skill, baseline = training_skill(seen), held_out.get("baseline_skill")
    guess, error = _by_sharpness(seen, held_out, slopes)
    guess, thin = skill * guess, None
    if baseline is not None and seen["regressor"]:
        # Whatever the model adds to the baseline may be signal or noise.
        guess, error = baseline - slopes.distance * held_out["baseline_distance"], 0
        unclear = held_out["baseline_partial"] or (baseline >= BEGUN and skill < FITTED)
        thin = _UNCONFIRMED if unclear and guess < (1 - LAG) * skill else None
    elif baseline is not None:
        # An answer that differs from the baseline's loses at most 2 in squared error.
        guess = max(guess, baseline - 2 * held_out["baseline_distance"])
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
    return Evidence(skill, guess, levelled, (baseline or 0) >= CLEAR, reach, error, True, thin)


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
