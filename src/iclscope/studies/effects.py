"""The rules that turn a value for each seed into a verdict, with its evidence in words."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike
from scipy import stats

from iclscope.evaluation.metrics import rank_correlation
from iclscope.intervals import Estimate, Verdict, all_of, estimate_mean, median_with_spread
from iclscope.studies.base import StudyClaim
from iclscope.studies.looks import confidence, error_rate

_MAX_PROJECTED_SEEDS = 1000
_UNDEFINED = Estimate(math.nan, -math.inf, math.inf)


@dataclass(frozen=True)
class Effect:
    """A quantity that a claim puts between two bounds.

    Attributes:
        name: What it is, as the start of a sentence of the evidence.
        values: Its value on each seed. NaN marks a seed on which it is undefined.
        above: The claim is that it lies above this.
        below: The claim is that it lies below this.
        kind: How it is shown. `Effect.ratio` and `Effect.gain` set this.
        over: What the values belong to, if not to seeds: one model's "prompts", for example.
    """

    name: str
    values: ArrayLike
    above: float = -math.inf
    below: float = math.inf
    kind: Literal["plain", "ratio", "gain"] = "plain"
    over: str = "seeds"

    @staticmethod
    def ratio(name: str, logs: ArrayLike, above: float = 0, below: float = math.inf) -> "Effect":
        """A ratio, given by its logarithm on each seed. The bounds are on the ratio itself."""
        log_above = math.log(above) if above else -math.inf
        return Effect(name, logs, log_above, math.log(below), "ratio")

    @staticmethod
    def gain(
        name: str, gains: ArrayLike, above: float = -math.inf, below: float = math.inf
    ) -> "Effect":
        """A difference in accuracy, which is shown in percentage points."""
        return Effect(name, gains, above, below, "gain")

    @property
    def sample(self) -> np.ndarray:
        """The values as an array."""
        return np.asarray(self.values, float)

    @property
    def is_defined(self) -> bool:
        """Whether every seed has a value."""
        return bool(np.isfinite(self.sample).all())

    @property
    def may_agree_by_chance(self) -> bool:
        """Whether it is accuracies that are all equal. Being counts, they can be, though noisy."""
        return self.kind == "gain" and len(self.sample) > 1 and not np.ptp(self.sample)

    def estimate(self, medians: bool = False) -> Estimate:
        """The mean with Student's interval, or else the median with the spread of the seeds."""
        if not self.is_defined:
            return _UNDEFINED
        if self.may_agree_by_chance:
            return _UNDEFINED._replace(value=float(self.sample[0]))
        if medians:
            return median_with_spread(self.sample)
        return estimate_mean(self.sample, error_rate())

    def verdict(self, estimate: Estimate) -> Verdict:
        """Whether an estimate of the quantity lies within the bounds."""
        return estimate.verdict(above=self.above, below=self.below)

    def evidence(self, estimate: Estimate) -> str:
        """A sentence that gives an estimate of the quantity."""
        count = len(self.sample)
        if not self.is_defined:
            undefined = np.sum(~np.isfinite(self.sample))
            return f"{self.name}: undefined on {undefined} of {count:,} {self.over}."
        interval = "one seed, so no interval"
        if self.may_agree_by_chance:
            interval = f"the same on all {count:,} {self.over}, so no interval"
        elif count > 1:
            ends = f"{self._show(estimate.low)} to {self._show(estimate.high)}"
            interval = f"{ends}, {count:,} {self.over}"
        return f"{self.name}: {self._show(estimate.value)}{self._unit} ({interval})."

    def summary(self, name: str) -> str:
        """A sentence that gives the mean over seeds with its interval, under another name."""
        return replace(self, name=name).evidence(self.estimate())

    def in_words(self, value: float) -> str:
        """A value of the quantity, with its unit."""
        return self._show(value, "g") + self._unit

    def as_shown(self, values: ArrayLike) -> np.ndarray:
        """Values of the quantity in the units that a reader sees: a ratio, or points."""
        if self.kind == "ratio":
            return np.exp(values)
        return np.asarray(values, float) * (100 if self.kind == "gain" else 1)

    def bounds_in_words(self) -> str:
        """The bounds, as in "above 1× and below 4×"."""
        bounds = {"above": self.above, "below": self.below}
        words = [f"{side} {self._show(x, 'g')}" for side, x in bounds.items() if math.isfinite(x)]
        return " and ".join(words) + self._unit

    @property
    def _unit(self) -> str:
        return " points" if self.kind == "gain" else ""

    def _show(self, value: float, form: str | None = None) -> str:
        usual = "+.1f" if self.kind == "gain" else "#.3g"
        shown = format(float(self.as_shown(value)), form or usual)
        return f"{shown}×" if self.kind == "ratio" else shown


