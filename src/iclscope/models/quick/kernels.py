"""Our C kernels for small transformers on a CPU: attention with narrow heads, and a whole block.

They are built for one shape, in a second or two, and are not kept on disk, where they could meet
another CPU. They trust the shapes that they are given, so all checking is here.
"""

import ctypes
import os
import shlex
import subprocess
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from iclscope.hardware import threaded
from iclscope.models.config import ModelConfig
from iclscope.models.embedding import Stream
from iclscope.models.quick.attention import Keys, Queries, attend
from iclscope.threads import threads_with_a_core

NORM_EPS = 1e-5  # As in block.c.

_LONGEST = 2048  # The attention keeps 128 bytes a key on the stack.
_WIDEST = 128  # A wider block's weights outgrow a core's cache.
_TOKENS = 128  # As in block.c.
_QUOTED = 600  # Characters of a compiler's error.
_FLAGS = (
    *("-O3", "-march=native", "-shared", "-fPIC", "-fno-semantic-interposition"),
    *("-fno-tree-vectorize", "-fno-math-errno", "--param=avoid-fma-max-bits=0"),
)

_own_threads: ContextVar[int | None] = ContextVar("own_threads", default=None)


@contextmanager
def threads_for_kernels_alone() -> Iterator[None]:
    """Inside, the kernels keep PyTorch's threads, and PyTorch's own operations run on one.

    The kernels give the same bits on any number of threads, and PyTorch's operations do not. So on
    a busy machine the kernels also leave out the threads that would wait for a core.
    """
    token = _own_threads.set(threads_with_a_core(_threads()))
    try:
        with threaded(1):
            yield
    finally:
        _own_threads.reset(token)


def _threads() -> int:
    return _own_threads.get() or torch.get_num_threads()


def is_narrow(head_width: int, length: int) -> bool:
    """Whether heads are so small that our attention is quicker than PyTorch's."""
    return length <= _LONGEST and (head_width <= 8 or (head_width <= 32 and length <= 64))


def kernels_for(config: ModelConfig) -> "Kernels | None":
    """None if nothing compiles."""
    whole = config.width % 16 == 0 and config.width <= _WIDEST and config.positions != "rotary"
    block = config.width, config.mlp_ratio * config.width, config.mlp == "gated"
    return build(config.head_width, block if whole else None)


@cache
def build(head_width: int, block: tuple[int, int, bool] | None = None) -> "Kernels | None":
    """`block` is its width, its MLP's width, and whether that is gated."""
    sizes = zip(("D", "WIDTH", "HIDDEN", "GATED"), (head_width, *(block or ())), strict=False)
    options = [f"-D{name}={size:d}" for name, size in sizes]
    source = Path(__file__).with_name("block.c" if block else "attention.c")
    for threading in (["-fopenmp"], []):
        try:
            return Kernels(_compiled(source, [*options, *threading]), head_width, block)
        except subprocess.CalledProcessError as error:
            said = error.stderr.decode(errors="replace").strip()[:_QUOTED]
            reason = said or f"it exited with {error.returncode}"
        except (OSError, ValueError, subprocess.TimeoutExpired) as error:
            reason = str(error)
    warnings.warn(
        "The C compiler did not build the quicker kernels, so PyTorch's are used. Install a "
        f"compiler or name it in CC, or set train.compile=none. The error was: {reason}",
        stacklevel=2,
    )
    return None


def _compiled(source: Path, options: list[str]) -> ctypes.CDLL:
    compiler = shlex.split(os.environ.get("CC") or "cc")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        built = str(Path(folder, "narrow.so"))
        command = [*compiler, *_FLAGS, *options, str(source), "-o", built, "-lm"]
        subprocess.run(command, check=True, capture_output=True, timeout=60)
        return ctypes.CDLL(built)


