"""Which optimiser takes which weights, and the learning-rate schedule."""

import math
from typing import Any

import torch
from torch.optim import Optimizer

from iclscope.models.base import SequenceModel
from iclscope.posteriors.ivon import IVON
from iclscope.training.config import RunConfig, TrainConfig
from iclscope.training.muon import Muon

AGAINST_DIVERGENCE = {
    "muon": "Lower muon.lr and adamw.lr",
    "adamw": "Lower adamw.lr",
    "ivon": "Lower ivon.lr or raise ivon.ess",
}


def build_optimizers(
    config: RunConfig, model: SequenceModel, dtype: torch.dtype, seed: int
) -> dict[str, Optimizer]:
    """Muon takes the blocks' matrices, or all matrices, and leaves the rest to AdamW. Vectors are
    not decayed, except by IVON, where the decay is the prior."""
    if config.train.optimizer == "ivon":
        ivon: Any = getattr(config, "ivon")  # noqa: B009
        return {
            "ivon": IVON(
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
        }
    optimizers: dict[str, Optimizer] = {}
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    if config.train.optimizer == "muon":
        muon = config.muon
        inner = {
            w for w in (model if muon.embeddings else model.blocks).parameters() if w.ndim == 2
        }
        if hidden := [weight for weight in weights if weight in inner]:
            optimizers["muon"] = Muon(hidden, muon.lr, muon.weight_decay, muon.momentum, dtype)
        weights = [weight for weight in weights if weight not in inner]
    groups: list[dict[str, Any]] = [
        {"params": [weight for weight in weights if weight.ndim >= 2]},
        {"params": [weight for weight in weights if weight.ndim < 2], "weight_decay": 0.0},
    ]
    optimizers["adamw"] = torch.optim.AdamW(
        groups,
        lr=config.adamw.lr,
        betas=(config.adamw.beta1, config.adamw.beta2),
        weight_decay=config.adamw.weight_decay,
        fused=True,
    )
    return optimizers


def schedule(optimizer: Optimizer, config: TrainConfig, step: int, waited: int) -> None:
    """Set the step's rate and weight decay. The decay rises only as a curriculum advances."""
    for group in optimizer.param_groups:
        group["lr"] = rate_factor(config, step) * optimizer.defaults["lr"]
    if config.decay_warmup and not isinstance(optimizer, IVON):  # Whose decay is its prior.
        matrices, share = optimizer.param_groups[0], min(1, (step - waited) / config.decay_warmup)
        matrices["weight_decay"] = share * optimizer.defaults["weight_decay"]


def rate_factor(config: TrainConfig, step: int) -> float:
    """The share of the peak rate at step 1, 2, …: a linear warm-up, then a decay."""
    if step <= config.warmup:
        return step / config.warmup
    progress = (step - config.warmup) / (config.steps - config.warmup)
    if config.schedule == "linear":
        return config.final_rate + (1 - config.final_rate) * (1 - progress)
    return config.final_rate + (1 - config.final_rate) * (1 + math.cos(math.pi * progress)) / 2
