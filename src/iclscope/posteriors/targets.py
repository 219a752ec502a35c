"""Checking a guessed likelihood against the targets that came with a batch."""

from typing import Any

from torch import nn

from iclscope.calls.batches import _IGNORED, _required, targets_of
from iclscope.errors import UserError

_ROUNDING = 0.01  # In the sum of a soft label.


def require_class_targets(model: nn.Module, batch: Any, positions: int, outputs: int) -> None:
    """Refuse targets that the logits of a classifier with so many outputs could not be fitted to.

    One logit needs zeros and ones. Several need one class, or a distribution over the classes.
    """
    if isinstance(batch, tuple | list) and len(batch) <= _required(model):
        return  # All of it is input.
    if (targets := targets_of(batch, positions * outputs)) is None:
        return
    rows = targets.detach().cpu().double().reshape(positions, outputs)
    rows = rows[(rows.isfinite() & (rows != _IGNORED)).all(1) & (rows != 0).any(1)]
    if (rows >= 0).all() and ((rows.sum(1) - 1).abs() <= _ROUNDING).all():
        return
    if ((rows == 0) | (rows == 1)).all():
        raise UserError(
            "Some targets mark several classes at once, so the outputs are not the logits of rival "
            "classes. Pass likelihood='bernoulli', or for regression noise_variance."
        )
    raise UserError(
        f"The targets are real numbers, from {rows.min():.3g} to {rows.max():.3g}, and not "
        "classes. For regression, pass noise_variance, the variance of the targets around the "
        "model's predictions. If the outputs are logits, pass likelihood='bernoulli' or "
        "'categorical'."
    )
