"""The forward recursion over only the states that can emit each token.

Those states are the nodes of a lattice, and the pairs of them at neighbouring tokens its edges. A
GINC document has about 12 edges a token, where the full recursion has 10,000.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from iclscope.tasks.hmm.mixture import Mixture

TINY = torch.finfo(torch.float64).tiny  # Divides a likelihood of zero without making NaN.
_WORKING = 2**20  # Edge weights prepared at once: they stay in the cache.


class _Layers(NamedTuple):
    """For each position: its nodes' sequence and state, and the edges that arrive at them."""

    rows: tuple[Tensor, ...]
    states: tuple[Tensor, ...]
    sources: tuple[Tensor, ...]
    targets: tuple[Tensor, ...]
    weights: tuple[Tensor, ...]


class Lattice:
    """A mixture's tables, arranged for the recursion over a lattice."""

    def __init__(self, mixture: Mixture, smoothing: float, restart: bool) -> None:
        self._mixture = mixture
        self._restart = restart
        # For each token: how many states can emit it, and where they begin in `_emitters`.
        emits = (mixture.emission > 0).any(0).T
        self._counts = emits.sum(1)
        self._emitters = emits.nonzero()[:, 1]
        self._firsts = _starts(self._counts)
        # With concepts last, an edge reads one contiguous row of each table.
        self._transitions = mixture.smoothed(smoothing).transition.flatten(1).T.contiguous()
        self._emitted = mixture.emission.permute(2, 1, 0)[emits]
        self._deterministic = bool((self._emitted == 1).all())

    def advance(
        self,
        states: Float[Tensor, "batch concepts states"],
        tokens: Int[Tensor, "batch length"],
        likelihoods: Float[Tensor, "batch length concepts"],
        lowest: Float[Tensor, " batch"],
        stride: int,
    ) -> Float[Tensor, "batch concepts states"]:
        """Carry the posterior over states from the first token to the last.

        The likelihood of each token after the first is written into `likelihoods`. Every `stride`
        tokens, `lowest` is lowered to the least probability of a state that is still possible.
        """
        batch, length, concepts = likelihoods.shape
        edges = self._counts[tokens].double().square().mean().item()
        span = max(1, int(_WORKING / (batch * max(edges, 1) * max(concepts, 8))))
        for begin in range(1, length, span):
            layers = self._build(tokens[:, begin - 1 : begin + span])
            if begin == 1:
                alpha = states[layers.rows[0], :, layers.states[0]]
            totals = states.new_zeros(len(layers.rows) - 1, batch, concepts)
            steps = zip(
                totals, layers.rows[1:], layers.sources, layers.targets, layers.weights, strict=True
            )
            for t, (total, row, source, target, weight) in enumerate(steps, begin):
                flow = alpha.index_select(0, source).mul_(weight)
                alpha = flow.new_zeros(len(row), concepts).index_add_(0, target, flow)
                total.index_add_(0, row, alpha)
                alpha /= total.index_select(0, row).clamp_(min=TINY)
                if t % stride == 0:
                    lowest.scatter_reduce_(0, row, least_positive(alpha), "amin")
            likelihoods[:, begin : begin + span] = totals.transpose(0, 1)
        states = torch.zeros_like(states)
        states[layers.rows[-1], :, layers.states[-1]] = alpha
        return states

    def _build(self, tokens: Int[Tensor, "batch length"]) -> _Layers:
        """Lay out the lattice of these tokens.

        A cell is one token of one sequence. Cells, nodes and edges are in order of position.
        """
        batch, length = tokens.shape
        cells = tokens.T.flatten()
        sizes = self._counts[cells]
        cell, slot = _enumerate(sizes)
        token = cells.take(cell)
        entry = self._firsts.take(token) + slot
        state = self._emitters.take(entry)
        position = cell // batch
        nodes = sizes.view(length, batch).sum(1)
        place = torch.arange(len(cell)) - _starts(nodes).take(position)

        # A node has an edge from each node of the cell before it in its sequence.
        target, slot = _enumerate(F.pad(sizes, (batch, 0)).take(cell))
        source = F.pad(_starts(sizes), (batch, 0)).take(cell).index_select(0, target) + slot
        moves = (state * self._mixture.states).index_select(0, source)
        weight = self._transitions.index_select(0, moves.add_(state.index_select(0, target)))
        if self._restart:
            after = token[source] == self._mixture.delimiter
            weight[after] = self._mixture.start.T[state[target[after]]]
        if not self._deterministic:
            weight *= self._emitted[entry[target]]
        if self._restart:
            at = token[target] == self._mixture.delimiter
            weight[at] = 1 / self._counts[self._mixture.delimiter].double()

        edges = (sizes[:-batch] * sizes[batch:]).view(-1, batch).sum(1).tolist()
        return _Layers(
            rows=(cell - position * batch).split(nodes.tolist()),
            states=state.split(nodes.tolist()),
            sources=place.index_select(0, source).split(edges),
            targets=place.index_select(0, target).split(edges),
            weights=weight.split(edges),
        )


def least_positive(probabilities: Float[Tensor, "rows *rest"]) -> Float[Tensor, " rows"]:
    """Return the least positive entry of each row, or 1 where all are zero."""
    return probabilities.where(probabilities > 0, 1).flatten(1).amin(1)


def _starts(sizes: Int[Tensor, " groups"]) -> Int[Tensor, " groups"]:
    return sizes.cumsum(0) - sizes


def _enumerate(
    sizes: Int[Tensor, " groups"],
) -> tuple[Int[Tensor, " items"], Int[Tensor, " items"]]:
    """Lay groups of these sizes end to end, and return each item's group and its place in it."""
    group = torch.repeat_interleave(sizes)
    return group, torch.arange(len(group)).sub_(_starts(sizes).index_select(0, group))
