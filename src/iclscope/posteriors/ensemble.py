"""A posterior whose samples are separately trained models (Lakshminarayanan et al. 2017)."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain
from typing import Any, Self

from torch import Tensor, nn

from iclscope.calls.arguments import require_model
from iclscope.calls.batches import Forward, batches_to_predict, call
from iclscope.calls.isolation import isolated_eval
from iclscope.calls.meaning import asked_likelihood
from iclscope.calls.outputs import OutputForm, output_form
from iclscope.errors import UserError
from iclscope.likelihoods import Decomposition
from iclscope.posteriors.draws import decompose_draws, join_batches
from iclscope.uncertainty import Variance

_ALIKE = "The members are copies, or share their weights. Train each from a seed of its own."


class Ensemble:
    """A posterior with equal weight on each of several models, trained from different seeds.

    Epistemic uncertainty is their disagreement, and is at most the log of their number. Unlike a
    posterior on the last layer, it sees that the features could have been learned differently.

    Args:
        models: Two or more modules with outputs of one shape, on one device.
        forward: `forward(model, batch)` runs a member, for batches that need more than passing
            on a tensor, the first item of a tuple, or the entries of a dict.
        likelihood: "categorical", "bernoulli" for yes-or-no logits, or "gaussian" for a (mean,
            variance) pair. With None, one logit or a final sigmoid means "bernoulli".

    Example:
        >>> import torch
        >>> models = [torch.nn.Linear(4, 3) for _ in range(5)]  # Yours, once they are trained.
        >>> uncertainty = iclscope.Ensemble(models).predict(torch.randn(10, 4))
        >>> uncertainty.epistemic.shape
        torch.Size([10])
    """

    def __init__(
        self,
        models: Iterable[nn.Module],
        *,
        forward: Forward | None = None,
        likelihood: str | None = None,
    ) -> None:
        is_one_model = isinstance(models, nn.Module) and not isinstance(models, nn.ModuleList)
        self._models = list(models) if isinstance(models, Iterable) and not is_one_model else []
        for model in self._models:
            require_model(model, forward)
        if len(set(self._models)) < max(2, len(self._models)):
            raise UserError(
                "An ensemble needs two or more different models. Pass a list of them, each "
                "trained from a seed of its own."
            )
        self._forward = forward or call
        self._asked = asked_likelihood(likelihood)
        self._forms: dict[nn.Module, OutputForm] = {}

    def fit(self, batches: Iterable[Any] = ()) -> Self:
        """Do nothing, since training has already fitted the members.

        Returns:
            The ensemble itself.
        """
        return self

    def predict(self, x: Any, samples: int = 64, *, seed: int = 0) -> Decomposition:
        """Average the members' predictions on `x`, which is a batch or several.

        The members are the samples, so `samples` and `seed` have no effect.

        Returns:
            An `Uncertainty`, or under the "gaussian" likelihood a `Variance`.
        """
        return self.predict_with_point(x)[1]

    def predict_with_point(
        self, x: Any, samples: int = 64, *, seed: int = 0
    ) -> tuple[Tensor, Decomposition]:
        """Predict, and keep the first member's own prediction too.

        Returns:
            The first member's logits or mean, and the result of `predict`.
        """
        return self._predict(x, self._form_of)

    def predict_variance(self, x: Any, *, noise_variance: Any = None) -> Variance:
        """Average the predictions of members that give real numbers.

        With `noise_variance`, one number or one for each output, each member gives a mean. Without
        it, each gives a (mean, variance) pair.

        Returns:
            The `mean`, with its `total`, `aleatoric` and `epistemic` variance.
        """
        form = OutputForm.of_regressor(noise_variance)
        _, variance = self._predict(x, lambda *_: form)
        assert isinstance(variance, Variance)
        return variance

    def diagnostics(self) -> dict[str, float]:
        """Describe the ensemble in figures.

        Returns:
            A dict with the number of `members`.
        """
        return {"members": len(self._models)}

    def state_dict(self) -> dict[str, dict[str, Tensor]]:
        """Collect the weights of every member.

        Returns:
            Each member's own `state_dict`, under the keys "0", "1" and so on.
        """
        return {str(index): dict(model.state_dict()) for index, model in enumerate(self._models)}

    def load_state_dict(self, state_dict: Mapping[str, Mapping[str, Tensor]]) -> None:
        """Give every member the weights that `state_dict` gave for it."""
        if set(state_dict) != {str(index) for index in range(len(self._models))}:
            raise UserError(
                f"This is not the state of an ensemble of {len(self._models)} members. Load one "
                "from Ensemble.state_dict(), into an ensemble with as many."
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
            remaining = draws(batch)
            first = next(remaining)  # Making it finds the first member's form.
            likelihood = form_of(self._models[0], batch).likelihood
            return decompose_draws(likelihood, chain([first], remaining), _ALIKE)

        return join_batches(map(predicted, batches_to_predict(x, self._models[0], self._forward)))

    def _form_of(self, model: nn.Module, batch: Any) -> OutputForm:
        if model not in self._forms:
            self._forms[model] = output_form(model, self._forward, batch, self._asked)
        return self._forms[model]
