"""One reading of whole prompts in each order, and everything that is found from it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from iclscope.bayes_test import joint
from iclscope.bayes_test.calibration import calibration
from iclscope.bayes_test.language import LanguageLearner
from iclscope.bayes_test.learners import UNDEFINED, Function
from iclscope.bayes_test.orders import Examples
from iclscope.bayes_test.priors import Candidate, distance
from iclscope.bayes_test.readings import Reading
from iclscope.bayes_test.records import Arithmetic, JointTest, OrderGap
from iclscope.bayes_test.tolerance import PRECISIONS
from iclscope.bayes_test.trial import ExampleTrial, Trial
from iclscope.errors import UserError

_REPEATED = 4  # One prompt in so many is read twice, to measure noise.


def read_whole_prompts(
    trial: Trial, learner: Any, again: Any, candidates: Sequence[Candidate], planted: bool
) -> JointTest:
    """Run the joint test, and measure calibration and the distance from each candidate.

    `again` is the learner for a second asking, or None if it always answers alike. With `planted`,
    there are landmarks too.
    """
    drawn = trial.read(learner)
    if isinstance(learner, Function):
        _check_defined(trial, drawn)
    arithmetic = _arithmetic(learner, drawn)
    precision = PRECISIONS[arithmetic]
    orders = joint.reorderings(trial, drawn)
    readings: list[tuple[Examples | None, Reading]] = [(None, drawn)]
    gaps: list[OrderGap] = []
    noise = None
    if isinstance(trial, ExampleTrial) and orders:
        noise = _noise(trial, again, trial.examples, drawn)
        for order, prompts in orders.items():
            other = trial.read(learner, prompts.examples)
            readings.append((prompts.examples, other))
            spread = noise.gap_with(_noise(trial, again, prompts.examples, other))
            if gap := joint.order_gap(order, prompts, drawn, other, spread, precision):
                gaps.append(gap)
    noise_kl = noise.kl if noise else 0.0
    return {
        "form": drawn.form,
        "arithmetic": arithmetic,
        "gaussian": drawn.gaussian,
        "impossible": 1 - joint.possible_steps(drawn)[:, :-1].all(1).double().mean().item(),
        "orders": gaps,
        "distances": [distance(trial, one, readings, noise_kl, precision) for one in candidates],
        "landmarks": joint.landmarks(trial, orders) if planted else [],
        "calibration": calibration(trial, drawn),
    }


def _arithmetic(learner: Any, reading: Reading) -> Arithmetic:
    if reading.half:
        return "half"
    return "full" if isinstance(learner, nn.Module | LanguageLearner) else "unknown"


def _noise(trial: ExampleTrial, again: Any, examples: Examples, first: Reading) -> joint.Noise:
    """The repeated prompts change places in the batch, in case the learner seeds itself."""
    if again is None:
        return joint.Noise(torch.zeros(1, dtype=torch.float64), 0.0)
    rows = torch.arange(trial.prompts).roll(1)[: max(joint.FEWEST, trial.prompts // _REPEATED)]
    return joint.Noise.between(first, rows, trial.read(again, examples.rows(rows)))


def _check_defined(trial: Trial, reading: Reading) -> None:
    """Refuse a NaN that no impossible answer excuses. Without every forecast, that is not known."""
    possible = joint.possible_steps(reading)
    expected = torch.cat([torch.ones_like(possible[:, :1]), possible[:, :-1]], 1)
    unexcused = joint.is_testable(trial) and (expected & ~reading.defined).any()
    if unexcused or not reading.defined.any():
        raise UserError(UNDEFINED)
