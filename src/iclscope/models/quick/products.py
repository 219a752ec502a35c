"""The products of a block's linear layers, as training and readings make them.

On AMD's CPUs, the library behind `torch.mm` leaves AVX-512 unused. oneDNN, which PyTorch also
carries, uses it and is about twice as quick in float32.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from iclscope.hardware import cpu_features

Rows = Float[Tensor, "*rows inputs"]
Weight = Float[Tensor, "outputs inputs"]
Multiply = Callable[[Rows, Weight], Float[Tensor, "*rows outputs"]]

_WORTHWHILE = 2**22  # Multiplications in a product. Below it, oneDNN's set-up eats the gain.


def multiply(x: Rows, weight: Weight) -> Float[Tensor, "*rows outputs"]:
    """`F.linear`, by the quicker library. It can be differentiated once."""
    plain = not (x.is_cpu and x.dtype == torch.float32) or torch.is_autocast_enabled("cpu")
    if plain or x.numel() * len(weight) < _WORTHWHILE or not onednn_is_quicker():
        return F.linear(x, weight)
    return _Product.apply(x, weight)


@cache
def onednn_is_quicker() -> bool:
    features = cpu_features()
    suits = features.get("avx512_f") and "AMD" in str(features.get("cpu_name"))
    return bool(suits) and hasattr(torch.ops.mkldnn, "_linear_pointwise")


def onednn(x: Rows, weight: Weight) -> Float[Tensor, "*rows outputs"]:
    """x·weightᵀ. It reads a transposed `weight` in place, and copies a transposed `x`."""
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, None, "none", [], "")


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Rows, weight: Weight) -> Tensor:
        ctx.save_for_backward(x, weight)
        return onednn(x, weight)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        x, weight = ctx.saved_tensors
        grad = grad.contiguous()
        ins, outs = x.reshape(-1, x.shape[-1]).T, grad.view(-1, len(weight)).T
        # The narrower of the two is the one to copy.
        by_weight = onednn(ins, outs).T if len(ins) < len(outs) else onednn(outs, ins)
        return onednn(grad, weight.T), by_weight
