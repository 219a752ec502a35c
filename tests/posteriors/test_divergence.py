"""IVON on scikit-learn's digits, where a low `beta2` wrecks a deep model and not a linear one."""

import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from iclscope import IVON
from iclscope.errors import UserError
from iclscope.runs.folder import RunFolder
from iclscope.training.loop import train

QUICK_CURVATURE = {"lr": 0.1, "ess": 1000, "hess_init": 0.1, "beta2": 0.98}


@pytest.fixture(scope="module")
def digits():
    x, y = pytest.importorskip("sklearn.datasets").load_digits(return_X_y=True)
    order = torch.randperm(len(y), generator=torch.Generator().manual_seed(0))
    return torch.tensor(x / 16).float()[order], torch.tensor(y)[order]


def mlp():
    return nn.Sequential(
        nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10)
    )


def accuracy_after(steps, model, optimizer, digits):
    x, y = digits
    for _ in range(steps):
        rows = torch.randint(1000, (64,))
        optimizer.zero_grad()
        with optimizer.sampled_params(train=True):
            F.cross_entropy(model(x[rows]), y[rows]).backward()
        optimizer.step()
    return (model(x[1000:]).argmax(-1) == y[1000:]).float().mean()


def test_the_settings_in_the_manual_learn(digits):
    manual = (Path(__file__).parents[2] / "docs/posteriors.md").read_text()
    model, x = mlp(), digits[0][:1000]
    call = re.search(r"optimizer = (IVON\(.*\))", manual)[1]
    optimizer = eval(call, {"IVON": IVON, "model": model, "x": x})
    assert accuracy_after(300, model, optimizer, digits) > 0.85


def test_a_collapse_to_chance_is_an_error_even_after_resuming(digits):
    model, backward = mlp(), torch.autograd.backward
    first, second = (IVON(model.parameters(), **QUICK_CURVATURE) for _ in range(2))
    accuracy_after(3, model, first, digits)
    second.load_state_dict(first.state_dict())
    with pytest.raises(ValueError, match=r"diverged by step .* default beta2"):
        accuracy_after(297, model, second, digits)
    assert accuracy_after(0, model, second, digits) < 0.2
    assert torch.autograd.backward is backward


def test_a_good_model_with_weights_as_large_and_as_noisy_is_left_alone(digits):
    model = nn.Linear(64, 10)
    size, optimizer = model.weight.norm().item(), IVON(model.parameters(), **QUICK_CURVATURE)
    assert accuracy_after(400, model, optimizer, digits) > 0.9
    assert model.weight.norm() > 10 * size


def test_a_plateau_is_no_divergence():
    """The weights grow fast, and the loss stays where it was."""
    weight = nn.Parameter(torch.ones(8))
    optimizer = IVON([weight], lr=1, ess=1e6, weight_decay=0)
    for _ in range(100):
        optimizer.zero_grad()
        with optimizer.sampled_params(train=True):
            (1 + (weight.detach() - weight).sum()).backward()
        optimizer.step()
    assert weight.min() > 50


@pytest.mark.parametrize(("lr", "sign"), [(42, "the loss has gone from"), (1e6, "NaN or inf")])
def test_too_high_a_rate_is_an_error(lr, sign):
    weight = nn.Parameter(torch.ones(8))
    optimizer = IVON([weight], lr=lr, ess=1e6, beta2=1)

    def closure():
        optimizer.zero_grad()
        (loss := weight.square().sum() / 2).backward()
        return loss

    with pytest.raises(ValueError, match=sign):
        list(map(optimizer.step, [closure] * 50))


def test_a_run_is_told_of_its_keys(tiny_config, tmp_path, monkeypatch):
    for name, value in {"_CHECK_EVERY": 1, "_GROWN": 0, "_EXPLODED": 0}.items():
        monkeypatch.setattr(f"iclscope.posteriors.divergence.{name}", value)
    with pytest.raises(UserError, match=r"had run away at step 2\. Lower ivon.lr or raise"):
        train(tiny_config("posterior=ivon"), RunFolder(tmp_path))
