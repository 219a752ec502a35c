import numpy as np
import pytest

from iclscope.intervals import quantiles
from iclscope.studies.effects import Effect, count_claim, effects_claim, rank_correlations


def verdict(*effects, **options):
    return effects_claim("", "", effects, **options).verdict


@pytest.mark.parametrize(
    ("values", "bounds", "expected"),
    [
        ([1.0, 1.1, 1.2], {"above": 0}, "holds"),
        ([1.0, 1.1, 1.2], {"below": 0}, "does not hold"),
        ([1.0, 1.1, 1.2], {"above": 0, "below": 2}, "holds"),
        ([1.0, 1.1, 1.2], {"above": 0, "below": 1.15}, "inconclusive"),
        ([1.0, 1.1, 1.2], {"above": 0, "below": 0.5}, "does not hold"),
        ([1.0], {"above": 0}, "inconclusive"),
        ([1.0, 1.1, np.nan], {"above": 0}, "inconclusive"),
    ],
)
@pytest.mark.parametrize("medians", [False, True])
def test_a_verdict_follows_the_interval_and_the_bounds(values, bounds, expected, medians):
    assert verdict(Effect("", values, **bounds), medians=medians) == expected


def test_quantiles_are_the_spread_of_the_seeds_and_student_the_doubt_about_their_mean():
    assert quantiles(np.arange(41)) == (1, 39)
    agreed = Effect("", [0.1, 0.2, 0.3, 2.0], above=0)
    assert (verdict(agreed, medians=True), verdict(agreed)) == ("holds", "inconclusive")


def test_a_ratio_is_judged_and_shown_as_a_ratio():
    claim = effects_claim("", "", [Effect.factor("It", np.log([1.9, 2, 2.1]), above=1, below=4)])
    assert claim.verdict == "holds"
    assert claim.evidence.startswith("It: 2.00× (1.76× to 2.26×")
    assert "above 1× and below 4×" in claim.rule


@pytest.mark.parametrize(
    ("seen", "expected"),
    [([1, 1], "holds"), ([0, 0], "does not hold"), ([1, 0], "inconclusive"), ([1], "inconclusive")],
)
def test_an_event_must_come_on_every_seed(seen, expected):
    assert count_claim("", "", "", seen, "").verdict == expected


def test_a_constant_row_has_no_rank_correlation():
    found = rank_correlations(np.array([[1, 2, 9], [1, 1, 1]]), np.array([[3, 2, 1], [1, 2, 3]]))
    assert found == pytest.approx([-1, np.nan], nan_ok=True)


@pytest.mark.parametrize(
    ("gains", "gain", "flat"),
    [
        ([0.10, 0.11, 0.12], "holds", "does not hold"),
        ([0.010, 0.011, 0.012], "holds", "holds"),
        ([-0.10, -0.11, -0.12], "does not hold", "holds"),
        ([-0.10, 0.0, 0.12], "inconclusive", "inconclusive"),
        ([0.5], "inconclusive", "inconclusive"),
    ],
)
def test_a_gain_and_the_lack_of_one_each_need_their_interval(gains, gain, flat):
    assert verdict(Effect.gain("", gains, above=0)) == gain
    assert verdict(Effect.gain("", gains, below=0.02)) == flat


def test_a_gain_is_shown_in_points():
    claim = effects_claim("", "", [Effect.gain("It", [0.10, 0.11, 0.12], below=0.02)])
    assert claim.evidence == "It: +11.0 points (+8.5 to +13.5, 3 seeds)."
    assert "lies below 2 points." in claim.rule
