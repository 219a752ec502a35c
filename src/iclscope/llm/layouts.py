"""Ways to lay a batch of queries out for one forward pass."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Int
from torch import Tensor

from iclscope.llm.tokens import TokenIds, TokenQuery


@dataclass(frozen=True)
class BatchInputs:
    """The model's inputs, and the row and column that predict what follows each query's stems."""

    inputs: dict[str, Tensor]
    places: Int[Tensor, "stems 2"]


def tree_size(query: TokenQuery, skip: int) -> int:
    """Return the tokens that `packed` spends on a query."""
    return len(query.context) - skip + len(query.stems) - 1


def packed(queries: Sequence[TokenQuery], skip: int, dtype: torch.dtype) -> BatchInputs:
    """Lay out one row with no padding, in which each query is a tree: its context, then answers.

    A token has the position that it would have in its own prompt, and attends to the `skip` cached
    tokens and to its ancestors. So the cache is not repeated for each row, and a context is read
    once however many answers it has.
    """
    size = sum(tree_size(query, skip) for query in queries)
    visible = torch.ones(size, size, dtype=torch.bool).tril()
    tokens: list[int] = []
    positions: list[int] = []
    places = []
    for query in queries:
        start = len(tokens)
        visible[start:, :start] = False
        tokens += query.context[skip:]
        positions += range(skip, len(query.context))
        column: dict[TokenIds, int] = {(): len(tokens) - 1}
        for stem in list(query.stems)[1:]:
            here = len(tokens)
            column[stem] = here
            visible[here] = visible[column[stem[:-1]]]
            visible[here, here] = True
            tokens.append(stem[-1])
            positions.append(len(query.context) + len(stem) - 1)
        places += [(0, here) for here in column.values()]
    mask = torch.zeros(1, 1, size, skip + size, dtype=dtype)
    mask[..., skip:].masked_fill_(~visible, torch.finfo(dtype).min)
    inputs = {
        "input_ids": torch.tensor([tokens]),
        "position_ids": torch.tensor([positions]),
        "attention_mask": mask,
    }
    return BatchInputs(inputs, torch.tensor(places))


def branches(query: TokenQuery) -> tuple[list[TokenIds], list[int]]:
    """Return the longest stems, and for each of the query's stems one of those that it begins."""
    longest: list[TokenIds] = []
    row: dict[TokenIds, int] = {}
    for stem in reversed(query.stems):  # A stem comes after all that it begins.
        if stem not in row:
            row |= {stem[:end]: len(longest) for end in range(len(stem) + 1)}
            longest.append(stem)
    return longest, [row[stem] for stem in query.stems]


def padded(queries: Sequence[TokenQuery], skip: int) -> BatchInputs:
    """Lay out a row for each longest stem, padded on the right so that no position is shifted."""
    rows: list[TokenIds] = []
    places = []
    for query in queries:
        longest, homes = branches(query)
        for stem, home in zip(query.stems, homes, strict=True):
            places.append((len(rows) + home, len(query.context) - skip + len(stem) - 1))
        rows += [query.context[skip:] + stem for stem in longest]
    tokens, mask = stacked(rows, skip)
    return BatchInputs({"input_ids": tokens, "attention_mask": mask}, torch.tensor(places))


def stacked(
    rows: Sequence[TokenIds], skip: int = 0
) -> tuple[Int[Tensor, "rows length"], Int[Tensor, "rows skip_and_length"]]:
    """Return rows padded on the right, and their attention mask after `skip` cached tokens."""
    tokens = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, rows)), batch_first=True)
    ends = torch.tensor([skip + len(row) for row in rows])
    return tokens, (torch.arange(skip + tokens.shape[1]) < ends[:, None]).long()
