"""A ladder of sizes: whether a claim's effect moves toward its paper's as the model grows.

A claim that fails in a small model may fail only because the model is small. To find out, a study
measures the claim's `Effect` at three or more sizes, on the same seeds. The `Ladder` of those gives
it a claim, some rows and a panel for its `Outcome`.

The verdict compares the top rung with the bottom one, seed by seed, and assumes no law between
them. The rungs in the middle can only withhold it. It says nothing of sizes past the top.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Literal, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import NullLocator

from iclscope.intervals import Estimate, StoredEstimate, Verdict
from iclscope.report.style import BLUE, DASHED, GREEN, GREY
from iclscope.studies.base import StudyClaim, StudyRow
from iclscope.studies.effects import Effect, effects_claim
from iclscope.studies.looks import confidence

Trend = Literal["toward", "away", "cannot tell"]

LADDER_MARKS = (
    "Dots are means over seeds, with their intervals, and each thin line is one seed. Green marks "
    "the paper's value, or the range that it claims."
)

FEWEST_RUNGS = 3
_VERDICTS: dict[Trend, Verdict] = {
    "toward": "holds",
    "away": "does not hold",
    "cannot tell": "inconclusive",
}


class Rung(NamedTuple):
    """One size of a ladder: its name, its number of weights, and the effect on each seed."""

    label: str
    weights: int
    effect: Effect


class RungRow(StudyRow):
    """A ladder's effect at one size, as a ratio or in points where it is shown so."""

    ladder: str
    trend: Trend
    rung: str
    weights: int
    effect: StoredEstimate
    by_seed: list[float | None]


class _Finding(NamedTuple):
    """A trend, and the sentence that gives it."""

    trend: Trend
    sentence: str


