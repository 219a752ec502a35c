"""What a Monitor accepts, and what it says of the rest."""

import itertools

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from iclscope import IVON, LastLayerLaplace, Monitor
from iclscope.monitor.cases import Cases, fitted_and_scored
from iclscope.monitor.collecting import collect
from iclscope.monitor.measuring import Sampling, measure


class Wrapped(nn.Module):
    """A body and a head, with `finish(self, features)` as its output."""

    def __init__(self, finish, outputs=3):
        super().__init__()
        self.body, self.head = nn.Linear(4, 3), nn.Linear(3, outputs)
        self.other, self.finish = nn.Linear(3, outputs), finish

    def forward(self, x):
        return self.finish(self, self.body(x).tanh())


def positions(cases):
    return fitted_and_scored(*cases.both())


def count(cases):
    return list(map(len, positions(cases)))


@pytest.mark.parametrize(
    "hold",
    [
        lambda x, y: x,
        lambda x, y: x.numpy(),
        lambda x, y: (x, y),
        lambda x, y: [x, y],
        lambda x, y: {"input": x, "labels": y},
        lambda x, y: x.split(16),
        lambda x, y: list(x.split(1)),
        lambda x, y: iter(x.split(10)),
        lambda x, y: TensorDataset(x, y),
        lambda x, y: DataLoader(TensorDataset(x, y), batch_size=7, shuffle=True),
    ],
)
def test_every_container_gives_all_its_prompts(classifier, hold):
    x, y = torch.randn(48, 4), torch.randint(3, (48,))
    fitted, seen, _ = positions(Cases(classifier, None, hold(x, y), x))
    kept = torch.cat([fitted.features, seen.features]).sum(1).sort().values
    torch.testing.assert_close(kept, classifier.eval()[:-1](x).sum(1).sort().values)
    assert not set(fitted.prompts.tolist()) & set(seen.prompts.tolist())


def test_an_endless_loader_is_cut_at_the_limit(classifier):
    endless = itertools.repeat(torch.randn(7, 4))
    assert count(Cases(classifier, None, endless, endless, limit=20)) == [10, 10, 10]


@pytest.mark.parametrize(
    "finish",
    [
        lambda m, h: m.head(h),
        lambda m, h: m.head(h).log_softmax(-1),
        lambda m, h: (m.head(h), None),
        lambda m, h: (m.other(h).mean(), m.head(h)),
        lambda m, h: {"logits": m.head(h), "value": m.other(h)},
    ],
)
def test_the_head_is_found(finish, prompts):
    model = Wrapped(finish)
    assert Cases(model, None, **prompts).head.layer is model.head


def test_only_the_position_that_the_model_returns_counts():
    model, x = Wrapped(lambda m, h: m.head(h)[:, -1]), torch.randn(20, 5, 4)
    _, _, held_out = positions(Cases(model, None, x.repeat(2, 1, 1), x))
    expected = model.body(x[:, -1]).tanh()
    torch.testing.assert_close(held_out.features.sum(0), expected.sum(0))


def test_a_model_of_two_inputs_takes_two_items_of_a_tuple():
    model = nn.ModuleDict({"head": nn.Linear(4, 3)})
    model.forward = lambda a, b: model.head(a * b)
    batch = (*torch.randn(2, 16, 4), torch.randint(3, (16,)))
    assert count(Cases(model, None, batch, batch)) == [8, 8, 8]


def test_a_language_model_is_read_at_its_unmasked_positions(gpt2):
    ids, mask = torch.randint(20, (16, 8)), (torch.arange(8) < 5).expand(16, 8).long()
    batch = {"input_ids": ids, "attention_mask": mask}
    cases = Cases(gpt2, None, batch, batch)
    assert cases.head.layer is gpt2.lm_head
    assert count(cases) == [40, 40, 40]
    repadded = batch | {"input_ids": ids * mask}
    assert measure(Cases(gpt2, None, repadded, repadded))[0] == measure(cases)[0]
    labelled = batch | {"labels": ids.masked_fill(mask == 0, -100)}
    assert count(Cases(gpt2, None, labelled, labelled)) == [32, 32, 32]
    assert count(Cases(gpt2, None, ids, ids, mask=lambda _: torch.arange(8) == 7)) == [8, 8, 8]


def test_eu_is_that_of_laplace_on_the_fitted_half(classifier, prompts):
    cases = Cases(classifier, None, **prompts)
    fitted, _, held_out = positions(cases)
    laplace = LastLayerLaplace(classifier[-1], classifier[-1]).fit(fitted.features)
    expected = laplace.predict(held_out.features, 2000, seed=1).epistemic.mean().item()
    assert measure(cases, Sampling(samples=2000))[0]["held_out"]["epistemic"] == pytest.approx(
        expected, rel=0.03
    )


def test_more_training_data_means_less_eu(classifier, prompts):
    few, many = (Monitor(classifier, **prompts, total=n).observe(0) for n in (None, 1e6))
    assert many.epistemic < few.epistemic / 100
    assert many.doubt == few.doubt


def test_eu_can_come_from_ivon(classifier, prompts):
    optimizer = IVON(classifier.parameters(), lr=0.1, ess=100)
    reading = Monitor(classifier, **prompts, posterior=optimizer).observe(0)
    with pytest.warns(UserWarning, match="hardly moved"):
        expected = optimizer.predict(classifier, prompts["held_out"], 16)
    assert reading.epistemic == pytest.approx(expected.epistemic.mean().item(), rel=1e-4)


