import copy
import warnings
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from iclscope import IVON, decompose
from iclscope.posteriors import ivon as module
from iclscope.posteriors import packs

X = torch.randn(24, 5, generator=torch.Generator().manual_seed(0))
Y = X[:, :3].argmax(-1)
KEYS = {"lr": 0.1, "ess": 200.0, "hess_init": 0.5, "beta2": 0.9}


def network():
    torch.manual_seed(1)
    return nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 3))


def pair(**keys):
    model = network()
    return model, IVON(model.parameters(), **{**KEYS, **keys})


def flat(model):
    return torch.cat([weight.detach().flatten() for weight in model.parameters()])


def hessian(optimizer):
    return torch.cat([state["hess"].flatten() for state in optimizer.state.values()])


def loss_of(model, rows=slice(None)):
    weight = next(model.parameters())
    return F.cross_entropy(model(X[rows].to(weight)), Y[rows].to(weight.device))


def fit(model, optimizer, steps, draws=1):
    for _ in range(steps):
        for _ in range(draws):
            with optimizer.sampled_params(train=True):
                optimizer.zero_grad()
                loss_of(model).backward()
        optimizer.step()


@pytest.mark.slow
@pytest.mark.parametrize(
    "keys",
    [
        {"hess_init": 1.0, "beta2": 0.99999},
        {"beta2": 0.99},
        {"beta2": 0.99, "clip_radius": 0.02, "rescale_lr": False, "weight_decay": 0.05},
        {"beta2": 0.99, "debias": False, "beta1": 0.5},
        {"beta2": 0.99, "hess_approx": "gradsq"},
        {"beta2": 0.99, "mc_samples": 3},
    ],
    ids=str,
)
def test_follows_ivon_opt_for_100_steps_with_shared_noise(keys):
    peer_package = pytest.importorskip("ivon")
    ours, optimizer = pair(**keys)
    theirs, start = network(), flat(ours)
    peer = peer_package.IVON(theirs.parameters(), **{**KEYS, **keys})
    draws = keys.get("mc_samples", 1)
    noise = torch.randn(100 * draws, len(start))
    for model, stepper in ((ours, optimizer), (theirs, peer)):
        with patch("torch.randn", side_effect=list(noise.clone())) as randn:
            fit(model, stepper, 100, draws)
        assert randn.call_count == len(noise)
    assert (flat(ours) - start).abs().max() > 0.1
    assert_close(flat(ours), flat(theirs), atol=1e-5, rtol=0)
    assert_close(hessian(optimizer), peer.param_groups[0]["hess"], atol=1e-5, rtol=1e-5)


def test_learns_the_exact_posterior_of_a_quadratic_loss(device):
    curvature, centre = torch.tensor([[0.5, 2.0, 8.0], [1.0, -2.0, 0.5]], device=device)
    weight = nn.Parameter(torch.zeros(400, 3, device=device))
    optimizer = IVON([weight], lr=0.05, ess=1e3, beta2=0.99, weight_decay=0.1)
    for _ in range(1200):
        with optimizer.sampled_params(train=True):
            weight.grad = curvature * (weight.detach() - centre)
        optimizer.step()
    mean = curvature * centre / (curvature + 0.1)
    assert_close(weight.mean(0), mean, atol=0.01, rtol=0)
    with optimizer.sampled_params():
        sample = weight.detach().clone()
    variance = 1 / (1e3 * (curvature + 0.1))
    assert_close((sample - weight).square().mean(0), variance, atol=0, rtol=0.35)


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_an_exception_leaves_no_noise_in_the_weights(error):
    model, optimizer = pair()
    before, inside = flat(model), []

    def fail():
        with optimizer.sampled_params(train=True):
            inside.append(flat(model))
            raise error

    with pytest.raises(error):
        fail()
    assert not torch.equal(inside[0], before)
    assert torch.equal(flat(model), before)
    fit(model, optimizer, 1)
    assert not torch.equal(flat(model), before)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_a_resumed_run_is_the_same_bit_for_bit(dtype):
    model, optimizer = pair(seed=5)
    fit(model.to(dtype), optimizer, 7)
    resumed = copy.deepcopy(model)
    fresh = IVON(resumed.parameters(), lr=9.0, ess=1.0, seed=6)
    fresh.load_state_dict(optimizer.state_dict())
    fit(model, optimizer, 7)
    torch.manual_seed(99)
    fit(resumed, fresh, 7)
    assert torch.equal(flat(model), flat(resumed))