@dataclass(frozen=True)
class Ladder:
    """One effect at several sizes.

    Attributes:
        name: A few words that identify the claim.
        rungs: The sizes, smallest first. Their effects have the same seeds, in the same order.
        paper: The paper's own value, in the units of `Effect.values`. If it gives none, the bounds
            of its claim stand for it.
    """

    name: str
    rungs: Sequence[Rung]
    paper: float | None = None

    def __post_init__(self) -> None:
        if len(self.rungs) < FEWEST_RUNGS:
            raise ValueError(f"A ladder needs {FEWEST_RUNGS} rungs, and has {len(self.rungs)}.")
        if len({len(rung.effect.sample) for rung in self.rungs}) > 1:
            raise ValueError("A ladder pairs its rungs by seed, so each needs the same seeds.")
        if not any(map(math.isfinite, self._target)):
            raise ValueError("A ladder needs the paper's value, or an effect with a bound.")

    @staticmethod
    def of(
        name: str, sizes: Mapping[str, int], effects: Sequence[Effect], paper: float | None = None
    ) -> "Ladder":
        """The ladder of these effects, given each rung's label and number of weights in turn."""
        rungs = [Rung(*size, effect) for size, effect in zip(sizes.items(), effects, strict=True)]
        return Ladder(name, rungs, paper)

    @property
    def top(self) -> Effect:
        """The effect at the largest size. It has the name, the bounds and the units of all."""
        return self.rungs[-1].effect

    def claim(self) -> StudyClaim:
        """The claim that the effect moves toward the paper's. It fails if it moves away."""
        trend, finding = self._finding()
        levels = [rung.effect.summary(f"With {rung.label}") for rung in self.rungs]
        bottom, *_, top = self.rungs
        change = _change(bottom, top).summary("From the bottom rung to the top")
        paper = self.top.bounds_in_words() if self.paper is None else self.top.in_words(self.paper)
        return StudyClaim(
            name=f"{self.name}, with size",
            paper=f"{self.top.name} moves toward the paper's ({paper}) as the model grows.",
            rule=f"It holds if the top rung is nearer the paper than the bottom rung, by "
            f"{confidence()} intervals that are paired by seed, and no step between two rungs "
            "clearly goes the other way. It does not hold if, in the same way, it is farther.",
            verdict=_VERDICTS[trend],
            evidence=" ".join([finding, *levels, change]),
        )

    def claim_at_the_top(self, statement: str, context: str = "") -> StudyClaim:
        """The paper's claim itself, judged at the largest size. `context` ends its evidence."""
        claim = effects_claim(self.name, f"With {self.rungs[-1].label}, {statement}.", [self.top])
        claim["evidence"] = f"{claim['evidence']} {context}".strip()
        return claim

    def rows(self) -> list[RungRow]:
        """A row for each rung."""
        trend = self._finding().trend
        return [
            RungRow(
                ladder=self.name,
                trend=trend,
                rung=label,
                weights=weights,
                effect=Estimate(*effect.as_shown(effect.estimate())).record(),
                by_seed=[x if math.isfinite(x) else None for x in _shown_sample(effect)],
            )
            for label, weights, effect in self.rungs
        ]

    def draw(self, panel: Axes) -> None:
        """Plot the effect against the number of weights. The caller names the y axis."""
        weights = [rung.weights for rung in self.rungs]
        by_seed = [_shown_sample(rung.effect) for rung in self.rungs]
        means, lows, highs = self.top.as_shown([rung.effect.estimate() for rung in self.rungs]).T
        panel.plot(weights, by_seed, color=GREY, linewidth=0.5)
        panel.plot(weights, means, color=BLUE, marker="o", markersize=4)
        panel.vlines(weights, lows, highs, color=BLUE)
        if np.isnan(means).any():
            panel.text(0.03, 0.03, "Undefined on some seeds", transform=panel.transAxes)
        self._mark_paper(panel)
        panel.set_xscale("log")
        margin = (weights[-1] / weights[0]) ** 0.12
        panel.set_xlim(weights[0] / margin, weights[-1] * margin)
        panel.set_xticks(weights, [_tick_label(rung) for rung in self.rungs])
        panel.xaxis.set_minor_locator(NullLocator())
        panel.set_xlabel("Model, and its number of weights")

    def _mark_paper(self, panel: Axes) -> None:
        for end in set(filter(math.isfinite, self._target)):
            panel.axhline(float(self.top.as_shown(end)), color=GREEN, **DASHED)
        panel.margins(y=0.15)
        view = panel.get_ylim()
        low, high = np.clip(self.top.as_shown(self._target), *view)
        panel.axhspan(low, high, color=GREEN, alpha=0.1, linewidth=0)
        panel.set_ylim(view)

    @property
    def _target(self) -> tuple[float, float]:
        """The least and the greatest value that the paper allows. One of them may be infinite."""
        if self.paper is None:
            return self.top.above, self.top.below
        return self.paper, self.paper

    def _finding(self) -> _Finding:
        """Whether the top rung is nearer the paper than the bottom rung is, or farther.

        Of two values, the one on the side of their midpoint is the farther from a target. So the
        verdict needs two signs, of the change and of that side, and errs only if one of them does.
        """
        if not all(rung.effect.is_defined for rung in self.rungs):
            return _untold("the effect is undefined on some seeds")
        if len(self.top.sample) < 2:
            return _untold("that takes at least two seeds")
        bottom, *_, top = self.rungs
        direction = self._sign(_change(bottom, top).sample)
        if not direction:
            return _untold("the change is within the noise of the seeds")
        for lower, upper in pairwise(self.rungs):
            if self._sign(_change(lower, upper).sample) == -direction:
                return _untold(f"it turns back from {lower.label} to {upper.label}")
        side = self._side((bottom.effect.sample + top.effect.sample) / 2)
        if not side:
            return _untold("the two ends lie about equally far from it")
        low, high = self._target
        farther = top if direction == side else bottom
        if self._sign(farther.effect.sample - (high if side > 0 else low)) != side:
            return _untold("both ends may already agree with the paper")
        if direction == side:
            return _Finding("away", "It moves away from the paper's.")
        return _Finding("toward", "It moves toward the paper's.")

    def _side(self, values: np.ndarray) -> int:
        """1 if values lie above the middle of the paper's range, -1 if below, and 0 if unclear."""
        middle = sum(self._target) / 2
        if math.isinf(middle):
            return -1 if middle > 0 else 1
        return self._sign(values - middle)

    def _sign(self, values: np.ndarray) -> int:
        """The sign of the seeds' mean, or 0 if its interval holds zero."""
        _, low, high = replace(self.top, values=values).estimate()
        return int(low > 0) - int(high < 0)


def _change(lower: Rung, upper: Rung) -> Effect:
    """What the larger size adds to the effect, on each seed."""
    return replace(upper.effect, values=upper.effect.sample - lower.effect.sample)


def _untold(reason: str) -> _Finding:
    return _Finding("cannot tell", f"Whether it nears the paper's cannot be told: {reason}.")


def _tick_label(rung: Rung) -> str:
    count = f"{rung.weights / 1e6:,.0f}M" if rung.weights >= 1e7 else f"{rung.weights:,}"
    return f"{rung.label}\n{count}"


def _shown_sample(effect: Effect) -> list[float]:
    return effect.as_shown(effect.sample).tolist()
