"""Our C kernels for small transformers on a CPU: attention, a whole model, and Muon's step.

They trust the arrays that they are given, so all checking is here.
"""

import ctypes
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from iclscope.hardware import threaded
from iclscope.models.config import ModelConfig
from iclscope.models.quick.attention import Keys, Queries, attend
from iclscope.models.quick.compiler import compiled
from iclscope.prompts import Layout, Tokens
from iclscope.threads import threads_with_a_core

NORM_EPS = 1e-5  # As in layers.c.

_LONGEST = 2048  # The attention keeps 128 bytes a key on the stack.
_WIDEST = 128  # A wider block's weights outgrow a core's cache.
_ALIGNMENT = 16  # A weight's gradient starts at a multiple of so many floats.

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


class BlockSize(NamedTuple):
    width: int
    hidden: int
    gated: bool

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        """The shapes of a block's weights, in their order."""
        width, hidden, gated = self
        attention = [(width,), *[(width, width)] * 4]
        return [*attention, (width,), (2 * hidden if gated else hidden, width), (width, hidden)]


class Weights(NamedTuple):
    """A model's weights as model.c takes them. One that the model lacks is None."""

    table: Float[Tensor, "rows width"]
    positions: Float[Tensor, "length width"] | None
    head: Float[Tensor, "outputs width"]
    bias: Float[Tensor, "1"] | None
    norm: Float[Tensor, " width"]
    blocks: Sequence[Tensor | None]

    def in_order(self) -> list[Tensor | None]:
        return [self.table, self.positions, self.head, self.bias, self.norm, *self.blocks]


class Gradient(NamedTuple):
    """A loss and its gradient. `by_weight` are views of `flat`, which is otherwise zero."""

    loss: float
    flat: Float[Tensor, " weights"]
    by_weight: Weights


class MuonUpdate(NamedTuple):
    """A matrix, its gradient, the running mean of that, and the rate of its step."""

    weight: Tensor
    grad: Tensor
    mean: Tensor
    rate: float


def kernels_for(config: ModelConfig) -> "Kernels | None":
    """The kernels that suit a model, or None if nothing compiles."""
    if config.width % 16 or config.width > _WIDEST or config.positions == "rotary":
        return build(config.head_width)
    block = BlockSize(config.width, config.mlp_ratio * config.width, config.mlp == "gated")
    return build(config.head_width, block)


@cache
def build(head_width: int, block: BlockSize | None = None) -> "Kernels | None":
    """Without `block`, only the attention is built."""
    sizes = {"D": head_width}
    if block:
        sizes |= {"WIDTH": block.width, "HIDDEN": block.hidden, "GATED": block.gated}
    library = compiled("model.c" if block else "attention.c", sizes)
    return Kernels(library, head_width, block) if library else None


