import numpy as np
import pytest
import torch
from scipy import stats

from iclscope.auditing import guarantee
from iclscope.auditing.answers import Answers
from iclscope.auditing.choice import Candidate, Choice, ScoredPrompt
from iclscope.auditing.data import read_dataset
from iclscope.auditing.estimates import exact_share
from iclscope.auditing.split import draw_split
from iclscope.llm.interface import Scores


def candidate(logits):
    log_probs = torch.as_tensor(logits).log_softmax(-1)
    exact = torch.ones_like(log_probs, dtype=torch.bool)
    scores = Scores(log_probs, exact, exact, torch.empty(0, 0))
    answers = Answers(scores, np.zeros(logits.shape[1]))
    return Candidate(ScoredPrompt([], scores, scores), False, answers)


def noisy(generator, truth, skill, classes=3):
    return generator.normal(size=(len(truth), classes)) + skill * np.eye(classes)[truth]


def split_of(truth, seed=0):
    rows = [{"text": f"row {n}", "label": label} for n, label in enumerate(truth.tolist())]
    return draw_split(
        read_dataset(rows, None, {"text": "text"}, None, None, None), 0, 0, None, seed
    )


def test_the_bounds_and_the_interval_are_clopper_and_pearsons():
    generator = np.random.default_rng(0)
    truth = generator.integers(3, size=400)
    answers = candidate(noisy(generator, truth, 2)).answers
    for level in guarantee.calibrate(answers, split_of(truth))["levels"]:
        test = stats.binomtest(level["errors"], level["answered"], alternative="less")
        assert level["bound"] == pytest.approx(test.proportion_ci(0.99).high)
    assert guarantee.rows_needed(0.05) == 90
    for hits in (0, 7, 20):
        expected = stats.binomtest(hits, 20).proportion_ci()
        assert exact_share(np.arange(20) < hits)[1:] == pytest.approx(expected)


def test_the_best_of_many_equal_prompts_is_not_reported_as_better():
    generator, reported = np.random.default_rng(0), []
    for seed in range(30):
        truth = generator.integers(2, size=100)
        offered = [candidate(noisy(generator, truth, 0, 2)) for _ in range(40)]
        reported.append(Choice(offered, split_of(truth, seed)).summary("ab")["accuracy"])
    assert np.mean(reported) == pytest.approx(0.5, abs=0.04)  # On the choosing rows it is 0.65.


def test_a_better_prompt_is_found():
    generator = np.random.default_rng(0)
    truth = generator.integers(3, size=300)
    offered = [candidate(noisy(generator, truth, skill)) for skill in (0.5, 0.5, 2, 0.5)]
    assert Choice(offered, split_of(truth)).best is offered[2]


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
    answers = candidate(model.predict_log_proba(x)).answers
    scores = 1 - np.exp(answers.log_probs[range(count), truth[:count]])
    assert (answers.sets(guarantee.set_threshold(scores, coverage))[count:] == expected).all()
