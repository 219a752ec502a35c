"""From a posterior's draws on each batch to one prediction."""

import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from iclscope.errors import UserError
from iclscope.likelihoods import Decomposition, Likelihood
from iclscope.uncertainty import concatenate


class IdenticalDrawsWarning(UserWarning):
    """The draws all give one prediction, so EU is 0 whatever the data."""


def decompose_draws(
    likelihood: Likelihood, draws: Iterable[Any], cause: str
) -> tuple[Tensor, Decomposition]:
    """The first draw's logits or mean, and the decomposition over all the draws.

    If they are all the same, it warns, with `cause` as the likely reason.
    """
    first_point: Tensor | None = None
    count = 0
    differ = False

    def compared() -> Iterator[Any]:
        nonlocal first_point, count, differ
        for draw in draws:
            count += 1
            if first_point is None:
                first_point = likelihood.point(draw)
            elif not differ:
                differ = not torch.equal(likelihood.point(draw), first_point)
            yield draw

    decomposition = likelihood.split(compared())
    assert first_point is not None
    if count > 1 and not differ and first_point.numel():
        message = f"Every sample gives the same prediction, so EU is 0. {cause}"
        warnings.warn(message, IdenticalDrawsWarning, stacklevel=4)
    return first_point, decomposition


def join_batches(
    predictions: Iterable[tuple[Tensor, Decomposition]],
) -> tuple[Tensor, Decomposition]:
    """The predictions of several batches as one, on the CPU. One batch's stays where it is."""
    parts = list(predictions)
    if not parts:
        raise UserError("x is empty. Pass at least one batch. A generator is empty after one use.")
    if len(parts) == 1:
        return parts[0]
    points, decompositions = zip(*parts, strict=True)
    shapes = sorted({tuple(part.total.shape[1:]) for part in decompositions})
    if len(shapes) > 1:
        raise UserError(
            f"The batches have predictions at {shapes[0]} and at {shapes[1]} positions, which "
            "cannot be joined. Pad them to one length, or predict on each alone."
        )
    return torch.cat([point.cpu() for point in points]), concatenate(decompositions)
