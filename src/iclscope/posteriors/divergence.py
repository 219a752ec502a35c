"""Noticing that IVON's training has diverged.

It seldom ends in NaN. As a rule the curvature falls, the noise that it allows swamps the weights,
and they wander off while the loss goes back to chance. The weights alone do not show this, since a
good model under a weak prior can be as large and as noisy. So the loss must agree.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from statistics import median
from typing import Any, TypedDict

import torch
from torch import Tensor

from iclscope.errors import NonFiniteError, UserError

_CHECK_EVERY = 25  # Steps. A check makes the host wait for a GPU.
_FIRST_STEPS = 5  # Their losses stand for the untrained model's.
_GROWN = 3  # The weights' size, over its first value, from which the loss is watched.
_GAIN = 0.05  # A loss that is not lower than the first by this share has not fallen.
_EXPLODED = 100  # Over the first loss. A loss scaler changes its factor by far less.

_REMEDY = (
    "Start again with the default beta2 and hess_init. If those diverge too, lower lr, raise ess "
    "or set clip_radius."
)

# For each group of weights, their means and their posterior standard deviations.
Gaussians = Callable[[], Sequence[tuple[Tensor, Tensor]]]


class DivergenceError(UserError, NonFiniteError):
    """Training has run away, and the model is no longer of use."""


class TrainingStart(TypedDict, total=False):
    """The size of the weights and the losses at the start of training, as far as they are known."""

    first_size: float | None
    first_losses: list[float]


class DivergenceWatch:
    """Follows one optimiser from its `start`, and changes nothing in training."""

    def __init__(self, start: TrainingStart | None = None) -> None:
        start = start or {}
        # Numbers stay on their device until they are needed.
        self._first_size: Tensor | float | None = start.get("first_size")
        self._first_losses: list[Tensor | float] = list(start.get("first_losses", ()))
        self._latest_losses: list[Tensor | float] = []
        self._has_grown = False

    def start(self) -> TrainingStart:
        """What it knows of the start of training, as JSON values."""
        size = math.nan if self._first_size is None else float(self._first_size)
        return {
            "first_size": size if math.isfinite(size) else None,
            "first_losses": _finite(self._first_losses),
        }

    def before_draw(self, gaussians: Gaussians) -> None:
        """Note the first size of the weights. Those that start at zero have their noise's."""
        parts = gaussians() if self._first_size is None else ()
        if parts:
            means, deviations = zip(*parts, strict=True)
            sizes = _root_mean_square(means), _root_mean_square(deviations)
            self._first_size = torch.maximum(*sizes)

    @contextmanager
    def seeing_losses(self, steps_taken: int) -> Iterator[None]:
        """Note the losses of a training block, in the first steps and once the weights have grown.

        An optimiser is not given the loss, so this takes the number that `backward` is called on.
        """
        if not self._wants_losses(steps_taken):
            yield
            return
        backward = torch.autograd.backward

        def noting(tensors: Any, *args: Any, **kwargs: Any) -> None:
            if isinstance(tensors, Tensor) and tensors.numel() == 1:
                self.note_loss(tensors.detach().clone(), steps_taken)
            backward(tensors, *args, **kwargs)

        torch.autograd.backward = noting
        try:
            yield
        finally:
            torch.autograd.backward = backward

    def note_loss(self, loss: Tensor | float, steps_taken: int) -> None:
        """Keep the loss of a training block, if it is one of those that are compared."""
        if self._wants_losses(steps_taken):
            losses = self._latest_losses if self._has_grown else self._first_losses
            losses.append(loss)

    def after_step(self, step: int, gaussians: Gaussians) -> None:
        """Raise a `DivergenceError` if a check is due and training has diverged."""
        if step % _CHECK_EVERY or self._first_size is None:
            return
        parts = gaussians()
        if not parts:
            return
        require_finite(parts)
        growth = float(_root_mean_square([mean for mean, _ in parts]) / self._first_size)
        self._has_grown = growth > _GROWN
        first = _finite(self._first_losses)
        latest = _finite(self._latest_losses)
        self._latest_losses = []
        if self._has_grown and first and latest and _is_lost(median(latest), median(first), parts):
            raise DivergenceError(
                f"IVON has diverged by step {step:,}: the weights are {growth:,.0f} times their "
                f"first size, and the loss has gone from {median(first):.3g} to "
                f"{median(latest):.3g}. {_REMEDY}"
            )

    def _wants_losses(self, steps_taken: int) -> bool:
        return steps_taken < _FIRST_STEPS or self._has_grown


def require_finite(parts: Sequence[tuple[Tensor, Tensor]]) -> None:
    """Raise a `DivergenceError` if a mean or a standard deviation is not a number."""
    if not all(mean.isfinite().all() and not std.isnan().any() for mean, std in parts):
        raise DivergenceError(f"IVON has diverged: the weights hold NaN or inf. {_REMEDY}")


def _is_lost(loss: float, first: float, parts: Sequence[tuple[Tensor, Tensor]]) -> bool:
    """Whether the loss has exploded, or has not fallen while most weights are within their noise.
    A plateau alone is no divergence."""
    if first > 0 and loss > _EXPLODED * first:
        return True
    swamped = sum(int((mean.abs() < std).sum()) for mean, std in parts)
    mostly_noise = 2 * swamped > sum(mean.numel() for mean, _ in parts)
    return mostly_noise and loss > first - _GAIN * abs(first)


def _finite(numbers: Sequence[Tensor | float]) -> list[float]:
    return [number for number in map(float, numbers) if math.isfinite(number)]


def _root_mean_square(tensors: Sequence[Tensor]) -> Tensor:
    norms = [torch.linalg.vector_norm(tensor).float().to(tensors[0].device) for tensor in tensors]
    return torch.stack(norms).norm() / sum(tensor.numel() for tensor in tensors) ** 0.5
