"""Whether a learner expects its own next answer to leave its prediction as it is.

For classes that expectation is a sum. For a density or samples it is a mean over draws. A mean and
a variance do not fix it, so there it is bounded over every distribution that has them.
"""

from collections.abc import Callable
from typing import Any, TypedDict

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from iclscope.bayes_test.forecasts import Outputs, deviation, sensitivity, standardised
from iclscope.bayes_test.learners import moments_at, predicted
from iclscope.bayes_test.trial import ExampleTrial
from iclscope.evaluation.rollouts import predict_each
from iclscope.prompts import Tokens

Values = Float[Tensor, "prompts k"]

_OUTCOMES = 32  # The most classes that an expectation sums over. They are the likeliest.
_NODES = 5  # Of the Gauss-Hermite rule.
_FAR = (0.7, 2.0, 5.0, 12.0, 30.0, 100.0, 1000.0)  # More answers to try, in standard deviations.
_MARGIN = 2.0  # On a residual, for the answers between those that were tried.
_DRAWS = 8  # In each of two independent estimates.


class Drift(TypedDict):
    """How far a learner expects its own next answer to move each prompt's prediction.

    Attributes:
        change: The expected change, for a reader.
        update: The mean size of the change that one answer makes.
        at_least: A lower bound on the expected change. The verdict rests on it and on `at_most`.
        scale: As for `judge_gap`.
    """

    change: list[float]
    update: list[float]
    at_least: list[float]
    at_most: list[float]
    scale: list[float]


def outcomes(outputs: Outputs, real: bool) -> tuple[Tensor, Values]:
    """Return answers that the learner might give, and their chances. Real ones are Gaussian."""
    if real:
        nodes, weights = _gauss_hermite()
        values = outputs[:, :1] + deviation(outputs)[:, None].clamp(min=1e-2) * nodes
        return values, weights.expand_as(values)
    log_probs, classes = outputs.topk(min(_OUTCOMES, outputs.shape[-1]))
    return classes, log_probs.exp()


def _extended(trial: ExampleTrial, n: int, new: Tensor, answer: Tensor) -> Tokens:
    """Return the prompts of n examples with one more, whose input is `new`.

    A walk is then put back in its last state. That adds nothing to that state's own row.
    """
    inputs, answers = trial.context(n)
    added = [answer[:, None].to(answers)]
    if trial.returns:
        added.append(answers[:, -1:])
    longer = torch.cat([inputs[:, :-1], *[new[:, None]] * len(added), inputs[:, -1:]], 1)
    return trial.task.write(longer, torch.cat([answers, *added], 1))


def after_each(
    trial: ExampleTrial, learner: Any, n: int, new: Tensor, values: Tensor
) -> Float[Tensor, "prompts k outputs"]:
    """Return the prediction once the input `new` has had each of `values` as its answer."""
    variants = torch.stack([_extended(trial, n, new, y) for y in values.unbind(1)], 1)
    outputs = predict_each(learner, variants)
    return outputs if trial.real else outputs.log_softmax(-1)


def drift_of_classes(now: Outputs, chances: Values, after: Tensor) -> Drift:
    """Return the drift in total variation, given the prediction `after` each likely answer.

    Answers too unlikely to be summed over could move it by their chance.
    """
    changes = after.exp() - now.exp()[:, None]
    change = (chances[..., None] * changes).sum(1).abs().sum(-1) / 2
    update = (chances * changes.abs().sum(-1) / 2).sum(1)
    left = (1 - chances.sum(1)).clamp(min=0)
    return _listed(change, update, change - left, change + left, sensitivity(now, real=False))


def drift_on_a_repeat(trial: ExampleTrial, learner: Any, answer: Tensor) -> Drift:
    """Return the drift once the query itself has been shown with `answer`, and is shown again.

    A task's own prompts may never repeat an input, and so never reach what a learner does then.
    """
    inputs, answers = trial.context(1)

    def after(*shown: Tensor) -> Outputs:
        repeated = torch.cat([inputs[:, -1:]] * (len(shown) + 1), 1)
        tokens = trial.task.write(repeated, torch.stack(shown, 1).to(answers))
        return predicted(learner, tokens, real=False)

    now = after(answer)
    values, chances = outcomes(now, real=False)
    each = torch.stack([after(answer, value) for value in values.unbind(1)], 1)
    return drift_of_classes(now, chances, each)


