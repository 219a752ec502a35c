import numpy as np
import pytest
from scipy import stats

from iclscope.auditing import guarantee
from iclscope.auditing.answers import Answers
from iclscope.auditing.estimates import exact_share
from iclscope.auditing.guarantee import FixedSequence, GradedRows


def noisy(generator, truth, skill, classes=3):
    return generator.normal(size=(len(truth), classes)) + skill * np.eye(classes)[truth]


def graded(generator, count, skill=2):
    truth = generator.integers(3, size=count)
    return GradedRows.of(Answers.from_logits(noisy(generator, truth, skill)), truth)


def clean(count):
    return GradedRows(np.zeros(count, int), np.full(count, 0.1), np.zeros(count, bool))


def test_the_levels_and_the_interval_are_clopper_and_pearsons():
    generator = np.random.default_rng(0)
    choosing = graded(generator, 100)
    for level in FixedSequence([graded(generator, 300)], choosing, choosing).levels():
        test = stats.binomtest(level["errors"], level["answered"], alternative="less")
        assert level["bound"] == pytest.approx(test.proportion_ci(0.99).high)
    for hits in (0, 7, 20):
        expected = stats.binomtest(hits, 20).proportion_ci()
        assert exact_share(np.arange(20) < hits)[1:] == pytest.approx(expected)


def test_a_bound_of_five_percent_takes_45_clean_rows_in_each_sample():
    def sequence(*counts):
        return FixedSequence(list(map(clean, counts)), clean(50), clean(50))

    assert sequence(45).rows_needed(0.05) == 45
    assert sequence(45, 45).select_threshold(0.05) == 1
    assert sequence(500, 44).select_threshold(0.05) is None
    assert sequence(45).lowest_error() == 0.05
    assert sequence(59).given(0, 2).select_threshold(0.05) == 1
    assert sequence(58).given(0, 2).select_threshold(0.05) is None


def test_the_first_threshold_does_not_depend_on_the_calibration_rows():
    generator = np.random.default_rng(0)
    choosing = graded(generator, 100)
    sequences = [FixedSequence([graded(generator, 250, s)], choosing, choosing) for s in (0, 2, 9)]
    assert len({sequence.first_step(0.05) for sequence in sequences}) == 1


def test_the_fixed_sequence_is_mapies():
    control = pytest.importorskip("mapie.risk_control.fwer_control").control_fwer
    p_value = pytest.importorskip("mapie.risk_control.methods").compute_hoeffding_bentkus_p_value
    generator = np.random.default_rng(0)
    outcomes = set()
    for max_error in [0.03, 0.05, 0.1, 0.2] * 8:
        choosing, tested = graded(generator, 100), graded(generator, 250)
        sequence = FixedSequence([tested], choosing, choosing)
        thresholds = sequence.thresholds[sequence.first_step(max_error) :]
        answered = tested.risks <= thresholds[:, None]
        counts = answered.sum(1)
        # MAPIE rounds the errors up, which a rounding error in their rate must not add one to.
        rates = (1 - 1e-12) * (answered & tested.wrong).sum(1) / counts
        p_values = p_value(rates, counts, max_error, binary=True)[:, 0]
        passed = control(p_values, 0.1, "fixed_sequence")
        expected = thresholds[passed.max()] if len(passed) else None
        assert sequence.select_threshold(max_error) == expected
        outcomes.add(expected if expected in (None, 1) else "some")
    assert outcomes == {None, "some", 1}


def test_true_label_sets_are_seldom_withdrawn_though_one_calibration_may_be_unlucky():
    generator, withdrawn = np.random.default_rng(0), []
    for _ in range(300):
        threshold = guarantee.set_threshold(generator.random(50), 0.9)
        misses = generator.binomial(2000, 1 - threshold)
        withdrawn.append(guarantee.disproves_coverage(misses, 2000, 0.9, 50))
    assert np.mean(withdrawn) <= 0.02
    assert guarantee.disproves_coverage(600, 2000, 0.9, 50)


@pytest.mark.parametrize(("count", "coverage"), [(57, 0.8), (99, 0.9), (300, 0.9), (123, 0.95)])
def test_label_sets_are_mapies(count, coverage):
    mapie = pytest.importorskip("mapie.classification")
    from sklearn.linear_model import LogisticRegression

    generator = np.random.default_rng(count)
    truth = generator.integers(3, size=count + 2000)
    x = noisy(generator, truth, 1)
    model = LogisticRegression().fit(x, truth)
    peer = mapie.SplitConformalClassifier(model, coverage, "lac", prefit=True)
    expected = peer.conformalize(x[:count], truth[:count]).predict_set(x[count:])[1][..., 0]
    answers = Answers.from_logits(model.predict_log_proba(x))
    scores = guarantee.conformity(answers.subset(np.arange(count)), truth[:count])
    assert (answers.sets(guarantee.set_threshold(scores, coverage))[count:] == expected).all()
