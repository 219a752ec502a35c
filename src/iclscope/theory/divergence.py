"""KL_j: how well each token of an example tells the prompt's concept from the others."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from iclscope.tasks.hmm.filter import Filter
from iclscope.tasks.hmm.mixture import Mixture
from iclscope.theory.prefixes import Prefixes


@dataclass(frozen=True)
class Divergence:
    """KL_j(θ*‖θ) and its sum over tokens 1 to j, for every θ, each with its standard error."""

    kl: Float[Tensor, " concepts"]
    kl_error: Float[Tensor, " concepts"]
    total: Float[Tensor, " concepts"]
    total_error: Float[Tensor, " concepts"]
    enumerated: bool


def divergences(mixture: Mixture, levels: Iterable[Prefixes]) -> Iterator[Divergence]:
    """For j = 1, 2, …: E KL(p_prompt(token j | prefix) ‖ p(token j | prefix, θ)).

    The prefix comes from the prompt distribution, and θ begins at its own start distribution.
    """
    exact = Filter(mixture)
    belief = exact.begin(1)
    total = mixture.prior.new_zeros(mixture.concepts)
    sampled = total[None]  # Each sampled prefix's sum so far, since its terms are correlated.
    for level in levels:
        belief = exact(level.tokens[:, -1:], belief[level.parents])
        p = level.next[:, None]
        each = (torch.xlogy(p, p) - torch.xlogy(p, belief.conditionals)).sum(-1).clamp(min=0)
        sampled = torch.zeros_like(each) if level.enumerated else sampled[level.parents] + each
        kl = level.mean(each)
        total = total + kl
        yield Divergence(kl, level.error(each), total, level.error(sampled), level.enumerated)
