"""What a Monitor says on each side of the line between good and weak evidence."""

import math
import re
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from iclscope import Monitor


def mlp(inputs, outputs):
    layers = nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, outputs)
    return nn.Sequential(*layers)


def train(model, x, y, new, truth, steps, loss=F.cross_entropy, rate=0.005):
    """Under a monitor with no held-out label, and one with them that reads only the last step."""
    blind = Monitor(model, seen=(x, y), held_out=new, keep_best=True, samples=2)
    told = Monitor(model, seen=(x, y), held_out=new, labels=truth, samples=2)
    optimizer = torch.optim.Adam(model.parameters(), rate)

    def score():
        if truth.is_floating_point():
            return 1 - (F.mse_loss(model(new), truth) / truth.var()).item()
        return (model(new).argmax(1) == truth).float().mean().item()

    scores = {}
    for step in range(steps + 1):
        if blind.tick(step):
            scores[step] = score()
        if step < steps:
            optimizer.zero_grad()
            loss(model(x), y).backward()
            optimizer.step()
    found = {"blind": blind, "last": blind.history[-1], "told": told.observe(steps)}
    return SimpleNamespace(**found, scores=scores, score=score)


def assert_declines(run):
    assert math.isnan(run.last.skill)
    assert "monitor/skill" not in run.last.scalars()
    assert not any("chance" in reading.reason for reading in run.blind.history[2:])
    assert run.blind.best_step is None
    before = run.score()
    with pytest.warns(UserWarning, match=r"left as it is.*about [\d,]+ labelled rows"):
        assert run.blind.restore_best() is None
    assert run.score() == before


def assert_answers(run):
    assert run.last.skill == pytest.approx(run.told.skill, abs=0.15)
    assert (run.last.phase, run.blind.best_step) == ("generalising", run.last.step)
    assert "labelled rows" not in run.last.reason


def two_classes(share, apart, rows=500):
    y = (torch.rand(2, rows) < share).long()
    x = torch.randn(2, rows, 12) + apart * y[..., None] * (torch.arange(12) == 0)
    return x[0], y[0], x[1], y[1]


@pytest.mark.slow
@pytest.mark.parametrize(("apart", "check"), [(2, assert_declines), (8, assert_answers)])
def test_rare_positives_get_a_skill_only_where_they_stand_apart(apart, check):
    check(train(mlp(12, 2), *two_classes(0.05, apart), 96))


@pytest.mark.slow
def test_a_class_weighted_loss_is_not_taken_for_chance():
    def loss(logits, y):
        return F.cross_entropy(logits, y, torch.tensor([1.0, 19.0]))

    x, y, new, truth = two_classes(0.05, 2.5)
    run = train(model := nn.Linear(12, 2), x, y, new, truth, 48, loss, rate=0.05)
    chances = model(new).softmax(1)[:, 1]
    assert (chances[truth == 1, None] > chances[truth == 0]).float().mean() > 0.9  # The AUROC.
    assert run.told.skill < 0
    assert "untrained" not in (run.last.phase, run.told.phase)
    assert "chance" not in run.told.reason
    assert "class-weighted" in run.last.reason
    assert_declines(run)


@pytest.mark.slow
@pytest.mark.parametrize("share", [0.5, 0.05])
def test_the_rows_that_it_asks_for_do_settle_the_skill(share):
    x, y, new, truth = two_classes(share, 0, rows=200)
    reason = train(mlp(12, 2), x, y, new, truth, 32).last.reason
    rows = int(re.search(r"about ([\d,]+) labelled rows", reason)[1].replace(",", ""))

    def share_within(rows):
        """Of measurements of a sure model with no skill, which is the hardest to measure."""
        share = y.double().mean()
        variance = 2 * share * (1 - share)
        errors = 2 * (torch.rand(1000, rows) < variance / 2).double().mean(1)
        return ((1 - errors / variance).abs() <= 0.2).double().mean()

    assert share_within(rows) > 0.93 > 0.8 > share_within(rows // 4)


@pytest.mark.slow
@pytest.mark.parametrize(("rows", "check"), [(150, assert_declines), (1000, assert_answers)])
def test_a_fine_tuned_encoder_is_judged_only_while_held_out_texts_keep_up(rows, check):
    """A text's label is the sign of its words' mean sentiment, of which the encoder knows some."""
    sentiment, texts = torch.randn(60), torch.randint(60, (2, rows, 8))
    encoder, y = nn.EmbeddingBag(60, 16), (sentiment[texts].mean(2) > sentiment.mean()).long()
    encoder.weight.data[:, 0] += 1.5 * sentiment
    model = nn.Sequential(encoder, nn.Linear(16, 2))
    run = train(model, texts[0], y[0], texts[1], y[1], 48, rate=0.05)
    assert run.score() > 0.8
    check(run)


@pytest.mark.slow
@pytest.mark.parametrize("moved", [0, 0.3])
def test_labels_moved_to_the_next_class_send_it_back(moved):
    clean, centres = torch.randint(6, (2, 400)), 0.8 * torch.randn(6, 16)
    x, new = centres[clean] + torch.randn(2, 400, 16) * 0.7
    y = (clean[0] + (torch.rand(400) < moved)) % 6
    run = train(mlp(16, 6), x, y, new, clean[1], 192)
    if not moved:
        return assert_answers(run)
    best = max(run.scores.values())
    assert run.scores[192] < best - 0.1
    assert run.blind.restore_best() < 192
    assert run.score() > best - 0.05


@pytest.mark.slow
def test_the_default_cadence_finds_the_peak_of_a_short_regression():
    x, new = torch.randn(2, 200, 10)
    y, truth = (0.7 * rows[:, :1] + 0.7 * torch.randn(200, 1) for rows in (x, new))
    run = train(mlp(10, 1), x, y, new, truth, 192, F.mse_loss)
    assert (run.last.phase, math.isnan(run.last.skill)) == ("memorising", True)
    run.blind.restore_best()
    assert run.score() > max(run.scores.values()) - 0.1 > run.scores[192] + 0.2


@pytest.mark.slow
def test_a_regressor_that_learns_to_ignore_columns_is_not_sent_back():
    x, new = torch.randn(2, 400, 20)
    y, truth = (1.6 * rows[:, :1].abs() for rows in (x, new))
    run = train(mlp(20, 1), x, y, new, truth, 192, F.mse_loss)
    assert run.score() > 0.8
    assert run.blind.best_step == 192


def test_with_no_labels_at_all_it_speaks_of_confidence_alone(classifier, prompts):
    reading = Monitor(classifier, **prompts).observe(0)
    assert (reading.phase, math.isnan(reading.skill)) == ("untrained", True)
    assert "chance" not in reading.reason
