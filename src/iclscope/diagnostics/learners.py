"""A user's function or estimator as a learner: a task's tokens in, and checked outputs out."""

import copy
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from iclscope.errors import UserError
from iclscope.prompts import Tokens
from iclscope.tasks.base import Task

Blame = Callable[[], AbstractContextManager[Any]]

_ROUNDING = 1e-2  # In the sum of probabilities, which may have been in half precision.
_LEAST_VARIANCE = 1e-12


class Function:
    """`function(draws)` gives probabilities, and `function(x, y, query)` a mean and a variance.

    `blame` is put around each call, and may turn the function's own errors into messages.
    """

    def __init__(
        self, function: Callable[..., Any], task: Task, blame: Blame = nullcontext
    ) -> None:
        self._function, self._task, self._blame = function, task, blame

    def __call__(self, tokens: Tokens) -> Float[Tensor, "batch 1 outputs"]:
        inputs, answers = (part.clone() for part in self._task.examples(tokens))
        given = (inputs[:, :-1], answers, inputs[:, -1]) if inputs[0, 0].numel() else (answers,)
        with self._blame():
            output = self._function(*given)
        where = f"for {len(tokens)} prompts of {answers.shape[1]} examples"
        if self._task.layout.real:
            return _moments(output, len(tokens), where)[:, None]
        return _probabilities(output, (len(tokens), self._task.layout.classes), where).log()[
            :, None
        ]


def is_estimator(learner: object) -> bool:
    return hasattr(learner, "fit") and hasattr(learner, "predict")


def refitted(estimator: Any) -> Callable[[Tensor, Tensor, Tensor], tuple[np.ndarray, np.ndarray]]:
    """A regressor in scikit-learn's style, of which a copy is fitted to each prompt."""

    def one(x: np.ndarray, y: np.ndarray, query: np.ndarray) -> tuple[float, float]:
        if not len(y):
            raise UserError("An estimator needs at least one example. Give it longer prompts.")
        (fitted := copy.deepcopy(estimator)).fit(x, y)
        try:
            mean, deviation = fitted.predict(query[None], return_std=True)
        except TypeError as error:
            raise UserError(
                f"{type(estimator).__name__} has no predict(X, return_std=True). Use an estimator "
                "that has, or a function of x, y and query that gives a mean and a variance."
            ) from error
        return np.asarray(mean).item(), np.asarray(deviation).item() ** 2

    def function(*batch: Tensor) -> tuple[np.ndarray, np.ndarray]:
        mean, variance = np.array(list(map(one, *(part.double().numpy() for part in batch)))).T
        return mean, variance

    return function


def _probabilities(output: Any, shape: tuple[int, int], where: str) -> Tensor:
    values = _numbers(output, shape, where, "a probability for each class of each prompt")
    sums = values.sum(-1, keepdim=True)
    if (values < 0).any() or ((sums - 1).abs() > _ROUNDING).any():
        worst = values[((sums[:, 0] - 1).abs() - values.amin(-1).clamp(max=0)).argmax()]
        shown = ", ".join(f"{value:.3g}" for value in worst[:6].tolist())
        raise UserError(
            f"The learner gave numbers that are no probabilities {where}, such as {shown}. Each "
            "row must be at least 0 and sum to 1. If they are logits, return their softmax."
        )
    return values / sums


def _moments(output: Any, size: int, where: str) -> Tensor:
    if not (isinstance(output, tuple | list) and len(output) == 2):
        raise UserError(
            f"The learner gave a {type(output).__name__} {where}. Return a pair: the mean and the "
            "variance for each query."
        )
    mean = _numbers(output[0], (size,), where, "a mean for each query")
    spread = [float(output[1])] * size if getattr(output[1], "ndim", 0) == 0 else output[1]
    variance = _numbers(spread, (size,), where, "a variance for each query")
    if (variance < 0).any():
        raise UserError(
            f"The learner gave a negative variance {where}. If it is a logarithm, return its exp."
        )
    return torch.stack([mean, variance.clamp(min=_LEAST_VARIANCE).log()], -1)


def _numbers(output: Any, shape: tuple[int, ...], where: str, wanted: str) -> Tensor:
    try:
        values = output if isinstance(output, Tensor) else torch.from_numpy(np.array(output, float))
    except (TypeError, ValueError) as error:
        raise UserError(
            f"The learner gave a {type(output).__name__} {where}. Return a tensor or an array, "
            f"with {wanted}."
        ) from error
    if values.shape != shape:
        raise UserError(
            f"The learner gave the wrong shape {where}: {tuple(values.shape)}, and not {shape}. "
            f"Return {wanted}."
        )
    if not values.isfinite().all():
        raise UserError(f"The learner gave NaN or an infinity {where}. Return finite numbers.")
    return values.detach().cpu().double()
