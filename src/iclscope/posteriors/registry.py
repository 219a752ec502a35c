"""The options of the key `posterior`. Each has a section of keys under its own name."""

from dataclasses import dataclass

from iclscope.posteriors.base import PosteriorConfig, Training
from iclscope.posteriors.ensemble import Ensemble
from iclscope.posteriors.ivon import IVON
from iclscope.posteriors.ivon_posterior import IVONPosterior
from iclscope.posteriors.laplace import LastLayerLaplace
from iclscope.settings import bounded


@dataclass(frozen=True)
class IVONConfig(PosteriorConfig):
    """IVON trains the model and learns its posterior. The keys are arguments of `iclscope.IVON`."""

    phrase = "IVON, a Gaussian over all the weights that is learned in training"
    optimizer = "ivon"

    lr: float = bounded(0.05, above=0)
    """The peak learning rate. It is not rescaled by the curvature, as with `rescale_lr=False`."""
    ess: float = bounded(2e7, above=0)
    """The effective sample size. A larger one means less noise in the weights."""
    hess_init: float = bounded(0.003, above=0)
    """The curvature of every weight at the start."""
    beta1: float = bounded(0.9, at_least=0, below=1)
    """The decay rate of the gradient's moving average."""
    beta2: float = bounded(0.9993, at_least=0, at_most=1)
    """The decay rate of the curvature's moving average."""
    weight_decay: float = bounded(2e-5, at_least=0)
    """The weight decay. Multiplied by `ess`, it is the precision of the prior."""
    clip_radius: float | None = bounded(0.04, above=0)
    """The bound on each weight's Newton step, or null for none."""
    samples: int = bounded(8, at_least=2, at_most=4096)
    """How many draws of the weights make a prediction. Each costs a forward pass."""

    @property
    def passes(self) -> int:
        return 1 + self.samples

    def build(self, training: Training) -> IVONPosterior:
        optimizer = training.optimizers["ivon"]
        assert isinstance(optimizer, IVON)
        return IVONPosterior(optimizer, training.models[0], training.forward, training.likelihood)


@dataclass(frozen=True)
class LaplaceConfig(PosteriorConfig):
    """The last-layer Laplace posterior is refitted at each reading, on the same prompts."""

    phrase = "a Laplace approximation on the last layer"

    prompts: int = bounded(96, at_least=1, at_most=65_536)
    """How many training prompts the posterior is fitted on."""
    prior_precision: float | None = bounded(None, above=0)
    """The precision of the prior. With null, each reading chooses it by the marginal likelihood."""
    samples: int = bounded(64, at_least=2, at_most=4096)
    """How many draws of the last layer make a prediction. One forward pass serves them all."""

    def build(self, training: Training) -> LastLayerLaplace:
        model = training.models[0]
        return LastLayerLaplace(
            model,
            model.get_submodule("head"),
            self.prior_precision,
            forward=training.forward,
            likelihood=training.likelihood.name,
        )


@dataclass(frozen=True)
class EnsembleConfig(PosteriorConfig):
    """An ensemble's members are trained side by side, each from a seed of its own."""

    phrase = "an ensemble of models that were trained from different seeds"

    members: int = bounded(4, at_least=2, at_most=64)
    """How many models are trained. Accuracy and loss are the first one's."""

    def build(self, training: Training) -> Ensemble:
        return Ensemble(
            training.models, forward=training.forward, likelihood=training.likelihood.name
        )


POSTERIORS: dict[str, type[PosteriorConfig]] = {
    "ivon": IVONConfig,
    "laplace": LaplaceConfig,
    "ensemble": EnsembleConfig,
}
