"""Two curricula that teach a model to combine two examples.

Given the task's own prompts, a model learns a table of its seen tasks, which says nothing of a new
one. So each stage adds one operation to those that the model has, and a stage's prompts are no
longer than it needs. Only the choice of inputs is guided: tasks, inputs and answers are all seen
ones, and the model is told nothing else.

`axes` ends at finding an example on each axis, which a long prompt usually has. `pairs` goes on to
solve from one axis and any other example, a step at which a model often stalls from p = 11 on.
"""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

import torch
from jaxtyping import Int
from torch import Tensor

from iclscope.tasks.modular.config import ModularConfig
from iclscope.tasks.modular.curriculum import RatioStage


class PairStage(NamedTuple):
    """One stage. Except in `ratio`, no two inputs of a prompt share a line through the origin."""

    kind: Literal["ratio", "units", "axes", "axes anywhere", "axis first", "axis anywhere"]
    examples: int


# Each stage, after the share of the curriculum that has gone by when it begins.
_STAGES: Mapping[str, Sequence[tuple[float, PairStage | RatioStage]]] = {
    "axes": (
        (0, RatioStage(lines=1, examples=3, anchored=True, repeats=True)),
        (0.01, RatioStage(lines=2, examples=4, anchored=True)),
        (0.02, PairStage("ratio", 4)),  # Two lines. The answer is a multiple of an example's.
        (0.04, PairStage("units", 3)),  # (1, 0) and (0, 1) give a and b, which leaves a·x + b·y.
        (0.2, PairStage("axes", 3)),  # Any multiples of those two, which must be divided out.
        (0.4, PairStage("axes anywhere", 4)),  # They must be found among other examples.
        (0.55, PairStage("axes anywhere", 7)),
        (0.75, PairStage("axes anywhere", 12)),
    ),
    "pairs": (
        (0, PairStage("ratio", 4)),
        (0.02, PairStage("units", 3)),
        (0.2, PairStage("axes", 3)),
        (0.36, PairStage("axis first", 3)),  # One example gives a or b. The other must be solved.
        (0.4, PairStage("axis first", 5)),
        (0.54, PairStage("axis anywhere", 6)),
        (0.68, PairStage("axis anywhere", 8)),
    ),
}
_REVIEW = 4  # The third step of every four goes back a stage. No exam is set on such a step.


def stage_at(step: int, config: ModularConfig) -> PairStage | RatioStage:
    """Return the stage that a step of the curriculum trains on."""
    progress = step / config.curriculum
    stages = _STAGES[config.lessons]
    index = bisect_right([start for start, _ in stages], progress) - 1
    if step % _REVIEW == 3:
        index = max(0, index - 1)
    _, stage = stages[index]
    most = min(config.examples, config.seen_inputs, config.p + 1)
    return stage._replace(examples=min(stage.examples, most))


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
    if stage.kind in ("units", "axes", "axes anywhere"):
        line_priority = torch.where(slopes % p == 0, line_priority + 1, line_priority)
    elif stage.kind != "ratio":
        axis = torch.where(uniform(1) < 0.5, p, 0)
        line_priority = torch.where(slopes == axis, line_priority + 1, line_priority)
    chosen = line_priority.topk(count).indices
    if stage.kind == "ratio":
        first_or_second = (uniform(count) < 0.5).long()
        chosen = chosen.gather(1, first_or_second)
    elif stage.kind in ("axes anywhere", "axis anywhere"):
        shuffle = uniform(count - 1).argsort(1)
        chosen[:, :-1] = chosen.gather(1, shuffle)

    priority = uniform(count, len(pool))
    if stage.kind == "units":  # If a unit is held out, the least seen multiple stands in.
        priority[:, :2] = 1 / (1 + pool // p + pool % p)
    is_on_line = (lines == chosen[..., None]) & (pool > 0)
    return pool[torch.where(is_on_line, priority + 2, priority).argmax(-1)]
