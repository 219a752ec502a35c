"""Expectations over the tokens of one prompt example: by enumeration while few, then sampled."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from jaxtyping import Float, Int
from torch import Tensor

from iclscope.tasks.hmm.filter import Filter
from iclscope.tasks.hmm.mixture import Mixture


@dataclass(frozen=True)
class Prefixes:
    """Prefixes of one length, weighted by their probability, or equally if they are a sample.

    Each extends the prefix at `parents` in the set before. `next` is p_prompt(next token | prefix).
    """

    tokens: Int[Tensor, "n length"]
    parents: Int[Tensor, " n"]
    weights: Float[Tensor, " n"]
    next: Float[Tensor, "n tokens"]
    enumerated: bool

    def mean(self, values: Float[Tensor, "n *rest"]) -> Float[Tensor, "*rest"]:
        """The expectation of values that are given for each prefix."""
        return (self.weights * values.movedim(0, -1)).sum(-1)

    def error(self, values: Float[Tensor, "n *rest"]) -> Float[Tensor, "*rest"]:
        """The standard error of `mean`. One infinite value makes the mean infinite for certain."""
        if self.enumerated:
            return values.new_zeros(values.shape[1:])
        return (values.std(0) / math.sqrt(len(values))).nan_to_num(0)


def grow(
    concept: Mixture, start: Float[Tensor, " states"], samples: int, generator: torch.Generator
) -> Iterator[Prefixes]:
    """The prefixes of 0, 1, 2, … tokens from a mixture of one concept, begun at `start`.

    They are all listed while there are at most `samples` of positive probability.
    """
    exact = Filter(concept)
    belief = exact.begin(1, start)
    enumerated = True
    tokens = torch.empty(1, 0, dtype=torch.long)
    parents = torch.zeros(1, dtype=torch.long)
    weights = start.new_ones(1)
    while True:
        following = belief.conditionals[:, 0]
        yield Prefixes(tokens, parents, weights, following, enumerated)
        joint = weights[:, None] * following
        if not enumerated:
            parents = torch.arange(samples)
            last = torch.multinomial(following, 1, generator=generator)[:, 0]
        elif joint.count_nonzero() <= samples:
            parents, last = joint.nonzero(as_tuple=True)
            weights = joint[parents, last]
        else:
            parents = torch.multinomial(weights, samples, replacement=True, generator=generator)
            last = torch.multinomial(following[parents], 1, generator=generator)[:, 0]
            weights = start.new_full((samples,), 1 / samples)
            enumerated = False
        tokens = torch.cat([tokens[parents], last[:, None]], 1)
        belief = exact(last[:, None], belief[parents])
