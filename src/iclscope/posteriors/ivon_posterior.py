"""The Gaussian that the IVON optimiser has learned, as a `Posterior` of one model."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

from torch import Tensor, nn

from iclscope.calls.batches import Forward
from iclscope.calls.isolation import isolated_eval
from iclscope.likelihoods import Decomposition, Likelihood
from iclscope.posteriors.base import PosteriorConfig, Training
from iclscope.posteriors.ivon import IVON, predictive, require_held
from iclscope.settings import bounded


@dataclass(frozen=True)
class IVONPosterior:
    """`forward(model, batch)` gives a draw of `likelihood`. In place of the optimiser's warning
    that its curvature is unlearned, `diagnostics` has the figure."""

    optimizer: IVON
    model: nn.Module
    forward: Forward
    likelihood: Likelihood

    def __post_init__(self) -> None:
        require_held(self.optimizer, self.model)

    def fit(self, batches: Iterable[Any]) -> Self:
        """Training has already fitted it."""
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

    def state_dict(self) -> dict[str, Any]:
        """The curvature of each weight. The mean is the model's."""
        states = self.optimizer.state_dict()["state"].items()
        return {str(i): {"step": state["step"], "hess": state["hess"]} for i, state in states}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        states = {int(index): dict(state) for index, state in state_dict.items()}
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": states})


@dataclass(frozen=True)
class IVONConfig(PosteriorConfig):
    """As in `iclscope.IVON`."""

    phrase = "IVON, a Gaussian over all the weights that is learned in training"
    optimizer = "ivon"

    lr: float = bounded(0.05, above=0)
    """The rate itself, as with `rescale_lr=False`."""
    ess: float = bounded(2e7, above=0)
    hess_init: float = bounded(0.003, above=0)
    beta1: float = bounded(0.9, at_least=0, below=1)
    beta2: float = bounded(0.9993, at_least=0, at_most=1)
    weight_decay: float = bounded(2e-5, at_least=0)
    clip_radius: float | None = bounded(0.04, above=0)
    samples: int = bounded(8, at_least=2, at_most=4096)
    """Draws for a prediction. Each costs a forward pass."""

    @property
    def passes(self) -> int:
        return 1 + self.samples

    def build(self, training: Training) -> IVONPosterior:
        optimizer = training.optimizers["ivon"]
        assert isinstance(optimizer, IVON)
        return IVONPosterior(optimizer, training.models[0], training.forward, training.likelihood)