def drift_with_inputs(
    trial: ExampleTrial, learner: Any, n: int, now: Outputs, generator: torch.Generator
) -> Drift:
    """Return the drift from one more example, which has a fresh input.

    For real answers, every second one has the query's own, where an answer moves it most.
    """
    inputs, answers = trial.context(n)
    new = trial.task.fresh_inputs(len(now), 1, generator)[:, 0].to(inputs)
    if trial.real:
        new[::2] = inputs[::2, -1]
    asked = trial.task.write(torch.cat([inputs[:, :-1], new[:, None]], 1), answers)
    if not trial.real:
        values, chances = outcomes(predicted(learner, asked, real=False), real=False)
        return drift_of_classes(now, chances, after_each(trial, learner, n, new, values))

    def changes(before: Outputs, values: Values) -> Float[Tensor, "2 prompts k"]:
        each = [moments_at(learner, _extended(trial, n, new, y)) for y in values.unbind(1)]
        after = torch.stack([one.outputs.where(one.defined[:, None], torch.nan) for one in each], 1)
        return _changes(before[:, None], after)

    forecast = moments_at(learner, asked)
    if forecast.form == "moments":
        return _for_any_distribution(now, forecast.outputs, changes)
    estimates = []
    for _ in range(2):
        before = moments_at(learner, trial.tokens(n)).outputs
        answers = moments_at(learner, asked).draw(_DRAWS)
        estimates.append(changes(before, answers)[0].nan_to_num(0))
    return _from_draws(now, *estimates)


def _changes(before: Outputs, after: Outputs) -> Tensor:
    """Return the change of the mean, in standard deviations, and that of the second moment about
    the old mean, in variances."""
    shift = standardised(before, after[..., 0])
    return torch.stack([shift, (after - before)[..., 1].expm1() + shift.square()])


def _for_any_distribution(
    now: Outputs, asked: Outputs, changes: Callable[[Outputs, Values], Tensor]
) -> Drift:
    """Fit each change as a + bz + cz², in the standardised answer z.

    Every distribution with the learner's moments gives that the mean a + c. If the fit is within
    r(1 + z²) everywhere, the change's own mean is within 2r of it.
    """
    nodes, weights = _gauss_hermite()
    far = torch.tensor(_FAR, dtype=torch.float64)
    z = torch.cat([nodes, far, -far])
    found = changes(now, asked[:, :1] + deviation(asked)[:, None] * z)
    usable = found.isfinite().all(2).all(0)
    found = found.nan_to_num(0, 0, 0)
    envelope = 1 + z.square()
    basis = torch.stack([torch.ones_like(z), z, z.square()]) / envelope
    coefficients = (found / envelope) @ torch.linalg.pinv(basis)
    slack = 2 * _MARGIN * (found / envelope - coefficients @ basis).abs().amax(-1)
    expected = (coefficients[..., 0] + coefficients[..., 2]).abs()
    # Rounding a mean moves the second moment only as far as the mean itself moves.
    shifts = found[0, :, :_NODES]
    of_mean = sensitivity(now, real=True)
    update = shifts.abs() @ weights
    scales = torch.stack([of_mean, 1 + 2 * update * of_mean])
    at_least = ((expected - slack) / scales).amax(0).clamp(min=0).where(usable, 0)
    at_most = ((expected + slack) / scales).amax(0).where(usable, torch.inf)
    return _listed((shifts @ weights).abs(), update, at_least, at_most, torch.ones_like(update))


def _from_draws(now: Outputs, first: Values, second: Values) -> Drift:
    """Each estimate takes its sign from the other, so that noise alone has a mean of zero.

    Only the mean's change is used. The variance's can rest on answers too rare to be drawn.
    """
    one = first.mean(1)
    other = second.mean(1)
    crossed = (one.sign() * other + other.sign() * one) / 2
    update = torch.cat([first, second], 1).abs().mean(1)
    unbounded = torch.full_like(update, torch.inf)
    return _listed(crossed, update, crossed, unbounded, sensitivity(now, real=True))


def _gauss_hermite() -> tuple[Tensor, Tensor]:
    """Return the nodes and weights of a rule for means under N(0, 1)."""
    nodes, weights = map(torch.from_numpy, np.polynomial.hermite_e.hermegauss(_NODES))
    return nodes, weights / weights.sum()


def _listed(
    change: Tensor, update: Tensor, at_least: Tensor, at_most: Tensor, scale: Tensor
) -> Drift:
    return {
        "change": change.tolist(),
        "update": update.tolist(),
        "at_least": at_least.tolist(),
        "at_most": at_most.tolist(),
        "scale": scale.tolist(),
    }
