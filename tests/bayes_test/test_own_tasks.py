"""A user's own task is tested as far as it says how, and is told what more would take."""

from functools import partial
from pathlib import Path

import pytest
import torch

import iclscope
from benchmarks import bayes_battery as known
from iclscope.bayes_test.subject import SampleSizes, Subject
from iclscope.errors import UserError
from iclscope.evaluation import rollouts
from iclscope.models import build_model
from iclscope.seeds import stream
from iclscope.training.config import build_task
from iclscope.training.recipes import load_config

pytestmark = pytest.mark.usefixtures("unshaped", "undrawn_diagnosis")

GRU = f"{Path(__file__).parents[2]}/examples/gru.py:GRU"
FORGETFUL = partial(known.bigrams, kept=0.8)


class Chain(known.OwnChain):
    layout = iclscope.Layout(vocabulary=3, classes=3, length=16)


class Silent(Chain):
    generalising = None


class Declared(Silent):
    exchangeable = "transitions"


class Mistaken(Chain):
    exchangeable = "examples"


class Coins(known.OwnCoins):
    def generalising(self, tokens):
        return known.coins(*self.decode(tokens))[:, None]


class Opaque:
    layout = known.OwnCoins.layout

    def draw(self, split, size):
        return known.OwnCoins().draw(split, size)


def diagnose(learner, task):
    task = iclscope.make_task(task) if isinstance(task, type) else task
    return iclscope.bayes(learner, task, prompts=24, rollouts=0, split="new").summary


@pytest.mark.parametrize(
    ("task", "learner", "verdict", "words"),
    [
        (Chain, FORGETFUL, "does not hold", "is not Bayesian"),
        (Declared, FORGETFUL, "does not hold", "is not Bayesian"),
        (Declared, known.bigrams, "holds", "is Bayesian"),
        (Silent, known.bigrams, "inconclusive", 'exchangeable = "transitions"'),
        (Mistaken, known.bigrams, "inconclusive", "its own generalising predictor depends"),
    ],
)
def test_a_chain_is_tested_in_the_orders_that_it_vouches_for(task, learner, verdict, words):
    found = diagnose(learner, task)
    assert found["bayesian"]["verdict"] == verdict
    assert words in f"{found['finding']} {found['bayesian']['remedy']}"


def test_a_symmetry_that_the_layout_cannot_have_is_refused():
    class Wrong(known.OwnCoins):
        exchangeable = "transitions"

    with pytest.raises(UserError, match="'examples' or 'context'"):
        iclscope.make_task(Wrong)


def test_a_predictor_of_the_query_alone_can_suit_but_not_be_shown_bayesian():
    task = iclscope.make_task(Coins)
    found = iclscope.bayes(task.exact["generalising"], task, split="new", prompts=256).summary
    assert (found["bayesian"]["verdict"], found["suited"]["verdict"]) == ("inconclusive", "holds")
    assert "answer_stride=2" in found["bayesian"]["remedy"]


@pytest.mark.slow
@pytest.mark.usefixtures("undrawn", "short_probes")
def test_a_run_that_answers_only_the_query_is_refuted_by_order(tiny_untasked, tmp_path):
    keys = [*tiny_untasked, "train.steps=1", "model.init_std=0.5"]
    run = iclscope.run("grok", keys, task=Coins, out=tmp_path, progress=False)
    assert "cannot add examples" in run.summary["task_uncertainty"]["reason"]
    found = iclscope.bayes(run, prompts=16).summary
    assert found["headline"].count("the order of its examples matters") == 1
    assert found["task_uncertainty"]["rows"] == []


def test_prompts_that_cannot_be_taken_apart_are_inconclusive():
    found = diagnose(lambda tokens: known.coins(*known.OwnCoins().decode(tokens)), Opaque)
    assert found["bayesian"]["verdict"] == found["suited"]["verdict"] == "inconclusive"
    assert "def decode(self, tokens)" in found["bayesian"]["remedy"]
    assert [claim["name"] for claim in found["claims"]] == ["calibrated"]


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["ginc", "grok", "regression"])
def test_a_backbones_rollouts_are_cut_to_a_budget_unless_they_are_asked_for(recipe):
    config = load_config(recipe, [f"model={GRU}"])
    task = build_task(config)
    model = build_model(config.model, task.layout, stream(0, "weights"))
    subject = Subject(model, task, "", window=task.layout.length)
    sizes = subject.affordable(SampleSizes(), set())
    tokens = rollouts.contexts(task, task.description.held_out, 2, 8, 0)
    each = rollouts.tokens_reread(task, tokens, subject.horizon(tokens, sizes.horizon))
    weights = sum(map(torch.numel, model.parameters()))
    assert 2e10 < sizes.rolled * sizes.rollouts * each * weights < 4e11
    assert subject.affordable(SampleSizes(horizon=12), {"horizon"}).horizon == 12


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "verdict"), [("ginc", "inconclusive"), ("regression", "does not hold")]
)
def test_a_model_of_tokens_or_of_numbers_is_tested_and_drawn(recipe, verdict, request, tmp_path):
    keys = [*request.getfixturevalue(f"tiny_{recipe}"), "model.init_std=0.5", "task.examples=7"]
    config = load_config(recipe, keys)
    task = build_task(config)
    model = build_model(config.model, task.layout, stream(0, "weights"))
    sizes = {"prompts": 8, "rollouts": 2, "horizon": 1}
    found = iclscope.bayes(model, task, split="seen", out=tmp_path, **sizes).summary
    assert found["bayesian"]["verdict"] == verdict
    assert found["suited"]["verdict"] != "holds"
    assert found["bayesian"]["nearest"]["near"] is False