def test_predicting_changes_neither_training_nor_the_global_generator():
    (watched, optimizer), (alone, other) = pair(), pair()
    state = torch.get_rng_state()
    fit(watched, optimizer, 30)
    first = optimizer.predict(watched, X, samples=4)
    with optimizer.sampled_params():
        watched(X)
    assert torch.equal(first.epistemic, optimizer.predict(watched, (X, Y), samples=4).epistemic)
    assert watched.training
    fit(watched, optimizer, 5)
    fit(alone, other, 35)
    assert torch.equal(flat(watched), flat(alone))
    assert torch.equal(state, torch.get_rng_state())


def test_predict_agrees_with_sampling_by_hand():
    model, optimizer = pair()
    fit(model, optimizer, 40)

    def sample():
        with optimizer.sampled_params():
            return model(X)

    by_hand = decompose(sample() for _ in range(600)).epistemic.mean()
    assert_close(optimizer.predict(model, X, 600).epistemic.mean(), by_hand, atol=0, rtol=0.1)


def test_unused_and_frozen_parameters_stay_as_they_are():
    model, unused = network(), nn.Parameter(torch.ones(2))
    model[0].requires_grad_(False)
    frozen, trained = flat(model[0]), flat(model[2])
    optimizer = IVON([{"params": model.parameters()}, {"params": [unused], "lr": 1.0}], **KEYS)
    with optimizer.sampled_params(train=True):
        assert torch.equal(flat(model[0]), frozen)
    fit(model, optimizer, 3)
    assert torch.equal(flat(model[0]), frozen)
    assert unused.tolist() == [1, 1]
    assert not torch.equal(flat(model[2]), trained)


def test_accumulating_over_blocks_equals_one_large_batch():
    (whole, first), (parts, second) = pair(), pair()
    fit(whole, first, 10)
    for _ in range(10):
        second.zero_grad()
        for start in (0, 8, 16):
            with second.sampled_params(train=True):
                (loss_of(parts, slice(start, start + 8)) / 3).backward()
        second.step()
    assert_close(flat(parts), flat(whole))
    assert_close(hessian(second), hessian(first))


@pytest.mark.parametrize("draws", [1, 2])
def test_loss_scaling_is_undone_and_an_overflow_is_skipped(draws):
    (plain, first), (scaled, second) = pair(mc_samples=draws), pair(mc_samples=draws)
    fit(plain, first, 6, draws)
    scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)
    with warnings.catch_warnings(action="error"):
        for factor in (1, 1, torch.inf, 1, 1, 1, 1):
            second.zero_grad()
            for _ in range(draws):
                with second.sampled_params(train=True):
                    scaler.scale(factor * loss_of(scaled)).backward()
            scaler.step(second)
            scaler.update()
    assert_close(flat(scaled), flat(plain))
    assert_close(hessian(second), hessian(first))


def test_clipping_after_the_block_takes_effect():
    model, optimizer = pair(weight_decay=0.0, beta2=1.0)
    before = flat(model)
    with optimizer.sampled_params(train=True):
        loss_of(model).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1e-2)
    optimizer.step()
    assert (flat(model) - before).norm() == pytest.approx(0.1 * 1e-2, rel=1e-3)


def test_a_closure_runs_at_sampled_weights():
    (blocks, first), (closed, second) = pair(), pair()
    fit(blocks, first, 5)

    def closure():
        second.zero_grad()
        loss = loss_of(closed)
        loss.backward()
        return loss

    assert all(second.step(closure) > 0 for _ in range(5))
    assert torch.equal(flat(closed), flat(blocks))


