"""Answering only when it is safe: a bound on the error among answered rows, and label sets.

Both hold for new rows that are drawn like the calibration rows, under the same predictor. Each is
worked out on the sample of rows and on the sample of texts, and the weaker is promised.

The bound is found by fixed-sequence testing (Angelopoulos et al. 2021). Other rows fix some
thresholds on the risk, and the one to begin with. The calibration rows then test each in turn, from
strict to loose, until one fails. The promise is for one bound, named before the tests are seen.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypedDict

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy import special, stats

from iclscope.auditing.answers import Answers
from iclscope.errors import UserError

CONFIDENCE = 0.9
USUAL_ERRORS = (0.05, 0.1, 0.2)  # The bounds that an audit reports on.

_CHANCE = 1 - CONFIDENCE  # That a promised bound is false.
_DISPROOF = 0.01  # The chance that new labels withdraw a promise that is true.
_STEPS = 20  # Thresholds in a sequence.
_LEVELS = 10  # Thresholds whose bounds all hold at once.
_FEWEST_TO_ORDER = 10
_NEXT_BOUND = 1.1  # The ratio between the bounds that are tried in a search for the lowest.

# A forecast has the log-odds of an error rise in a line from the safest row to the riskiest. These
# are the lines that it weighs, by their middle and their rise, and its prior on them.
_MIDDLES, _RISES = (
    axis.reshape(-1, 1) for axis in np.meshgrid(np.linspace(-7, 2, 37), np.linspace(-2, 12, 15))
)
_LOG_PRIOR = stats.norm.logpdf(_RISES[:, 0], 4, 3)
_NEGLIGIBLE = 0.01  # The weight of a line, as a share of the likeliest one's.
_QUANTILES = np.array([[0.1], [0.3], [0.5], [0.7], [0.9]])  # Of the number of answered rows.


class StoredRows(TypedDict):
    """`GradedRows` as JSON holds them. The risk of a row that is never answered is null."""

    guesses: list[int]
    risks: list[float | None]
    wrong: list[bool]


class Level(TypedDict):
    """A threshold on the risk, the test rows that it answers, their errors, and a bound on them.

    The bounds of all the levels hold at once, so any may be picked after they are seen.
    """

    threshold: float
    answered: int
    errors: int
    bound: float


class CalibrationRecord(TypedDict):
    """All that the promises are worked out from.

    Attributes:
        rows: The number of test rows.
        thresholds: By bound, such as "0.05", the threshold that `predict` uses, or null if it
            answers no row.
        conformity: 1 − p(true label) on each test row that has a guess, in rising order.
    """

    confidence: float
    rows: int
    levels: list[Level]
    thresholds: dict[str, float | None]
    conformity: list[float]
    conformity_of_texts: list[float]
    choosing: StoredRows
    test_rows: StoredRows
    test_texts: StoredRows


@dataclass(frozen=True)
class GradedRows:
    """Labelled rows as a bound sees them. The risk of one that is never answered is infinite."""

    guesses: Int[np.ndarray, " rows"]
    risks: Float[np.ndarray, " rows"]
    wrong: Bool[np.ndarray, " rows"]

    @staticmethod
    def of(answers: Answers, truth: Int[np.ndarray, " rows"]) -> "GradedRows":
        return GradedRows(answers.guesses, answers.answerable_risks, answers.guesses != truth)

    @staticmethod
    def from_records(*records: StoredRows) -> "GradedRows":
        """Return the rows of all the records together."""
        risks = np.array([risk for record in records for risk in record["risks"]], float)
        return GradedRows(
            np.array([guess for record in records for guess in record["guesses"]], int),
            np.where(np.isnan(risks), np.inf, risks),
            np.array([wrong for record in records for wrong in record["wrong"]], bool),
        )

    def record(self) -> StoredRows:
        risks = [risk if math.isfinite(risk) else None for risk in self.risks.tolist()]
        return {"guesses": self.guesses.tolist(), "risks": risks, "wrong": self.wrong.tolist()}

    def given(self, label: int) -> "GradedRows":
        """Return the same rows, of which only those with this guess can be answered."""
        return replace(self, risks=np.where(self.guesses == label, self.risks, np.inf))

    def counts(self, thresholds: Float[np.ndarray, " steps"]) -> tuple[np.ndarray, np.ndarray]:
        """Return how many rows each threshold answers, and how many of those are wrong."""
        answered = np.searchsorted(np.sort(self.risks), thresholds, "right")
        errors = np.searchsorted(np.sort(self.risks[self.wrong]), thresholds, "right")
        return answered, errors


@dataclass(frozen=True)
class FixedSequence:
    """The tests that find how many rows can be answered within a bound.

    Attributes:
        samples: The calibration rows, counted in each of the ways in which a promise must hold.
        guide: Other labelled rows, which show how the error rises with the risk.
        spread: Other rows, whose labels are not used, that are drawn like the calibration rows.
        chance: The most that the chance of a false promise may be.
    """

    samples: Sequence[GradedRows]
    guide: GradedRows
    spread: GradedRows
    chance: float = _CHANCE

    @cached_property
    def thresholds(self) -> Float[np.ndarray, " steps"]:
        """The thresholds that may be tested, strictest first."""
        return _quantile_thresholds(self.spread.risks, _STEPS)

    def given(self, label: int, labels: int) -> "FixedSequence":
        """Return the sequence for the rows with one guess. The labels share the chance equally."""
        samples = [sample.given(label) for sample in self.samples]
        guide = self.guide.given(label)
        return FixedSequence(samples, guide, self.spread.given(label), self.chance / labels)

    def select_threshold(self, max_error: float) -> float | None:
        """Return the loosest threshold that the tests reach, or None if the first one fails."""
        passed = self._upper_bounds <= max_error
        if not passed.any():
            return None
        start = self.first_step(max_error)
        reached = np.logical_and.accumulate(passed[start:]).sum()
        return float(self.thresholds[start + reached - 1]) if reached else None

    def first_step(self, max_error: float) -> int:
        """Return the place of the threshold whose test is likeliest to pass.

        A strict one fails for want of rows, and a loose one for its errors.
        """
        return int(self.forecast(max_error).argmax())

    def forecast(self, max_error: float) -> Float[np.ndarray, " steps"]:
        """Return the chance that each threshold's test passes, with no look at the samples."""
        weights, error_rates, answered = self._expectations
        allowed = stats.binom.ppf(self.chance, answered, max_error)
        allowed -= stats.binom.cdf(allowed, answered, max_error) > self.chance
        within = special.bdtr(allowed.clip(0), answered, error_rates[:, None])
        return weights @ np.where(allowed < 0, 0, within).mean(1)

    def lowest_error(self) -> float:
        """Return about the lowest bound that some rows are answered within, or 1 with none."""
        bound = math.ceil(1000 * self._upper_bounds.min()) / 1000
        while bound < 1 and self.select_threshold(bound) is None:
            bound = math.ceil(1000 * _NEXT_BOUND * bound) / 1000
        return min(bound, 1.0)

    def rows_needed(self, max_error: float) -> int:
        """Return the fewest answered rows, none of them wrong, that support a bound."""
        return math.ceil(math.log(self.chance) / math.log1p(-max_error))

    def levels(self) -> list[Level]:
        """Bound the error at a few thresholds at once (Geifman and El-Yaniv 2017)."""
        thresholds = _quantile_thresholds(self.spread.risks, _LEVELS)
        bounds = _upper_bounds(self.samples, thresholds, self.chance / _LEVELS)
        columns = (thresholds, *self.samples[0].counts(thresholds), bounds)
        return [
            Level(threshold=threshold, answered=answered, errors=errors, bound=bound)
            for threshold, answered, errors, bound in zip(
                *(column.tolist() for column in columns), strict=True
            )
        ]

    @cached_property
    def _upper_bounds(self) -> Float[np.ndarray, " steps"]:
        """A test passes, with P(Binomial(answered, R) ≤ errors) ≤ chance, if R is at least this."""
        return _upper_bounds(self.samples, self.thresholds, self.chance)

    @cached_property
    def _expectations(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The weight of each likely line, the error that it gives each threshold, and the likely
        numbers of calibration rows that each threshold answers."""
        within = self.spread.counts(self.thresholds)[0]
        shares = within / len(self.spread.risks) if within[-1] else np.ones(len(within))
        widths = np.diff(shares, prepend=0)
        ranks = (shares - widths / 2) / shares[-1]
        rates = special.expit(_MIDDLES + _RISES * (ranks - 0.5))

        rows, errors = (np.diff(count, prepend=0) for count in self.guide.counts(self.thresholds))
        log_weights = _LOG_PRIOR + np.log(rates) @ errors + np.log1p(-rates) @ (rows - errors)
        likely = log_weights > log_weights.max() + math.log(_NEGLIGIBLE)
        error_rates = np.cumsum(rates[likely] * widths, axis=1) / shares

        size = min(len(sample.risks) for sample in self.samples)
        answered = stats.binom.ppf(_QUANTILES, size, shares).astype(int)
        return special.softmax(log_weights[likely]), error_rates, answered


def check_share(flag: str, value: float | None, usual: float) -> None:
    """Refuse an error or a coverage that is given, and is not a share. `usual` is an example."""
    if value is not None and not 0 < value < 1:
        raise UserError(f"{flag} {value} is not between 0 and 1. For {usual:.0%}, use {usual}.")


def audit_sequence(calibration: CalibrationRecord) -> FixedSequence:
    """Return the sequence that an audit's choosing rows fix, and its test rows test."""
    choosing = GradedRows.from_records(calibration["choosing"])
    samples = (calibration["test_rows"], calibration["test_texts"])
    return FixedSequence(list(map(GradedRows.from_records, samples)), choosing, choosing)


def label_thresholds(
    sequence: FixedSequence, max_error: float, labels: int, per_class: bool
) -> Float[np.ndarray, " labels"]:
    """Return the highest risk at which each label is answered, or −1 if it never is."""
    if per_class:
        found = [sequence.given(k, labels).select_threshold(max_error) for k in range(labels)]
    else:
        found = [sequence.select_threshold(max_error)] * labels
    return np.array([-1.0 if threshold is None else threshold for threshold in found])


def is_answered(answers: Answers, thresholds: Float[np.ndarray, " labels"]) -> np.ndarray:
    """Mark the rows whose risk is within the threshold for their guess."""
    return answers.answerable_risks <= thresholds[answers.guesses]


def conformity(answers: Answers, truth: Int[np.ndarray, " rows"]) -> list[float]:
    """Return 1 − p(true label) on each row that has a guess. An unknown label has no chance."""
    probs = np.where(truth < 0, 0, np.exp(answers.log_probs[np.arange(len(truth)), truth]))
    return sorted((1 - probs[answers.guesses >= 0]).tolist())


def set_threshold(scores: Sequence[float], coverage: float) -> float:
    """Split conformal prediction: a set holds each label whose 1 − p is at most the result.

    `scores` are 1 − p(true label) on the calibration rows. If they are too few, it holds them all.
    """
    rank = _rank(len(scores), coverage)
    return sorted(scores)[rank - 1] if rank <= len(scores) else math.inf


def disproves_bound(errors: int, answered: int, bound: float, tests: int = 1) -> bool:
    """Whether new rows have too many errors for the true rate to be within the bound.

    `tests` is the number of such questions that are asked of one promise.
    """
    return bool(stats.binom.sf(errors - 1, answered, bound) <= _DISPROOF / tests)


def disproves_coverage(misses: int, sets: int, coverage: float, calibrated_on: int) -> bool:
    """Whether new rows' sets miss too often, given that one calibration may be an unlucky one.

    Over calibrations, the number of misses is beta-binomial.
    """
    rank = _rank(calibrated_on, coverage)
    if rank > calibrated_on or not misses:
        return False
    return bool(stats.betabinom.sf(misses - 1, sets, calibrated_on + 1 - rank, rank) <= _DISPROOF)


def _quantile_thresholds(risks: Float[np.ndarray, " rows"], count: int) -> np.ndarray:
    """The risks that part these rows into `count` equal shares. The last lets every row through,
    and with too few rows it is the only one."""
    known = risks[np.isfinite(risks)]
    if len(known) < _FEWEST_TO_ORDER:
        return np.ones(1)
    quantiles = np.quantile(known, np.arange(1, count) / count, method="inverted_cdf")
    return np.union1d(quantiles, 1.0)


def _upper_bounds(
    samples: Sequence[GradedRows], thresholds: Float[np.ndarray, " steps"], chance: float
) -> Float[np.ndarray, " steps"]:
    """Clopper and Pearson's bound on the error at each threshold, by the weakest sample."""
    bounds = []
    for sample in samples:
        answered, errors = sample.counts(thresholds)
        right = answered - errors
        bounds.append(np.where(right > 0, special.betaincinv(errors + 1, right, 1 - chance), 1))
    return np.max(bounds, axis=0)


def _rank(count: int, coverage: float) -> int:
    return math.ceil(round((count + 1) * coverage, 9))
