"""Prompts with their exact predictors' answers, against which a learner is graded."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from iclscope.evaluation.metrics import memorisation
from iclscope.evaluation.real_scores import distance, score_real
from iclscope.evaluation.scores import Metrics, compare, score_exact, score_model
from iclscope.tasks.base import Condition
from iclscope.uncertainty import Uncertainty, Variance

_SEQUENCES = 128  # Prompts behind a metric that needs the model's every answer.
_POLES = ("memorising", "generalising")

# The model's output at every answer of some prompts.
Model = Callable[[Tensor], Tensor]


class ClassExam:
    """Scores the last query of each prompt."""

    def __init__(self, condition: Condition) -> None:
        self.prompts, self._sequence_loss = condition.prompts, condition.sequence_loss
        self._queries: dict[str, Any] = {}
        self._every: dict[str, Tensor] = {}
        for name, predictor in condition.references.items():
            answer = predictor(self.prompts.tokens)
            if isinstance(answer, Tensor):
                self._every[name], answer = answer[:_SEQUENCES].exp(), answer[:, -1].clone()
            self._queries[name] = answer

    def references(self) -> dict[str, Metrics]:
        whole = {"sequence_loss": self._sequence_loss(_SEQUENCES)} if self._sequence_loss else {}
        return {name: score_exact(e, self.prompts) | whole for name, e in self._queries.items()}

    def grade(self, logits: Tensor, split: Uncertainty, model: Model) -> Metrics:
        metrics = score_model(logits, split, self.prompts)
        for name, exact in self._queries.items():
            metrics |= compare(logits, split, exact, name)
        if self._sequence_loss:
            every, targets = model(self.prompts.tokens[:_SEQUENCES]), self.prompts.targets
            metrics["sequence_loss"] = F.cross_entropy(every.mT, targets[:_SEQUENCES]).item()
        if self._queries.keys() >= set(_POLES):
            metrics["memorisation"] = self._position(logits, model)
        return metrics

    def _position(self, logits: Tensor, model: Model) -> float | None:
        """Over all answers if the exact predictors give them. After a long context those two
        either agree or are not both defined, so it is the early answers that tell them apart."""
        if self._every:
            logits = model(self.prompts.tokens[:_SEQUENCES])
            poles = [self._every[name] for name in _POLES]
        else:
            poles = [self._queries[name].log_probs.exp() for name in _POLES]
        defined = torch.stack(poles).any(-1).all(0)
        return memorisation(*(p[defined] for p in (logits.softmax(-1), *poles)))


class RealExam:
    """Scores the mean and the variance of real-valued answers."""

    def __init__(self, condition: Condition) -> None:
        self.prompts = condition.prompts
        self._exact: dict[str, Any] = {
            name: estimator(self.prompts.tokens) for name, estimator in condition.references.items()
        }

    def references(self) -> dict[str, Metrics]:
        return {
            name: score_real(exact.mean, exact, self.prompts)
            | self._distances(exact.mean, but=name)
            for name, exact in self._exact.items()
        }

    def grade(self, mean: Tensor, split: Variance, model: Model) -> Metrics:
        metrics = score_real(mean, split, self.prompts) | self._distances(mean)
        metrics["posterior_loss"] = distance(split.mean, self.prompts.targets, self.prompts)
        if self._exact.keys() >= set(_POLES):
            means = mean, *(self._exact[name].mean for name in _POLES)
            scored = (m[:, -self.prompts.scored :].reshape(-1, 1) for m in means)
            metrics["memorisation"] = memorisation(*scored)
        return metrics

    def _distances(self, mean: Tensor, but: str | None = None) -> Metrics:
        return {
            f"distance_{name}": distance(mean, exact.mean, self.prompts)
            for name, exact in self._exact.items()
            if name != but
        }
