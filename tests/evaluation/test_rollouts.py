import math
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import iclscope
from iclscope.errors import UserError
from iclscope.evaluation.rollouts import Cursor, contexts, resample, roll_out
from iclscope.models import build_model
from iclscope.seeds import stream
from iclscope.training.config import build_task
from iclscope.training.recipes import load_config

EXAMPLE = f"{Path(__file__).parents[2]}/examples/markov.py:Markov"


def beta(draws):
    heads = (1 + draws.sum(1)) / (2 + draws.shape[1])
    return torch.stack([1 - heads, heads], 1)


class Shift:
    """The answer is the input plus a hidden shift."""

    layout = iclscope.Layout(vocabulary=4, classes=4, length=11, answer_stride=2)

    def draw(self, split, size):
        x = torch.randint(4, (size, 6))
        y = (x + torch.randint(4, (size, 1))) % 4
        return torch.stack([x, y], -1).flatten(1)[:, :-1], y

    def generalising(self, tokens):
        x = tokens[:, ::2]
        shift = tokens[:, 1:2] - x[:, :1] if tokens.shape[1] > 1 else 0
        known = torch.nn.functional.one_hot((x + shift) % 4, 4).float()
        known[:, 0] = 0.25
        return known


class Opaque(Shift):
    """Its prompts never show an answer."""

    def draw(self, split, size):
        return torch.randint(4, (size, 11)), torch.randint(4, (size, 6))


@pytest.mark.slow
@pytest.mark.parametrize(("draws", "horizon"), [([], 3), ([1, 1, 0, 1], 5), ([1, 0] * 5, 40)])
def test_beta_rollouts_recover_their_share_of_the_posteriors_variance(draws, horizon):
    task, n, heads = iclscope.make_task("urn"), len(draws), 1 + sum(draws)
    ((_, outputs),) = roll_out(
        task.exact["generalising"], task, task.encode(None, draws), horizon, 4000, 0
    )
    variance = heads * (2 + n - heads) / ((2 + n) ** 2 * (3 + n))
    squares = (outputs[0, :, 1].exp() - heads / (2 + n)).square()
    error = squares.std().item() / 4000**0.5
    assert squares.mean() == pytest.approx(variance * horizon / (2 + n + horizon), abs=3 * error)


@pytest.mark.slow
def test_long_rollouts_of_a_function_reach_the_mutual_information():
    draws, task = torch.tensor([[1, 1, 1], [0, 1, 0]]), iclscope.make_task("urn")
    found = iclscope.task_uncertainty(beta, draws, horizon=200, rollouts=1000)
    assert_close(found.epistemic, task.uncertainty(task.encode(None, draws)), rtol=0.1, atol=0)
    assert_close(found.log_probs.exp(), beta(draws).double(), atol=0.02, rtol=0)


def test_ridge_rollouts_recover_the_variance_that_the_new_inputs_remove():
    def ridge(x, y, query):
        covariance = torch.linalg.inv(x.mT @ x / 0.25 + torch.eye(2))
        along = (covariance @ query[..., None])[..., 0]
        return torch.einsum("bd,bnd,bn->b", along, x, y) / 0.25, (along * query).sum(1) + 0.25

    prompt = torch.randn(3, 1, 2), torch.randn(3, 1), torch.randn(3, 2)
    found = iclscope.task_uncertainty(ridge, prompt, horizon=6, rollouts=2000)
    assert_close(found.total.float(), ridge(*prompt)[1], rtol=0.1, atol=0)
    assert (found.aleatoric < 0.25 + 0.2 * prompt[2].square().sum(1)).all()


@pytest.mark.parametrize(
    ("family", "keys", "examples", "horizon"),
    [
        ("modular", {"p": 3, "tasks": 4, "examples": 4}, 1, 12),
        ("modular", {"p": 3, "tasks": 4, "examples": 4, "layout": "tokens"}, 1, 12),
        ("regression", {"dim": 2, "layout": "tokens"}, 1, 14),
        ("markov", {"classes": 2}, 3, 80),
        ("hmm", {"vocabulary": 12, "entities": 3, "properties": 4, "example_length": 3}, 0, 12),
    ],
)
@pytest.mark.usefixtures("unshaped")
def test_an_exact_predictors_rollouts_near_its_closed_form(family, keys, examples, horizon):
    task = iclscope.make_task(family, **keys)
    tokens = contexts(task, task.description.held_out, 8, examples, 0)
    exact = task.exact[task.bayesian]
    found = iclscope.task_uncertainty(exact, tokens, task=task, horizon=horizon, rollouts=64)
    closeness = 0.5 if family == "hmm" else 0.2  # Its hidden state is rolled out with its concept.
    assert found.epistemic.mean() == pytest.approx(
        task.uncertainty(tokens).mean().item(), rel=closeness
    )


