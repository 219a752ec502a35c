"""The `task.*` keys of the regression family. The defaults are the paper's."""

from dataclasses import dataclass
from typing import Literal

from iclscope.errors import UserError
from iclscope.settings import bounded

_MAX_ENTRIES = 2**26


@dataclass(frozen=True)
class RegressionConfig:
    family: Literal["regression"] = "regression"
    dim: int = bounded(8, at_least=1, at_most=256)
    """D, the dimension of x."""
    examples: int = bounded(16, at_least=2, at_most=512)
    """K, the examples in a prompt."""
    noise_variance: float = bounded(0.25, at_least=1e-8, at_most=1e6)
    """σ²."""
    tasks: int | None = bounded(64, at_least=1)
    """M, the seen tasks, or null for a new task in every prompt."""
    prior: Literal["gaussian", "laplace"] = "gaussian"
    """Of a task's entries, which have unit variance."""
    layout: Literal["packed", "tokens"] = "packed"
    """One token an example, or the paper's one for x and one for y."""

    def __post_init__(self) -> None:
        if self.tasks and self.tasks * self.dim > _MAX_ENTRIES:
            raise UserError(
                f"task.tasks={self.tasks} of task.dim={self.dim} is more than the limit of "
                f"{_MAX_ENTRIES:,} weights. Lower it, or set task.tasks=null for unlimited tasks."
            )
