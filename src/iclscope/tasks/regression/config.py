"""The `task.*` keys of the regression family. The defaults are the paper's."""

from dataclasses import dataclass
from typing import Literal

from iclscope.errors import UserError
from iclscope.settings import bounded

_MAX_ENTRIES = 2**26


@dataclass(frozen=True)
class RegressionConfig:
    """The `task.*` keys of the regression family."""

    family: Literal["regression"] = "regression"
    dim: int = bounded(8, at_least=1, at_most=256)
    """D, the dimension of an input x and of a task w."""
    examples: int = bounded(16, at_least=2, at_most=512)
    """K, the number of examples in a prompt."""
    noise_variance: float = bounded(0.25, at_least=1e-8, at_most=1e6)
    """σ², the variance of the Gaussian noise that is added to each answer."""
    tasks: int | None = bounded(64, at_least=1)
    """M, the number of tasks seen in training, or null for a new task in every prompt."""
    prior: Literal["gaussian", "laplace"] = "gaussian"
    """The distribution of each entry of a task. Both have unit variance."""
    layout: Literal["packed", "tokens"] = "packed"
    """`packed` writes an example as one token. `tokens`, the paper's, has one each for x and y."""

    def __post_init__(self) -> None:
        if self.tasks and self.tasks * self.dim > _MAX_ENTRIES:
            raise UserError(
                f"task.tasks={self.tasks} of task.dim={self.dim} is more than the limit of "
                f"{_MAX_ENTRIES:,} weights. Lower it, or set task.tasks=null for unlimited tasks."
            )
