"""What is measured of a learner after n examples: the numbers behind each claim.

D is a prompt of n examples, p(· | D) the prediction for its query, and y one more answer.
"""

from typing import Any, NotRequired, TypedDict

import numpy as np
import torch
from torch import Tensor

from iclscope.bayes_test import martingale
from iclscope.bayes_test.forecasts import Outputs, prediction_gap, sensitivity
from iclscope.bayes_test.learners import predicted
from iclscope.bayes_test.orders import Examples, reorder
from iclscope.bayes_test.records import PositionWeight
from iclscope.bayes_test.tolerance import NOTHING, bootstrap, ratio
from iclscope.bayes_test.trial import ExampleTrial, QueryTrial, Trial
from iclscope.intervals import Estimate
from iclscope.prompts import Tokens
from iclscope.seeds import stream

_POSITIONS = 7


class Measures(TypedDict):
    """What was measured after some number of examples.

    Each list has a value for each prompt. A key is absent where the trial cannot measure it.

    Attributes:
        outputs: The prediction for the query.
        scale: The gap that a relative error of 1 in that prediction would give.
        noise: The mean gap between two askings.
        prompt_gap: The gap that another prompt's examples give.
        order_gap: The gap that sorting the examples gives.
        moved: How far the query's own answer moves the prediction toward that answer.
        movable: How far it could.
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
    """Return why each claim cannot be tested. `no_orders` is why the trial has no orders."""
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


def measure_reference(trial: Trial, n: int, skipped: set[str]) -> Measures:
    """Measure only the exact predictor's loss and weight, which the learner's are set beside."""
    now = trial.predict(trial.reference, n)
    measures = _loss_measures(trial, now, n)
    if isinstance(trial, ExampleTrial) and "contracts" not in skipped:
        _add_weight(measures, trial, trial.reference, now, n)
    return measures


def measure(trial: Trial, learner: Any, again: Any, n: int, skipped: set[str]) -> Measures:
    """Measure a learner after n examples.

    Args:
        again: The learner for a second asking, or None if it always answers alike.
        skipped: The claims that are not to be tested.
    """
    now = trial.predict(learner, n)
    measures = _loss_measures(trial, now, n)
    if not isinstance(trial, ExampleTrial) or (isinstance(trial, QueryTrial) and n == 0):
        return measures
    generator = stream(trial.seed, "trial", n)

    def gap(tokens: Tensor) -> list[float]:
        return prediction_gap(now, predicted(learner, tokens, trial.real), trial.real).tolist()

    measures["noise"] = 0.0 if again is None else _noise(trial, again, now, n)
    if trial.has_inputs:
        measures["prompt_gap"] = gap(trial.with_other_examples(n))
    else:  # Partners have the same query, so the predictions are there already.
        measures["prompt_gap"] = prediction_gap(now, now[trial.partners(n)], trial.real).tolist()
    if n > 1 + trial.task.fewest and "exchangeable" not in skipped:
        reordered = _sorted(trial, n, generator)
        if not reordered.equal(trial.tokens(n)):  # Otherwise nothing would have been tested.
            measures["order_gap"] = gap(reordered)
    after = None if "contracts" in skipped else _add_weight(measures, trial, learner, now, n)
    if "martingale" not in skipped:
        if after is None or trial.real or trial.has_inputs:
            measures["drift"] = martingale.drift_with_inputs(trial, learner, n, now, generator)
        else:
            chances = martingale.outcomes(now, real=False)[1]
            measures["drift"] = martingale.drift_of_classes(now, chances, after)
        if n == 1 and trial.has_inputs and not trial.real:
            likeliest = now.argmax(-1)
            measures["drift_on_a_repeat"] = martingale.drift_on_a_repeat(trial, learner, likeliest)
    return measures


def _loss_measures(trial: Trial, now: Outputs, n: int) -> Measures:
    return {
        "outputs": now.tolist(),
        "loss": trial.loss(now, n).tolist(),
        "scale": sensitivity(now, trial.real).tolist(),
    }


def _noise(trial: Trial, again: Any, now: Outputs, n: int) -> float:
    """The prompts change places in the batch, in case the learner seeds itself."""
    second = predicted(again, trial.tokens(n).roll(1, 0), trial.real).roll(-1, 0)
    return prediction_gap(now, second, trial.real).mean().item()


def _sorted(trial: ExampleTrial, n: int, generator: torch.Generator) -> Tensor:
    assert trial.symmetry is not None
    inputs, answers = trial.context(n)
    context = Examples(inputs[:, :-1], answers)
    other = reorder(context, "sorted", trial.symmetry, generator, trial.task.fewest)
    return trial.task.write(torch.cat([other.inputs, inputs[:, -1:]], 1), other.answers)


def _add_weight(
    measures: Measures, trial: ExampleTrial, learner: Any, now: Outputs, n: int
) -> Tensor:
    """Show the query with each answer y, and return the predictions after that.

    For classes the weight is p(y | D, y) − p(y | D) against 1 − p(y | D).
    """
    inputs, answers = trial.context(n)
    values, chances = martingale.outcomes(now, trial.real)
    after = martingale.after_each(trial, learner, n, inputs[:, -1], values)
    if trial.returns:  # Staying, and then being put back, would count twice.
        chances = chances * (values != answers[:, -1:])
    moved, movable = _movement(now[:, None].expand_as(after), after, values, trial.real)
    measures["moved"] = (chances * moved).sum(1).tolist()
    measures["movable"] = (chances * movable).sum(1).tolist()
    return after


def _movement(
    before: Outputs, after: Outputs, answers: Tensor, real: bool
) -> tuple[Tensor, Tensor]:
    """Return how far each prediction moved toward an answer, and how far it could have."""
    if real:
        gaps = answers - before[..., 0]
        return gaps * (after - before)[..., 0], gaps.square()
    old, new = (part.gather(-1, answers[..., None])[..., 0].exp() for part in (before, after))
    return new - old, 1 - old


def weights_by_position(trial: ExampleTrial, learner: Any, prompts: int) -> list[PositionWeight]:
    """Measure how much one example counts, by where it stands. For a Bayesian it is all one.

    The query with its answer is put among the most examples that fit, at each of a few places. The
    list is empty if the learner is already sure of those answers.
    """
    evenly = np.linspace(trial.task.fewest, trial.sizes[-1], _POSITIONS)
    places = np.unique(evenly.round()).astype(int).tolist()
    own = _weights_at(trial, learner, places, prompts)
    exact = _weights_at(trial, trial.reference, places, prompts) if trial.reference else {}
    return [
        {
            "position": place,
            "weight": weight.record(),
            "exact_weight": exact[place].value if exact else None,
        }
        for place, weight in own.items()
    ]


def _weights_at(
    trial: ExampleTrial, learner: Any, places: list[int], prompts: int
) -> dict[int, Estimate]:
    n = trial.sizes[-1]
    inputs, answers = (part[:prompts] for part in trial.context(n))
    answer = trial.answer(n)[:prompts]
    if trial.returns:  # A step that stays would count twice, so it goes to another state.
        answer = answer.where(answer != answers[:, -1], (answer + 1) % trial.task.layout.classes)
    before = predicted(learner, trial.task.write(inputs, answers), trial.real)
    weights = {}
    for place in places:
        after = predicted(learner, _inserted(trial, inputs, answers, answer, place), trial.real)
        moved, movable = _movement(before, after, answer, trial.real)
        if movable.mean() > NOTHING:
            weights[place] = bootstrap(ratio, moved, movable)
    return weights


def _inserted(
    trial: ExampleTrial, inputs: Tensor, answers: Tensor, answer: Tensor, place: int
) -> Tokens:
    """A walk takes a step from its last state and one back, at its nearest visit to that state."""
    if not trial.returns:
        longer = torch.cat([inputs[:, :place], inputs[:, -1:], inputs[:, place:]], 1)
        shown = torch.cat([answers[:, :place], answer[:, None], answers[:, place:]], 1)
        return trial.task.write(longer, shown)
    walks = []
    for walk, step in zip(answers.tolist(), answer.tolist(), strict=True):
        visits = [index + 1 for index, state in enumerate(walk) if state == walk[-1]]
        cut = min(visits, key=lambda visit: abs(visit - place))
        walks.append([*walk[:cut], step, walk[-1], *walk[cut:]])
    return trial.task.write(torch.cat([inputs, inputs[:, :2]], 1), torch.tensor(walks))
