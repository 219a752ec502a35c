import copy
import shutil

import pytest
import torch

from iclscope.hardware import threaded
from iclscope.models.config import ModelConfig
from iclscope.models.quick import kernels
from iclscope.models.transformer import Block

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="No C compiler.")


def random_block(**settings):
    block = Block(ModelConfig(**settings), True, torch.default_generator)
    for weight in block.parameters():
        weight.data.normal_(std=1 if weight.ndim == 1 else 0.2)
    return block


def with_gradients(block, x, pull, built=None):
    """In the kernels `built`, or else by the block itself."""
    x, weights = x.to(block.up.weight).requires_grad_(), list(block.parameters())
    out = built.block(x, weights) if built else block(x)
    return out, torch.autograd.grad(out, [x, *weights], pull.to(out))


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
    monkeypatch.setattr(kernels, "_FLAGS", (*kernels._FLAGS, *flags))
    built = kernels.build.__wrapped__(width // heads, (width, ratio * width, mlp == "gated"))
    ours = random_block(width=width, heads=heads, mlp=mlp, mlp_ratio=ratio)
    exact = copy.deepcopy(ours).double()
    for batch, length, threads in [(1, 1, 1), (2, 7, 3), (41, 5, 1), (9, 35, 2), (3, 150, 2)]:
        x, pull = torch.randn(2, batch, length, width)
        with threaded(threads):
            out, found = with_gradients(ours, x, pull, built)
            with torch.no_grad():
                assert torch.equal(built.block(x, list(ours.parameters())), out)
        expected, wanted = with_gradients(exact, x, pull)
        for a, b in zip((out, *found), (expected, *wanted), strict=True):
            assert (a - b).norm() <= 1e-5 * (10 + b.norm())
    x, pull = torch.randn(2, 200, 20, width)
    results = []
    for threads in (1, 2, 5):
        with threaded(threads):
            out, found = with_gradients(ours, x, pull, built)
        results.append(torch.cat([part.flatten() for part in (out, *found)]))
    assert all(torch.equal(result, results[0]) for result in results[1:])


@pytest.mark.parametrize("mlp", ["relu", "gated"])
def test_divergence_is_not_hidden(mlp):
    block = random_block(width=16, heads=2, mlp=mlp, mlp_ratio=1)
    block.up.weight.data[3, 3] = torch.nan
    out = kernels.kernels_for(block.config).block(torch.randn(2, 4, 16), list(block.parameters()))
    assert out.isnan().all()


def test_what_it_was_not_built_for_is_declined():
    small = kernels.kernels_for(ModelConfig(width=16, heads=2, mlp_ratio=1))
    wider = random_block(width=32, heads=4)
    assert small.block(torch.randn(2, 4, 32), list(wider.parameters())) is None