def test_a_regressors_noise_is_given_or_its_own_or_its_training_error():
    model, x = Wrapped(lambda m, h: m.head(h)[:, 0], outputs=1), torch.randn(64, 4)
    y = model(x).detach() + 0.5
    assert Monitor(model, seen=(x, y), held_out=x).observe(0).aleatoric == pytest.approx(0.25)
    assert Monitor(model, seen=x, held_out=x, noise_variance=2).observe(0).aleatoric == 2
    model.finish = lambda m, h: (m.head(h), m.other(h).exp())
    reading = Monitor(model, seen=x.repeat(2, 1), held_out=x).observe(0)
    assert reading.aleatoric == pytest.approx(model(x)[1].mean().item())
    assert reading.total == pytest.approx(reading.aleatoric + reading.epistemic)
    assert reading.epistemic > 0


def test_one_logit_is_read_as_two_classes():
    model, x = Wrapped(lambda m, h: m.head(h), outputs=1), torch.randn(64, 4)
    figures = measure(Cases(model, None, (x.repeat(2, 1), torch.arange(128) % 2), x))[0]
    expected = torch.distributions.Bernoulli(logits=model(x)).entropy().mean().item()
    assert figures["held_out"]["plain"] == pytest.approx(expected)


def test_held_out_labels_are_never_read():
    model, x = Wrapped(lambda m, h: m.head(h), outputs=1), torch.randn(64, 4)
    first, second = (measure(Cases(model, None, (x, x[:, 0]), (x, y)))[0] for y in x.T[:2])
    assert first == second


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_other_precisions_agree(classifier, prompts, dtype, device):
    expected = Monitor(classifier, **prompts).observe(0)
    cast = {name: x.to(dtype) for name, x in prompts.items()}
    reading = Monitor(classifier.to(device, dtype), **cast).observe(0)
    assert reading.total == pytest.approx(expected.total, rel=0.02)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda m: {"head": m.body}, r"inner layer.*Pass head=model.get_submodule\('head'\)"),
        (lambda m: {"head": m.other}, r"called head 0 times.*get_submodule\('head'\)"),
        (lambda m: {"head": nn.Linear(3, 3)}, r"not an nn.Linear of this.*get_submodule\('head'\)"),
        (lambda m: {"head": "head"}, r"not an nn.Linear of this.*get_submodule\('head'\)"),
        (lambda m: {"seen": DataLoader([])}, "seen is empty. Pass a tensor"),
        (lambda m: {"held_out": torch.ones(0, 4)}, "held_out is empty. Pass a tensor"),
        (lambda m: {"held_out": torch.full((8, 4), torch.nan)}, "held_out hold NaN.*Pass finite"),
        (lambda m: {"seen": torch.ones(8, 5)}, r"cannot run on seen.*\(2, 5\).*pass forward="),
        (lambda m: {"seen": ["some", "text"]}, "cannot run on seen.*str of no tensors"),
        (lambda m: {"seen": [{"input_ids": torch.ones(4)}]}, "single examples.*Pass a DataLoader"),
        (lambda m: {"mask": torch.ones(4)}, "Pass mask=lambda"),
        (lambda m: {"seen": None}, "seen is of type NoneType.*Pass a tensor"),
        (lambda m: {"mask": lambda x: x > 0}, "mask has shape.*Return one value"),
        (lambda m: {"likelihood": "gausian"}, "Did you mean gaussian"),
        (lambda m: {"likelihood": "gaussian"}, r"Pass its training targets as seen=\(x, y\)"),
        (lambda m: {"noise_variance": [1.0, 2.0]}, "has 2 values, and the model 3 outputs"),
        (lambda m: {"posterior": IVON(nn.Linear(1, 1).parameters(), 1, 1)}, "holds none of"),
        (lambda m: {"stop_on": "generalizing"}, "Did you mean generalising"),
        (lambda m: {"every": 0}, "every=0 is out of range"),
        (lambda m: {"patience": "3"}, "patience='3' is out of range"),
        (lambda m: {"forward": "logits"}, "Pass forward=lambda"),
        (lambda m: {"log": "tensorboard"}, "together with a folder as out"),
        (lambda m: {"posterior": "ivon"}, "Pass that optimiser"),
    ],
)
def test_a_mistake_says_what_to_pass(prompts, change, words):
    model = Wrapped(lambda m, h: m.head(h))
    with pytest.raises(ValueError, match=words):
        Monitor(model, **prompts | change(model))


@pytest.mark.parametrize(
    ("model", "words"),
    [
        (Wrapped(lambda m, h: (m.head(h), m.other(h))), r"Several.*\('head'\) or .*\('other'\)"),
        (Wrapped(lambda m, h: m.head(h), outputs=1), "a number or a logit"),
        (nn.LayerNorm(4), "must make its prediction with an nn.Linear"),
        (nn.LazyLinear(3), "Run it once"),
    ],
)
def test_a_model_that_leaves_a_doubt_is_refused(prompts, model, words):
    with pytest.raises(ValueError, match=words):
        Monitor(model, **prompts)


def test_a_loaders_persistent_workers_keep_their_place():
    """It rests on a private attribute of `DataLoader`, for which PyTorch has no public way."""
    loader = DataLoader(torch.arange(8.0), 2, num_workers=1, persistent_workers=True)
    epoch = iter(loader)
    next(epoch)
    assert len(collect(loader, nn.Identity(), "seen", None)) == 4
    assert [batch[0] for batch in epoch] == [2, 4, 6]
