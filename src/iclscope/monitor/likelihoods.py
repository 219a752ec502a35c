"""Whether a head gives classes, one logit or real numbers."""

from typing import Any

from jaxtyping import Bool, Float
from torch import Tensor

from iclscope.errors import UserError, suggestion
from iclscope.monitor.batches import targets_of
from iclscope.monitor.heads import Tap

LIKELIHOODS = ("categorical", "bernoulli", "gaussian")


def choose_likelihood(asked: str | None, tap: Tap, batch: Any, noise_given: bool) -> str:
    """Check `asked`, or infer it from the head's width and the training targets in `batch`."""
    outputs = tap.head.out_features
    targets = aligned_targets(batch, tap(batch).keep, outputs)
    if asked is None:
        asked = "gaussian" if noise_given else _infer(outputs, targets, tap.varies)
    if asked not in LIKELIHOODS:
        raise UserError(f"likelihood={asked!r} is unknown. {suggestion(asked, LIKELIHOODS)}")
    if asked != "gaussian" and (outputs == 1) != (asked == "bernoulli"):
        raise UserError(
            f"likelihood={asked!r} does not fit a head with {outputs} outputs. Pass "
            "'bernoulli' for one logit, 'categorical' for several, or 'gaussian' for numbers."
        )
    if asked == "gaussian" and not (noise_given or tap.varies or targets is not None):
        raise UserError(
            "A regressor's noise is not known. Pass its training targets as seen=(x, y), or "
            "noise_variance, or return a (mean, variance) pair from forward."
        )
    return asked


def aligned_targets(
    batch: Any, keep: Bool[Tensor, "*batch"], outputs: int
) -> Float[Tensor, "*batch outputs"] | None:
    """A target for each output at each position. One a prompt serves for all its positions."""
    if (targets := targets_of(batch, keep.numel() * outputs)) is not None:
        return targets.float().reshape(*keep.shape, outputs)
    if keep.ndim == 2 and (targets := targets_of(batch, len(keep) * outputs)) is not None:
        return targets.float().reshape(len(keep), 1, outputs).expand(*keep.shape, outputs)
    return None


def _infer(outputs: int, targets: Tensor | None, varies: bool) -> str:
    if outputs > 1:
        soft_labels = targets is None or ((targets >= 0) & (targets <= 1)).all()
        return "categorical" if soft_labels else "gaussian"
    if targets is not None and ((targets == 0) | (targets == 1)).all():
        return "bernoulli"
    if targets is None and not varies:
        raise UserError(
            "The head has one output, which could be a number or a logit. For regression, pass "
            "seen=(x, y) or noise_variance. For a logit, pass likelihood='bernoulli'."
        )
    return "gaussian"
