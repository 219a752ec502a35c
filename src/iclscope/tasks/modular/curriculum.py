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
_ONE_LINE = 0.03  # The share of the curriculum in which a prompt has a single line.
_ANCHORED = 0.3  # The share in which a prompt opens on a coordinate of 1.
_REPEATED = 0.1  # The chance that an example repeats the first, on a single line.
_AXIS_FIRST = 0.15  # The chance that an axis comes before all other lines.
_MIRRORED = 0.5  # The chance that a prompt's lines come with their mirror images.


class RatioStage(NamedTuple):
    """How hard the prompts are at one point of the curriculum."""

    lines: float  # The lines that a prompt's inputs lie on, on average over the prompts.
    examples: int
    anchored: bool  # Whether a prompt opens on an input with a coordinate of 1, if one is seen.
    repeats: bool = False  # Whether that first input may come again.


def stage_at(progress: float, config: ModularConfig) -> RatioStage:
    """Return the stage once this share of the curriculum has gone by.

    Lines and examples grow geometrically between the `_STAGES`, and end at the task's own.
    """
    all_lines = config.p + 1
    most_examples = min(config.examples, config.seen_inputs)
    if progress <= _ONE_LINE:
        return RatioStage(1, min(3, most_examples), anchored=True, repeats=True)
    shares, lines, examples = np.array([*_STAGES, (1, all_lines, most_examples)]).T

    def grown(values: np.ndarray) -> float:
        return math.exp(np.interp(progress, shares, np.log(values)))

    return RatioStage(
        lines=min(all_lines, grown(lines)),
        examples=round(min(most_examples, grown(examples))),
        anchored=progress <= _ANCHORED,
    )


def lines_of(inputs: Int[Tensor, "*inputs"], p: int) -> Int[Tensor, "*inputs"]:
    """Return the slope y/x of each input, or p where x is 0."""
    inverses = torch.tensor([pow(x, p - 2, p) for x in range(p)])
    x, y = inputs // p, inputs % p
    return torch.where(x == 0, p, y * inverses[x] % p)


def draw_inputs(
    stage: RatioStage,
    pool: Int[Tensor, " pool"],
    lines: Int[Tensor, " pool"],
    p: int,
    prompts: int,
    generator: torch.Generator,
) -> Int[Tensor, "prompts examples"]:
    """Draw inputs of `pool` for each prompt. One that uses up its lines goes on to others."""

    def uniform(columns: int) -> Tensor:
        return torch.rand(prompts, columns, generator=generator, device=pool.device)

    # Each prompt puts the lines in an order of its own, by rising `rank_keys`.
    slopes = torch.arange(p + 1, device=pool.device)
    is_axis = slopes % p == 0
    rank_keys = uniform(p + 1)
    comes_first = is_axis & (uniform(p + 1) < _AXIS_FIRST)
    rank_keys = torch.where(comes_first, rank_keys - 1, rank_keys)
    if stage.lines > 2:
        pair_of_line = torch.where(is_axis, slopes, slopes.minimum(p - slopes))
        is_mirrored = uniform(1) < _MIRRORED
        rank_keys = torch.where(is_mirrored, rank_keys[:, pair_of_line], rank_keys)
    line_ranks = rank_keys.argsort(dim=1, stable=True).argsort(1)

    # The inputs on its first few lines come first, in a random order.
    line_count = (stage.lines + uniform(1)).floor()
    ranks_too_late = (line_ranks[:, lines] + 1 - line_count).clamp(min=0)
    priority = uniform(len(pool)) - ranks_too_late
    if stage.anchored:
        coordinate = torch.where(uniform(1) < 0.5, pool // p, pool % p)
        is_anchor = (coordinate == 1) & (ranks_too_late == 0)
        priority = torch.where(is_anchor, priority + 1, priority)
    inputs = pool[priority.topk(stage.examples).indices]
    if stage.repeats:
        return torch.where(uniform(stage.examples) < _REPEATED, inputs[:, :1], inputs)
    return inputs