def test_warns_when_the_curvature_has_hardly_moved():
    model, optimizer = pair(beta2=0.99999)
    fit(model, optimizer, 50)
    with pytest.warns(module.UnlearnedCurvatureWarning, match="hardly moved"):
        optimizer.predict(model, X, samples=2)
    with pytest.warns(module.UnlearnedCurvatureWarning), optimizer.sampled_params():
        pass


def test_warns_when_a_draw_would_be_thrown_away():
    with pytest.warns(UserWarning, match="mc_samples"):
        fit(*pair(), steps=1, draws=2)


def test_misuse_is_named():
    model, optimizer = pair()
    loss_of(model).backward()
    with pytest.raises(RuntimeError, match="sampled_params"):
        optimizer.step()
    with optimizer.sampled_params(train=True):
        with pytest.raises(RuntimeError, match="after that block"):
            optimizer.step()
        with pytest.raises(RuntimeError, match="outer block"), optimizer.sampled_params(train=True):
            pass
    with pytest.raises(ValueError, match="ess=0"):
        pair(ess=0)
    with pytest.raises(ValueError, match="not an IVON state"):
        optimizer.load_state_dict(torch.optim.SGD(model.parameters()).state_dict())


@pytest.mark.parametrize("mc_samples", [1, 2])
def test_packing_changes_nothing_as_weights_freeze_rest_and_reload(monkeypatch, mc_samples):
    def history(largest):
        monkeypatch.setattr(packs, "_LARGEST", largest)
        model, optimizer = pair(seed=3, mc_samples=mc_samples)
        model[0].weight.data = model[0].weight.data.T.contiguous().T
        with torch.inference_mode(), warnings.catch_warnings(action="ignore"):
            optimizer.predict(model, X, 2)
        fit(model, optimizer, 2, mc_samples)
        model[0].bias.requires_grad_(False)
        fit(model, optimizer, 2, mc_samples)
        model[0].bias.requires_grad_(True)
        for _ in range(mc_samples):
            with optimizer.sampled_params(train=True):
                optimizer.zero_grad()
                model[0](X).square().mean().backward()
        optimizer.step()
        optimizer.state[model[2].bias]["hess"] = torch.full((3,), 7.0)
        model, optimizer = copy.deepcopy((model, optimizer))
        fit(model, optimizer, 2, mc_samples)
        assert [optimizer.state[w]["step"] for w in model.parameters()] == [7, 5, 6, 6]
        assert optimizer.state[model[2].bias]["hess"].min() > 4
        return flat(model), hessian(optimizer)

    assert_close(history(2**18), history(0))


def test_no_two_tensors_of_a_state_share_memory():
    model, optimizer = pair()
    fit(model, optimizer, 1)
    states = optimizer.state_dict()["state"].values()
    tensors = [state[name] for state in states for name in ("momentum", "hess")]
    assert len({tensor.untyped_storage().data_ptr() for tensor in tensors}) == 8


def test_a_model_that_its_draws_would_not_change_is_refused():
    model, optimizer = pair()
    with pytest.raises(ValueError, match="holds none of this model's weights"):
        optimizer.predict(copy.deepcopy(model), X)
    with pytest.raises(ValueError, match="all frozen"):
        optimizer.predict_variance(model.requires_grad_(False), X, noise_variance=1)


def test_one_cycle_sets_its_rate_and_its_momentum():
    (cycled, optimizer), (by_hand, other) = pair(), pair()
    guide = torch.optim.Adam(network().parameters())
    schedules = [torch.optim.lr_scheduler.OneCycleLR(o, 0.1, 10) for o in (optimizer, guide)]
    for _ in range(9):
        group = guide.param_groups[0]
        other.param_groups[0] |= {"lr": group["lr"], "beta1": group["betas"][0]}
        fit(cycled, optimizer, 1)
        fit(by_hand, other, 1)
        guide.step()
        for schedule in schedules:
            schedule.step()
    assert torch.equal(flat(cycled), flat(by_hand))
    assert "momentum" not in other.param_groups[0]
