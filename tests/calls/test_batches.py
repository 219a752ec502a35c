"""One rule says what a batch is, at every entry."""

import warnings

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

from iclscope import IVON, Ensemble, LastLayerLaplace, Monitor
from iclscope.calls.batches import call, is_one_batch
from iclscope.calls.labels import supervised
from iclscope.prompts import Query
from tests.architectures import adapted, classifier

pytestmark = pytest.mark.filterwarnings("ignore:IVON's curvature", "ignore:A list of two")

TOKENS = torch.randint(2, 9, (4, 7), generator=torch.Generator().manual_seed(0))


def regressor():
    return nn.Sequential(nn.Linear(1, 8), nn.Tanh(), nn.Linear(8, 1))


@pytest.mark.parametrize(
    "hold",
    [
        lambda x, y: (x, y),
        lambda x, y: [x, y],
        lambda x, y: (x, y[:, 0], "name"),
        lambda x, y: {"input": x, "y": y},
        lambda x, y: x.numpy(),
        lambda x, y: x.split(16),
        lambda x, y: x.chunk(2),
        lambda x, y: [x[:24], x[24:]],
        lambda x, y: [piece.clone() for piece in x.split(16)],
        lambda x, y: iter([x[:24].clone(), x[24:].clone()]),
        lambda x, y: TensorDataset(x, y),
        lambda x, y: DataLoader(TensorDataset(x, y), batch_size=7),
    ],
)
def test_every_entry_reads_all_the_inputs_and_no_target(hold):
    model, x = regressor(), torch.randn(48, 1)
    y, ensemble = 3 * x + 5, Ensemble([model, regressor()])
    optimizer = IVON(model.parameters(), lr=0.1, ess=10)

    def laplace():
        return LastLayerLaplace(model, model[2], 1.0, noise_variance=0.1)

    for entry in (
        lambda data: laplace().fit(data).predict(x).epistemic,
        lambda data: laplace().fit(x).predict(data).epistemic,
        lambda data: laplace().fit(x).logit_covariance(data),
        lambda data: ensemble.predict(data).epistemic,
        lambda data: optimizer.predict_variance(model, data, 3, noise_variance=1).epistemic,
        lambda data: (
            Monitor(model, seen=x.repeat(2, 1), held_out=data, noise_variance=1).observe(0).doubt
        ),
    ):
        assert_close(entry(hold(x, y)), entry(x), rtol=1e-4, atol=1e-6)


def test_a_loaders_batch_gives_a_monitor_its_targets():
    model, x = regressor(), torch.randn(48, 1)
    batch = next(iter(DataLoader(TensorDataset(x, model(x).detach() + 0.5), 48)))
    assert Monitor(model, seen=batch, held_out=x).observe(0).aleatoric == pytest.approx(0.25)


@pytest.mark.parametrize(
    ("source", "one"),
    [
        ([TOKENS[:, :-1], TOKENS[:, 1:]], True),
        ([TOKENS, TOKENS.masked_fill(TOKENS > 4, -100)], True),
        ([TOKENS, torch.ones_like(TOKENS), TOKENS.flip(0)], True),
        ([TOKENS, TOKENS[:, 0]], True),
        (Query(TOKENS, True), True),
        (tuple(torch.randn(2, 5, 1)), True),
        ([TOKENS, TOKENS[:, :5]], False),
        ([TOKENS[..., None], TOKENS.flip(0)[..., None]], False),
        ([torch.randn(5, 4), torch.randn(5, 4)], False),
        ([(TOKENS, TOKENS), (TOKENS, TOKENS)], False),
    ],
)
def test_most_pairs_show_what_they_are(source, one):
    with warnings.catch_warnings(action="error"):
        assert is_one_batch(source, regressor()) == one


def test_a_list_that_could_be_either_says_how_it_was_taken():
    with pytest.warns(UserWarning, match=r"taken for two batches.*pass \(x, y\)"):
        assert not is_one_batch([TOKENS, TOKENS.flip(0)], regressor())
    with pytest.warns(UserWarning, match="taken for inputs and targets"):
        assert is_one_batch([torch.randn(5, 1), torch.randn(5, 1)], regressor())


def test_predictions_that_cannot_be_joined_are_refused():
    ensemble = Ensemble([nn.Embedding(9, 3), nn.Embedding(9, 3)])
    with pytest.raises(ValueError, match="Pad them to one length"):
        ensemble.predict([TOKENS, TOKENS[:, :5]])
    with pytest.raises(ValueError, match="x is empty"):
        ensemble.predict([])


def test_keywords_reach_an_inner_model_and_those_that_it_lacks_are_left_out():
    model = nn.Identity()
    model.forward = lambda x, **keywords: (lambda shift=0: x + shift)(**keywords)
    assert call(model, {"x": torch.ones(()), "shift": 2, "index": 5, "labels": 7}) == 3


def test_only_a_language_models_labels_are_shifted():
    batch = {"input_ids": TOKENS, "labels": TOKENS.masked_fill(TOKENS > 4, -100)}
    model = adapted(classifier("llama"))
    assert torch.equal(supervised(model, batch, TOKENS.shape), TOKENS <= 4)