def effects_claim(
    name: str,
    paper: str,
    effects: Sequence[Effect],
    method: str = "",
    lead: str = "",
    medians: bool = False,
) -> StudyClaim:
    """The claim that every one of some effects lies within its bounds.

    Args:
        name: A few words that identify the claim.
        paper: The claim as a sentence.
        effects: The quantities that it bounds.
        method: Sentences on how they were measured, which begin the rule.
        lead: Sentences that begin the evidence.
        medians: Judge by the spread of the seeds, and not by Student's interval of their mean.
    """
    verdicts = []
    sentences = [lead] if lead else []
    for effect in effects:
        estimate = effect.estimate(medians)
        verdicts.append(effect.verdict(estimate))
        sentences.append(effect.evidence(estimate))
    verdict = all_of(verdicts)
    if verdict == "inconclusive":
        sentences.append(_what_would_settle(effects, medians))
    rule = f"{method} {_effects_rule(effects, medians)}".strip()
    evidence = " ".join(sentences)
    return StudyClaim(name=name, paper=paper, rule=rule, verdict=verdict, evidence=evidence)


def majority_claim(
    name: str, paper: str, event: str, happened: Sequence[bool | None], detail: str
) -> StudyClaim:
    """The claim that `event` happens on most seeds, judged by the sign test.

    `happened` has an entry for each seed. One that cannot tell has None, and counts against both
    verdicts. `detail` ends the evidence.
    """
    counts = Counter(happened)

    def is_on_most(outcome: bool, seeds: int) -> bool:
        others = math.ceil(round(seeds * (1 - counts[outcome] / len(happened)), 6))
        return stats.binom.cdf(others, seeds, 0.5) < error_rate() / 2

    def verdict_with(seeds: int) -> Verdict:
        if is_on_most(True, seeds):
            return "holds"
        return "does not hold" if is_on_most(False, seeds) else "inconclusive"

    rule = (
        f"It holds if {event} on more than half of all seeds, by an exact {confidence()} interval "
        "for that share. It does not hold if the interval lies below a half."
    )
    verdict = verdict_with(len(happened))
    untold = f", not on {counts[False]}, and {counts[None]} cannot tell" if counts[None] else ""
    evidence = f"On {counts[True]} of {len(happened)} seeds{untold}. {detail}"
    if verdict == "inconclusive" and counts[None]:
        evidence += " For those that cannot tell, train for longer or evaluate more often."
    elif verdict == "inconclusive":
        evidence += f" {_seeds_needed(verdict_with)}"
    return StudyClaim(name=name, paper=paper, rule=rule, verdict=verdict, evidence=evidence)


def unanimous_claim(
    name: str, paper: str, event: str, happened: Sequence[bool], detail: str
) -> StudyClaim:
    """The claim that `event` happens on every seed that was run. It says nothing of others."""
    verdict: Verdict = "inconclusive"
    if len(happened) > 1 and len(set(happened)) == 1:
        verdict = "holds" if happened[0] else "does not hold"
    return StudyClaim(
        name=name,
        paper=paper,
        rule=f"It holds if {event} on every seed, and does not hold if on none.",
        verdict=verdict,
        evidence=f"On {sum(happened)} of {len(happened)} seeds. {detail}",
    )


def withheld(claim: StudyClaim, reason: str) -> StudyClaim:
    """The claim with no verdict. `reason` says why its evidence cannot decide it."""
    return claim | {"verdict": "inconclusive", "evidence": f"{reason} {claim['evidence']}"}


def rank_correlations(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The rank correlation of each seed's row of two tables. It is NaN if a row is constant."""
    return np.array([rank_correlation(a, b) for a, b in zip(first, second, strict=True)], float)


def _effects_rule(effects: Sequence[Effect], medians: bool) -> str:
    interval = "95% quantile interval" if medians else f"{confidence()} interval"
    subject = f"the {interval} over {effects[0].over} lies"
    if len(effects) > 1:
        subject = f"the {interval}s over {effects[0].over} lie, in turn,"
    bounds = "; ".join(effect.bounds_in_words() for effect in effects)
    return (
        f"It holds if {subject} {bounds}. It does not hold if an interval lies wholly outside that."
    )


def _what_would_settle(effects: Sequence[Effect], medians: bool) -> str:
    """A sentence on what it takes to decide a claim that is inconclusive."""
    if min(len(effect.sample) for effect in effects) < 2:
        return "It takes at least two seeds."
    if not all(effect.is_defined for effect in effects):
        return "It takes runs in which that is defined: train for longer, or over a wider range."
    if any(effect.may_agree_by_chance for effect in effects):
        return "It takes more prompts, or more seeds."
    if effects[0].over != "seeds":
        return f"It takes more {effects[0].over}, or several seeds."
    if medians:
        return "The seeds disagree, and more of them would not narrow their spread."

    def verdict_with(seeds: int) -> Verdict:
        return all_of(
            effect.verdict(estimate_mean(effect.sample, error_rate(), count=seeds))
            for effect in effects
        )

    return _seeds_needed(verdict_with)


def _seeds_needed(verdict_with: Callable[[int], Verdict]) -> str:
    """A sentence on how many seeds would give a verdict, if they are like those so far."""
    for seeds in range(2, _MAX_PROJECTED_SEEDS):
        if verdict_with(seeds) != "inconclusive":
            return f"With results like these, {seeds} seeds would settle it."
    return f"With results like these, even {_MAX_PROJECTED_SEEDS:,} seeds would not settle it."
