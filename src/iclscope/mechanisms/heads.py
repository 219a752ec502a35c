"""Head scores: the share of a head's attention that lies on a pattern.

A pattern is a mask over (query position i, key position j):

    previous    j = i − 1
    duplicate   token j is token i, and j < i
    induction   token j − 1 is token i, and j ≤ i (Olsson et al. 2022)
    evidence    the task's own: token j holds an example that answers the question at i

The first three are scored over every i, as TransformerLens's head detector scores them. The
evidence is scored over those i that have any.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from iclscope.mechanisms.estimates import Search
from iclscope.mechanisms.network import Network
from iclscope.mechanisms.records import HeadRow
from iclscope.prompts import Tokens
from iclscope.tasks.base import Mask, Task

_FEWEST_WITH_EVIDENCE = 4  # In fewer prompts than this, a share has no useful interval.


class Pattern(NamedTuple):
    """A mask for each prompt, and the number of its rows that a score is the mean of."""

    mask: Mask
    rows: Float[Tensor, " batch"]


def patterns_of(task: Task, tokens: Tokens) -> dict[str, Pattern]:
    """Return the patterns that occur in these prompts, with the task's own first."""
    batch, length, _ = tokens.shape
    patterns = {}
    evidence = task.evidence(tokens)
    if evidence is not None and evidence.flatten(1).any(1).sum() >= _FEWEST_WITH_EVIDENCE:
        patterns["evidence"] = Pattern(evidence, evidence.any(-1).sum(-1).float())
    masks = {}
    symbols = task.symbols(tokens)
    if symbols is not None:
        duplicate = (symbols[:, :, None] == symbols[:, None]).all(-1).tril(-1)
        masks["induction"] = F.pad(duplicate, (1, -1))
        masks["duplicate"] = duplicate
    masks["previous"] = torch.ones(length - 1).diag(-1).bool().expand(batch, -1, -1)
    for name, mask in masks.items():
        if mask.any():
            patterns[name] = Pattern(mask, torch.full((batch,), float(length)))
    return patterns


def score_heads(
    network: Network, tokens: Tokens, patterns: dict[str, Pattern], step: int | None, search: Search
) -> list[HeadRow]:
    """Score every head on every pattern. The interval is that of its gain over uniform attention,
    prompt by prompt, added to the uniform score."""
    layers = network.head_layers
    if not layers or not patterns:
        return []
    masks = torch.stack([pattern.mask for pattern in patterns.values()])
    pieces = [
        torch.einsum("lbhqk,pbqk->plhb", network.attention(tokens[rows]), masks[:, rows].float())
        for rows in network.passes(tokens)
    ]
    on_masks = torch.cat(pieces, -1)
    search = search.times(on_masks[..., 0].numel())
    uniform_attention = network.uniform_attention(tokens.shape[1])
    found: list[HeadRow] = []
    for (name, pattern), on_mask in zip(patterns.items(), on_masks, strict=True):
        by_chance = (pattern.mask * uniform_attention).sum((1, 2))
        uniform = (by_chance.sum() / pattern.rows.sum()).item()
        for layer, by_head in zip(layers, on_mask, strict=True):
            for head, attention in enumerate(by_head):
                gain = search.ratio(attention - by_chance, pattern.rows)
                row: HeadRow = {
                    "step": step,
                    "layer": layer.layer,
                    "head": head,
                    "pattern": name,
                    "score": uniform + gain.value,
                    "uniform": uniform,
                    "interval": [max(0, uniform + gain.low), min(1, uniform + gain.high)],
                }
                found.append(row)
    return found


def excess(row: HeadRow) -> float:
    """Return how far a head's score lies above that of uniform attention."""
    return row["score"] - row["uniform"]
