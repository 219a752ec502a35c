"""Each posterior as the loop uses it. A new one is a class and a line in `POSTERIORS`."""

import warnings
from collections.abc import Callable
from typing import Protocol

from jaxtyping import Float
from torch import Tensor

from iclscope.posteriors.ivon import IVON, UnlearnedCurvatureWarning
from iclscope.posteriors.laplace import LastLayerLaplace
from iclscope.prompts import Tokens
from iclscope.seeds import derive, stream
from iclscope.training.learner import Learner
from iclscope.uncertainty import Uncertainty

Answer = tuple[Float[Tensor, "batch classes"], Uncertainty]


class Posterior(Protocol):
    passes: int  # Forward passes of the model that one prediction costs.
    fitted_prompts: int  # Prompts that `refresh` runs the model on.

    def refresh(self) -> dict[str, float]:
        """Catch up with the learner's weights, and return the figures that describe the fit."""
        ...

    def predict(self, tokens: Tokens, part: int) -> Answer:
        """For each query, the logits at the mean weights and the split of the uncertainty.

        `part` numbers the pieces of a large batch. A piece has the same noise at every reading.
        """
        ...


class LaplacePosterior:
    """Refitted at each reading on the same training prompts, which holds N fixed."""

    def __init__(self, learner: Learner) -> None:
        self._config, self._model = config, model = learner.config, learner.model
        self.passes, self.fitted_prompts = 1, config.laplace.prompts
        prompts = learner.task.batch(self.fitted_prompts, stream(config.seed, "laplace fit"))
        self._batches = prompts.tokens.to(learner.hardware.device).split(config.train.at_once)
        # Given features in place of prompts, it shares one forward pass with the plain logits.
        self._laplace = LastLayerLaplace(model.head, model.head, config.laplace.prior_precision)

    def refresh(self) -> dict[str, float]:
        laplace = self._laplace.fit(self._model.features(tokens) for tokens in self._batches)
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

        samples, seed = self._config.ivon.samples, derive(self._config.seed, "reading", part)
        with warnings.catch_warnings():
            # Early readings are bound to draw this warning. The report gives it if it lasts.
            warnings.simplefilter("ignore", UnlearnedCurvatureWarning)
            split = self._optimizer.predict(self._model, tokens, samples, seed=seed, forward=query)
        return query(self._model, tokens), split


POSTERIORS: dict[str, Callable[[Learner], Posterior]] = {
    "laplace": LaplacePosterior,
    "ivon": IVONPosterior,
}
