"""What a user's class gives, checked and put in the types that the loop takes.

`who` names the class or its method, for the message.
"""

import math
from collections.abc import Mapping
from dataclasses import astuple
from typing import Any, cast

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from iclscope.errors import UserError
from iclscope.prompts import Layout
from iclscope.tasks.base import Symmetry
from iclscope.uncertainty import Variance

_MAX_SPLITS = 4  # A report has colours for so many.
_MAX_VALUES = 64


def layout(who: str, given: Any) -> Layout:
    if not isinstance(given, Layout):
        raise UserError(
            f"{who} has no layout. Set self.layout = iclscope.Layout(vocabulary, classes, length)."
        )
    whole = all(isinstance(value, int) and value >= 0 for value in astuple(given))
    if not whole or min(given.length, given.fields, given.answer_stride) < 1:
        fix = "Use whole numbers, with length, fields and answer_stride from 1"
    elif not (given.real or 2 <= given.classes <= given.vocabulary):
        fix = "Answers are tokens too, so choose classes from 2 to vocabulary"
    elif given.length - 1 not in range(given.length)[given.answers]:
        fix = "The query comes last, so make the last position one that has an answer"
    else:
        return given
    raise UserError(f"{who} has {given}, which no model can take. {fix}.")


def splits(who: str, given: Any) -> dict[str, str]:
    if not (_is_named(given) and 2 <= len(given) <= _MAX_SPLITS):
        raise UserError(
            f"{who}.splits is not a dict of 2 to {_MAX_SPLITS} lower-case names. Write it like "
            '{"train": "seen tasks", "held_out": "new tasks"}, with the training split first.'
        )
    return {name: str(phrase) for name, phrase in given.items()}


def probes(who: str, given: Any) -> dict[str, list[float]]:
    if _is_named(given) and not given.keys() & {"grid", "split", "size", "generator"}:
        found = {kind: np.ravel(values).tolist() for kind, values in given.items()}
        if all(0 < len(values) <= _MAX_VALUES for values in found.values()) and all(
            isinstance(v, int | float) and 0 <= v < math.inf for vs in found.values() for v in vs
        ):
            return found
    raise UserError(
        f"{who}.probes does not map lower-case names (not grid, split, size or generator) to at "
        f'most {_MAX_VALUES} numbers from 0. Write it like {{"noise": [0, 0.1, 0.5]}}.'
    )


def exchangeable(who: str, given: Any, is_sequence: bool, layout: Layout) -> Symmetry | None:
    if is_sequence:
        choices = ["examples"] if layout.real else ["examples", "transitions"]
    else:
        choices = ["examples", "context"]
    if given is None or (isinstance(given, str) and given in choices):
        return cast(Symmetry | None, given)
    raise UserError(
        f"{who}.exchangeable is {given!r}. With this layout, set it to "
        f"{' or '.join(map(repr, choices))}, or leave it out."
    )


def prompts(who: str, given: Any, size: int, layout: Layout) -> tuple[Tensor, Tensor]:
    """Tokens with one field may lack that axis, and a prompt may end early, at any answer."""
    tokens, targets = _pair(who, given, "tokens, targets")
    fields = tokens.shape[2:] or (1,)
    answers = range(layout.length)[layout.answers]
    last = tokens.shape[1] - 1 if tokens.ndim > 1 else -1
    if tokens.shape[:1] != (size,) or fields != (layout.fields,) or last not in answers:
        raise _misshapen(who, "tokens", tokens, (size, layout.length, layout.fields))
    if targets.shape != (expected := (size, answers.index(last) + 1)):
        raise _misshapen(who, "targets", targets, expected)
    if layout.real:
        tokens, targets = tokens.float(), targets.float()
        if not (tokens.isfinite().all() and targets.isfinite().all()):
            raise UserError(f"{who} gave a NaN or an infinity. Return finite numbers.")
        return tokens, targets
    for what, values, bound in (("tokens", tokens, "vocabulary"), ("targets", targets, "classes")):
        low, high, count = values.min().item(), values.max().item(), getattr(layout, bound)
        if values.is_floating_point() or low < 0 or high >= count:
            raise UserError(
                f"{who} gave {what} from {low} to {high}, and the layout has {bound}={count}. "
                f"Return integers from 0 to {count - 1}, or change the layout."
            )
    return tokens.long(), targets.long()


def log_probs(
    who: str, given: Any, shape: tuple[int, ...]
) -> Float[Tensor, "batch answers classes"]:
    """From probabilities. Where all are zero or NaN, as after 0/0, the predictor is undefined."""
    if not isinstance(given, Tensor | np.ndarray):
        raise UserError(f"{who} gave a {type(given).__name__}. Return a tensor of probabilities.")
    probs = _tensor(given).double()
    if probs.shape != shape:
        raise _misshapen(who, "probabilities", probs, shape)
    probs = probs.masked_fill(probs.isnan().all(-1, keepdim=True), 0)
    total = probs.sum(-1, keepdim=True)
    if not ((probs >= 0).all() and (((total - 1).abs() < 1e-3) | (total == 0)).all()):
        raise UserError(
            f"{who} gave values that are negative or do not sum to 1 over the classes. Return "
            "probabilities, not logits."
        )
    return (probs / total.masked_fill(total == 0, 1)).log()


def moments(who: str, given: Any, shape: tuple[int, ...]) -> Variance:
    """The predictor's variance is not split, so all of it counts as aleatoric."""
    mean, variance = (part.double() for part in _pair(who, given, "mean, variance"))
    for what, part in (("a mean", mean), ("a variance", variance)):
        if part.shape != shape:
            raise _misshapen(who, what, part, shape)
    if not (mean.isfinite().all() and variance.isfinite().all() and (variance > 0).all()):
        raise UserError(f"{who} gave a NaN, an infinity or a variance of 0 or less. Correct it.")
    return Variance(variance, variance, torch.zeros_like(variance), mean)


def _is_named(given: Any) -> bool:
    """Its keys become file names, and are typed in commands."""
    return isinstance(given, Mapping) and all(
        isinstance(name, str) and name.isidentifier() and name == name.lower() for name in given
    )


def _pair(who: str, given: Any, names: str) -> tuple[Tensor, Tensor]:
    is_pair = isinstance(given, tuple | list) and len(given) == 2
    if not (is_pair and all(isinstance(part, Tensor | np.ndarray) for part in given)):
        raise UserError(f"{who} did not give two tensors. End it with: return {names}")
    return _tensor(given[0]), _tensor(given[1])


def _tensor(given: Any) -> Tensor:
    return given.detach().cpu() if isinstance(given, Tensor) else torch.from_numpy(given.copy())


def _misshapen(who: str, what: str, given: Tensor, expected: tuple[int, ...]) -> UserError:
    return UserError(
        f"{who} gave {what} of shape {tuple(given.shape)}, where the layout calls for "
        f"{expected}. Change one of the two."
    )
