"""Muon (Jordan et al. 2024): momentum whose singular values are all pushed toward one.

It takes the same steps as `torch.optim.Muon`. That one always iterates in bfloat16, one matrix at
a time, which on a CPU without bfloat16 units costs more than the rest of a training step. Here the
type follows the run's precision, and matrices of one shape are iterated together.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from iclscope.models.quick.kernels import Kernels, MuonUpdate
from iclscope.seeds import stream

Square = Float[Tensor, "n rows rows"]

_STEPS = 5
_A, _B, _C = 3.4445, -4.7750, 2.0315  # A step takes x to Px, with P = A + B·xxᵀ + C·(xxᵀ)².
_AGREEMENT = 1e-3  # Rounding alone gives under a tenth of this.


class Muon:
    """`state` has each matrix's `momentum`. The C `kernels` take the matrices that they can."""

    def __init__(
        self,
        weights: Iterable[Tensor],
        lr: float,
        weight_decay: float,
        momentum: float = 0.95,
        dtype: torch.dtype = torch.float32,
        kernels: Kernels | None = None,
    ) -> None:
        self.weights = list(weights)
        self.lr = lr
        self.weight_decay = weight_decay
        self.momentum = momentum
        self.dtype = dtype
        self.kernels = kernels
        self.state: dict[Tensor, dict[str, Tensor]] = {}

    @torch.no_grad()
    def step(self, rate_factor: float = 1.0, decay_factor: float = 1.0) -> None:
        """Update the matrices that have a gradient, at these shares of the rate and the decay."""
        lr = rate_factor * self.lr
        keep = 1 - lr * (decay_factor * self.weight_decay)
        in_c: list[MuonUpdate] = []
        in_torch: list[MuonUpdate] = []
        for weight in self.weights:
            if weight.grad is None:
                continue
            if weight not in self.state:
                self.state[weight] = {"momentum": torch.zeros_like(weight)}
            rows, columns = weight.shape
            rate = lr * max(1, rows / columns) ** 0.5
            update = MuonUpdate(weight, weight.grad, self.state[weight]["momentum"], rate)
            is_in_c = self.kernels and self.kernels.takes_muon_step(weight)
            (in_c if is_in_c else in_torch).append(update)
        if self.kernels and in_c:
            self.kernels.muon(in_c, (_STEPS, _A, _B, _C), keep, self.momentum)
        if in_torch:
            self._update(in_torch, keep)

    def _update(self, updates: Sequence[MuonUpdate], keep: float) -> None:
        grads = [update.grad for update in updates]
        means = [update.mean for update in updates]
        torch._foreach_lerp_(means, grads, 1 - self.momentum)
        if keep != 1:
            torch._foreach_mul_([update.weight for update in updates], keep)
        by_shape = defaultdict(list)
        aheads = torch._foreach_lerp(grads, means, self.momentum)  # Nesterov's momentum.
        for (weight, _, _, rate), ahead in zip(updates, aheads, strict=True):
            if weight.shape[0] > weight.shape[1]:
                weight, ahead = weight.T, ahead.T
            by_shape[weight.shape].append((weight, ahead, rate))
        for alike in by_shape.values():
            weights, directions, rates = zip(*alike, strict=True)
            steps = orthogonalise(torch.stack(directions).to(self.dtype)).to(weights[0].dtype)
            for weight, step, rate in zip(weights, steps.unbind(), rates, strict=True):
                weight.add_(step, alpha=-rate)


def agrees_with_pytorch(kernels: Kernels) -> bool:
    """Whether the kernels take the steps that this file defines, which an edit to it may change."""
    if kernels.block is None:
        return False
    width = kernels.block.width

    def after_two_steps(used: Kernels | None) -> Tensor:
        generator = stream(0, "kernels")
        weights = [torch.ones(shape) for shape in ((width, width), (width, 3 * width))]
        optimizer = Muon(weights, lr=1.0, weight_decay=0.5, kernels=used)
        for _ in range(2):
            for weight in weights:
                weight.grad = torch.randn(weight.shape, generator=generator)
            optimizer.step()
        return torch.cat(weights, 1)

    plain = after_two_steps(None)
    return bool((after_two_steps(kernels) - plain).norm() <= _AGREEMENT * plain.norm())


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
