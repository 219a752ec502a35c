"""Checks of the arguments that the posteriors and `Monitor` have in common."""

import math
from typing import Any

from torch import nn

from iclscope.errors import UserError


def require_model(model: Any, forward: Any = None) -> None:
    """Refuse a `model` that is no module, or a `forward` that cannot run one."""
    if not isinstance(model, nn.Module):
        raise UserError(f"model is a {type(model).__name__}. Pass an nn.Module.")
    if not (forward is None or callable(forward)):
        raise UserError("forward is not a function. Pass forward=lambda model, batch: ...")


def require_mask(mask: Any) -> None:
    """Refuse a `mask` that is neither None nor a function of the batch."""
    if not (mask is None or callable(mask)):
        raise UserError("mask is not a function. Pass mask=lambda batch: ...")


def positive_number(name: str, value: Any) -> float | None:
    """The argument `name` as a float that is finite and above 0. None stays None."""
    if value is None:
        return None
    number = _as_float(value)
    if not 0 < number < math.inf:
        raise UserError(f"{name}={value!r} is out of range. It must be a finite number above 0.")
    return number


def whole_number(name: str, value: Any, at_least: int = 1) -> int:
    """The argument `name` as an int of `at_least` or more."""
    number = _as_float(value)
    if not (number.is_integer() and number >= at_least):
        raise UserError(
            f"{name}={value!r} is out of range. It must be a whole number of at least {at_least}."
        )
    return int(number)


def training_positions(total: Any) -> float | None:
    """The argument `total`, a number of positions. None stays None."""
    if total is not None and not 1 <= _as_float(total) < math.inf:
        raise UserError(f"total={total!r} is not a number of positions. Pass at least 1, or None.")
    return None if total is None else float(total)


def _as_float(value: Any) -> float:
    """A number of Python, NumPy or PyTorch as a float, and anything else as NaN."""
    try:
        return math.nan if isinstance(value, str | bytes) else float(value)
    except (TypeError, ValueError, RuntimeError):
        return math.nan
