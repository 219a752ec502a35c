"""Every entry reads an output in the same way, on both sides of each line of the contract."""

import math

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from iclscope import Ensemble, LastLayerLaplace, Monitor, decompose
from iclscope.calls.meaning import as_logits, ending_of
from tests.calls.test_heads import Finished

X = torch.randn(40, 4, generator=torch.Generator().manual_seed(0))
LOGITS = X[:, :3]
PROBABILITIES = LOGITS.softmax(-1)


@pytest.mark.parametrize(
    ("values", "ending"),
    [
        (LOGITS, "logits"),
        (PROBABILITIES, "softmax"),
        (PROBABILITIES.bfloat16().float(), "softmax"),
        (PROBABILITIES * 1.005, "logits"),
        (LOGITS.log_softmax(-1), "log_softmax"),
        (LOGITS.sigmoid(), "logits"),
        (torch.zeros(4, 3), "logits"),
        (torch.ones(4, 1), "logits"),
    ],
)
def test_a_models_scale_is_told_by_its_rows(values, ending):
    assert ending_of(values) == ending


def test_a_functions_probabilities_may_be_rounded_by_hand_or_undefined():
    rounded = torch.tensor([[0.333, 0.333, 0.333], [0, 0, 0]])
    assert_close(as_logits(rounded), rounded.log())
    for logits in (0.9 * rounded, torch.zeros(2, 3), torch.tensor([[1.5, -0.5]])):
        assert as_logits(logits) is logits


def test_half_precision_probabilities_are_not_taken_for_logits_after_a_cast():
    models = [Finished(lambda z: z.softmax(-1).bfloat16().float()) for _ in range(2)]
    expected = decompose(model(X).log() for model in models)
    assert_close(Ensemble(models).predict(X).total, expected.total)


def test_several_targets_between_0_and_1_are_numbers_unless_they_sum_to_1():
    model = nn.Linear(4, 3)
    scaled = LOGITS.sigmoid()
    reading = Monitor(model, seen=(X, scaled), held_out=X, labels=scaled).observe(0)
    r_squared = 1 - (model(X) - scaled).square().mean() / scaled.var(0, correction=0).mean()
    assert reading.skill == pytest.approx(r_squared.item(), rel=1e-4)
    with pytest.raises(ValueError, match="The targets are real numbers"):
        LastLayerLaplace(model, model).fit((X, scaled))
    soft = Monitor(model, seen=(X, PROBABILITIES), held_out=X).observe(0)
    assert soft.total == pytest.approx(math.log(3), abs=0.2)


def test_an_ignored_label_does_not_make_a_logit_a_number():
    model = nn.Linear(4, 1)
    labels = (X[:, :1] > 0).float()
    some_ignored = labels.masked_fill(torch.arange(40)[:, None] < 10, -100)
    reading = Monitor(model, seen=(X, some_ignored), held_out=X).observe(0)
    error = (model(X).sigmoid() - labels)[10:].square().mean()
    expected = 1 - error / labels[10:].var(correction=0)
    assert reading.seen_skill == pytest.approx(expected.item(), abs=1e-4)


def test_sequences_as_long_as_there_are_classes_keep_their_class_labels():
    model = nn.Sequential(nn.Embedding(5, 8), nn.Linear(8, 5))
    tokens, labels = torch.randint(5, (2, 20, 5))
    reading = Monitor(model, seen=(tokens, labels), held_out=tokens, prior_precision=1e12).observe(
        0
    )
    entropy = torch.distributions.Categorical(logits=model(tokens)).entropy().mean()
    assert reading.total == pytest.approx(entropy.item(), abs=0.05)
