"""Causal attention: PyTorch's fused kernel, and two quicker ways for small models on a CPU."""

import ctypes
import os
import shlex
import subprocess
import tempfile
import warnings
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

Queries = Float[Tensor, "batch kept heads d"]
Keys = Float[Tensor, "batch length heads d"]
Attend = Callable[[Queries, Keys, Keys, slice], Queries]

_SHORT = 256  # Up to this many keys, it pays to hold every score at once.
_LONGEST = 2048  # The kernel keeps 128 bytes a key on the stack.
_FLAGS = ("-O3", "-fno-tree-vectorize", "-march=native", "-shared", "-fPIC")
_SOURCE = Path(__file__).with_name("narrow_attention.c")


def attend(q: Queries, k: Keys, v: Keys, keep: slice) -> Queries:
    """The queries stand at the positions `keep`, and see the keys up to their own."""
    if q.is_cpu and q.dtype == torch.bfloat16 and k.shape[1] <= _SHORT:
        return _attend_by_products(q, k, v, keep)
    mask = None
    if q.shape[1] < k.shape[1]:
        place = torch.arange(k.shape[1], device=k.device)
        mask = place[keep, None] >= place
    return F.scaled_dot_product_attention(
        q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), mask, is_causal=mask is None
    ).transpose(1, 2)


def _attend_by_products(q: Queries, k: Keys, v: Keys, keep: slice) -> Queries:
    """On a CPU, the fused kernel's backward pass is slower in bfloat16 than in float32."""
    batch, length, heads, width = k.shape
    mask = q.new_full((length, length), -torch.inf).triu(1)[keep]
    q, k, v = (t.transpose(1, 2).flatten(0, 1) for t in (q, k, v))
    weights = torch.baddbmm(mask, q, k.mT, alpha=width**-0.5).softmax(-1)
    return (weights @ v).unflatten(0, (batch, heads)).transpose(1, 2)


def is_narrow(head_width: int, length: int) -> bool:
    """Whether heads are so small that our kernel is quicker than PyTorch's."""
    return head_width <= 8 or (head_width <= 32 and length <= 64)


@cache
def narrow_attention(head_width: int, lanes: int = 16) -> Attend | None:
    """`attend` for heads of this width on the CPU, or None if nothing compiles. It takes at most
    `lanes` queries at once.

    The build takes under a second. It is not kept on disk, where it could meet another CPU.
    """
    sizes = [f"-DD={head_width}", f"-DMOST={lanes}"]
    for threading in (["-fopenmp"], []):
        try:
            return partial(_attend_narrowly, _build([*sizes, *threading]), head_width)
        except (OSError, ValueError, subprocess.SubprocessError) as error:
            reason = "it failed" if isinstance(error, subprocess.SubprocessError) else error
    warnings.warn(
        f"The C compiler did not build the quicker attention kernel ({reason}), so PyTorch's is "
        "used. Install a compiler or name it in CC, or set train.compile=none.",
        stacklevel=2,
    )
    return None


def _build(options: list[str]) -> ctypes.CDLL:
    compiler = shlex.split(os.environ.get("CC") or "cc")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        built = str(Path(folder, "narrow_attention.so"))
        command = [*compiler, *_FLAGS, *options, str(_SOURCE), "-o", built, "-lm"]
        subprocess.run(command, check=True, capture_output=True, timeout=60)
        return ctypes.CDLL(built)


def _attend_narrowly(
    kernel: ctypes.CDLL, width: int, q: Queries, k: Keys, v: Keys, keep: slice
) -> Queries:
    (batch, length, heads, _), places = k.shape, range(k.shape[1])[keep]
    # The kernel trusts its shapes, so anything that it was not built for goes to PyTorch.
    if (
        q.shape != (batch, len(places), heads, width)
        or not k.shape == v.shape == (batch, length, heads, width)
        or not all(t.is_cpu and t.dtype != torch.float64 for t in (q, k, v))
        or length > _LONGEST
        or places.step < 0
    ):
        return attend(q, k, v, keep)
    dtype, (q, k, v) = q.dtype, (_in_rows(t.float()) for t in (q, k, v))
    if k.stride(1) != v.stride(1):
        k, v = (t.clone(memory_format=torch.contiguous_format) for t in (k, v))
    sizes = batch, len(places), length, heads, places.start, places.step
    shape = _Shape(*sizes, q.stride(1), k.stride(1), torch.get_num_threads(), width**-0.5)
    return _Narrow.apply(kernel, shape, q, k, v).to(dtype)


def _in_rows(x: Keys) -> Keys:
    """Contiguous but for an even gap between positions, as a part of a wider product is."""
    (_, length, _, width), (prompt, row, head, feature) = x.shape, x.stride()
    even = length > 1 and (prompt, head, feature) == (length * row, width, 1)
    return x if even else x.clone(memory_format=torch.contiguous_format)


class _Shape(ctypes.Structure):
    _WHOLE = ("batch", "queries", "keys", "heads", "first", "stride", "q_row", "k_row", "threads")
    _fields_ = (*((name, ctypes.c_int64) for name in _WHOLE), ("scale", ctypes.c_double))


class _Narrow(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, kernel: ctypes.CDLL, shape: _Shape, q: Queries, k: Keys, v: Keys
    ) -> Queries:
        out, log_sums = q.new_empty(q.shape), q.new_empty(q.shape[:-1])
        kernel.forward(ctypes.byref(shape), *_addresses(q, k, v, out, log_sums))
        ctx.kernel, ctx.shape = kernel, shape
        ctx.save_for_backward(q, k, v, out, log_sums)
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, out_grad: Queries) -> tuple[Tensor | None, ...]:
        q, k, v, *_ = saved = (*ctx.saved_tensors, out_grad.contiguous())
        grads = q.new_empty(q.shape), k.new_zeros(k.shape), v.new_zeros(v.shape)
        ctx.kernel.backward(ctypes.byref(ctx.shape), *_addresses(*saved, *grads))
        return None, None, *grads


def _addresses(*tensors: Tensor) -> list[ctypes.c_void_p]:
    return [ctypes.c_void_p(tensor.data_ptr()) for tensor in tensors]
