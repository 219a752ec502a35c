"""Causal attention in PyTorch."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

Queries = Float[Tensor, "batch kept heads d"]
Keys = Float[Tensor, "batch length heads d"]
Attend = Callable[[Queries, Keys, Keys, slice], Queries]

_SHORT = 256  # Up to this many keys, it pays to hold every score at once.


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