class Kernels:
    def __init__(
        self, library: ctypes.CDLL, head_width: int, block: tuple[int, int, bool] | None
    ) -> None:
        self.library, self._head_width, self._shapes = library, head_width, []
        if block:
            width, hidden, gated = block
            mlp = [(width,), ((1 + gated) * hidden, width), (width, hidden)]
            self._shapes = [(width,), *[(width, width)] * 4, *mlp]
            self.kept_per_token = ctypes.c_int64.in_dll(library, "kept_per_token").value
            library.chunks.restype = library.terms_a_chunk.restype = ctypes.c_int64

    @property
    def has_block(self) -> bool:
        """Whether a whole block was built, and not its attention alone."""
        return bool(self._shapes)

    def attend(self, q: Queries, k: Keys, v: Keys, keep: slice) -> Queries:
        """As `attention.attend`, which gets whatever this was not built for."""
        (batch, length, heads, _), places = k.shape, range(k.shape[1])[keep]
        if (
            q.shape != (batch, len(places), heads, self._head_width)
            or not k.shape == v.shape == (batch, length, heads, self._head_width)
            or not all(t.is_cpu and t.dtype != torch.float64 for t in (q, k, v))
            or length > _LONGEST
            or places.step < 0
        ):
            return attend(q, k, v, keep)
        shape = self._shape(batch, places, length, heads)
        return _Attention.apply(self, shape, *(t.float().contiguous() for t in (q, k, v))).to(
            q.dtype
        )

    def block(self, x: Stream, weights: Sequence[Tensor]) -> Stream | None:
        """A block's output at every position, or None if this was not built for it."""
        if (
            [weight.shape for weight in weights] != self._shapes
            or x.shape[2:] != self._shapes[0]
            or not 0 < x.shape[1] <= _LONGEST
            or torch.is_autocast_enabled("cpu")
            or not all(t.is_cpu and t.dtype == torch.float32 for t in (x, *weights))
        ):
            return None
        batch, length, width = x.shape
        shape = self._shape(batch, range(length), length, width // self._head_width)
        return _Block.apply(
            self, shape, torch.is_grad_enabled(), *(t.contiguous() for t in (x, *weights))
        )

    def _shape(self, batch: int, places: range, length: int, heads: int) -> "_Shape":
        sizes = batch, len(places), length, heads, places.start, places.step
        return _Shape(*sizes, _threads(), self._head_width**-0.5)


class _Shape(ctypes.Structure):
    _WHOLE = ("batch", "queries", "keys", "heads", "first", "stride", "threads")
    _fields_ = (*((name, ctypes.c_int64) for name in _WHOLE), ("scale", ctypes.c_double))


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernels: Kernels, shape: _Shape, q: Queries, k: Keys, v: Keys) -> Queries:
        out, log_sums = torch.empty_like(q), q.new_empty(q.shape[:-1])
        kernels.library.forward(ctypes.byref(shape), *_addresses(q, k, v, out, log_sums))
        ctx.kernels, ctx.shape = kernels, shape
        ctx.save_for_backward(q, k, v, out, log_sums)
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, out_grad: Queries) -> tuple[Tensor | None, ...]:
        q, k, v, *_ = saved = (*ctx.saved_tensors, out_grad.contiguous())
        grads = torch.empty_like(q), torch.zeros_like(k), torch.zeros_like(v)
        ctx.kernels.library.backward(ctypes.byref(ctx.shape), *_addresses(*saved, *grads))
        return None, None, *grads


class _Block(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, kernels: Kernels, shape: _Shape, keeps: bool, x: Stream, *weights: Tensor
    ) -> Stream:
        ctx.kernels, ctx.shape, ctx.sizes = kernels, shape, [weight.numel() for weight in weights]
        ctx.spare = shape.threads * (_TOKENS + shape.keys) * kernels.kept_per_token
        kept = x.new_empty(
            shape.batch * shape.keys * kernels.kept_per_token if keeps else ctx.spare
        )
        out, turned = torch.empty_like(x), x.new_empty(sum(ctx.sizes))
        arrays = _table(weights), *_addresses(turned, x, out, kept)
        kernels.library.block_forward(ctypes.byref(shape), *arrays, ctypes.c_int64(keeps))
        ctx.save_for_backward(x, kept, *weights)
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, out_grad: Stream) -> tuple[Tensor | None, ...]:
        (x, kept, *weights), out_grad = ctx.saved_tensors, out_grad.contiguous()
        x_grad, spare = torch.empty_like(x), x.new_empty(ctx.spare)
        library, shape = ctx.kernels.library, ctypes.byref(ctx.shape)
        late_chunks = library.chunks(shape) if ctx.shape.threads > 1 else 0
        sums, late = (
            x.new_zeros(sum(ctx.sizes)),
            x.new_empty(late_chunks, library.terms_a_chunk(shape)),
        )
        arrays = _table(weights), *_addresses(x, kept, out_grad, x_grad, sums, spare, late)
        library.block_backward(shape, *arrays)
        grads = zip(sums.split_with_sizes(ctx.sizes), weights, strict=True)
        return None, None, None, x_grad, *(grad.view_as(weight) for grad, weight in grads)


def _addresses(*tensors: Tensor) -> list[ctypes.c_void_p]:
    return [ctypes.c_void_p(tensor.data_ptr()) for tensor in tensors]


def _table(tensors: Sequence[Tensor]) -> Any:
    return (ctypes.c_void_p * len(tensors))(*(tensor.data_ptr() for tensor in tensors))
