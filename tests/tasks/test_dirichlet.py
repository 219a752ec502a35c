import numpy as np
import pytest
import torch
from scipy import stats
from torch.testing import assert_close

from iclscope import make_task

WALK = [0, 2, 2, 1, 2, 0, 2]


def predicted(task, name, draws):
    return task.exact[name](task.encode(None, draws))[0, -1].exp()


def weighed(rows, likelihoods):
    return (torch.stack(likelihoods) / sum(likelihoods)) @ rows


def test_an_urns_predictors_are_posterior_means():
    task = make_task("urn", classes=3, alpha=0.5, tasks=5)
    assert_close(
        predicted(task, "generalising", WALK), torch.tensor([2.5, 1.5, 4.5]).double() / 8.5
    )
    urns = task.seen[:, 0]
    assert_close(predicted(task, "memorising", WALK), weighed(urns, [u[WALK].prod() for u in urns]))
    assert_close(predicted(task, "memorising", []), urns.mean(0))


def test_a_chains_four_predictors_agree_with_counting():
    task = make_task("markov", tasks=5)
    chains, moves = task.seen, (WALK[:-1], WALK[1:])
    assert_close(predicted(task, "generalising", WALK), torch.ones(3).double() / 3)
    assert_close(predicted(task, "generalising", WALK[:-1]), torch.tensor([1, 1, 2]).double() / 4)
    assert_close(
        predicted(task, "unigram_generalising", WALK), torch.tensor([3, 2, 5]).double() / 10
    )
    likelihoods = [chain[moves].prod() for chain in chains]
    assert_close(predicted(task, "memorising", WALK), weighed(chains[:, 2], likelihoods))
    likelihoods = [chain.matrix_power(1000)[0, WALK].prod() for chain in chains]
    assert_close(predicted(task, "unigram_memorising", WALK), weighed(chains[:, 2], likelihoods))


@pytest.mark.parametrize("family", ["urn", "markov"])
def test_the_exact_predictors_are_calibrated_on_their_own_splits(family):
    task = make_task(family, classes=3, tasks=4, length=16, alpha=0.5)
    for split, name in (("train", "memorising"), ("ood_val", "generalising")):
        prompts = task.sample(split, 2000)
        log_probs = task.exact[name](prompts.tokens)
        surprise = -log_probs.gather(2, prompts.targets[..., None]).mean()
        assert abs(surprise + (log_probs.exp() * log_probs).sum(-1).mean()) < 0.015


def test_the_uncertainty_about_an_urn_is_the_mutual_information():
    task = make_task("urn", classes=3)
    urns = np.random.default_rng(0).dirichlet([3, 2, 5], 200_000)
    expected = stats.entropy(urns.mean(0)) - stats.entropy(urns, axis=1).mean()
    assert task.uncertainty(task.encode(None, WALK)).item() == pytest.approx(expected, rel=0.01)


def test_a_larger_pool_begins_with_the_smaller():
    assert_close(make_task("markov", tasks=9).seen[:4], make_task("markov", tasks=4).seen)
