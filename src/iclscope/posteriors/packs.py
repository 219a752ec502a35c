"""Neighbouring weights as one flat vector, so that an update of many small tensors is one call."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from jaxtyping import Float
from torch import Tensor

Flat = Float[Tensor, " size"]

_LARGEST = 2**18  # Beyond this many weights, a call's overhead is less than the cost of packing.


def state_dtype(weight: Tensor) -> torch.dtype:
    """The type of a weight's optimiser state: its own, or float32 if that is wider."""
    return torch.promote_types(weight.dtype, torch.float32)


def packable_runs(weights: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    """Cut `weights` into runs that can share a pack, in order. A large weight stands alone."""
    run: list[Tensor] = []
    size = 0
    for weight in weights:
        is_alike = not run or (weight.dtype, weight.device) == (run[0].dtype, run[0].device)
        if run and (size + weight.numel() > _LARGEST or not is_alike):
            yield run
            run = []
            size = 0
        run.append(weight)
        size += weight.numel()
    if run:
        yield run


class Pack:
    """Copies between tensors shaped like `weights` and one vector, of at least float32.

    The weights keep their own memory, which a model may share, move or shard as it likes.
    """

    def __init__(self, weights: list[Tensor]) -> None:
        self.weights = weights
        self.device = weights[0].device
        self.dtype = state_dtype(weights[0])
        self._sizes = [weight.numel() for weight in weights]
        self.size = sum(self._sizes)
        self._buffer: Flat | None = None
        if len(weights) > 1:
            self._buffer = torch.empty(self.size, device=self.device, dtype=self.dtype)
            self._views = self.split(self._buffer)

    def split(self, flat: Flat) -> list[Tensor]:
        """Views of `flat`, in the shape of each weight."""
        parts = flat.split(self._sizes)
        return [part.view(w.shape) for part, w in zip(parts, self.weights, strict=True)]

    def gather(self, tensors: list[Tensor]) -> Flat:
        """A flat copy of tensors that are shaped like the weights. The caller may keep it."""
        if self._buffer is None:
            return tensors[0].to(self.device, self.dtype, copy=True).flatten()
        torch._foreach_copy_(self._views, tensors)
        return self._buffer.clone()

    def assign(self, flat: Flat) -> None:
        """Overwrite the weights with the values of `flat`."""
        if self._buffer is None:
            self.weights[0].copy_(flat.view(self.weights[0].shape))
        else:
            self._buffer.copy_(flat)
            torch._foreach_copy_(self.weights, self._views)

    @contextmanager
    def editing(self) -> Iterator[Flat]:
        """The weights as a vector to change in place, with as few copies as their layout allows."""
        first = self.weights[0]
        if self._buffer is not None:
            torch._foreach_copy_(self._views, self.weights)
            yield self._buffer
            torch._foreach_copy_(self.weights, self._views)
        elif first.dtype == self.dtype and first.is_contiguous():
            yield first.view(-1)
        else:
            flat = self.gather(self.weights)
            yield flat
            self.assign(flat)
