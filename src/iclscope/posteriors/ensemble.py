"""A posterior whose samples are separately trained models (Lakshminarayanan et al. 2017)."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain
from typing import Any, Self

from torch import Tensor, nn

from iclscope.calls.batches import Forward, batches_to_predict, call
from iclscope.calls.isolation import isolated_eval
from iclscope.calls.outputs import OutputForm, checked_options, output_form
from iclscope.likelihoods import GAUSSIAN, Decomposition
from iclscope.posteriors.base import PosteriorConfig, Training
from iclscope.posteriors.draws import joined, split_draws
from iclscope.settings import bounded
from iclscope.uncertainty import Variance

_ALIKE = "The members are copies, or share their weights. Train each from a seed of its own."


class Ensemble:
    """Equal weight on each of `models`, trained on the same task from different seeds.

    EU is their disagreement, and is at most the log of their number. Unlike a posterior on the
    last layer, it sees that the features could have been learned differently.

    Args:
        models: Two or more modules with outputs of one shape, on one device.
        forward: `forward(model, batch)` runs a member, as for `LastLayerLaplace`.
        likelihood: "categorical", "bernoulli" for yes-or-no logits, or "gaussian" for a (mean,
            variance) pair. With None, one logit or a final sigmoid means "bernoulli".
    """

    def __init__(
        self,
        models: Iterable[nn.Module],
        *,
        forward: Forward | None = None,
        likelihood: str | None = None,
    ) -> None:
        self._asked, _ = checked_options(likelihood, None)
        self._forms: dict[nn.Module, OutputForm] = {}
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

    def predict(self, x: Any, samples: int = 64, *, seed: int = 0) -> Decomposition:
        """The split over the members. They are the samples, so no noise is drawn."""
        return self.predict_with_point(x)[1]

    def predict_with_point(
        self, x: Any, samples: int = 64, *, seed: int = 0
    ) -> tuple[Tensor, Decomposition]:
        """The first member's logits or mean, and `predict`."""
        return self._predict(x, self._form)

    def predict_variance(self, x: Any, *, noise_variance: Any = None) -> Variance:
        """For real-valued outputs. Without `noise_variance`, each gives a (mean, variance) pair."""
        form = OutputForm(GAUSSIAN, checked_options(None, noise_variance, zero=True)[1])
        split = self._predict(x, lambda *_: form)[1]
        assert isinstance(split, Variance)
        return split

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

    def _predict(
        self, x: Any, form_of: Callable[[nn.Module, Any], OutputForm]
    ) -> tuple[Tensor, Decomposition]:
        def draws(batch: Any) -> Iterator[Any]:
            for model in self._models:
                with isolated_eval(model):
                    draw = form_of(model, batch)(self._forward(model, batch))
                yield draw

        def predicted(batch: Any) -> tuple[Tensor, Decomposition]:
            first = next(rest := draws(batch))
            likelihood = form_of(self._models[0], batch).likelihood
            return split_draws(likelihood, chain([first], rest), _ALIKE)

        return joined(map(predicted, batches_to_predict(x, self._models[0], self._forward)))

    def _form(self, model: nn.Module, batch: Any) -> OutputForm:
        if model not in self._forms:
            self._forms[model] = output_form(model, self._forward, batch, self._asked)
        return self._forms[model]


@dataclass(frozen=True)
class EnsembleConfig(PosteriorConfig):
    phrase = "an ensemble of models that were trained from different seeds"

    members: int = bounded(4, at_least=2, at_most=64)
    """Models trained side by side. Accuracy and loss are the first one's."""

    def build(self, training: Training) -> Ensemble:
        return Ensemble(
            training.models, forward=training.forward, likelihood=training.likelihood.name
        )
