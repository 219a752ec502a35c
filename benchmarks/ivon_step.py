"""IVON's sample and step beside `ivon-opt`'s, on the weights of `grok` and of `grok-paper`.

    python benchmarks/ivon_step.py

The gradient is given, so only the optimiser is timed. Given the same noise, the two must take the
same three steps. Memory is how far a fresh process's peak rises above one with no optimiser.
"""

import sys
from functools import partial
from unittest.mock import patch

import ivon
import torch
from race import measured, race, spoken

from iclscope import IVON
from iclscope.hardware import keep_freed_memory
from iclscope.models.transformer import Transformer
from iclscope.training.config import build_task
from iclscope.training.recipes import load_config

SIDES = {"ours": IVON, "peer": ivon.IVON}
CASES = {"grok": (21, 100), "grok-paper": (7, 1)}  # Rounds, and steps in a round.


def weights_and_gradients(recipe):
    config, generator = load_config(recipe), torch.Generator().manual_seed(0)
    weights = list(Transformer(config.model, build_task(config).layout, generator).parameters())
    return weights, [torch.randn(w.shape, generator=generator).mul_(1e-3) for w in weights]


def stepper(side, recipe):
    weights, gradients = weights_and_gradients(recipe)
    optimizer = SIDES[side](weights, lr=0.1, ess=1e6, beta2=0.999)
    return weights, partial(step, optimizer, weights, gradients)


def step(optimizer, weights, gradients):
    with optimizer.sampled_params(train=True):
        for weight, gradient in zip(weights, gradients, strict=True):
            weight.grad = gradient
    optimizer.step()


def compare(recipe):
    sides = {side: stepper(side, recipe) for side in SIDES}
    noise = torch.randn(sum(weight.numel() for weight in sides["ours"][0]))
    with patch("torch.randn", side_effect=lambda *_, **__: noise.clone()):
        for _, take_step in [*sides.values()] * 3:
            take_step()
    torch.testing.assert_close(sides["ours"][0], sides["peer"][0], atol=1e-6, rtol=1e-5)
    entrants = {side: take_step for side, (_, take_step) in sides.items()}
    times = race(entrants | {"noise": noise.normal_}, *CASES[recipe])
    print(times.row(f"IVON, {len(noise) / 1e6:.1f}M weights"))
    print(f"Drawing the noise, which both must do, takes {spoken(times.median('noise'))}.")


def hold(side, recipe):
    """What a process does to have its memory measured."""
    if side not in SIDES:
        return weights_and_gradients(recipe)
    _, take_step = stepper(side, recipe)
    return [take_step() for _ in range(3)]


def main():
    bare, ours, peer = (
        measured([sys.executable, __file__, side, "grok-paper"])[1] for side in ("neither", *SIDES)
    )
    print(f"Memory at the larger size: ours {ours - bare:,.0f} MB, the peer {peer - bare:,.0f} MB")
    keep_freed_memory()
    for recipe in CASES:
        compare(recipe)


if __name__ == "__main__":
    hold(*sys.argv[1:]) if sys.argv[1:] else main()
