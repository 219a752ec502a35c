"""A curriculum that teaches a model to combine two examples.

Given the task's own prompts, a model learns a table of its seen tasks, which says nothing of a new
one. So each stage adds one operation to those that the model has, and a stage's prompts are no
longer than it needs. Only the choice of inputs is guided: tasks, inputs and answers are all seen
ones, and the model is told nothing else.
"""

from bisect import bisect_right
from typing import Literal, NamedTuple

import torch
from jaxtyping import Int
from torch import Tensor

from iclscope.tasks.modular.config import ModularConfig


class Stage(NamedTuple):
    """But for `ratio`, no two inputs of a prompt are on one line through the origin."""

    start: float  # The share of the curriculum gone by.
    kind: Literal["ratio", "units", "axes", "axis first", "axis anywhere"]
    examples: int


_STAGES = (
    Stage(0, "ratio", 4),  # Two lines. The answer is a multiple of an example's.
    Stage(0.02, "units", 3),  # (1, 0) and (0, 1) give a and b, which leaves a·x + b·y.
    Stage(0.2, "axes", 3),  # Any multiples of those two, which must be divided out.
    Stage(0.36, "axis first", 3),  # One example gives a or b, and the other must be solved.
    Stage(0.4, "axis first", 5),
    Stage(0.54, "axis anywhere", 6),
    Stage(0.68, "axis anywhere", 8),
)
_REVIEW = 4  # The third step of every four goes back a stage. No exam is set on such a step.


def stage_at(step: int, config: ModularConfig) -> Stage:
    index = bisect_right(_STAGES, step / config.curriculum, key=lambda stage: stage.start) - 1
    stage = _STAGES[max(0, index - (step % _REVIEW == 3))]
    return stage._replace(examples=min(stage.examples, config.examples, config.p + 1))


def draw_inputs(
    stage: Stage,
    pool: Int[Tensor, " pool"],
    lines: Int[Tensor, " pool"],
    p: int,
    prompts: int,
    generator: torch.Generator,
) -> Int[Tensor, "prompts examples"]:
    """A line for each example, and then an input of `pool` on it. The axes are lines 0 and p."""

    def uniform(*shape: int) -> Tensor:
        return torch.rand(prompts, *shape, generator=generator, device=pool.device)

    count, every = stage.examples, torch.arange(p + 1, device=pool.device)
    priority = uniform(p + 1)
    if stage.kind in ("units", "axes"):
        priority += every % p == 0
    elif stage.kind != "ratio":
        priority += every == p * (uniform(1) < 0.5)
    chosen = priority.topk(count).indices
    if stage.kind == "ratio":
        chosen = chosen.gather(1, (uniform(count) < 0.5).long())
    elif stage.kind == "axis anywhere":
        chosen[:, :-1] = chosen.gather(1, uniform(count - 1).argsort(1))
    keys = uniform(count, len(pool))
    if stage.kind == "units":  # If a unit is held out, the least seen multiple stands in.
        keys[:, :2] = 1 / (1 + pool // p + pool % p)
    return pool[(keys + 2 * ((lines == chosen[..., None]) & (pool > 0))).argmax(-1)]
