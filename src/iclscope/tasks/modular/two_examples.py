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


class PairStage(NamedTuple):
    """One stage. Except in `ratio`, no two inputs of a prompt share a line through the origin."""

    start: float  # The share of the curriculum that has gone by when it begins.
    kind: Literal["ratio", "units", "axes", "axis first", "axis anywhere"]
    examples: int


_STAGES = (
    PairStage(0, "ratio", 4),  # Two lines. The answer is a multiple of an example's.
    PairStage(0.02, "units", 3),  # (1, 0) and (0, 1) give a and b, which leaves a·x + b·y.
    PairStage(0.2, "axes", 3),  # Any multiples of those two, which must be divided out.
    PairStage(0.36, "axis first", 3),  # One example gives a or b, and the other must be solved.
    PairStage(0.4, "axis first", 5),
    PairStage(0.54, "axis anywhere", 6),
    PairStage(0.68, "axis anywhere", 8),
)
_REVIEW = 4  # The third step of every four goes back a stage. No exam is set on such a step.


def stage_at(step: int, config: ModularConfig) -> PairStage:
    """Return the stage that a step of the curriculum trains on."""
    progress = step / config.curriculum
    index = bisect_right(_STAGES, progress, key=lambda stage: stage.start) - 1
    if step % _REVIEW == 3:
        index = max(0, index - 1)
    stage = _STAGES[index]
    return stage._replace(examples=min(stage.examples, config.examples, config.p + 1))


def draw_inputs(
    stage: PairStage,
    pool: Int[Tensor, " pool"],
    lines: Int[Tensor, " pool"],
    p: int,
    prompts: int,
    generator: torch.Generator,
) -> Int[Tensor, "prompts examples"]:
    """Draw each example's line, and then an input of `pool` on it. The axes are lines 0 and p."""

    def uniform(*shape: int) -> Tensor:
        return torch.rand(prompts, *shape, generator=generator, device=pool.device)

    count = stage.examples
    slopes = torch.arange(p + 1, device=pool.device)
    line_priority = uniform(p + 1)
    if stage.kind in ("units", "axes"):
        line_priority = torch.where(slopes % p == 0, line_priority + 1, line_priority)
    elif stage.kind != "ratio":
        axis = torch.where(uniform(1) < 0.5, p, 0)
        line_priority = torch.where(slopes == axis, line_priority + 1, line_priority)
    chosen = line_priority.topk(count).indices
    if stage.kind == "ratio":
        first_or_second = (uniform(count) < 0.5).long()
        chosen = chosen.gather(1, first_or_second)
    elif stage.kind == "axis anywhere":
        shuffle = uniform(count - 1).argsort(1)
        chosen[:, :-1] = chosen.gather(1, shuffle)

    priority = uniform(count, len(pool))
    if stage.kind == "units":  # If a unit is held out, the least seen multiple stands in.
        priority[:, :2] = 1 / (1 + pool // p + pool % p)
    is_on_line = (lines == chosen[..., None]) & (pool > 0)
    return pool[torch.where(is_on_line, priority + 2, priority).argmax(-1)]
