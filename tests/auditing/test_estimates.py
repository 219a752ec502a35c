import numpy as np
import pytest
from scipy import stats

from iclscope.auditing.estimates import (
    auroc,
    clustered_difference,
    crossed_mean,
    share,
    share_difference,
)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def test_with_one_set_the_interval_is_students(rng):
    x = rng.normal(size=30)
    assert crossed_mean(x)[1:] == pytest.approx(stats.ttest_1samp(x, 0).confidence_interval())


@pytest.mark.parametrize("spreads", [(1, 0.1, 0.1), (0.02, 1, 1), (0.15, 1, 1)])
def test_the_interval_covers_the_mean_whether_sets_or_items_vary_more(rng, spreads):
    shapes = (5, 1), (1, 60), (5, 60)
    tables = (sum(map(rng.normal, (0, 0, 0), spreads, shapes)) for _ in range(1000))
    assert 0.925 < np.mean([low < 0 < high for _, low, high in map(crossed_mean, tables)]) < 0.975


def test_the_clustered_interval_covers_a_gap_that_varies_by_cluster(rng):
    clusters, covered = np.repeat(range(20), 25), []
    for _ in range(600):
        chance = rng.uniform(0.1, 0.7, 20)[clusters]
        gap = clustered_difference(rng.random(500) < chance, rng.random(500) < 0.3, clusters)
        covered.append(gap.low < 0.1 < gap.high)
    assert 0.925 < np.mean(covered) < 0.98


def test_a_perfect_score_or_no_difference_is_not_certainty():
    ones = np.ones((3, 50))
    exact = stats.binomtest(50, 50).proportion_ci(method="wilson")
    assert share(ones)[1:] == pytest.approx(exact, abs=1e-4)
    assert share_difference(ones, ones) == pytest.approx((0, -0.06, 0.06))


def test_auroc_agrees_with_scikit_learn_with_ties(rng):
    metrics = pytest.importorskip("sklearn.metrics")
    wrong = rng.random(200) < 0.3
    first, second = np.round(rng.normal(size=(2, 200)) + wrong)
    expected = [metrics.roc_auc_score(wrong, scores) for scores in (first, second)]
    assert auroc(first, wrong).value == pytest.approx(expected[0])
    assert auroc(first, wrong, second).value == pytest.approx(expected[0] - expected[1])


def test_the_paired_auroc_interval_is_as_wide_as_new_samples_vary(rng):
    wrong, gaps = np.arange(150) < 50, []
    for _ in range(400):
        common = rng.normal(size=150) + wrong
        gaps.append(auroc(common + 0.5 * rng.normal(size=150), wrong, common))
    values, low, high = np.transpose(gaps)
    assert np.mean(high - low) / (2 * 1.96) == pytest.approx(values.std(), rel=0.1)
