"""What `theory concepts` finds of a mixture. Where a figure may be None, that is infinity."""

import math
from typing import NotRequired, TypedDict


class StartStateFigures(TypedDict):
    """The start-state condition over the test inputs of one concept, at its worst prompt start.

    Attributes:
        margin: The least lead Δ of the optimal answer over the next.
        median_margin: The median of Δ.
        prior_tv: The distance between the prompt's start distribution and that after a delimiter.
        posterior_tv: The greatest distance between the two, given a test input.
        published_fails: The share of test inputs on which the published condition fails.
        corrected_fails: The same for the corrected condition.
        flips: The share on which the answer after a delimiter is not the optimal one.
        enumerated: Whether all test inputs were listed, and not sampled.
        fisher_condition: The condition number of the Fisher information, if concepts differ.
    """

    margin: float
    median_margin: float
    prior_tv: float
    posterior_tv: float
    published_fails: float
    corrected_fails: float
    flips: float
    enumerated: bool
    fisher_condition: NotRequired[float | None]


class ConceptFigures(StartStateFigures):
    """One concept as the prompt's: the constants of `Constants`, and the errors that follow."""

    concept: int
    c1: float
    c2: float
    c3: float
    c4: float
    c5: float
    c6: float
    c7: float
    c8: float
    epsilon_start: float | None
    epsilon_delim: float | None


class PairFigures(TypedDict):
    """Whether an example tells the prompt's concept `true` from `other`.

    Attributes:
        prompt_start: The number of the prompt start at which it does so least.
        kl: KL_j for each token j of an example.
        kl_error: The standard error of each.
        enumerated: How many of them are exact, and not sampled.
        kl_sum: Their sum.
        kl_sum_error: Its standard error.
        epsilon: What the sum must exceed, which is ε_start + ε_delim.
        vacuous: Whether that is infinite.
        distinguishable: Whether the sum exceeds it from every prompt start.
        least_length: The shortest examples for which it does, or None if none was found.
    """

    true: int
    other: int
    prompt_start: int
    kl: list[float | None]
    kl_error: list[float | None]
    enumerated: int
    kl_sum: float | None
    kl_sum_error: float | None
    epsilon: float | None
    vacuous: bool
    distinguishable: bool
    least_length: int | None


class Assumption(TypedDict):
    """One of the theorems' assumptions. If it does not hold, `broken` says where."""

    name: str
    statement: str
    holds: bool
    broken: str | None


class MixtureAnalysis(TypedDict):
    """The result of `theory concepts`, for examples of `length` tokens."""

    length: int
    concepts: list[ConceptFigures]
    pairs: list[PairFigures]
    assumptions: list[Assumption]
    finding: str


def finite_or_none(value: float) -> float | None:
    """A figure as JSON can hold it."""
    return None if value == math.inf else value
