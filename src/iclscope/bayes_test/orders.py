"""The same examples in other orders, each of which the task finds exactly as likely."""

from collections import defaultdict
from itertools import pairwise
from typing import Literal, NamedTuple

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from iclscope.tasks.base import Symmetry

# Shuffling hides a bias toward recent examples, so examples are also sorted by their answers.
Order = Literal["shuffled", "reversed", "sorted"]
ORDERS: tuple[Order, ...] = ("shuffled", "reversed", "sorted")


class Examples(NamedTuple):
    """A batch of prompts, each of n inputs and their n answers."""

    inputs: Tensor
    answers: Tensor

    def rows(self, chosen: slice | Tensor) -> "Examples":
        """Return some of the prompts."""
        return Examples(self.inputs[chosen], self.answers[chosen])

    def columns(self, chosen: slice) -> "Examples":
        """Return some of each prompt's examples."""
        return Examples(self.inputs[:, chosen], self.answers[:, chosen])

    def differ_from(self, other: "Examples") -> Bool[Tensor, " batch"]:
        """Whether each prompt differs from the other batch's in any input or answer."""
        inputs = (self.inputs != other.inputs).flatten(1).any(1)
        return inputs | (self.answers != other.answers).any(1)


def reorder(
    examples: Examples,
    order: Order,
    symmetry: Symmetry,
    generator: torch.Generator,
    first: int = 0,
    ends: Int[Tensor, " batch"] | None = None,
) -> Examples:
    """Move each prompt's examples from `first` up to its end, and leave the others in place.

    Every second prompt is sorted upward, and the rest downward.
    """
    size, length = examples.answers.shape
    ends = torch.full((size,), length) if ends is None else ends
    rows = torch.arange(size)[:, None]
    places = torch.arange(length).expand(size, -1)
    if order == "shuffled":
        keys = torch.rand(size, length, generator=generator).double()
    elif order == "reversed":
        keys = -places.double()
    else:
        keys = examples.answers.double() * torch.where(rows % 2 == 0, 1, -1)
    if symmetry == "transitions":
        walks = map(_rewalk, examples.answers.tolist(), keys.tolist(), ends.tolist())
        return Examples(examples.inputs, torch.tensor(list(walks)))
    keys = keys.masked_fill(places < first, -torch.inf)
    keys = keys.masked_fill(places >= ends[:, None], torch.inf)
    chosen = keys.argsort(dim=1, stable=True)
    return Examples(examples.inputs[rows, chosen], examples.answers[rows, chosen])


def _rewalk(walk: list[int], keys: list[float], end: int) -> list[int]:
    """Leave each state by the same exits, in the order of their keys.

    Each state's last exit stays last. The walk then uses up every exit, by the BEST theorem.
    """
    exits: dict[int, list[int]] = defaultdict(list)
    for before, after in pairwise(range(end)):
        exits[walk[before]].append(after)
    waiting = {
        state: iter([*sorted(places[:-1], key=keys.__getitem__), places[-1]])
        for state, places in exits.items()
    }
    other = walk[:1]
    while len(other) < end:
        other.append(walk[next(waiting[other[-1]])])
    return other + walk[len(other) :]