def test_a_task_of_ones_own_is_rolled_out():
    task = iclscope.make_task(Shift)
    before, after = (
        resample(task.exact["generalising"], task, contexts(task, "held_out", 4, n, 0), 2, 200)
        for n in (0, 1)
    )
    assert before.epistemic.mean() == pytest.approx(math.log(4), abs=0.05)
    assert after.epistemic.max() == 0
    walks = iclscope.make_task(EXAMPLE)
    short, long = (
        resample(walks.exact["generalising"], walks, contexts(walks, "held_out", 8, n, 0), 10, 32)
        for n in (1, 20)
    )
    assert short.epistemic.mean() > 3 * long.epistemic.mean() > 0


@pytest.mark.slow
@pytest.mark.usefixtures("undrawn", "short_probes")
def test_prompts_that_cannot_be_taken_apart_are_said_to_be_so(tiny_untasked, tmp_path):
    run = iclscope.run("grok", [*tiny_untasked, "train.steps=1"], task=Opaque, out=tmp_path)
    assert "cannot be taken apart" in (tmp_path / "report.html").read_text(encoding="utf-8")
    bayesian = iclscope.bayes(run, prompts=8).summary["bayesian"]
    assert bayesian["verdict"] == "inconclusive"
    assert "decode" in bayesian["remedy"]


@pytest.mark.parametrize(
    "keys",
    [
        [],
        ["model.positions=rotary", "task.layout=tokens"],
        ["model.kind=lstm"],
        ["model.first_attention=false"],
    ],
)
def test_reading_on_from_a_cache_is_reading_the_whole(tiny, keys, device):
    config = load_config("grok", [*tiny, *keys, "model.init_std=0.3"])
    task = build_task(config)
    model = build_model(config.model, task.layout, stream(0, "weights")).to(device)
    for weight in model.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    tokens = task.sample("train", 3).tokens
    cursor = Cursor(model).skip(tokens[:, :2]).repeated(3, 2)
    tokens = tokens.repeat_interleave(2, 0)
    cursor.read(tokens[:, 2:3])
    assert_close(
        cursor.read(tokens[:, 3:]).float(), model(tokens.to(device))[:, -1].cpu(), atol=1e-3, rtol=0
    )


def test_a_hook_on_a_model_is_not_bypassed(tiny_config):
    config = tiny_config()
    task = build_task(config)
    model = build_model(config.model, task.layout, stream(0, "weights"))
    tokens = task.sample("train", 3).tokens
    plain = Cursor(model).read(tokens)
    model.register_forward_hook(lambda _, __, logits: -logits)
    assert_close(Cursor(model).read(tokens), -plain, atol=1e-5, rtol=0)


def test_a_horizon_past_the_window_is_shortened_or_refused(finished):
    run = iclscope.load_run(finished.path)
    prompts = run.task.sample("ood_val", 4)
    with pytest.warns(UserWarning, match="horizon of 200 was shortened to 4"):
        found = iclscope.task_uncertainty(run, prompts.tokens[:, :2], horizon=200)
    again = iclscope.task_uncertainty(run.model(), prompts.tokens[:, :2], task=run.task, horizon=4)
    assert_close(found.epistemic, again.epistemic)
    with pytest.raises(UserError, match="no room"):
        iclscope.task_uncertainty(run, prompts)


@pytest.mark.slow
@pytest.mark.usefixtures("undrawn", "short_probes")
def test_a_run_reports_it_and_can_read_it_without_changing_its_training(tiny, finished, tmp_path):
    run = iclscope.run("grok", [*tiny, "readings.task_uncertainty=true"], out=tmp_path / "run")
    assert [row["examples"] for row in run.summary["task_uncertainty"]["rows"]] == [0, 2, 4]
    assert "Task uncertainty" in (run.path / "report.html").read_text(encoding="utf-8")
    rows = run.readings
    assert [row["step"] for row in rows if row.pop("task_epistemic", 0) > 0] == [0, 4, 8, 12]
    assert rows == finished.read().rows
