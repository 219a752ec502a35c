"""The one shape that every posterior has, and how a run asks for one."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol, Self, runtime_checkable

from torch import Tensor, nn

from iclscope.calls.batches import Forward
from iclscope.likelihoods import Decomposition, Likelihood


@runtime_checkable
class Posterior(Protocol):
    """A distribution over a model's weights, which decomposes a prediction's uncertainty."""

    def fit(self, batches: Iterable[Any]) -> Self:
        """Catch up with the model's present weights, on training inputs. No label is needed."""
        ...

    def predict(self, x: Any, samples: int = 64, *, seed: int = 0) -> Decomposition:
        """The prediction averaged over the weights, with its total, aleatoric and epistemic
        uncertainty. The same `seed` gives the same noise."""
        ...

    def predict_with_point(
        self, x: Any, samples: int = 64, *, seed: int = 0
    ) -> tuple[Tensor, Decomposition]:
        """The model's own logits or mean, and `predict`. Some posteriors get both in one pass."""
        ...

    def diagnostics(self) -> dict[str, float]:
        """Figures that describe the fit. Every reading stores them."""
        ...

    def state_dict(self) -> Mapping[str, Any]:
        """All that `fit` has found, as nested dicts of tensors and JSON values."""
        ...

    def load_state_dict(self, state_dict: Any) -> None:
        """Take the place of `fit` with what `state_dict` gave."""
        ...


@dataclass(frozen=True)
class Training:
    """What a run gives its posterior.

    Attributes:
        models: The models that are trained. Each one's read-out is its `head`.
        optimizers: The first model's optimisers, by name.
        forward: `forward(model, batch)` gives a draw of `likelihood`.
        likelihood: What the models' outputs mean.
    """

    models: Sequence[nn.Module]
    optimizers: Mapping[str, object]
    forward: Forward
    likelihood: Likelihood


class PosteriorConfig(ABC):
    """A posterior's keys, as a frozen dataclass. It may make any of the three numbers a key."""

    phrase: ClassVar[str]  # What a report calls it.
    optimizer: ClassVar[str | None] = None  # The one that must train the model.
    members: int = 1  # Models to train.
    prompts: int = 0  # Training prompts for `fit`.
    samples: int = 64  # Draws for `predict`.

    @property
    def passes(self) -> int:
        """How many forward passes a prediction costs."""
        return self.members

    @abstractmethod
    def build(self, training: Training) -> Posterior:
        """The posterior of a run's models, not yet fitted."""
