"""Claims that some quantities, each with a value a seed, lie within bounds."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from iclscope.evaluation.metrics import rank_correlation
from iclscope.intervals import Verdict, judge, quantiles, student
from iclscope.studies.base import Claim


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
        low, high = (quantiles if medians else student)(values if known else [])
        if math.isfinite(effect.above):
            margins.append((low - effect.above, high - effect.above))
        if math.isfinite(effect.below):
            margins.append((effect.below - high, effect.below - low))
        if known:
            centre = effect.show(np.median(values) if medians else values.mean()) + effect.unit
            spread = f"{effect.show(low)} to {effect.show(high)}, {len(values)} seeds"
            found = f"{centre} ({spread if len(values) > 1 else 'one seed, so no interval'})"
        else:
            found = f"undefined on {np.sum(~np.isfinite(values))} of {len(values)} seeds"
        sentences.append(f"{effect.name}: {found}.")
    kind = "95% quantile interval" if medians else "95% interval"
    subject = f"the {kind} over seeds lies" if len(effects) == 1 else f"the {kind}s over seeds lie,"
    bounds = "; ".join(effect.bounds_in_words() for effect in effects)
    rule = (
        f"{method} It holds if {subject} {'in turn, ' * (len(effects) > 1)}{bounds}. It does not "
        "hold if an interval lies wholly outside that."
    )
    return Claim(name, paper, rule.strip(), judge(*margins), " ".join(sentences))


def count_claim(name: str, paper: str, event: str, seen: Sequence[bool], detail: str) -> Claim:
    """A claim that something happens in every run."""
    verdict: Verdict = "inconclusive"
    if len(seen) > 1 and len(set(seen)) == 1:
        verdict = "holds" if seen[0] else "does not hold"
    rule = f"It holds if {event} on every seed, and does not hold if on none."
    return Claim(name, paper, rule, verdict, f"On {sum(seen)} of {len(seen)} seeds. {detail}")


def rank_correlations(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """For each seed's row. NaN where a row has one value only."""
    return np.array([rank_correlation(a, b) for a, b in zip(first, second, strict=True)], float)
