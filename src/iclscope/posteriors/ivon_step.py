"""The arithmetic of IVON on packs of weights: drawing them, and one update of the posterior.

The symbols are those in the docstring of `IVON`.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NotRequired, TypedDict

import torch
from torch import Tensor

from iclscope.posteriors.packs import Flat, Pack
from iclscope.seeds import stream


class ParamGroup(TypedDict):
    """One of IVON's `param_groups`. A scheduler that cycles β₁ sets it as `momentum`."""

    params: list[Tensor]
    lr: float
    ess: float
    hess_init: float
    beta1: float
    beta2: float
    weight_decay: float
    hess_approx: Literal["price", "gradsq"]
    clip_radius: float
    debias: bool
    rescale_lr: bool
    momentum: NotRequired[float]


class WeightState(TypedDict, total=False):
    """What IVON knows of one parameter: its number of updates, g and h."""

    step: int
    momentum: Tensor
    hess: Tensor


@dataclass(eq=False)
class PackedWeights:
    """Weights of one group, with their g and h as flat vectors.

    `states` are the optimiser's own entries for the weights, and hold views of those vectors.
    """

    group: ParamGroup
    pack: Pack
    states: list[WeightState]
    momentum: Flat
    hess: Flat

    @staticmethod
    @torch.inference_mode(False)  # The first draw may be a prediction.
    @torch.no_grad()
    def of(group: ParamGroup, weights: list[Tensor], states: list[WeightState]) -> "PackedWeights":
        """Pack the weights, and move into the pack whatever their `states` already hold."""
        pack = Pack(weights)
        momentum = torch.zeros(pack.size, device=pack.device, dtype=pack.dtype)
        hess = torch.full_like(momentum, group["hess_init"])
        views = zip(states, pack.split(momentum), pack.split(hess), strict=True)
        for state, own_momentum, own_hess in views:
            state.setdefault("step", 0)
            state["momentum"] = own_momentum.copy_(state.get("momentum", own_momentum))
            state["hess"] = own_hess.copy_(state.get("hess", own_hess))
        return PackedWeights(group, pack, states, momentum, hess)

    def inverse_std(self) -> Flat:
        """1/σ for each weight."""
        return (self.hess + self.group["weight_decay"]).mul_(self.group["ess"]).sqrt_()

    def gradient(self) -> Flat:
        """A copy of the weights' `.grad`."""
        grads = [weight.grad for weight in self.pack.weights if weight.grad is not None]
        return self.pack.gather([grad.to_dense() if grad.is_sparse else grad for grad in grads])

    def curvature(self, gradient: Flat, score: Flat) -> Flat:
        """ĥ, from ĝ and the `score` (θ − m)/σ² of the draw at which it was taken."""
        if self.group["hess_approx"] == "gradsq":
            return gradient.square().mul_(self.group["ess"])
        return gradient * score

    def singly(self, score: Flat) -> Iterator[tuple["PackedWeights", Flat]]:
        """A pack of its own for each weight, with its stretch of `score`. They share our memory."""
        columns = [self.pack.split(flat) for flat in (self.momentum, self.hess, score)]
        for weight, state, *views in zip(self.pack.weights, self.states, *columns, strict=True):
            momentum, hess, own_score = (view.flatten() for view in views)
            yield PackedWeights(self.group, Pack([weight]), [state], momentum, hess), own_score

    def update(self, gradient: Flat, curvature: Flat) -> None:
        """Take one step from ĝ and ĥ, which it overwrites as its working memory."""
        group = self.group
        decay = group["weight_decay"]
        beta1 = group.get("momentum", group["beta1"])
        step = self.states[0]["step"] + 1
        for state in self.states:
            state["step"] = step

        self.momentum.lerp_(gradient, 1 - beta1)

        change = curvature.sub_(self.hess).mul_(1 - group["beta2"])
        damped_hess = torch.add(self.hess, decay, out=gradient)
        self.hess.addcdiv_(change * change, damped_hess, value=0.5).add_(change)

        debias = 1 - beta1**step if group["debias"] else 1
        rate = group["lr"] * (group["hess_init"] + decay if group["rescale_lr"] else 1)
        with self.pack.editing() as mean:
            newton_step = torch.div(self.momentum, debias, out=change).add_(mean, alpha=decay)
            newton_step.div_(torch.add(self.hess, decay, out=gradient))
            if group["clip_radius"] < math.inf:
                newton_step.clamp_(-group["clip_radius"], group["clip_radius"])
            mean.sub_(newton_step, alpha=rate)


def standard_normal(packs: list[Pack], seed: int, name: tuple[str | int, ...]) -> list[Flat]:
    """Noise for each pack from one flat draw, so that it does not depend on the packing."""
    if not packs:
        return []
    sizes = [pack.size for pack in packs]
    device = packs[0].device
    generator = stream(seed, *name, device=device)
    flat = torch.randn(sum(sizes), generator=generator, device=device, dtype=packs[0].dtype)
    return [
        noise.to(pack.device, pack.dtype)
        for noise, pack in zip(flat.split(sizes), packs, strict=True)
    ]


def check_group(group: ParamGroup) -> None:
    """Refuse a hyperparameter that is out of its range."""
    rules = {
        "lr": (group["lr"] >= 0, "at least 0"),
        "ess": (0 < group["ess"] < math.inf, "above 0 and finite"),
        "hess_init": (group["hess_init"] > 0, "above 0"),
        "beta1": (0 <= group["beta1"] < 1, "at least 0 and below 1"),
        "beta2": (0 <= group["beta2"] <= 1, "from 0 to 1"),
        "weight_decay": (group["weight_decay"] >= 0, "at least 0"),
        "hess_approx": (group["hess_approx"] in ("price", "gradsq"), "'price' or 'gradsq'"),
        "clip_radius": (group["clip_radius"] > 0, "above 0"),
    }
    for name, (holds, rule) in rules.items():
        if not holds:
            raise ValueError(f"{name}={group.get(name)!r} is out of range. It must be {rule}.")
