"""A prediction does not depend on how the model is being trained, and leaves it as it was."""

import copy

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_map_only

from iclscope import IVON, Ensemble, LastLayerLaplace, Monitor
from iclscope.likelihoods import BERNOULLI, CATEGORICAL, GAUSSIAN

pytestmark = pytest.mark.filterwarnings("ignore:IVON's curvature", "error:The reading")

X = torch.randn(32, 64, generator=torch.Generator().manual_seed(0))


def network(wrap=lambda head: head):
    return nn.Sequential(nn.Linear(64, 64), nn.ReLU(), wrap(nn.Linear(64, 3)))


def predictions(model, x):
    other = copy.deepcopy(model)
    other[0].bias.data += 0.1
    return [
        IVON(model.parameters(), lr=0.1, ess=1e3, seed=0).predict(model, x, 4).epistemic,
        LastLayerLaplace(model, model[2]).fit(x).predict(x, 4).epistemic,
        Ensemble([model, other]).predict(x).epistemic,
        Monitor(model, seen=x, held_out=x).observe(0).epistemic,
    ]


def test_autocast_changes_no_prediction_and_keeps_no_draw(device):
    model, x = network().to(device), X.to(device)
    expected = predictions(model, x)
    with torch.autocast(device, torch.bfloat16):
        before = model(x)
        assert_close(predictions(model, x), expected, rtol=0, atol=0)
        assert torch.equal(model(x), before)
        assert torch.autograd.grad(model(x).sum(), model[0].weight)[0].any()


def test_each_draw_is_seen_under_autocast(device):
    model, x = network().to(device), X.to(device)
    optimizer = IVON(model.parameters(), lr=0.1, ess=1e3)
    with torch.autocast(device, torch.bfloat16):
        mean = model(x)
        with optimizer.sampled_params(train=True):
            assert not torch.equal(model(x), mean)
        assert torch.equal(model(x), mean)
    expected = optimizer.predict(model, x).epistemic.mean()
    model.forward = torch.autocast(device, torch.bfloat16)(model.forward)  # As `accelerate` does.
    assert_close(optimizer.predict(model, x).epistemic.mean(), expected, rtol=0.05, atol=0)


@pytest.mark.parametrize("switch", ["older", "newer"])
def test_tf32_is_off_for_a_prediction_and_then_as_it_was(switch, device):
    model, x, backends = network().to(device), X.to(device), torch.backends
    kernels = backends.cuda.matmul, backends.cudnn.conv, backends.mkldnn.matmul
    expected, first, seen = predictions(model, x), [k.fp32_precision for k in kernels], set()
    model.register_forward_hook(lambda *_: seen.update(k.fp32_precision for k in kernels))
    try:
        if switch == "older":
            torch.set_float32_matmul_precision("medium")
        else:
            backends.cuda.matmul.fp32_precision = "tf32"
        before = [k.fp32_precision for k in kernels]
        assert_close(predictions(model, x), expected, rtol=0, atol=0)
        assert [k.fp32_precision for k in kernels] == before
        assert switch == "newer" or torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")
        for kernel, precision in zip(kernels, first, strict=True):
            kernel.fp32_precision = precision
    assert before[0] == "tf32"
    assert seen <= {"ieee", "none"}


@pytest.mark.parametrize("wrap", [nn.utils.parametrizations.spectral_norm, nn.utils.spectral_norm])
def test_a_spectral_norm_head_keeps_its_buffers_and_is_read_as_it_runs(wrap):
    model = network(wrap)
    for weight in model.parameters():
        weight.data.normal_()
    before = copy.deepcopy(model.state_dict())
    split = LastLayerLaplace(model, model[2], 1e14).fit(X).predict(X)
    assert not Monitor(model, seen=X, held_out=X).observe(0).error
    assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert_close(split.log_probs, model.eval()(X).log_softmax(-1), rtol=1e-3, atol=1e-3)


@pytest.mark.slow
def test_a_compiled_model_that_has_run_is_read_as_the_plain_one():
    model = network().eval()
    expected = LastLayerLaplace(model, model[2]).fit(X).predict(X)
    compiled = torch.compile(model, backend="eager")
    with torch.no_grad():
        compiled(X)
    laplace = LastLayerLaplace(compiled, model[2]).fit({"input": X})
    assert_close(vars(laplace.predict(X)), vars(expected), rtol=0, atol=0)


class Apple(torch.Tensor):
    """Stands in for a tensor on Apple's GPU, under `NoFloat64`."""

    __torch_function__ = torch._C._disabled_torch_function_impl


class NoFloat64(TorchFunctionMode):
    """What is computed from an `Apple` is one too, and may not be in float64."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        leaves = tree_leaves((args, kwargs))
        there = any(isinstance(leaf, Apple) for leaf in leaves)
        if there and func == torch.Tensor.device.__get__:
            return torch.device("mps")
        if name == "to":
            places = [x for x in leaves[1:] if isinstance(x, torch.device | torch.Tensor)]
            arrives = [isinstance(x, Apple) or x == torch.device("mps") for x in places]
            there = any(arrives) if places else there
        args, kwargs = tree_map_only(torch.device, lambda _: torch.device("cpu"), (args, kwargs))
        result = func(*args, **kwargs)
        if not isinstance(result, torch.Tensor):
            return result
        if (there := there and name != "cpu") and result.dtype == torch.float64:
            raise TypeError("The MPS framework doesn't support float64.")
        return result.as_subclass(Apple if there else torch.Tensor)


@pytest.mark.parametrize("likelihood", [CATEGORICAL, BERNOULLI, GAUSSIAN])
def test_no_float64_is_asked_of_apples_gpu(likelihood):
    outputs, targets = torch.randn(3, 5, 1 if likelihood is BERNOULLI else 2), torch.arange(5) % 2

    def figures(outputs, targets):
        draws = [likelihood.draw(outputs[index]) for index in range(3)]
        point = likelihood.point(split := likelihood.split(draws))
        scores = likelihood.loss(point, targets), likelihood.spread(draws[0])
        return [part.cpu() for part in (split.epistemic, *scores)]

    with NoFloat64():
        moved = outputs.to(torch.device("mps"))
        with pytest.raises(TypeError, match="MPS"):
            moved.double()
        there = figures(moved, targets.to(moved.device))
    assert_close(there, figures(outputs, targets))


@pytest.mark.slow
@pytest.mark.parametrize("noise", [None, 0.5])
def test_laplace_and_the_monitor_need_no_float64_there_either(noise):
    model = network()

    def figures(place):
        keys = {"noise_variance": noise, "forward": lambda m, x: 2 * m(x.to(place))}
        laplace = LastLayerLaplace(model, model[2], **keys).fit(X)
        reading = Monitor(model, seen=X, held_out=X, **keys).observe(0)
        return laplace.predict(X).epistemic.cpu(), reading.epistemic

    with NoFloat64():
        there = figures(torch.device("mps"))
    assert_close(there, figures(torch.device("cpu")))
