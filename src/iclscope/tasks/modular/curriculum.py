"""Easier prompts for the start of training, whose inputs lie on few lines through the origin.

On one line, any example gives the query's answer by ratio. Each added line makes the model choose
its example. Prompts stay short, since long ones can be half answered by copying, and a model that
learns to copy stays there.

Four aids keep a model from stalling. At first a line's first example has a coordinate of 1, so its
answer needs no division, and its other coordinate names its line. On one line an input is sometimes
repeated, or the model may settle for the answer up to its sign. The axes come often, or it may
scale by x alone, and keep too little of y to tell all the lines apart. And lines often come with
their mirror images, or the model may tell those apart only by a table of its seen inputs. That
waits for a third line: if it comes sooner, some models never learn to choose their example.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor

from iclscope.tasks.modular.config import ModularConfig

# The share of the curriculum gone by, the lines, and the examples in a prompt. Tuned at p = 29.
_STAGES = ((0.15, 2, 6), (0.22, 4, 10), (0.75, 12, 28))
_ONE_LINE, _ANCHORED = 0.03, 0.3  # Shares of the curriculum.
_REPEATED, _AXIS_FIRST, _MIRRORED = 0.1, 0.15, 0.5  # Chances: for an example, an axis, a prompt.


class Stage(NamedTuple):
    lines: float  # On average over the prompts.
    examples: int
    anchored: bool  # Whether a prompt opens on an input with a coordinate of 1, if one is seen.
    repeats: bool = False  # Whether that first input may come again.


def stage_at(progress: float, config: ModularConfig) -> Stage:
    """Lines and examples move geometrically between the stages, and end at the task's own."""
    last = config.p + 1, min(config.examples, config.seen_inputs)
    if progress <= _ONE_LINE:
        return Stage(1, min(3, last[1]), anchored=True, repeats=True)
    shares, *columns = np.array([*_STAGES, (1, *last)]).T
    lines, examples = (
        min(most, math.exp(np.interp(progress, shares, np.log(column))))
        for column, most in zip(columns, last, strict=True)
    )
    return Stage(lines, round(examples), progress <= _ANCHORED)


def lines_of(inputs: Int[Tensor, "*inputs"], p: int) -> Int[Tensor, "*inputs"]:
    """The slope y/x of each input, or p where x is 0."""
    inverses = torch.tensor([pow(x, p - 2, p) for x in range(p)])
    x, y = inputs // p, inputs % p
    return torch.where(x == 0, p, y * inverses[x] % p)


def draw_inputs(
    stage: Stage,
    pool: Int[Tensor, " pool"],
    lines: Int[Tensor, " pool"],
    p: int,
    prompts: int,
    generator: torch.Generator,
) -> Int[Tensor, "prompts examples"]:
    """Inputs of `pool` for each prompt. One that uses up its lines goes on to others."""

    def uniform(columns: int) -> Tensor:
        return torch.rand(prompts, columns, generator=generator, device=pool.device)

    slopes = torch.arange(p + 1, device=pool.device)
    draws, axes = uniform(p + 1), slopes % p == 0
    draws -= (axes & (uniform(p + 1) < _AXIS_FIRST)).float()
    if stage.lines > 2:
        paired = draws[:, torch.where(axes, slopes, slopes.minimum(p - slopes))]
        draws = torch.where(uniform(1) < _MIRRORED, paired, draws)
    turns = draws.argsort(dim=1, stable=True).argsort(1)[:, lines]
    waits = (turns + 1 - (stage.lines + uniform(1)).floor()).clamp(min=0)
    keys = uniform(len(pool)) - waits
    if stage.anchored:
        coordinate = torch.where(uniform(1) < 0.5, pool // p, pool % p)
        keys += (coordinate == 1) & (waits == 0)
    inputs = pool[keys.topk(stage.examples).indices]
    if stage.repeats:
        return torch.where(uniform(stage.examples) < _REPEATED, inputs[:, :1], inputs)
    return inputs
