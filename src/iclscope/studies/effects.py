"""Claims that some quantities, each with a value a seed, lie within bounds."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike
from scipy import stats

from iclscope.evaluation.metrics import rank_correlation
from iclscope.intervals import Verdict, judge, projected_t_interval, quantiles, t_interval
from iclscope.studies.base import Claim
from iclscope.studies.seeds import error_rate

_MOST_SEEDS = 1000


@dataclass(frozen=True)
class Effect:
    """A quantity that a claim puts between `above` and `below`. NaN is a seed that has none."""

    name: str
    values: ArrayLike
    above: float = -math.inf
    below: float = math.inf
    kind: Literal["plain", "factor", "points"] = "plain"

    @staticmethod
    def factor(name: str, logs: ArrayLike, above: float = 0, below: float = math.inf) -> "Effect":
        """A ratio, which is averaged and bounded by its logarithms."""
        low = math.log(above) if above else -math.inf
        return Effect(name, logs, low, math.log(below), "factor")

    @staticmethod
    def gain(
        name: str, gains: ArrayLike, above: float = -math.inf, below: float = math.inf
    ) -> "Effect":
        """A difference in accuracy, which is shown in percentage points."""
        return Effect(name, gains, above, below, "points")

    @property
    def unit(self) -> str:
        return " points" * (self.kind == "points")

    def show(self, value: float, form: str | None = None) -> str:
        if self.kind == "points":
            return f"{100 * value:{form or '+.1f'}}"
        form = form or "#.3g"
        return f"{np.exp(value):{form}}×" if self.kind == "factor" else f"{value:{form}}"

    def margins(self, low: float, high: float) -> list[tuple[float, float]]:
        """For each bound, the interval of the distance inside it."""
        ends = (low - self.above, high - self.above), (self.below - high, self.below - low)
        bounds = zip(ends, (self.above, self.below), strict=True)
        return [margin for margin, bound in bounds if math.isfinite(bound)]

    def bounds_in_words(self) -> str:
        ends = (("above", self.above), ("below", self.below))
        words = (f"{side} {self.show(x, 'g')}" for side, x in ends if math.isfinite(x))
        return " and ".join(words) + self.unit


def effects_claim(
    name: str,
    paper: str,
    effects: Sequence[Effect],
    method: str = "",
    lead: str = "",
    medians: bool = False,
) -> Claim:
    """Judged by means and Student's intervals, or else by medians and quantile intervals."""
    margins, sentences = [], [lead] if lead else []
    for effect in effects:
        values = np.asarray(effect.values, float)
        known = bool(np.isfinite(values).all())
        usable = values if known else values[:0]
        low, high = quantiles(usable) if medians else t_interval(usable, error_rate())
        margins += effect.margins(low, high)
        if known:
            centre = effect.show(np.median(values) if medians else values.mean()) + effect.unit
            spread = f"{effect.show(low)} to {effect.show(high)}, {len(values)} seeds"
            found = f"{centre} ({spread if len(values) > 1 else 'one seed, so no interval'})"
        else:
            found = f"undefined on {np.sum(~np.isfinite(values))} of {len(values)} seeds"
        sentences.append(f"{effect.name}: {found}.")
    kind = "95% quantile interval" if medians else f"{confidence()} interval"
    subject = f"the {kind} over seeds lies" if len(effects) == 1 else f"the {kind}s over seeds lie,"
    bounds = "; ".join(effect.bounds_in_words() for effect in effects)
    rule = (
        f"{method} It holds if {subject} {'in turn, ' * (len(effects) > 1)}{bounds}. It does not "
        "hold if an interval lies wholly outside that."
    )
    if (verdict := judge(*margins)) == "inconclusive":
        sentences.append(_what_it_takes(effects, medians))
    return Claim(name, paper, rule.strip(), verdict, " ".join(sentences))


def count_claim(name: str, paper: str, event: str, seen: Sequence[bool], detail: str) -> Claim:
    """A claim that something happens in most runs, by the sign test."""
    share = np.mean(seen)

    def verdict_at(seeds: int) -> Verdict:
        fewer = math.ceil(round(seeds * min(share, 1 - share), 6))
        if stats.binom.cdf(fewer, seeds, 0.5) >= error_rate() / 2:
            return "inconclusive"
        return "holds" if share > 0.5 else "does not hold"

    rule = (
        f"It holds if {event} on more than half of all seeds, by an exact {confidence()} interval "
        "for that share. It does not hold if the interval lies below a half."
    )
    evidence = f"On {sum(seen)} of {len(seen)} seeds. {detail}"
    if (verdict := verdict_at(len(seen))) == "inconclusive":
        evidence += f" {_seeds_needed(verdict_at)}"
    return Claim(name, paper, rule, verdict, evidence)


def unanimous_claim(name: str, paper: str, event: str, seen: Sequence[bool], detail: str) -> Claim:
    """A claim about the seeds that were run, and no others."""
    verdict: Verdict = "inconclusive"
    if len(seen) > 1 and len(set(seen)) == 1:
        verdict = "holds" if seen[0] else "does not hold"
    rule = f"It holds if {event} on every seed, and does not hold if on none."
    return Claim(name, paper, rule, verdict, f"On {sum(seen)} of {len(seen)} seeds. {detail}")


def confidence() -> str:
    return f"{100 * (1 - error_rate()):.3g}%"


def rank_correlations(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """For each seed's row. NaN where a row has one value only."""
    return np.array([rank_correlation(a, b) for a, b in zip(first, second, strict=True)], float)


def _what_it_takes(effects: Sequence[Effect], medians: bool) -> str:
    samples = [np.asarray(effect.values, float) for effect in effects]
    if min(map(len, samples)) < 2:
        return "It takes at least two seeds."
    if not all(np.isfinite(values).all() for values in samples):
        return "It takes runs in which that is defined: train for longer, or over a wider range."
    if medians:
        return "The seeds disagree, which more of them would not change. It takes a larger model."

    def verdict_at(seeds: int) -> Verdict:
        ends = (projected_t_interval(values, seeds, error_rate()) for values in samples)
        return judge(*(m for e, own in zip(effects, ends, strict=True) for m in e.margins(*own)))

    return _seeds_needed(verdict_at)


def _seeds_needed(verdict_at: Callable[[int], Verdict]) -> str:
    """If the seeds to come are like those so far."""
    for seeds in range(2, _MOST_SEEDS):
        if verdict_at(seeds) != "inconclusive":
            return f"With results like these, {seeds} seeds would settle it."
    return f"With results like these, even {_MOST_SEEDS:,} seeds would not settle it."
