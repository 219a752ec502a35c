import copy
import shutil

import pytest
import torch
from torch.testing import assert_close

from iclscope.hardware import threaded
from iclscope.models.config import ModelConfig
from iclscope.models.quick import kernels as narrow
from iclscope.models.transformer import Block

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="No C compiler.")
ALL = slice(0, None, 1)


def blocks(kernels=None, **settings):
    """One with our kernels, and its twin in float64."""
    config = ModelConfig(**settings)
    ours = Block(config, attends=True)
    for weight in ours.parameters():
        weight.data.normal_(std=1 if weight.ndim == 1 else 0.2)
    exact = copy.deepcopy(ours).double()
    ours.kernels = kernels or narrow.kernels_for(config)
    return ours, exact


def with_gradients(block, x, pull):
    x = x.to(block.up.weight).requires_grad_()
    out = block(x, None, ALL)
    return out, torch.autograd.grad(out, [x, *block.parameters()], pull.to(out))


@pytest.mark.parametrize(
    ("width", "heads", "mlp", "ratio", "flags"),
    [
        (16, 2, "relu", 1, ()),
        (48, 2, "gated", 2, ()),
        (64, 8, "relu", 4, ()),
        (32, 4, "gated", 3, ("-U__AVX512F__",)),  # Vectors of eight, as on an older CPU.
    ],
)
def test_a_block_agrees_with_float64_and_is_the_same_on_any_threads(
    width, heads, mlp, ratio, flags, monkeypatch
):
    monkeypatch.setattr(narrow, "_FLAGS", (*narrow._FLAGS, *flags))
    kernels = narrow.build.__wrapped__(width // heads, (width, ratio * width, mlp == "gated"))
    ours, exact = blocks(kernels, width=width, heads=heads, mlp=mlp, mlp_ratio=ratio)
    for batch, length, threads in [(1, 1, 1), (2, 7, 3), (41, 5, 1), (9, 35, 2), (3, 150, 2)]:
        x, pull = torch.randn(2, batch, length, width)
        with threaded(threads):
            out, found = with_gradients(ours, x, pull)
            with torch.no_grad():
                assert torch.equal(ours(x, None, ALL), out)
        assert "Block" in out.grad_fn.name()
        expected, wanted = with_gradients(exact, x, pull)
        for a, b in zip((out, *found), (expected, *wanted), strict=True):
            assert (a - b).norm() <= 1e-5 * (10 + b.norm())
    x, pull = torch.randn(2, 200, 20, width)
    results = []
    for threads in (1, 2, 5):
        with threaded(threads):
            out, found = with_gradients(ours, x, pull)
        results.append(torch.cat([part.flatten() for part in (out, *found)]))
    assert all(torch.equal(result, results[0]) for result in results[1:])


@pytest.mark.parametrize("mlp", ["relu", "gated"])
def test_divergence_is_not_hidden(mlp):
    ours, _ = blocks(width=16, heads=2, mlp=mlp, mlp_ratio=1)
    ours.up.weight.data[3, 3] = torch.nan
    assert ours(torch.randn(2, 4, 16), None, ALL).isnan().all()


def test_what_it_was_not_built_for_goes_to_pytorch():
    small = narrow.kernels_for(ModelConfig(width=16, heads=2, mlp_ratio=1))
    ours, exact = blocks(small, width=32, heads=4)
    x = torch.randn(2, 4, 32)
    out = ours(x, None, ALL)
    assert "Block" not in out.grad_fn.name()
    assert_close(out.double(), exact(x.double(), None, ALL), atol=1e-4, rtol=0)
