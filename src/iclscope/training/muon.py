"""Muon (Jordan et al. 2024): momentum whose singular values are all pushed toward one.

It takes the same steps as `torch.optim.Muon`. That one always iterates in bfloat16, one matrix at
a time, which on a CPU without bfloat16 units costs more than the rest of a training step. Here the
type follows the run's precision, and matrices of one shape are iterated together.
"""

from collections import defaultdict
from collections.abc import Iterable

import torch
from jaxtyping import Float
from torch import Tensor

Square = Float[Tensor, "n rows rows"]

_STEPS = 5
_A, _B, _C = 3.4445, -4.7750, 2.0315  # A step takes x to Px, with P = A + B·xxᵀ + C·(xxᵀ)².


class Muon(torch.optim.Optimizer):
    def __init__(
        self,
        params: Iterable[Tensor],
        lr: float,
        weight_decay: float,
        momentum: float = 0.95,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay, "momentum": momentum})
        self.dtype = dtype

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            lr, momentum = group["lr"], group["momentum"]
            weights = [weight for weight in group["params"] if weight.grad is not None]
            if not weights:
                continue
            for weight in (weight for weight in weights if not self.state[weight]):
                self.state[weight]["momentum"] = torch.zeros_like(weight)
            grads, means = [w.grad for w in weights], [self.state[w]["momentum"] for w in weights]
            torch._foreach_lerp_(means, grads, 1 - momentum)
            if group["weight_decay"]:
                torch._foreach_mul_(weights, 1 - lr * group["weight_decay"])
            alike = defaultdict(list)
            aheads = torch._foreach_lerp(grads, means, momentum)
            for weight, ahead in zip(weights, aheads, strict=True):
                rows, columns = weight.shape
                wide = (weight.T, ahead.T) if rows > columns else (weight, ahead)
                alike[wide[0].shape].append((*wide, max(1, rows / columns) ** 0.5))
            for members in alike.values():
                own, directions, scales = zip(*members, strict=True)
                updates = orthogonalise(torch.stack(directions).to(self.dtype)).to(own[0].dtype)
                for weight, update, scale in zip(own, updates.unbind(), scales, strict=True):
                    weight.add_(update, alpha=-lr * scale)


def orthogonalise(x: Float[Tensor, "n rows columns"]) -> Float[Tensor, "n rows columns"]:
    """Five quintic Newton-Schulz steps toward UVᵀ, for x = USVᵀ with rows ≤ columns."""
    x = x / torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True).clamp_(min=1e-7)
    if x.shape[2] > 2 * x.shape[1] and x.dtype != torch.bfloat16:
        return torch.bmm(_factor_from(torch.bmm(x, x.mT)), x)
    for _ in range(_STEPS):
        gram = torch.bmm(x, x.mT)
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=_B, alpha=_C), x, beta=_A)
    return x


def _quintic(gram: Square) -> Square:
    factor = torch.baddbmm(gram, gram, gram, beta=_B, alpha=_C)
    factor.diagonal(0, 1, 2).add_(_A)
    return factor


def _factor_from(gram: Square) -> Square:
    """The product of every step's P. A step takes xxᵀ to P·xxᵀ·P, so a wide x need not be formed.
    This squares the condition number, which bfloat16 cannot bear."""
    total = factor = _quintic(gram)
    for _ in range(_STEPS - 1):
        factor = _quintic(gram := torch.bmm(torch.bmm(factor, gram), factor))
        total = torch.bmm(factor, total)
    return total
