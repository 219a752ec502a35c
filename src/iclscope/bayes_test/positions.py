"""How much one example counts, by where it stands in the prompt. For a Bayesian it is all one."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from iclscope.bayes_test.learners import predicted
from iclscope.bayes_test.measures import movement
from iclscope.bayes_test.records import Estimate, Position
from iclscope.bayes_test.tolerance import NOTHING, bootstrap, ratio
from iclscope.bayes_test.trial import ExampleTrial
from iclscope.prompts import Tokens

_POSITIONS = 7


def weights_by_position(trial: ExampleTrial, learner: Any, prompts: int) -> list[Position]:
    """Put the query with its answer among the most examples that fit, at each of a few places.

    The list is empty if the learner is already sure of those answers.
    """
    n = trial.sizes[-1]
    places = np.unique(np.linspace(trial.task.fewest, n, _POSITIONS).round()).astype(int).tolist()
    own = _weights(trial, learner, places, prompts)
    exact = _weights(trial, trial.reference, places, prompts) if trial.reference else {}
    return [
        {
            "position": place,
            "weight": weight,
            "exact_weight": exact[place]["value"] if exact else None,
        }
        for place, weight in own.items()
    ]


def _weights(
    trial: ExampleTrial, learner: Any, places: list[int], prompts: int
) -> dict[int, Estimate]:
    n = trial.sizes[-1]
    inputs, answers = (part[:prompts] for part in trial.context(n))
    answer = trial.answer(n)[:prompts]
    if trial.returns:  # A step that stays would count twice, so it goes to another state.
        answer = answer.where(answer != answers[:, -1], (answer + 1) % trial.task.layout.classes)
    before = predicted(learner, trial.task.write(inputs, answers), trial.real)
    found = {}
    for place in places:
        after = predicted(learner, _inserted(trial, inputs, answers, answer, place), trial.real)
        moved, movable = movement(before, after, answer, trial.real)
        if movable.mean() > NOTHING:
            found[place] = bootstrap(ratio, moved, movable)
    return found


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
