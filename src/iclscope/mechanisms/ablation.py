"""Mean ablation: how much the loss rises when a site or a head says the same for every prompt.

The mean is taken at each position, over other prompts than those that are scored.
"""

from collections.abc import Callable, Mapping, Sequence

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float
from torch import Tensor

from iclscope.likelihoods import likelihood_of
from iclscope.mechanisms.estimates import Search, ends
from iclscope.mechanisms.heads import excess
from iclscope.mechanisms.network import Network
from iclscope.mechanisms.records import AblationRow, CircuitRow, HeadRow
from iclscope.mechanisms.sample import Sample
from iclscope.models.sites import Edit
from iclscope.seeds import stream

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
        self.intact = self._losses(lambda _: {})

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
        return self._losses(lambda _: {site: self._means[site].expand_as}) - self.intact

    def without_heads(self, heads: Sequence[Head]) -> Losses:
        """Return the increase in each prompt's loss when these heads are ablated together."""
        return self._without(heads, torch.ones(len(self._tokens), len(heads), dtype=torch.bool))

    def without_some_of(self, heads: Sequence[Head], count: int) -> Losses:
        """The same, when each prompt loses `count` of these heads, drawn for it at random."""
        generator = stream(self._sample.seed, "explain", "control heads")
        ranks = torch.rand(len(self._tokens), len(heads), generator=generator).argsort(1)
        return self._without(heads, ranks < count)

    def _without(self, heads: Sequence[Head], chosen: Bool[Tensor, "prompts heads"]) -> Losses:
        masks = {}
        for layer in self._network.head_layers:
            is_ablated = torch.zeros(len(chosen), layer.heads, dtype=torch.bool)
            for (own_layer, head), for_prompts in zip(heads, chosen.T, strict=True):
                if own_layer == layer.layer:
                    is_ablated[:, head] = for_prompts
            if is_ablated.any():
                masks[layer.site] = is_ablated

        def edits(rows: slice) -> dict[str, Edit]:
            return {site: _replacing(mask[rows], self._means[site]) for site, mask in masks.items()}

        return self._losses(edits) - self.intact

    def _losses(self, edits_for: Callable[[slice], Mapping[str, Edit]]) -> Losses:
        network = self._network
        passes = network.passes(self._tokens)
        outputs = torch.cat([network.predict(self._tokens[own], edits_for(own)) for own in passes])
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

    def row(site: str, head: Head | None, increases: Losses) -> AblationRow:
        increase = search.mean(increases)
        return {
            "step": step,
            "site": site,
            "layer": head[0] if head else None,
            "head": head[1] if head else None,
            "loss_increase": increase.value,
            "interval": ends(increase),
        }

    found = [row(site, None, ablator.without_site(site)) for site in sites]
    for head in heads:
        layer, _ = head
        found.append(row(site_of_layer[layer], head, ablator.without_heads([head])))
    return found


def leading_heads(scores: Sequence[HeadRow], count: int) -> list[Head]:
    """Return the `count` heads that lie furthest above uniform on any pattern, in running order."""
    ranked = sorted(scores, key=excess, reverse=True)
    distinct = dict.fromkeys((row["layer"], row["head"]) for row in ranked)
    return sorted(list(distinct)[:count])


def ablate_circuit(
    ablator: Ablator, pattern: str, heads: Sequence[Head], others: Sequence[Head], search: Search
) -> CircuitRow:
    """Ablate these heads together, since each may cover for the rest. The control is to ablate as
    many of the `others`, if there are so many."""
    increases = ablator.without_heads(heads)
    increase = search.mean(increases)
    gains = ablator.gains()
    row: CircuitRow = {
        "pattern": pattern,
        "heads": [list(head) for head in heads],
        "loss_increase": increase.value,
        "interval": ends(increase),
        "share": None,
        "share_interval": None,
        "others_increase": None,
        "over_others": None,
    }
    if search.mean(gains).low > 0:
        share = search.ratio(increases, gains)
        row["share"] = share.value
        row["share_interval"] = ends(share)
    if len(others) >= len(heads):
        control = ablator.without_some_of(others, len(heads))
        row["others_increase"] = control.mean().item()
        row["over_others"] = ends(search.mean(increases - control))
    return row


def _replacing(
    is_ablated: Bool[Tensor, "batch heads"], mean: Float[Tensor, "length width"]
) -> Edit:
    """Make the edit that puts the mean into the columns of each prompt's ablated heads."""
    columns = is_ablated.repeat_interleave(mean.shape[-1] // is_ablated.shape[1], 1)[:, None]
    return lambda value: torch.where(columns.to(value.device), mean.to(value), value)
