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
            alike = defaultdict(list)
            for weight in (w for w in group["params"] if w.grad is not None):
                state = self.state[weight]
                if not state:
                    state["momentum"] = torch.zeros_like(weight)
                state["momentum"].lerp_(weight.grad, 1 - momentum)
                nesterov = weight.grad.lerp(state["momentum"], momentum)
                rows, columns = weight.shape
                weight.mul_(1 - lr * group["weight_decay"])
                wide = (weight.T, nesterov.T) if rows > columns else (weight, nesterov)
                alike[wide[0].shape].append((*wide, max(1, rows / columns) ** 0.5))
            for members in alike.values():
                weights, directions, scales = zip(*members, strict=True)
                updates = orthogonalise(torch.stack(directions).to(self.dtype))
                for weight, update, scale in zip(weights, updates, scales, strict=True):
                    weight.add_(update, alpha=-lr * scale)


def orthogonalise(x: Float[Tensor, "n rows columns"]) -> Float[Tensor, "n rows columns"]:
    """Five quintic Newton-Schulz steps toward UVᵀ, for x = USVᵀ with rows ≤ columns."""
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    for _ in range(5):
        gram = x @ x.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=-4.7750, alpha=2.0315)
        x = torch.baddbmm(x, polynomial, x, beta=3.4445)
    return x
