import math

import numpy as np
import pytest
from scipy import stats

from iclscope.intervals import (
    Estimate,
    all_of,
    estimate_mean,
    estimate_proportion,
    median_with_spread,
)


@pytest.mark.parametrize("error", [0.05, 0.01])
def test_the_interval_of_a_mean_is_students(error):
    values = np.array([0.3, 0.1, 0.25, 0.4])
    expected = stats.ttest_1samp(values, 0).confidence_interval(1 - error)
    assert estimate_mean(values, error) == pytest.approx((values.mean(), *expected))


@pytest.mark.parametrize("successes", [0, 7, 40])
def test_the_interval_of_a_proportion_is_wilsons(successes):
    expected = stats.binomtest(successes, 40).proportion_ci(method="wilson")
    found = estimate_proportion(successes / 40, 40)
    assert found == pytest.approx((successes / 40, *expected), abs=1e-4)


def test_the_spread_is_the_middle_95_percent_of_the_values():
    assert median_with_spread(np.arange(41)) == (20, 1, 39)


@pytest.mark.parametrize("estimate", [estimate_mean, median_with_spread])
def test_one_value_bounds_nothing_also_once_it_is_stored(estimate):
    one = estimate([3.0])
    assert one == Estimate.of(one.record()) == (3, -math.inf, math.inf)
    assert one.verdict(above=0) == one.verdict(below=0) == "inconclusive"


@pytest.mark.parametrize(
    ("bounds", "verdict"),
    [
        ({"above": 0.9}, "holds"),
        ({"above": 1}, "inconclusive"),
        ({"above": 3}, "does not hold"),
        ({"below": 3.1}, "holds"),
        ({"below": 3}, "inconclusive"),
        ({"below": 1}, "does not hold"),
        ({"above": 0, "below": 4}, "holds"),
        ({"above": 0, "below": 2.5}, "inconclusive"),
        ({"above": 0, "below": 0.5}, "does not hold"),
    ],
)
def test_a_verdict_needs_the_whole_interval_on_one_side(bounds, verdict):
    assert Estimate(2, 1, 3).verdict(**bounds) == verdict


def test_several_claims_hold_only_if_each_does():
    assert all_of(["holds", "holds"]) == "holds"
    assert all_of(["holds", "inconclusive"]) == all_of([]) == "inconclusive"
    assert all_of(["inconclusive", "does not hold"]) == "does not hold"
