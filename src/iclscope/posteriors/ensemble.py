"""A posterior whose samples are separately trained models (Lakshminarayanan et al. 2017)."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain
from typing import Any, Self

from torch import Tensor, nn

from iclscope.likelihoods import CATEGORICAL, GAUSSIAN, Split
from iclscope.posteriors.base import PosteriorConfig, Training
from iclscope.posteriors.calls import Forward, call, evaluating, logits_of, moments_of
from iclscope.settings import bounded
from iclscope.uncertainty import Variance, decompose_variance


class Ensemble:
    """Equal weight on each of `models`, trained on the same task from different seeds.

    EU is their disagreement, and is at most the log of their number. Unlike a posterior on the
    last layer, it sees that the features could have been learned differently.

    Args:
        models: Two or more modules with outputs of one shape, on one device.
        forward: `forward(model, batch)` runs a member, as for `LastLayerLaplace`.
        likelihood: "gaussian" if each member gives a (mean, variance) pair.
    """

    def __init__(
        self,
        models: Iterable[nn.Module],
        *,
        forward: Forward | None = None,
        likelihood: str | None = None,
    ) -> None:
        self._likelihood = GAUSSIAN if likelihood == "gaussian" else CATEGORICAL
        listed = not isinstance(models, nn.Module) or isinstance(models, nn.ModuleList)
        self._models, self._forward = list(models) if listed else [], forward or call
        if len(set(self._models)) < max(2, len(self._models)):
            raise ValueError(
                "An ensemble needs two or more different models. Pass a list of them, each "
                "trained from a seed of its own."
            )

    def fit(self, batches: Iterable[Any] = ()) -> Self:
        """Training has already fitted it."""
        return self

    def predict(self, x: Any, samples: int = 64, *, seed: int = 0) -> Split:
        """The split over the members. They are the samples, so no noise is drawn."""
        return self.predict_with_point(x)[1]

    def predict_with_point(
        self, x: Any, samples: int = 64, *, seed: int = 0
    ) -> tuple[Tensor, Split]:
        """The first member's logits or mean, and `predict`."""
        real = self._likelihood is GAUSSIAN
        draws = (moments_of(out, None) if real else logits_of(out) for out in self._outputs(x))
        first = next(draws)
        return self._likelihood.point(first), self._likelihood.split(chain([first], draws))

    def predict_variance(self, x: Any, *, noise_variance: float | None = None) -> Variance:
        """For real-valued outputs. Without `noise_variance`, each gives a (mean, variance) pair."""
        return decompose_variance(moments_of(out, noise_variance) for out in self._outputs(x))

    def diagnostics(self) -> dict[str, float]:
        return {"members": len(self._models)}

    def state_dict(self) -> dict[str, Any]:
        """Every member's weights."""
        return {str(index): dict(model.state_dict()) for index, model in enumerate(self._models)}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        if len(state_dict) != len(self._models):
            raise ValueError(
                f"This state is of {len(state_dict)} members, and the ensemble has "
                f"{len(self._models)}. Make it with as many."
            )
        for index, model in enumerate(self._models):
            model.load_state_dict(state_dict[str(index)])

    def _outputs(self, x: Any) -> Iterator[Any]:
        for model in self._models:
            with evaluating(model):
                output = self._forward(model, x)
            yield output


@dataclass(frozen=True)
class EnsembleConfig(PosteriorConfig):
    phrase = "an ensemble of models that were trained from different seeds"

    members: int = bounded(4, at_least=2, at_most=64)

    def build(self, training: Training) -> Ensemble:
        return Ensemble(
            training.models, forward=training.forward, likelihood=training.likelihood.name
        )
