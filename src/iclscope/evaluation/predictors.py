"""`evaluate`: any predictor on a task's splits, with its output checked against the layout."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from iclscope.calls.isolation import evaluating
from iclscope.errors import UserError
from iclscope.evaluation.cases import TaskCases
from iclscope.evaluation.evaluator import Evaluator
from iclscope.evaluation.metrics import Metrics, Prediction
from iclscope.likelihoods import Decomposition, likelihood_of
from iclscope.posteriors.base import Posterior
from iclscope.prompts import Layout, Query
from iclscope.tasks.base import Task

_TOKENS = 2**14  # In one call of a predictor.


def evaluate(
    predictor: Callable[[Tensor], Any] | Posterior,
    task: Task,
    *,
    prompts: int | None = None,
    seed: int | None = None,
    samples: int = 64,
) -> dict[str, Metrics]:
    """A dict of metrics for each split. With `run.task`, the prompts are the run's own.

    Args:
        predictor: A model, an exact predictor, any function of tokens, or a posterior. For classes
            it gives logits or probabilities, batch × answers × classes. For real numbers it gives
            means, batch × answers, alone or paired with their variances. Where only the query is
            scored, it may leave out the axis of answers.
        task: From `make_task`, or a run's `task`.
        prompts: How many to score in each split.
        seed: Other prompts than those of the task's own seed.
        samples: Draws of the weights, for a posterior.
    """
    if not isinstance(task, Task):
        raise UserError(
            f"task is a {type(task).__name__}. Pass iclscope.make_task(...) or run.task."
        )
    if prompts is not None and prompts < 2:
        raise UserError(f"prompts={prompts} is too few to score. Ask for at least 2.")
    layout, seed = task.layout, task.seed if seed is None else seed
    if isinstance(predictor, Posterior):
        evaluator = Evaluator(
            likelihood_of(layout), posterior=predictor, samples=samples, seed=seed
        )
    elif callable(predictor):
        evaluator = Evaluator(likelihood_of(layout), partial(_predict, predictor, layout))
    else:
        raise UserError(
            f"predictor is a {type(predictor).__name__}. Pass a model, such as run.model(), or a "
            "function of tokens."
        )
    cases = TaskCases(task, prompts or task.reading_size, seed, max(1, _TOKENS // layout.length))
    return {split: evaluator.score(case) for split, case in cases.splits.items()}


def _predict(predictor: Callable[[Tensor], Any], layout: Layout, query: Query) -> Prediction:
    tokens, is_model = query.tokens.clone(), isinstance(predictor, nn.Module)
    own = getattr(predictor, "layout", layout) if is_model else layout
    if isinstance(own, Layout) and not own._covers(layout):
        raise UserError(f"The model was built for {own}, and the task has {layout}. Pass its own.")
    with evaluating(predictor) if is_model else nullcontext():  # type: ignore[arg-type]
        weight = next(predictor.parameters(), tokens) if is_model else tokens  # type: ignore[attr-defined]
        output = predictor(tokens.to(weight.device))
    every = (len(tokens), len(range(tokens.shape[1])[layout.answers]))
    query_alone = query.query_only or not layout.real
    shapes = [every, *([(len(tokens), 1), (len(tokens),)] if query_alone else [])]
    if not isinstance(output, Decomposition):
        output = (
            _moments(output, shapes) if layout.real else _logits(output, shapes, layout.classes)
        )
    return Prediction.of(likelihood_of(layout), output)


def _logits(output: Any, shapes: list[tuple[int, ...]], classes: int) -> Tensor:
    logits = _tensor(output, [(*shape, classes) for shape in shapes])
    if (logits.isnan() | logits.isposinf()).any():
        raise UserError("The predictor gave a NaN or +inf. Return logits or probabilities.")
    sums = logits.sum(-1)
    probabilities = (logits >= 0).all() and sums.any() and ((sums - 1).abs() * sums < 1e-2).all()
    return logits.log() if probabilities else logits


def _moments(output: Any, shapes: list[tuple[int, ...]]) -> tuple[Tensor, Tensor]:
    """A mean alone has an unknown variance."""
    if isinstance(output, tuple) and len(output) == 2:
        mean = _tensor(output[0], shapes)
        variance = torch.as_tensor(output[1]).to(mean).expand_as(mean)
    elif (mean := _tensor(output, [*shapes, (*shapes[0], 2)])).ndim == 3:
        mean, variance = mean[..., 0], mean[..., 1].exp()
    else:
        variance = torch.full_like(mean, math.nan)
    if not mean.isfinite().all():
        raise UserError("The predictor gave a NaN or an infinity. Return finite numbers.")
    return mean, variance


def _tensor(output: Any, shapes: list[tuple[int, ...]]) -> Tensor:
    shape = tuple(output.shape) if hasattr(output, "shape") else None
    if shape not in shapes:
        given = f"a {type(output).__name__}" if shape is None else f"shape {shape}"
        raise UserError(
            f"The predictor gave {given}, where the task calls for a tensor of shape {shapes[0]}: "
            "a prediction at each answer of each prompt."
        )
    return torch.as_tensor(output).detach().cpu().double()
