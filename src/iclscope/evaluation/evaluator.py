"""The one evaluator, behind a run's readings and probes, `Monitor` and `iclscope.evaluate`."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch
from jaxtyping import Int
from torch import Tensor

from iclscope.evaluation.metrics import AnswerKey, Prediction, uncertainty_metrics
from iclscope.evaluation.records import Metrics
from iclscope.likelihoods import Likelihood
from iclscope.posteriors.base import Posterior
from iclscope.prompts import Query, Tokens
from iclscope.seeds import derive


@dataclass(frozen=True)
class Case:
    """Inputs to score, which stay the same from one reading to the next.

    Each of `batches` is one call of the model. `groups` has the prompt that each row of their
    outputs belongs to, since rows of one prompt are not independent. Without a `key` there are no
    labels, and only the uncertainty is measured.
    """

    batches: Sequence[Any]
    groups: Int[Tensor, " rows"]
    key: AnswerKey | None = None


@dataclass(frozen=True)
class Evaluator:
    """Scores a posterior on cases, or with no posterior a predictor alone. It changes no weight.

    `predictor` takes a case's batch. With a posterior it is only asked for the metrics that need
    every answer of a prompt.
    """

    likelihood: Likelihood
    predictor: Callable[[Any], Prediction] | None = None
    posterior: Posterior | None = None
    samples: int = 64
    seed: int | None = None  # Of the posterior's noise. With None, batch i has the seed i.

    def read(self, cases: Mapping[str, Case], training: Iterable[Any]) -> dict[str, Metrics]:
        """Fit the posterior on the batches `training`, and score each case."""
        fit = self.fit(training)
        return {name: self.score(case) | fit for name, case in cases.items()}

    @torch.no_grad()
    def fit(self, training: Iterable[Any]) -> Metrics:
        """Fit the posterior, if there is one, and return the figures that describe its fit."""
        return cast(Metrics, self.posterior.fit(training).diagnostics()) if self.posterior else {}

    @torch.no_grad()
    def score(self, case: Case) -> Metrics:
        """Return the metrics of one case, under the posterior as it was last fitted."""
        parts = (self._predict(batch, index) for index, batch in enumerate(case.batches))
        if case.key is None:
            return uncertainty_metrics(Prediction.join(parts), case.groups)
        scored = case.key.prompts.scored
        prediction = Prediction.join(part.last(scored) for part in parts)
        return case.key.grade(prediction, lambda tokens: self._every_answer(tokens, case))

    def _predict(self, batch: Any, index: int) -> Prediction:
        """The prediction for a batch, which has the same noise at every reading."""
        if self.posterior is None:
            assert self.predictor is not None
            return self.predictor(batch)
        seed = index if self.seed is None else derive(self.seed, "reading", index)
        point, decomposition = self.posterior.predict_with_point(batch, self.samples, seed=seed)
        return Prediction.of(self.likelihood, decomposition, point)

    def _every_answer(self, tokens: Tokens, case: Case) -> Tensor:
        """The prediction at every answer of each prompt, or at the last if there is no other."""
        queries = [Query(part, False) for part in tokens.split(len(case.batches[0].tokens))]
        parts = (self.predictor(q) if self.predictor else self._predict(q, 0) for q in queries)
        points = torch.cat([part.point.cpu() for part in parts])
        return points if self.likelihood.defined(points).ndim == 2 else points[:, None]
