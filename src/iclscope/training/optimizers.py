"""Which optimiser takes which weights, the learning-rate schedule, and the state that is stored.

Muon and AdamW here are not `torch.optim.Optimizer`s. Making one of those imports PyTorch's
compiler, which takes over a second, and its bookkeeping is a tenth of a small model's step.
"""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from iclscope.models.base import SequenceModel
from iclscope.models.quick.transformer import QuickTransformer
from iclscope.posteriors.ivon import IVON
from iclscope.training.config import RunConfig, TrainConfig
from iclscope.training.muon import Muon, agrees_with_pytorch

AGAINST_DIVERGENCE = {
    "muon": "Lower muon.lr and adamw.lr",
    "adamw": "Lower adamw.lr",
    "ivon": "Lower ivon.lr or raise ivon.ess",
}


class AdamW:
    """PyTorch's fused AdamW, with its state by weight. Only matrices are decayed."""

    def __init__(
        self, weights: Iterable[Tensor], lr: float, betas: tuple[float, float], weight_decay: float
    ) -> None:
        self.weights = list(weights)
        self.lr = lr
        self.betas = betas
        self.weight_decay = weight_decay
        self.state: dict[Tensor, dict[str, Tensor]] = {}

    @torch.no_grad()
    def step(self, rate_factor: float = 1.0, decay_factor: float = 1.0) -> None:
        """Update the weights that have a gradient, at these shares of the rate and the decay."""
        lr = rate_factor * self.lr
        self._update([w for w in self.weights if w.ndim >= 2], lr, decay_factor * self.weight_decay)
        self._update([w for w in self.weights if w.ndim < 2], lr, 0.0)

    def _update(self, weights: list[Tensor], lr: float, weight_decay: float) -> None:
        grads = {weight: grad for weight in weights if (grad := weight.grad) is not None}
        states = [self.state.get(weight) or self._start(weight) for weight in grads]
        adamw(
            list(grads),
            list(grads.values()),
            [state["exp_avg"] for state in states],
            [state["exp_avg_sq"] for state in states],
            [],
            [state["step"] for state in states],
            fused=True,
            amsgrad=False,
            beta1=self.betas[0],
            beta2=self.betas[1],
            lr=lr,
            weight_decay=weight_decay,
            eps=1e-8,
            maximize=False,
        )

    def _start(self, weight: Tensor) -> dict[str, Tensor]:
        self.state[weight] = {
            "step": torch.zeros((), dtype=torch.float32, device=weight.device),
            "exp_avg": torch.zeros_like(weight),
            "exp_avg_sq": torch.zeros_like(weight),
        }
        return self.state[weight]


Optimizer = Muon | AdamW | IVON


def build_optimizers(
    config: RunConfig, model: SequenceModel, dtype: torch.dtype, seed: int
) -> dict[str, Optimizer]:
    """By name. Muon takes the blocks' matrices, or all matrices, and leaves the rest to AdamW."""
    if config.train.optimizer == "ivon":
        return {"ivon": _ivon(config, model, seed)}
    optimizers: dict[str, Optimizer] = {}
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    if config.train.optimizer == "muon":
        part = model if config.muon.embeddings else model.blocks
        matrices = {weight for weight in part.parameters() if weight.ndim == 2}
        if own := [weight for weight in weights if weight in matrices]:
            optimizers["muon"] = _muon(config, model, own, dtype)
        weights = [weight for weight in weights if weight not in matrices]
    betas = (config.adamw.beta1, config.adamw.beta2)
    optimizers["adamw"] = AdamW(weights, config.adamw.lr, betas, config.adamw.weight_decay)
    return optimizers


def _muon(
    config: RunConfig, model: SequenceModel, weights: Iterable[Tensor], dtype: torch.dtype
) -> Muon:
    muon = Muon(weights, config.muon.lr, config.muon.weight_decay, config.muon.momentum, dtype)
    kernels = model.kernels if isinstance(model, QuickTransformer) else None
    if kernels and dtype == torch.float32 and agrees_with_pytorch(kernels):
        muon.kernels = kernels
    return muon


def _ivon(config: RunConfig, model: SequenceModel, seed: int) -> IVON:
    ivon: Any = getattr(config, "ivon")  # noqa: B009
    return IVON(
        model.parameters(),
        lr=ivon.lr,
        ess=ivon.ess,
        hess_init=ivon.hess_init,
        beta1=ivon.beta1,
        beta2=ivon.beta2,
        weight_decay=ivon.weight_decay,
        clip_radius=ivon.clip_radius or math.inf,
        rescale_lr=False,
        seed=seed,
    )


def take_step(optimizer: Optimizer, config: TrainConfig, step: int, waited: int) -> None:
    """Step at the scheduled rate and decay. The decay rises only as a curriculum advances."""
    if isinstance(optimizer, IVON):  # Its decay is its prior, and so is constant.
        for group in optimizer.param_groups:
            group["lr"] = rate_factor(config, step) * optimizer.defaults["lr"]
        optimizer.step()
        return
    decay_factor = min(1, (step - waited) / config.decay_warmup) if config.decay_warmup else 1
    optimizer.step(rate_factor(config, step), decay_factor)


def rate_factor(config: TrainConfig, step: int) -> float:
    """The share of the peak rate at step 1, 2, …: a linear warm-up, then a decay."""
    if step <= config.warmup:
        return step / config.warmup
    progress = (step - config.warmup) / (config.steps - config.warmup)
    if config.schedule == "linear":
        return config.final_rate + (1 - config.final_rate) * (1 - progress)
    return config.final_rate + (1 - config.final_rate) * (1 + math.cos(math.pi * progress)) / 2


def stored_state(optimizer: Optimizer, names: Mapping[Tensor, str]) -> dict[str, Any]:
    """An optimiser's state, by the names of its weights. Its settings are the config's."""
    if not isinstance(optimizer, IVON):
        return {"state": {names[weight]: own for weight, own in optimizer.state.items()}}
    weights = _weights_of(optimizer)
    stored = optimizer.state_dict()
    del stored["param_groups"]
    return stored | {"state": {names[weights[i]]: own for i, own in stored["state"].items()}}


def load_state(
    optimizer: Optimizer, names: Mapping[Tensor, str], stored: Mapping[str, Any]
) -> None:
    """Take a copy of what `stored_state` gave."""
    by_name = stored["state"]
    if isinstance(optimizer, IVON):
        order = [names[weight] for weight in _weights_of(optimizer)]
        by_index = {order.index(name): own for name, own in by_name.items()}
        optimizer.load_state_dict({**optimizer.state_dict(), **stored, "state": by_index})
        return
    optimizer.state = {
        weight: {key: t.to(weight.device, copy=True) for key, t in by_name[names[weight]].items()}
        for weight in optimizer.weights
        if names[weight] in by_name
    }


def _weights_of(optimizer: IVON) -> list[Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]
