"""Means and AUROCs with 95% intervals that count every source of chance in a few-shot study."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool, Float, Int
from numpy.typing import ArrayLike
from scipy import special, stats

from iclscope.intervals import Estimate, StoredEstimate, Z, estimate_proportion, wilson_interval

FEWEST_TO_RANK = 5  # Errors, and right answers, below which an AUROC is not given.


def from_stored(estimate: StoredEstimate) -> Estimate:
    """Return the estimate that JSON held. An end that is missing bounds nothing."""
    return Estimate(
        np.nan if estimate["value"] is None else estimate["value"],
        -np.inf if estimate["low"] is None else estimate["low"],
        np.inf if estimate["high"] is None else estimate["high"],
    )


def crossed_mean(values: ArrayLike) -> Estimate:
    """Estimate the mean of a sets × items table, for new sets of examples and new items alike.

    In the two-way random-effects model the mean has variance σ²_set/S + σ²_item/n + σ²/(Sn). The
    spread of the sets' means estimates the first and last terms, and the analysis of variance the
    second. The degrees of freedom are Satterthwaite's. With one set, only the items vary.
    """
    x = np.atleast_2d(np.asarray(values, float))
    sets, items = x.shape
    mean = x.mean()
    if items < 2:
        return Estimate(float(mean), -np.inf, np.inf)
    terms = [(x.mean(0).var(ddof=1) / items, items - 1)]
    if sets > 1:
        residual = x - x.mean(0) - x.mean(1, keepdims=True) + mean
        noise = np.square(residual).sum() / ((sets - 1) * (items - 1) * sets * items)
        terms = [
            (max(terms[0][0] - noise, 0), items - 1),
            (x.mean(1).var(ddof=1) / sets, sets - 1),
        ]
    variance = sum(term for term, _ in terms)
    if variance < 1e-30:
        return _around(mean, 0)
    freedom = variance**2 / sum(term**2 / degrees for term, degrees in terms)
    return _around(mean, special.stdtrit(freedom, 0.975) * np.sqrt(variance))


def share(values: ArrayLike) -> Estimate:
    """Estimate a share by Wilson's interval, widened to `crossed_mean`'s with several sets."""
    table = np.atleast_2d(np.asarray(values, float))
    mean, low, high = crossed_mean(table)
    bounds = wilson_interval(mean, table.shape[1])
    if len(table) == 1:
        low = high = mean
    return Estimate(mean, min(low, float(bounds[0])), max(high, float(bounds[1]))).within(0, 1)


def exact_share(values: Bool[np.ndarray, " items"]) -> Estimate:
    """Estimate a share by Clopper and Pearson's interval, which covers 95% at every size."""
    hits = int(values.sum())
    count = len(values)
    low = special.betaincinv(hits, count - hits + 1, 0.025) if hits else 0
    high = special.betaincinv(hits + 1, count - hits, 0.975) if hits < count else 1
    return Estimate(hits / max(count, 1), float(low), float(high))


def balanced_share(
    right: Bool[np.ndarray, " items"], labels: Int[np.ndarray, " items"]
) -> Estimate:
    """Estimate the mean over labels of the share that is right, from Wilson's intervals."""
    by_label = [right[labels == label] for label in np.unique(labels)]
    return mean_over_labels([estimate_proportion(own.mean(), len(own)) for own in by_label])


def mean_over_labels(estimates: Sequence[Estimate]) -> Estimate:
    """Estimate the mean of each label's own share or difference.

    Each side of the interval adds the labels' margins in quadrature, as in Newcombe's interval for
    a difference. So a label with few rows leaves it wide.
    """
    values, lows, highs = np.array(estimates).T
    below = np.linalg.norm(values - lows) / len(values)
    above = np.linalg.norm(highs - values) / len(values)
    mean = values.mean()
    return Estimate(float(mean), float(mean - below), float(mean + above))


def share_difference(first: ArrayLike, second: ArrayLike) -> Estimate:
    """Estimate the paired difference of two shares. What a set or an item adds to both cancels."""
    differences = np.asarray(first, float) - np.asarray(second, float)
    return _at_least_three(crossed_mean(differences), differences.shape[-1])


def clustered_difference(
    first: Bool[np.ndarray, " items"], second: Bool[np.ndarray, " items"], clusters: ArrayLike
) -> Estimate:
    """Estimate the paired difference of two shares, where a cluster's items share their examples.

    The variance is the cluster-robust one, or that of independent items if that is larger.
    """
    differences = first.astype(float) - second
    mean = differences.mean()
    items = len(differences)
    sums = np.bincount(clusters, differences - mean)
    groups = len(sums)
    if groups < 2:
        return Estimate(float(mean), -1, 1)
    variance = max(groups / (groups - 1) * np.square(sums).sum(), items * differences.var(ddof=1))
    half = stats.t.ppf(0.975, groups - 1) * np.sqrt(variance) / items
    return _at_least_three(_around(mean, half), items)


def auroc(
    scores: Float[np.ndarray, " items"],
    wrong: Bool[np.ndarray, " items"],
    baseline: Float[np.ndarray, " items"] | None = None,
) -> Estimate:
    """Estimate the chance that an error scores above a right answer, with DeLong's interval.

    With a `baseline`, it is the paired difference from that score's AUROC.
    """
    placed = _placements(scores, wrong)
    if baseline is not None:
        placed = placed - _placements(baseline, wrong)
    variance = sum(part.var(ddof=1) / len(part) for part in (placed[wrong], placed[~wrong]))
    estimate = _around(placed[wrong].mean(), Z * np.sqrt(variance))
    return estimate.within(0 if baseline is None else -1, 1)


def _placements(scores: np.ndarray, wrong: np.ndarray) -> np.ndarray:
    """For each item, the share of the other group that it is rightly ranked against."""
    below = stats.rankdata(scores)
    for group in (wrong, ~wrong):
        below[group] -= stats.rankdata(scores[group])
    return np.where(wrong, below / (~wrong).sum(), 1 - below / wrong.sum())


def _around(value: float, half: float) -> Estimate:
    return Estimate(float(value), float(value - half), float(value + half))


def _at_least_three(estimate: Estimate, items: int) -> Estimate:
    """The estimate widened by the rule of three: if none of n items differs, 3/n of all may."""
    half = max(estimate.high - estimate.value, 3 / items)
    return _around(estimate.value, half).within(-1, 1)
