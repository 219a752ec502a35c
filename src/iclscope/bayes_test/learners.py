"""Getting forecasts from any learner, and making a learner of a user's function or estimator."""

import copy
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn

from iclscope.bayes_test.forecasts import (
    SAMPLES,
    Density,
    Forecast,
    Moments,
    Probabilities,
    Samples,
    forecast_of,
)
from iclscope.bayes_test.language import LanguageLearner
from iclscope.calls.isolation import evaluating
from iclscope.calls.meaning import (
    half_precision_of,
    improper_rows,
    predicted_rows,
    require_variance,
)
from iclscope.errors import UserError
from iclscope.evaluation.rollouts import Cursor, check_finite, predict
from iclscope.prompts import Tokens
from iclscope.seeds import seeded_globals
from iclscope.tasks.base import OpaquePromptsError, Task

Blame = Callable[[], AbstractContextManager[Any]]

UNDEFINED = (
    "The learner gave NaN or an infinity, or no probability to any class. Return finite numbers, "
    "except after an answer to which it gave a probability of zero."
)

_LEAST_VARIANCE = 1e-12
_FEWEST_SAMPLES = 20
_TOKENS = 2**15  # That a model reads at once.


class FunctionLearner:
    """Calls a user's function with the examples of each prompt, and reads what it returns.

    It gets `(draws)` where examples have no inputs, `(x, y, query)` where they have, and `(tokens)`
    where the task does not say what its examples are. `blame` is put around each call, and may
    turn the function's own errors into messages. Unless it `may_be_undefined`, NaN is an error.
    """

    def __init__(
        self, function: Callable[..., Any], task: Task, blame: Blame = nullcontext
    ) -> None:
        self._function = function
        self._task = task
        self._blame = blame
        weights = function.parameters() if isinstance(function, nn.Module) else ()
        self._device = next((weight.device for weight in weights), torch.device("cpu"))
        self.may_be_undefined = False
        self.draws_its_own = False

    def __call__(self, tokens: Tokens) -> Float[Tensor, "batch 1 outputs"]:
        return self.forecast(tokens).outputs[:, None]

    @torch.no_grad()
    def forecast(self, tokens: Tokens) -> Forecast:
        """Return the function's forecast of each query, once it is seen to make sense."""
        arguments, where = self._arguments(tokens)
        with self._blame():
            output = self._function(*(part.to(self._device, copy=True) for part in arguments))
            if self._task.layout.real:
                found = _of_numbers(output, len(tokens), where)
            else:
                found = _of_classes(output, (len(tokens), self._task.layout.classes), where)
        if not (self.may_be_undefined or found.defined.all()):
            raise UserError(UNDEFINED)
        self.draws_its_own = found.form in ("density", "samples")
        return replace(found, outputs=_filled(found))

    def draw(self, tokens: Tokens, generator: torch.Generator) -> Tensor:
        """Draw an answer to each query from the function's own density or samples."""
        with seeded_globals(int(torch.randint(2**62, (), generator=generator))):
            return self.forecast(tokens).draw(1)[:, 0]

    def _arguments(self, tokens: Tokens) -> tuple[tuple[Tensor, ...], str]:
        """Return the function's arguments, and words for them that a message can use."""
        try:
            inputs, answers = self._task.examples(tokens)
        except OpaquePromptsError:
            plain = tokens if self._task.layout.fields > 1 else tokens[..., 0]
            return (plain,), f"for {len(tokens)} prompts of {tokens.shape[1]} tokens"
        where = f"for {len(tokens)} prompts of {answers.shape[1]} examples"
        if inputs[0, 0].numel():
            return (inputs[:, :-1], answers, inputs[:, -1]), where
        return (answers,), where


def predicted(learner: Any, tokens: Tokens, real: bool) -> Tensor:
    """Return any learner's outputs at the query, with a model's logits made log-probabilities."""
    outputs = predict(learner, tokens)
    return outputs if real else outputs.log_softmax(-1)


