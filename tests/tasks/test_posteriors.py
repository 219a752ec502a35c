"""Each family's posterior and evidence, against enumeration or a peer."""

import itertools
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from iclscope import make_task
from iclscope.errors import UserError
from iclscope.seeds import stream

EXAMPLE = f"{Path(__file__).parents[2] / 'examples/markov.py'}:Markov"
GINC = {"vocabulary": 12, "entities": 3, "properties": 4, "concepts": 3, "example_length": 3}
FAMILIES = [
    ("modular", {"p": 5, "tasks": 12, "examples": 4}),
    ("modular", {"p": 5, "tasks": 12, "examples": 4, "layout": "tokens", "noise": 0.3}),
    ("regression", {"dim": 2, "examples": 4}),
    ("regression", {"dim": 2, "examples": 4, "layout": "tokens"}),
    ("urn", {"classes": 3, "length": 8}),
    ("markov", {"length": 8}),
    ("hmm", {**GINC, "examples": 2, "restart": True, "smoothing": 0.2}),
    (EXAMPLE, {"length": 8}),
]


def episodes(task, size=4):
    return task.episodes(task.description.held_out, size, stream(0, "test"))


@pytest.mark.parametrize(("family", "keys"), FAMILIES)
def test_the_posterior_and_the_evidence_at_a_token_use_no_later_one(family, keys):
    task = make_task(family, **keys)
    tokens = episodes(task).tokens
    kinds = task.positions(tokens.shape[1])
    assert sorted(itertools.chain(*kinds.values())) == list(range(tokens.shape[1]))
    end = kinds["question"][-1] + 1
    for name, values in task.posterior(tokens[:, :end]).items():
        assert_close(task.posterior(tokens)[name][:, :end], values)
    assert task.evidence(tokens).any()
    assert torch.equal(task.evidence(tokens)[:, :end, :end], task.evidence(tokens[:, :end]))


@pytest.mark.parametrize(("family", "keys"), [FAMILIES[i] for i in (2, 4, 5, 7)])
def test_the_true_task_scatters_around_the_posterior_mean(family, keys):
    task = make_task(family, **keys)
    drawn = episodes(task, 2000)
    mean = task.posterior(drawn.tokens)["posterior"][:, -1]
    centred = mean - mean.mean(0)
    slope = (centred * drawn.tasks).sum() / centred.square().sum()
    assert slope.item() == pytest.approx(1, abs=0.06)


@pytest.mark.parametrize("layout", ["packed", "tokens"])
@pytest.mark.parametrize("noise", [0, 0.3])
def test_the_modular_posterior_is_that_of_enumeration(layout, noise):
    task = make_task("modular", p=5, tasks=12, examples=4, layout=layout, noise=noise)
    inputs, answers = [(1, 2), (2, 4)], [3, 1]
    weights = torch.ones(5, 5).double()
    for a, b in itertools.product(range(5), repeat=2):
        for (x, y), z in zip(inputs, answers, strict=True):
            weights[a, b] *= (1 - noise) * ((a * x + b * y) % 5 == z) + noise / 5
    expected = torch.cat([weights.sum(1), weights.sum(0)]) / weights.sum()
    assert_close(task.posterior(task.encode(inputs, answers, (1, 1)))["posterior"][0, -1], expected)
    clean = episodes(make_task("modular", p=5, tasks=12, examples=12, layout=layout))
    assert_close(task.posterior(clean.tokens)["posterior"][:, -1].round(), clean.tasks)


@pytest.mark.parametrize(("layout", "places"), [("packed", [1, 3]), ("tokens", [2, 8])])
def test_modular_evidence_is_where_the_answers_of_the_multiples_are(layout, places):
    task = make_task("modular", p=5, tasks=12, examples=6, layout=layout)
    tokens = task.encode([(1, 2), (1, 3), (3, 1), (0, 0)], [0, 0, 0, 0], (2, 4))
    assert task.evidence(tokens)[0, -1].nonzero()[:, 0].tolist() == places


def test_the_regression_posterior_and_evidence_are_those_of_scikit_learns_ridge():
    task = make_task("regression", dim=3, examples=9, tasks=5)
    tokens = episodes(task, 1).tokens
    inputs, answers = (part[0].double() for part in task.examples(tokens))
    ridge = pytest.importorskip("sklearn.linear_model").Ridge(alpha=0.25, fit_intercept=False)
    beliefs = task.posterior(tokens)
    weights = ridge.fit(inputs[:-1], answers).coef_
    assert_close(beliefs["posterior"][0, -1], torch.from_numpy(weights))
    influence = torch.from_numpy(ridge.fit(inputs[:-1], torch.eye(8)).predict(inputs[-1:])[0])
    heaviest = sorted((influence.abs().topk(2).indices + 1).tolist())
    assert task.evidence(tokens)[0, -1].nonzero()[:, 0].tolist() == heaviest
    memorised = task.exact["memorising"](tokens)[0, -1, 0]
    assert_close(beliefs["seen_posterior"][0, -1] @ inputs[-1], memorised)


def test_a_chains_posterior_and_evidence_agree_with_counting():
    task = make_task("markov", tasks=5)
    tokens = task.encode(None, [0, 2, 2, 1, 2, 0, 2])
    rows = torch.tensor([[1, 1, 3], [1, 1, 2], [2, 2, 2]]).double()
    beliefs = task.posterior(tokens)
    assert_close(beliefs["posterior"][0, -1], (rows / rows.sum(1, keepdim=True)).flatten())
    assert_close(
        beliefs["seen_posterior"][0, -1, 6:], task.exact["memorising"](tokens)[0, -1].exp()
    )
    assert task.evidence(tokens)[0, -1].nonzero()[:, 0].tolist() == [3, 4, 6]
    crossed = task.crossed_prediction(tokens, task.encode(None, [1, 0]))
    assert_close(crossed[0].exp(), rows[0] / 5)


def test_the_posterior_over_concepts_is_that_of_reading_the_prompt_at_once():
    task = make_task("hmm", **GINC, examples=3)
    tokens = episodes(task).tokens
    beliefs = task.posterior(tokens)
    assert_close(beliefs["posterior"][:, -1], task.filter(tokens[..., 0]).posterior)
    following = beliefs["belief"][:, -1] @ task.mixture.emission[0]
    assert_close(following, task.exact["memorising"](tokens)[:, -1].exp())


@pytest.mark.parametrize(
    ("method", "result", "cause"),
    [
        ("posterior", torch.zeros(4, 3), r"Markov.posterior gave posterior of shape \(4, 3\)"),
        ("posterior", torch.full((4, 8), torch.nan), "NaN"),
        ("posterior", {"task": torch.zeros(4, 8)}, "other than task"),
        ("evidence", torch.ones(4, 8, 8), "after their question"),
        ("evidence", torch.eye(8), "a mask of shape"),
        ("evidence", [], "gave a list"),
    ],
)
def test_a_users_posterior_or_evidence_of_the_wrong_form_is_refused(method, result, cause):
    task = make_task(EXAMPLE, length=8)
    setattr(task._own, method, lambda tokens: result)
    with pytest.raises(UserError, match=cause):
        getattr(task, method)(episodes(task).tokens)
