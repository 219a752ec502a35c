"""A learner's forecast of every answer of some prompts, each from the examples before it."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Bool, Float
from torch import Tensor, nn

from iclscope.bayes_test.forecasts import Forecast, forecast_of
from iclscope.bayes_test.language import LanguageLearner
from iclscope.bayes_test.learners import Function
from iclscope.bayes_test.records import Form
from iclscope.calls.isolation import evaluating
from iclscope.evaluation.rollouts import Cursor, check_finite
from iclscope.prompts import Tokens
from iclscope.tasks.base import Task

Steps = Float[Tensor, "batch steps"]

_TOKENS = 2**15  # That a model reads at once.


@dataclass(frozen=True)
class Reading:
    """At each step: the forecast's outputs, and the answer with its log-probability and rank."""

    outputs: Float[Tensor, "batch steps outputs"]
    answers: Tensor
    log_probs: Steps
    ranks: Steps
    defined: Bool[Tensor, "batch steps"]
    form: Form
    half: bool
    gaussian: bool

    @property
    def real(self) -> bool:
        return self.form != "probabilities"

    @staticmethod
    def of(forecasts: Iterable[Forecast], answers: Tensor) -> "Reading":
        """The forecasts come one at a time, since a density can be large."""
        steps, half, gaussian = [], True, True
        for forecast, answer in zip(forecasts, answers.unbind(1), strict=True):
            log_prob, rank = forecast.log_prob(answer), forecast.rank(answer)
            steps.append((forecast.outputs, log_prob, rank, forecast.defined))
            half &= forecast.half
            gaussian &= forecast.could_be_gaussian()
        outputs, log_probs, ranks, defined = (
            torch.stack(parts, 1) for parts in zip(*steps, strict=True)
        )
        return Reading(outputs, answers, log_probs, ranks, defined, forecast.form, half, gaussian)


def forecasts_along(
    learner: Any, task: Task, whole: Tokens, prefixes: Iterable[Tokens], steps: int
) -> Iterator[Forecast]:
    """Forecast the query of each of `steps` prefixes, of which the last is `whole`.

    A model or an exact predictor gives them all in one pass over the whole prompts.
    """
    layout = task.layout
    if isinstance(learner, Function):
        return map(learner.forecast, prefixes)
    if isinstance(learner, LanguageLearner):
        return learner.forecasts_along(task.examples(whole)[1], steps)
    is_model = isinstance(learner, nn.Module)
    half = is_model and any(weight.dtype.itemsize < 4 for weight in learner.parameters())
    if hasattr(learner, "decode_step") and not is_model:
        outputs = _read_on(learner, whole, [prefix.shape[1] for prefix in prefixes])
    else:
        places = list(range(whole.shape[1])[layout.answers])
        kept = list(range(-steps, 0))
        if len(places) > steps + 1:  # It answers every token.
            kept = [places.index(prefix.shape[1] - 1) for prefix in prefixes]
        blocks = whole.split(max(1, _TOKENS // whole.shape[1]))
        outputs = torch.cat([_at_every_answer(learner, block)[:, kept] for block in blocks])
    return (forecast_of(step, layout.real, half) for step in outputs.unbind(1))


def _read_on(learner: Any, whole: Tokens, ends: list[int]) -> Tensor:
    cursor = Cursor(learner)
    pieces = whole.tensor_split(ends[:-1], 1)
    return torch.stack([cursor.read(piece) for piece in pieces], 1)


def _at_every_answer(learner: Any, tokens: Tokens) -> Tensor:
    if not isinstance(learner, nn.Module):
        return check_finite(learner(tokens))
    device = next(learner.parameters(), tokens).device
    with evaluating(learner):
        return check_finite(learner(tokens.to(device)).cpu())
