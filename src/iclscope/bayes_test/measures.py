"""What is measured of a learner after n examples: the terms behind each claim.

D is a prompt of n examples, p(· | D) the prediction for its query, and y one more answer.
"""

from typing import Any, NotRequired, TypedDict

import torch
from torch import Tensor

from iclscope.bayes_test import martingale
from iclscope.bayes_test.forecasts import Outputs, apart, sensitivity
from iclscope.bayes_test.learners import predicted
from iclscope.bayes_test.orders import Examples, reorder
from iclscope.bayes_test.trial import ExampleTrial, QueryTrial, Trial
from iclscope.seeds import stream


class Terms(TypedDict):
    """Each list has a value for each prompt. A key is absent where the trial cannot measure it.

    `noise` is how far `apart` two askings are, `order_gap` two orders, and `prompt_gap` two
    prompts' examples. `moved` is how far the query's own answer moves the prediction toward that
    answer, and `movable` how far it could.
    """

    outputs: list[list[float]]
    loss: list[float]
    scale: list[float]
    noise: NotRequired[float]
    prompt_gap: NotRequired[list[float]]
    order_gap: NotRequired[list[float]]
    moved: NotRequired[list[float]]
    movable: NotRequired[list[float]]
    drift: NotRequired[martingale.Drift]
    drift_on_a_repeat: NotRequired[martingale.Drift]


def untestable(trial: Trial, no_orders: str) -> dict[str, str]:
    """The claims that the trial cannot support, and why. `no_orders` says why it has no orders."""
    reasons = {}
    if trial.symmetry == "transitions":
        reasons["martingale"] = (
            "After its own draw the walk is in another state, so the question is not the same."
        )
    if trial.symmetry == "context":
        reasons["martingale"] = "An input may itself be evidence of the task."
    if isinstance(trial, QueryTrial):
        reason = "The learner answers only after a prompt of full length."
        reasons |= dict.fromkeys(("martingale", "contracts"), reason)
    if trial.symmetry is None:
        reasons |= dict.fromkeys(("exchangeable", "martingale", "contracts"), no_orders)
    return reasons | dict(trial.task.untestable)


def measure_reference(trial: Trial, n: int, skipped: set[str]) -> Terms:
    """Only the exact predictor's loss and weight, which the learner's are set beside."""
    now = trial.predict(trial.reference, n)
    terms = _loss_terms(trial, now, n)
    if isinstance(trial, ExampleTrial) and "contracts" not in skipped:
        _add_weight(terms, trial, trial.reference, now, n)
    return terms


def measure(trial: Trial, learner: Any, again: Any, n: int, skipped: set[str]) -> Terms:
    """`again` is the learner for a second asking, or None if it always answers alike."""
    now = trial.predict(learner, n)
    terms = _loss_terms(trial, now, n)
    if not isinstance(trial, ExampleTrial) or (isinstance(trial, QueryTrial) and n == 0):
        return terms
    generator = stream(trial.seed, "trial", n)

    def gap(tokens: Tensor) -> list[float]:
        return apart(now, predicted(learner, tokens, trial.real), trial.real).tolist()

    terms["noise"] = 0.0 if again is None else _noise(trial, again, now, n)
    if trial.has_inputs:
        terms["prompt_gap"] = gap(trial.with_other_examples(n))
    else:  # Partners have the same query, so the predictions are there already.
        terms["prompt_gap"] = apart(now, now[trial.partners(n)], trial.real).tolist()
    if n > 1 + trial.task.fewest and "exchangeable" not in skipped:
        reordered = _sorted(trial, n, generator)
        if not reordered.equal(trial.tokens(n)):  # Otherwise nothing would have been tested.
            terms["order_gap"] = gap(reordered)
    after = None if "contracts" in skipped else _add_weight(terms, trial, learner, now, n)
    if "martingale" not in skipped:
        if after is None or trial.real or trial.has_inputs:
            terms["drift"] = martingale.drift_with_inputs(trial, learner, n, now, generator)
        else:
            chances = martingale.outcomes(now, real=False)[1]
            terms["drift"] = martingale.drift_of_classes(now, chances, after)
        if n == 1 and trial.has_inputs and not trial.real:
            likeliest = now.argmax(-1)
            terms["drift_on_a_repeat"] = martingale.drift_on_a_repeat(trial, learner, likeliest)
    return terms


def _loss_terms(trial: Trial, now: Outputs, n: int) -> Terms:
    return {
        "outputs": now.tolist(),
        "loss": trial.loss(now, n).tolist(),
        "scale": sensitivity(now, trial.real).tolist(),
    }


def _noise(trial: Trial, again: Any, now: Outputs, n: int) -> float:
    """The prompts change places in the batch, in case the learner seeds itself."""
    second = predicted(again, trial.tokens(n).roll(1, 0), trial.real).roll(-1, 0)
    return apart(now, second, trial.real).mean().item()


def _sorted(trial: ExampleTrial, n: int, generator: torch.Generator) -> Tensor:
    assert trial.symmetry is not None
    inputs, answers = trial.context(n)
    context = Examples(inputs[:, :-1], answers)
    other = reorder(context, "sorted", trial.symmetry, generator, trial.task.fewest)
    return trial.task.write(torch.cat([other.inputs, inputs[:, -1:]], 1), other.answers)


def _add_weight(terms: Terms, trial: ExampleTrial, learner: Any, now: Outputs, n: int) -> Tensor:
    """Show the query with each answer y, and return the predictions after that.

    For classes the weight is p(y | D, y) − p(y | D) against 1 − p(y | D).
    """
    inputs, answers = trial.context(n)
    values, chances = martingale.outcomes(now, trial.real)
    after = martingale.after_each(trial, learner, n, inputs[:, -1], values)
    if trial.returns:  # Staying, and then being put back, would count twice.
        chances = chances * (values != answers[:, -1:])
    moved, movable = movement(now[:, None].expand_as(after), after, values, trial.real)
    terms["moved"] = (chances * moved).sum(1).tolist()
    terms["movable"] = (chances * movable).sum(1).tolist()
    return after


def movement(before: Outputs, after: Outputs, answers: Tensor, real: bool) -> tuple[Tensor, Tensor]:
    """How far each prediction moved toward an answer, and how far it could have."""
    if real:
        gaps = answers - before[..., 0]
        return gaps * (after - before)[..., 0], gaps.square()
    old, new = (part.gather(-1, answers[..., None])[..., 0].exp() for part in (before, after))
    return new - old, 1 - old
