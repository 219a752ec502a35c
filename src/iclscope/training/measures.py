"""A user's own measurement of a stored run, at each step whose weights it keeps."""

import math
from collections.abc import Callable, Sequence
from numbers import Real

import numpy as np
from torch import Tensor

from iclscope.errors import UserError
from iclscope.models.base import SequenceModel
from iclscope.runs.records import Measure
from iclscope.seeds import seeded_globals
from iclscope.tasks.base import Task

_LONGEST_NAME = 80  # Characters, which fit above a panel of the report.
_MOST_MEASURES = 32


def check_measure(name: object, function: object, stored: Sequence[Measure]) -> None:
    """Refuse a name that a report cannot show, or something that cannot be called."""
    if not isinstance(name, str):
        raise UserError(
            f"name is a {type(name).__name__}. Pass a name and then the function, like "
            "run.measure('norm', lambda model, task: ...)."
        )
    if not (name.strip() and name.isprintable() and len(name) <= _LONGEST_NAME):
        raise UserError(
            f"name={name!r:.90} cannot title a figure. Give one line of text, of at most "
            f"{_LONGEST_NAME} characters."
        )
    if not callable(function):
        raise UserError(
            f"function is a {type(function).__name__}. Pass a function of the model and the task, "
            "like lambda model, task: model.head.weight.norm()."
        )
    if len({name, *(measure["name"] for measure in stored)}) > _MOST_MEASURES:
        raise UserError(
            f"The run has {_MOST_MEASURES} measures, which is the most that its report draws. Use "
            "one of their names again, or delete its measures.json."
        )


def take_measure(
    name: str,
    function: Callable[[SequenceModel, Task], object],
    model_at: Callable[[int], SequenceModel],
    task: Task,
    steps: list[int],
) -> Measure:
    """Return `function(model, task)` at each step. One model is in memory at a time.

    The function meets the same global random numbers at every step, so its curve shows the model.
    """
    values = []
    for step in steps:
        with seeded_globals(task.seed):
            values.append(_as_number(function(model_at(step), task), name, step))
    return Measure(name=name, steps=steps, values=values)


def with_measure(stored: Sequence[Measure], new: Measure) -> list[Measure]:
    """Return the stored measures with `new`, which takes the place of one of the same name."""
    by_name = {measure["name"]: measure for measure in [*stored, new]}
    return list(by_name.values())


def _as_number(value: object, name: str, step: int) -> float:
    subject = f"At step {step:,}, the function of {name!r} returned"
    if isinstance(value, Tensor | np.ndarray | np.generic):
        if math.prod(value.shape) != 1:
            raise UserError(
                f"{subject} values of shape {tuple(value.shape)}, and nothing was stored. Return "
                "one number, such as their mean."
            )
        value = value.item()
    if not isinstance(value, Real):
        raise UserError(f"{subject} {value!r:.40}, and nothing was stored. Return one real number.")
    if not math.isfinite(value):
        raise UserError(f"{subject} {value}, and nothing was stored. Return a finite number.")
    return float(value)
