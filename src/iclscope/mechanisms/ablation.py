"""Mean ablation: how much the loss rises when a site or a head says the same for every prompt.

The mean is taken at each position, over other prompts than those that are scored.
"""

from collections.abc import Mapping, Sequence

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from iclscope.intervals import Estimate
from iclscope.likelihoods import likelihood_of
from iclscope.mechanisms.estimates import Search, ends
from iclscope.mechanisms.heads import excess
from iclscope.mechanisms.network import Network
from iclscope.mechanisms.records import AblationRow, CircuitRow, HeadRow
from iclscope.mechanisms.sample import Sample
from iclscope.models.sites import Edit

Head = tuple[int, int]  # A layer, and a head's number within it.
Losses = Float[Tensor, " prompts"]


class Ablator:
    """Measures a model's loss on the first `count` edited prompts, whole and with parts ablated.

    Attributes:
        intact: Each prompt's loss with nothing ablated.
    """

    def __init__(
        self, network: Network, sample: Sample, means: Mapping[str, Tensor], count: int
    ) -> None:
        self._network = network
        self._sample = sample
        self._means = means
        self._tokens = sample.edited.tokens[:count]
        self._targets = sample.edited.targets[:count, sample.scored_answers]
        self.intact = self._losses({})

    def gains(self) -> Losses:
        """Return how far each prompt's loss lies below that of a constant prediction.

        The constant is the best one for the decoded prompts.
        """
        layout = self._sample.layout
        others = self._sample.decoded.targets[:, self._sample.scored_answers].flatten()
        if layout.real:
            constant = (self._targets - others.mean()).square()
        else:
            counts = others.bincount(minlength=layout.classes) + 1.0
            constant = -F.normalize(counts, 1, 0).log()[self._targets]
        return constant.mean(1) - self.intact

    def without_site(self, site: str) -> Losses:
        """Return the increase in each prompt's loss when a whole site is ablated."""
        return self._losses({site: self._means[site].expand_as}) - self.intact

    def without_heads(self, heads: Sequence[Head]) -> Losses:
        """Return the increase in each prompt's loss when these heads are ablated together."""
        edits = {}
        for layer in self._network.head_layers:
            is_ablated = torch.tensor([(layer.layer, head) in heads for head in range(layer.heads)])
            if is_ablated.any():
                edits[layer.site] = _replacing(is_ablated, self._means[layer.site])
        return self._losses(edits) - self.intact

    def _losses(self, edits: Mapping[str, Edit]) -> Losses:
        passes = self._network.passes(self._tokens)
        outputs = torch.cat([self._network.predict(self._tokens[rows], edits) for rows in passes])
        likelihood = likelihood_of(self._sample.layout)
        point = likelihood.point(likelihood.draw(outputs[:, self._sample.scored_answers]))
        return likelihood.loss(point, self._targets).mean(1)


def ablate_each(
    ablator: Ablator,
    network: Network,
    sites: Sequence[str],
    heads: Sequence[Head],
    step: int | None,
    search: Search,
) -> list[AblationRow]:
    """Ablate each of these sites and heads by itself."""
    search = search.times(len(sites) + len(heads))
    site_of_layer = {layer.layer: layer.site for layer in network.head_layers}

    def row(site: str, head: int | None, increases: Losses) -> AblationRow:
        increase = search.mean(increases)
        return {
            "step": step,
            "site": site,
            "head": head,
            "loss_increase": increase.value,
            "interval": ends(increase),
        }

    found = [row(site, None, ablator.without_site(site)) for site in sites]
    for layer, head in heads:
        found.append(row(site_of_layer[layer], head, ablator.without_heads([(layer, head)])))
    return found


def leading_heads(scores: Sequence[HeadRow], count: int) -> list[Head]:
    """Return the `count` heads that lie furthest above uniform on any pattern, in running order."""
    ranked = sorted(scores, key=excess, reverse=True)
    distinct = dict.fromkeys((row["layer"], row["head"]) for row in ranked)
    return sorted(list(distinct)[:count])


def ablate_circuit(
    ablator: Ablator, network: Network, pattern: str, heads: Sequence[Head], search: Search
) -> CircuitRow:
    """Ablate these heads together, since each may cover for the rest, and then all the others."""
    increases = ablator.without_heads(heads)
    increase = search.mean(increases)
    gains = ablator.gains()
    share: Estimate | None = None
    if search.mean(gains).low > 0:
        share = search.ratio(increases, gains)
    every = [(layer.layer, head) for layer in network.head_layers for head in range(layer.heads)]
    others = [head for head in every if head not in heads]
    return {
        "pattern": pattern,
        "heads": [list(head) for head in heads],
        "loss_increase": increase.value,
        "interval": ends(increase),
        "share": share.value if share else None,
        "share_interval": ends(share) if share else None,
        "others_increase": ablator.without_heads(others).mean().item() if others else None,
    }


def _replacing(is_ablated: Tensor, mean: Float[Tensor, "length width"]) -> Edit:
    """Make the edit that puts the mean into the columns of these heads."""
    columns = is_ablated.repeat_interleave(mean.shape[-1] // len(is_ablated))
    return lambda value: torch.where(columns.to(value.device), mean.to(value), value)
