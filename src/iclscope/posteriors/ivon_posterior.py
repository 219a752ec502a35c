"""The Gaussian that the IVON optimiser has learned, as a `Posterior` of one model."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

from torch import Tensor, nn

from iclscope.calls.batches import Forward
from iclscope.calls.isolation import isolated_eval
from iclscope.likelihoods import Decomposition, Likelihood
from iclscope.posteriors.ivon import IVON, predictive, require_held
from iclscope.posteriors.ivon_step import WeightState


@dataclass(frozen=True)
class IVONPosterior:
    """The posterior of a `model` that `optimizer` trains. See `Posterior` for its methods.

    `forward(model, batch)` gives a draw of `likelihood`. In place of the optimiser's warning that
    its curvature is unlearned, `diagnostics` has the figure.
    """

    optimizer: IVON
    model: nn.Module
    forward: Forward
    likelihood: Likelihood

    def __post_init__(self) -> None:
        require_held(self.optimizer, self.model)

    def fit(self, batches: Iterable[Any]) -> Self:
        """Do nothing, since training has already fitted the posterior."""
        return self

    def predict(self, x: Any, samples: int = 64, *, seed: int = 0) -> Decomposition:
        with isolated_eval(self.model):
            run = partial(self.forward, self.model, x)
            return predictive(self.optimizer, self.likelihood, run, samples, seed)[1]

    def predict_with_point(
        self, x: Any, samples: int = 64, *, seed: int = 0
    ) -> tuple[Tensor, Decomposition]:
        with isolated_eval(self.model):
            point = self.likelihood.point(self.forward(self.model, x))
        return point, self.predict(x, samples, seed=seed)

    def diagnostics(self) -> dict[str, float]:
        return {"initial_curvature_share": self.optimizer.initial_share()}

    def state_dict(self) -> dict[str, WeightState]:
        """The curvature of each parameter, under its number. The mean is in the model's weights."""
        states = self.optimizer.state_dict()["state"]
        return {
            str(index): {"step": state["step"], "hess": state["hess"]}
            for index, state in states.items()
        }

    def load_state_dict(self, state_dict: Mapping[str, WeightState]) -> None:
        states = {int(index): dict(state) for index, state in state_dict.items()}
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": states})
