import shutil

import pytest
import torch
from torch.testing import assert_close

from iclscope.hardware import threaded
from iclscope.models.quick import attention, kernels

needs_compiler = pytest.mark.skipif(not shutil.which("cc"), reason="No C compiler.")
ALL = slice(0, None, 1)


def dense(q, k, v, keep):
    place = torch.arange(k.shape[1])
    scores = torch.einsum("bihd,bjhd->bhij", q, k) / q.shape[-1] ** 0.5
    weights = scores.masked_fill(place[keep, None] < place, -torch.inf).softmax(-1)
    return torch.einsum("bhij,bjhd->bihd", weights, v)


def inputs(length, width, keep=ALL, scale=1.0):
    generator = torch.Generator().manual_seed(length)
    q, k, v, pull = torch.randn(4, 3, length, 2, width, generator=generator)
    return scale * q[:, keep], k, v, pull[:, keep]


def with_gradients(kernel, tensors, keep=ALL, dtype=torch.float32):
    *leaves, pull = (t.to(dtype).detach().requires_grad_() for t in tensors)
    out = kernel(*leaves, keep)
    return [t.double() for t in (out, *torch.autograd.grad(out, leaves, pull))]


@pytest.mark.slow
@needs_compiler
@pytest.mark.parametrize("width", [1, 6, 8, 16, 24])
@pytest.mark.parametrize("keep", [ALL, slice(1, None, 3), slice(-1, None, 1)], ids=str)
def test_both_kernels_and_their_gradients_agree_with_dense_float64(width, keep):
    for length, scale in [(2, 1), (8, 1), (9, 1), (35, 1), (35, 30), (200, 3)]:
        tensors = inputs(length, width, keep, scale)
        expected = with_gradients(dense, tensors, keep, torch.float64)
        for kernel in (attention.attend, kernels.build(width).attend):
            found = with_gradients(kernel, tensors, keep)
            assert_close(found, expected, atol=1e-5 * scale**2, rtol=1e-5)


@pytest.mark.parametrize("length", [2, 35, 256, 257])
@pytest.mark.parametrize("keep", [ALL, slice(1, None, 3), slice(-1, None, 1)], ids=str)
def test_bfloat16_agrees_with_dense_float64_to_its_own_rounding(length, keep):
    tensors = [t.bfloat16() for t in inputs(length, 16, keep)]
    found = with_gradients(attention.attend, tensors, keep, torch.bfloat16)
    for ours, exact in zip(found, with_gradients(dense, tensors, keep, torch.float64), strict=True):
        assert (ours - exact).norm() < 0.02 * exact.norm()


@needs_compiler
def test_the_result_is_the_same_on_any_number_of_threads():
    results = []
    for count in (1, 3):
        with threaded(count):
            results.append(with_gradients(kernels.build(8).attend, inputs(35, 8)))
    assert all(map(torch.equal, *results))


@needs_compiler
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_divergence_is_not_hidden_and_never_reaches_earlier_positions(bad):
    q, k, v, _ = inputs(12, 8)
    k[:, 5] = bad
    out = kernels.build(8).attend(q, k, v, ALL)
    assert out[:, :5].isfinite().all()
    assert out[:, 5:].isnan().all()


@needs_compiler
@pytest.mark.parametrize(("width", "dtype"), [(4, torch.float32), (8, torch.float64)])
def test_what_the_kernel_was_not_built_for_goes_to_pytorch(width, dtype):
    q, k, v, _ = (t.to(dtype) for t in inputs(12, width))
    assert torch.equal(kernels.build(8).attend(q, k, v, ALL), attention.attend(q, k, v, ALL))


@pytest.mark.parametrize("compiler", ["no-such-compiler", "false", "true", "'unclosed"])
def test_there_is_no_kernel_without_a_working_compiler(monkeypatch, compiler):
    monkeypatch.setenv("CC", compiler)
    with pytest.warns(UserWarning, match="did not build"):
        assert kernels.build.__wrapped__(8) is None


@needs_compiler
def test_the_compilers_own_error_is_shown(monkeypatch):
    monkeypatch.setenv("CC", "cc -include no-such-header.h")
    with pytest.warns(UserWarning, match="no-such-header.h"):
        assert kernels.build.__wrapped__(8) is None
