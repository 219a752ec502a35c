import numpy as np
import pytest
import torch
from scipy import stats

from iclscope.auditing import guarantee
from iclscope.auditing.choice import Answers, Candidate, Choice, Tried
from iclscope.llm.interface import Scores


def candidate(logits):
    log_probs = torch.as_tensor(logits).log_softmax(-1)
    exact = torch.ones_like(log_probs, dtype=torch.bool)
    scores = Scores(log_probs, exact, exact, torch.empty(0, 0))
    return Candidate(Tried([], scores, scores), False, Answers(scores, np.zeros(logits.shape[1])))


def noisy(generator, truth, skill, classes=3):
    return generator.normal(size=(len(truth), classes)) + skill * np.eye(classes)[truth]


def test_the_bounds_are_clopper_and_pearsons():
    risks, wrong = np.linspace(0, 1, 200), np.arange(200) % 25 == 24
    for level in guarantee.calibrate([0.1, 0.5, 1], risks, wrong):
        test = stats.binomtest(level["errors"], level["answered"], alternative="less")
        assert level["bound"] == pytest.approx(test.proportion_ci(0.99).high)
    assert guarantee.rows_needed(0.05) == 90


def test_the_bound_fails_no_more_often_than_promised():
    generator = np.random.default_rng(0)
    truth = generator.integers(3, size=20_000)
    offered = [candidate(noisy(generator, truth, 1.5))]
    answers, errors = offered[0].answers, []
    for seed in range(100):
        choice = Choice(offered, truth, generator.choice(len(truth), 600, replace=False), seed)
        if level := guarantee.loosest(choice.levels, 0.12):
            errors.append((answers.labels != truth)[answers.risks <= level["threshold"]].mean())
    assert len(errors) > 50
    assert np.mean(np.array(errors) > 0.12) <= 0.1 < np.mean(answers.labels != truth)


def test_the_best_of_many_equal_prompts_is_not_reported_as_better():
    generator, reported = np.random.default_rng(0), []
    for seed in range(30):
        truth = generator.integers(2, size=100)
        offered = [candidate(noisy(generator, truth, 0, 2)) for _ in range(40)]
        reported.append(Choice(offered, truth, np.arange(100), seed).summary()["accuracy"])
    assert np.mean(reported) == pytest.approx(0.5, abs=0.04)  # On the choosing rows it is 0.65.


def test_a_better_prompt_is_found():
    generator = np.random.default_rng(0)
    truth = generator.integers(3, size=300)
    offered = [candidate(noisy(generator, truth, skill)) for skill in (0.5, 0.5, 2, 0.5)]
    choice = Choice(offered, truth, np.arange(300), 0)
    assert choice.best is offered[2]
    assert not set(choice.choosing) & set(choice.testing)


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
