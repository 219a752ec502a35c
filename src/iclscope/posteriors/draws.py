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


def split_draws(
    likelihood: Likelihood, draws: Iterable[Any], cause: str
) -> tuple[Tensor, Decomposition]:
    """The first draw's point, and the split over all. `cause` says why they might not differ."""
    points: list[Tensor] = []
    count, differ = 0, False

    def compared() -> Iterator[Any]:
        nonlocal count, differ
        for draw in draws:
            count, point = count + 1, likelihood.point(draw)
            points[:] = points or [point]
            differ = differ or not torch.equal(point, points[0])
            yield draw

    split = likelihood.split(compared())
    if count > 1 and not differ and points[0].numel():
        message = f"Every sample gives the same prediction, so EU is 0. {cause}"
        warnings.warn(message, IdenticalDrawsWarning, stacklevel=4)
    return points[0], split


def joined(predictions: Iterable[tuple[Tensor, Decomposition]]) -> tuple[Tensor, Decomposition]:
    """Those of several batches become one, on the CPU."""
    parts = list(predictions)
    if not parts:
        raise UserError("x is empty. Pass at least one batch. A generator is empty after one use.")
    if len(parts) == 1:
        return parts[0]
    points, splits = zip(*parts, strict=True)
    if len(shapes := {tuple(split.total.shape[1:]) for split in splits}) > 1:
        raise UserError(
            f"The batches have predictions at {' and at '.join(map(str, sorted(shapes)[:2]))} "
            "positions, which cannot be joined. Pad them to one length, or predict on each alone."
        )
    return torch.cat([point.cpu() for point in points]), concatenate(splits)