def moments_at(learner: Any, tokens: Tokens) -> Forecast:
    """Return any learner's forecast of a real answer at the query."""
    if isinstance(learner, FunctionLearner):
        return learner.forecast(tokens)
    outputs = predict(learner, tokens)
    return Moments(outputs, outputs.isfinite().all(-1))


def forecasts_along(
    learner: Any, task: Task, whole: Tokens, prefixes: Iterable[Tokens], steps: int
) -> Iterator[Forecast]:
    """Forecast the query of each of `steps` prefixes, of which the last is `whole`.

    A model or an exact predictor gives them all in one pass over the whole prompts.
    """
    layout = task.layout
    if isinstance(learner, FunctionLearner):
        return map(learner.forecast, prefixes)
    if isinstance(learner, LanguageLearner):
        return learner.forecasts_along(task.examples(whole)[1], steps)
    is_model = isinstance(learner, nn.Module)
    half = is_model and any(weight.dtype.itemsize < 4 for weight in learner.parameters())
    if hasattr(learner, "decode_step") and not is_model:
        cursor = Cursor(learner)
        ends = [prefix.shape[1] for prefix in prefixes]
        outputs = torch.stack([cursor.read(part) for part in whole.tensor_split(ends[:-1], 1)], 1)
    else:
        places = list(range(whole.shape[1])[layout.answers])
        kept = list(range(-steps, 0))
        if len(places) > steps + 1:  # It answers every token.
            kept = [places.index(prefix.shape[1] - 1) for prefix in prefixes]
        blocks = whole.split(max(1, _TOKENS // whole.shape[1]))
        outputs = torch.cat([_at_every_answer(learner, block)[:, kept] for block in blocks])
    return (forecast_of(step, layout.real, half) for step in outputs.unbind(1))


def _at_every_answer(learner: Any, tokens: Tokens) -> Tensor:
    if not isinstance(learner, nn.Module):
        return check_finite(learner(tokens))
    device = next(learner.parameters(), tokens).device
    with evaluating(learner):
        return check_finite(learner(tokens.to(device)).cpu())


def is_estimator(learner: object) -> bool:
    """Whether the learner is in scikit-learn's style."""
    return hasattr(learner, "fit") and hasattr(learner, "predict")


def refitted(estimator: Any) -> Callable[[Tensor, Tensor, Tensor], tuple[np.ndarray, np.ndarray]]:
    """Return a function that fits a copy of a scikit-learn regressor to each prompt."""

    def fit_and_predict(x: np.ndarray, y: np.ndarray, query: np.ndarray) -> tuple[float, float]:
        if not len(y):
            raise UserError("An estimator needs at least one example. Give it longer prompts.")
        fitted = copy.deepcopy(estimator)
        fitted.fit(x, y)
        try:
            mean, deviation = fitted.predict(query[None], return_std=True)
        except TypeError as error:
            raise UserError(
                f"{type(estimator).__name__} has no predict(X, return_std=True). Use an estimator "
                "that has, or a function of x, y and query that gives a mean and a variance."
            ) from error
        return np.asarray(mean).item(), np.asarray(deviation).item() ** 2

    def function(*batch: Tensor) -> tuple[np.ndarray, np.ndarray]:
        arrays = [part.double().numpy() for part in batch]
        mean, variance = np.array(list(map(fit_and_predict, *arrays))).T
        return mean, variance

    return function


def _filled(forecast: Forecast) -> Tensor:
    """Return the outputs, made uniform or standard where they are not defined."""
    blank = torch.zeros_like(forecast.outputs)
    if forecast.form == "probabilities":
        blank = blank.log_softmax(-1)
    return forecast.outputs.where(forecast.defined[:, None], blank)


def _of_classes(output: Any, shape: tuple[int, int], where: str) -> Forecast:
    wanted = "a probability for each class of each prompt"
    if isinstance(output, torch.distributions.Categorical):
        output = output.probs
    values = _tensor(output, where, wanted)
    if _are_samples(values, shape[0]) and not values.is_floating_point() and values.shape != shape:
        return _frequencies(values.long(), shape[1], where)
    values = _shaped(values, shape, where, wanted)
    defined = predicted_rows(values)
    wrong = improper_rows(values)
    if wrong.any():
        shown = ", ".join(f"{value:.3g}" for value in values[wrong][0, :6].tolist())
        raise UserError(
            f"The learner gave numbers that are no probabilities {where}, such as {shown}. Each "
            "row must be at least 0 and sum to 1. If they are logits, return their softmax."
        )
    half = half_precision_of(values[defined]) is not None
    return Probabilities((values / values.sum(-1, keepdim=True)).log(), defined, half)


def _frequencies(samples: Tensor, classes: int, where: str) -> Forecast:
    """Half a count is added to each class, which takes the bias out of a frequency's logarithm."""
    if samples.min() < 0 or samples.max() >= classes:
        raise UserError(
            f"The learner gave samples from {samples.min()} to {samples.max()} {where}. Return "
            f"classes from 0 to {classes - 1}."
        )
    counts = torch.full((len(samples), classes), 0.5, dtype=torch.float64)
    counts.scatter_add_(1, samples, torch.ones_like(samples, dtype=torch.float64))
    return Probabilities(F.normalize(counts, 1).log(), torch.ones(len(samples), dtype=torch.bool))


def _of_numbers(output: Any, size: int, where: str) -> Forecast:
    if hasattr(output, "log_prob"):
        return _density(output, size, where)
    if isinstance(output, Tensor | np.ndarray) and _are_samples(output, size):
        samples = _tensor(output, where, "samples").double()
        found = _moments(samples.mean(1), samples.var(1))
        return Samples(found.outputs, found.defined, samples=samples)
    if not (isinstance(output, tuple | list) and len(output) == 2):
        shape = tuple(getattr(output, "shape", ()))
        given = f"{type(output).__name__} {shape}" if shape else type(output).__name__
        raise UserError(
            f"The learner gave a {given} {where}. Return a pair of the mean and the variance for "
            f"each query, a torch distribution, or at least {_FEWEST_SAMPLES} samples for each."
        )
    mean, variance = (_tensor(part, where, "a number for each query") for part in output)
    mean = _shaped(mean, (size,), where, "a mean for each query")
    variance = variance.expand(size) if variance.ndim == 0 else variance
    variance = _shaped(variance, (size,), where, "a variance for each query")
    require_variance(variance, "The learner")
    return _moments(mean, variance)


def _density(distribution: Any, size: int, where: str) -> Forecast:
    """Its moments come from samples, unless it has finite ones of its own."""
    sample = distribution.sample((1,))
    _shaped(sample[0], (size,), where, "a distribution whose batch shape is one number a query")
    found = None
    with suppress(AttributeError, NotImplementedError):
        moments = (distribution.mean, distribution.variance)
        found = _moments(*(part.detach().cpu().double() for part in moments))
    if found is None or not found.defined.any():
        samples = distribution.sample((SAMPLES,)).cpu().double()
        found = _moments(samples.mean(0), samples.var(0))
    return Density(found.outputs, found.defined, found.half, distribution=distribution, like=sample)


def _moments(mean: Tensor, variance: Tensor) -> Moments:
    outputs = torch.stack([mean, variance.clamp(min=_LEAST_VARIANCE).log()], -1)
    defined = outputs.isfinite().all(-1)
    return Moments(outputs, defined, half_precision_of(mean[defined]) is not None)


def _are_samples(values: Tensor | np.ndarray, size: int) -> bool:
    return values.ndim == 2 and len(values) == size and values.shape[1] >= _FEWEST_SAMPLES


def _tensor(output: Any, where: str, wanted: str) -> Tensor:
    if isinstance(output, Tensor):
        return output.detach().cpu()
    try:
        return torch.from_numpy(np.array(output))
    except (TypeError, ValueError) as error:
        raise UserError(
            f"The learner gave a {type(output).__name__} {where}. Return a tensor or an array, "
            f"with {wanted}."
        ) from error


def _shaped(values: Tensor, shape: tuple[int, ...], where: str, wanted: str) -> Tensor:
    if values.shape != shape:
        raise UserError(
            f"The learner gave the wrong shape {where}: {tuple(values.shape)}, and not {shape}. "
            f"Return {wanted}."
        )
    return values.double()
