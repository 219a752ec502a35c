"""The keys and values of tokens that a model has read, from which it can read on."""

import copy
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Int
from torch import Tensor

_ATTENTION_LAYERS = {"DynamicLayer", "DynamicSlidingWindowLayer"}


@dataclass(frozen=True)
class Prefix:
    """A `transformers` cache for some rows. A pass adds to it in place, so give a pass a copy."""

    cache: Any

    def __post_init__(self) -> None:
        if not {type(layer).__name__ for layer in self.cache.layers} <= _ATTENTION_LAYERS:
            raise NotImplementedError("Only a cache of keys and values can be shared.")

    def __getitem__(self, rows: Int[Tensor, " rows"]) -> "Prefix":
        """Return a copy that has these rows. One may come many times."""
        chosen = copy.deepcopy(self.cache)
        chosen.reorder_cache(rows)
        return Prefix(chosen)

    def repeated(self, count: int) -> "Prefix":
        """Return a copy of a prefix of one row, with that row `count` times."""
        if count == 1:
            return Prefix(copy.deepcopy(self.cache))
        return self[torch.zeros(count, dtype=torch.long)]