class Kernels:
    """A built library. Each method declines whatever the library was not built for."""

    def __init__(self, library: ctypes.CDLL, head_width: int, block: BlockSize | None) -> None:
        self.library = library
        self.block = block
        self._head_width = head_width
        library.softmax_size.restype = ctypes.c_int64
        if block:
            library.memory_size.restype = ctypes.c_int64
            library.gradient.restype = ctypes.c_double

    def attend(self, q: Queries, k: Keys, v: Keys, keep: slice) -> Queries:
        """As `attention.attend`, which gets what this declines."""
        batch, length, heads, _ = k.shape
        places = range(length)[keep]
        if (
            q.shape != (batch, len(places), heads, self._head_width)
            or not k.shape == v.shape == (batch, length, heads, self._head_width)
            or not all(t.is_cpu and t.dtype != torch.float64 for t in (q, k, v))
            or length > _LONGEST
            or places.step < 0
        ):
            return attend(q, k, v, keep)
        shape = self._shape(batch, places, length, heads)
        out = _Attention.apply(self.library, shape, *(t.float().contiguous() for t in (q, k, v)))
        return out.to(q.dtype)

    def stream(
        self, weights: Weights, layout: Layout, tokens: Tokens, keep: slice
    ) -> Float[Tensor, "batch kept width"] | None:
        """The last block's output at the positions `keep`, with no gradient."""
        if not self._suits(weights, layout, tokens, keep):
            return None
        tokens = tokens.contiguous()
        model, shape, memory = self._prepare(weights, layout, tokens, keep)
        out = weights.norm.new_empty(shape.batch, shape.queries, len(weights.norm))
        self.library.stream(*map(ctypes.byref, (model, shape)), *_addresses(tokens, out, memory))
        return out

    def gradient(
        self,
        weights: Weights,
        layout: Layout,
        batch: tuple[Tokens, Tensor],
        share: float,
        variance_share: float,
    ) -> Gradient | None:
        """The mean loss on a batch's tokens and targets, times `share`, with its gradient."""
        tokens, targets = (part.contiguous() for part in batch)
        if not self._suits(weights, layout, tokens, layout.answers):
            return None
        model, shape, memory = self._prepare(weights, layout, tokens, layout.answers)
        if targets.shape != (shape.batch, shape.queries) or not _are_valid(targets, layout.classes):
            return None
        model.variance_share = variance_share
        in_order = weights.in_order()
        flat = memory.new_empty(model.offsets[len(in_order)])
        loss = self.library.gradient(
            *map(ctypes.byref, (model, shape)),
            *_addresses(tokens, targets),
            ctypes.c_double(share / targets.numel()),
            *_addresses(flat, memory),
        )
        grads: list[Any] = [
            None if weight is None else flat.as_strided(weight.shape, weight.stride(), offset)
            for weight, offset in zip(in_order, model.offsets[: len(in_order)], strict=True)
        ]
        table, positions, head, bias, norm, *blocks = grads
        return Gradient(loss, flat, Weights(table, positions, head, bias, norm, blocks))

    def takes_muon_step(self, weight: Tensor) -> bool:
        """Whether `muon` can update this matrix."""
        return bool(self.block and min(weight.shape) == self.block.width and _is_array(weight))

    def muon(
        self,
        updates: Sequence[MuonUpdate],
        iteration: tuple[int, float, float, float],
        keep: float,
        momentum: float,
    ) -> None:
        """Take Muon's step in place. `iteration` is its count and its three coefficients, and
        `keep` is the share of each weight that its decay leaves."""
        assert self.block
        for update in updates:
            assert self.takes_muon_step(update.weight)
            assert all(_is_array(t) and t.shape == update.weight.shape for t in update[1:3])
        sizes = [2 * update.weight.numel() + 4 * self.block.width**2 for update in updates]
        memory = torch.empty(sum(sizes), dtype=torch.float32, device="cpu")
        starts = accumulate(sizes, lambda at, size: at + 4 * size, initial=memory.data_ptr())
        table = (_Update * len(updates))()
        for i, ((weight, grad, mean, rate), start) in enumerate(zip(updates, starts, strict=False)):
            arrays = (weight.data_ptr(), mean.data_ptr(), grad.data_ptr(), start)
            table[i] = _Update(*arrays, *weight.shape, rate)
        settings = ctypes.byref(_Muon(*iteration, keep, momentum))
        self.library.muon(settings, table, *map(ctypes.c_int64, (len(updates), _threads())))
        torch.autograd.graph.increment_version([update.weight for update in updates])

    def _suits(self, weights: Weights, layout: Layout, tokens: Tokens, keep: slice) -> bool:
        """Whether model.c was built for these weights, and these tokens are theirs."""
        if not self.block or torch.is_autocast_enabled("cpu") or tokens.ndim != 3:
            return False
        batch, length, fields = tokens.shape
        places = range(length)[keep]
        if not (batch and places and places.step > 0 and fields == layout.fields):
            return False
        longest = _LONGEST if weights.positions is None else min(_LONGEST, layout.length)
        if length > longest or not _are_valid(tokens, 0 if layout.real else layout.vocabulary):
            return False
        found = [None if w is None else _is_array(w) and w.shape for w in weights.in_order()]
        lacks = (weights.positions is None, weights.blocks[0] is None)
        return found == _shapes(self.block, layout, len(weights.blocks), *lacks)

    def _prepare(
        self, weights: Weights, layout: Layout, tokens: Tokens, keep: slice
    ) -> "tuple[_Model, _Shape, Tensor]":
        """What both of model.c's calls take: the model, the batch's shape, and memory."""
        in_order = weights.in_order()
        sizes = [0 if w is None else -(-w.numel() // _ALIGNMENT) * _ALIGNMENT for w in in_order]
        addresses = [None if weight is None else weight.data_ptr() for weight in in_order]
        model = _Model(
            len(weights.blocks) // _BLOCK_LAYERS,
            layout.fields,
            0 if layout.real else layout.vocabulary,
            len(weights.head),
            (ctypes.c_void_p * len(in_order))(*addresses),
            (ctypes.c_int64 * (len(in_order) + 1))(0, *accumulate(sizes)),
        )
        batch, length, _ = tokens.shape
        heads = len(weights.norm) // self._head_width
        shape = self._shape(batch, range(length)[keep], length, heads)
        size = self.library.memory_size(ctypes.byref(model), ctypes.byref(shape))
        return model, shape, weights.norm.new_empty(size)

    def _shape(self, batch: int, places: range, length: int, heads: int) -> "_Shape":
        sizes = (batch, len(places), length, heads, places.start, places.step)
        return _Shape(*sizes, _threads(), self._head_width**-0.5)


_BLOCK_LAYERS, _ATTENTION_LAYERS = 8, 5


@cache
def _shapes(
    block: BlockSize, layout: Layout, layers: int, lacks_positions: bool, lacks_attention: bool
) -> list[tuple[int, ...] | None]:
    """The shapes of `Weights.in_order`. Only the first of several blocks may lack attention."""
    width = block.width
    blocks: list[tuple[int, ...] | None] = [*block.shapes] * (layers // _BLOCK_LAYERS)
    if lacks_attention and layers > _BLOCK_LAYERS:
        blocks[:_ATTENTION_LAYERS] = [None] * _ATTENTION_LAYERS
    return [
        (layout.fields if layout.real else layout.fields * layout.vocabulary, width),
        None if lacks_positions else (layout.length, width),
        (2 if layout.real else layout.classes, width),
        (1,) if layout.real else None,
        (width,),
        *blocks,
    ]


def _is_array(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.dtype == torch.float32 and tensor.is_contiguous()


def _are_valid(values: Tensor, count: int) -> bool:
    """Whether `values` are indices below `count`, or with a count of 0, float32 numbers."""
    if not values.is_cpu or values.dtype != (torch.int64 if count else torch.float32):
        return False
    if not count:
        return True
    indices = values.numpy()
    return bool(indices.min() >= 0 and indices.max() < count)


def _addresses(*tensors: Tensor) -> list[ctypes.c_void_p]:
    return [ctypes.c_void_p(tensor.data_ptr()) for tensor in tensors]


def _fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class _Shape(ctypes.Structure):
    _fields_ = (
        *_fields(ctypes.c_int64, "batch queries keys heads first stride threads"),
        ("scale", ctypes.c_double),
    )


class _Model(ctypes.Structure):
    _fields_ = (
        *_fields(ctypes.c_int64, "blocks fields vocabulary outputs"),
        ("weights", ctypes.POINTER(ctypes.c_void_p)),
        ("offsets", ctypes.POINTER(ctypes.c_int64)),
        ("variance_share", ctypes.c_double),
    )


class _Muon(ctypes.Structure):
    _fields_ = (("steps", ctypes.c_int64), *_fields(ctypes.c_double, "a b c keep momentum"))


class _Update(ctypes.Structure):
    _fields_ = (
        *_fields(ctypes.c_void_p, "weight mean grad memory"),
        *_fields(ctypes.c_int64, "rows columns"),
        ("rate", ctypes.c_double),
    )


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, library: ctypes.CDLL, shape: _Shape, q: Queries, k: Keys, v: Keys
    ) -> Queries:
        out = torch.empty_like(q)
        size_a_head = library.softmax_size(ctypes.c_int64(shape.queries))
        softmax = q.new_empty(shape.batch * shape.heads * size_a_head)
        library.attend(ctypes.byref(shape), *_addresses(q, k, v, out, softmax))
        ctx.library = library
        ctx.shape = shape
        ctx.save_for_backward(q, k, v, softmax)
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, out_grad: Queries) -> tuple[Tensor | None, ...]:
        q, k, v, softmax = ctx.saved_tensors
        out_grad = out_grad.contiguous()
        grads = torch.empty_like(q), torch.zeros_like(k), torch.zeros_like(v)
        arrays = _addresses(q, k, v, softmax, out_grad, *grads)
        ctx.library.attend_back(ctypes.byref(ctx.shape), *arrays)
        return None, None, *grads
