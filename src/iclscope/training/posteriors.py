"""Each posterior as the loop uses it. A new one is a class and a line in `POSTERIORS`."""

import math
import warnings
from collections.abc import Callable
from typing import Protocol

import torch
from jaxtyping import Float
from torch import Tensor

from iclscope.errors import NonFiniteError
from iclscope.posteriors.calls import Forward
from iclscope.posteriors.ivon import IVON, UnlearnedCurvatureWarning
from iclscope.posteriors.laplace import LastLayerLaplace
from iclscope.prompts import Tokens
from iclscope.seeds import derive, stream
from iclscope.training.learner import Learner
from iclscope.uncertainty import Split, Uncertainty, Variance

Answer = tuple[Float[Tensor, "batch outputs"], Uncertainty | Variance]


class Posterior(Protocol):
    passes: int  # Forward passes of the model that one prediction costs.
    fitted_prompts: int  # Prompts that `refresh` runs the model on.

    def refresh(self) -> dict[str, float]:
        """Catch up with the learner's weights, and return the figures that describe the fit."""
        ...

    def predict(self, tokens: Tokens, part: int) -> Answer:
        """For each query, the logits at the mean weights and the split of the uncertainty.
        For real numbers, the prediction and the split at every answer.

        `part` numbers the pieces of a large batch. A piece has the same noise at every reading.
        """
        ...


class LaplacePosterior:
    """Refitted at each reading on the same training prompts, which holds N fixed."""

    def __init__(self, learner: Learner) -> None:
        self._draw_prompts(learner)
        # Given features in place of prompts, it shares one forward pass with the plain logits.
        head = learner.model.head
        self._laplace = LastLayerLaplace(head, head, learner.config.laplace.prior_precision)

    def _draw_prompts(self, learner: Learner) -> None:
        config = self._config = learner.config
        self._model = learner.model
        self.passes, self.fitted_prompts = 1, config.laplace.prompts
        prompts = learner.task.batch(self.fitted_prompts, stream(config.seed, "laplace fit"))
        self._batches = prompts.tokens.to(learner.hardware.device).split(config.train.at_once)

    def refresh(self) -> dict[str, float]:
        self._laplace.fit(self._model.features(tokens) for tokens in self._batches)
        return self._figures()

    def _figures(self) -> dict[str, float]:
        laplace = self._laplace
        return {"prior_precision": laplace.prior_precision or 0, "positions": laplace.positions}

    def predict(self, tokens: Tokens, part: int) -> Answer:
        features = self._model.features(tokens, query_only=True)[:, 0]
        samples, seed = self._config.laplace.samples, derive(self._config.seed, "reading", part)
        return self._model.head(features), self._laplace.predict(features, samples, seed=seed)


class IVONPosterior:
    def __init__(self, learner: Learner) -> None:
        optimizer = learner.optimizers["ivon"]
        assert isinstance(optimizer, IVON)
        self._config, self._model, self._optimizer = learner.config, learner.model, optimizer
        self.passes, self.fitted_prompts = 1 + learner.config.ivon.samples, 0

    def refresh(self) -> dict[str, float]:
        return {"initial_curvature_share": self._optimizer.initial_share()}

    def predict(self, tokens: Tokens, part: int) -> Answer:
        def query(model: Callable[..., Tensor], tokens: Tokens) -> Tensor:
            return model(tokens, query_only=True)[:, 0]

        split = self._sample(self._optimizer.predict, tokens, part, query)
        return query(self._model, tokens), split

    def _sample(
        self, method: Callable[..., Split], tokens: Tokens, part: int, forward: Forward
    ) -> Split:
        samples, seed = self._config.ivon.samples, derive(self._config.seed, "reading", part)
        with warnings.catch_warnings():
            # Early readings are bound to draw this warning. The report gives it if it lasts.
            warnings.simplefilter("ignore", UnlearnedCurvatureWarning)
            return method(self._model, tokens, samples, seed=seed, forward=forward)


class RealLaplacePosterior(LaplacePosterior):
    """Exact for the mean's read-out. AU is the variance that the model itself predicts."""

    def __init__(self, learner: Learner) -> None:
        self._draw_prompts(learner)

    def refresh(self) -> dict[str, float]:
        features = [self._model.features(tokens) for tokens in self._batches]
        # Squared error assumes one noise level. The model's own mean variance needs no label.
        noise = self._model.spread(torch.cat(features)).exp().mean().item()
        if not 0 < noise < math.inf:
            raise NonFiniteError(f"The model predicts a variance of {noise}.")
        head, prior = self._model.head, self._config.laplace.prior_precision
        self._laplace = LastLayerLaplace(head, head, prior, noise_variance=noise).fit(features)
        return self._figures()

    def predict(self, tokens: Tokens, part: int) -> Answer:
        features = self._model.features(tokens)
        split, noise = self._laplace.predict_variance(features), self._model.spread(features).exp()
        parts = noise + split.epistemic, noise, split.epistemic, split.mean
        return split.mean[..., 0], Variance(*(part[..., 0] for part in parts))


class RealIVONPosterior(IVONPosterior):
    def predict(self, tokens: Tokens, part: int) -> Answer:
        def moments(model: Callable[..., Tensor], tokens: Tokens) -> tuple[Tensor, Tensor]:
            mean, log_variance = model(tokens).unbind(-1)
            return mean, log_variance.exp()

        split = self._sample(self._optimizer.predict_variance, tokens, part, moments)
        return moments(self._model, tokens)[0], split


# For classes, and for real numbers.
POSTERIORS: dict[str, tuple[Callable[[Learner], Posterior], Callable[[Learner], Posterior]]] = {
    "laplace": (LaplacePosterior, RealLaplacePosterior),
    "ivon": (IVONPosterior, RealIVONPosterior),
}


def make_posterior(learner: Learner) -> Posterior:
    for_classes, for_numbers = POSTERIORS[learner.config.posterior]
    return (for_numbers if learner.task.layout.real else for_classes)(learner)
