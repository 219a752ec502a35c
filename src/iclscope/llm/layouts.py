"""Two ways to lay a batch of queries out for one forward pass, after a prefix that is cached."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Int
from torch import Tensor

from iclscope.llm.tokens import Query, Tokens


@dataclass(frozen=True)
class Layout:
    """The model's inputs, and the row and column that predict what follows each query's stems."""

    inputs: dict[str, Tensor]
    places: Int[Tensor, "stems 2"]


def tree_size(query: Query, skip: int) -> int:
    """The tokens that `packed` spends on a query."""
    return len(query.context) - skip + len(query.stems) - 1


def packed(queries: Sequence[Query], skip: int, dtype: torch.dtype) -> Layout:
    """One row with no padding, in which each query is a tree: its context, then its answers.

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
        column: dict[Tokens, int] = {(): len(tokens) - 1}
        for stem in list(query.stems)[1:]:
            column[stem] = here = len(tokens)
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
    return Layout(inputs, torch.tensor(places))


def padded(queries: Sequence[Query], skip: int) -> Layout:
    """A row for each longest stem, padded on the right, where no position is shifted by it."""
    rows: list[Tensor] = []
    places = []
    for query in queries:
        row: dict[Tokens, int] = {}
        for stem in reversed(query.stems):  # A stem comes after all that it begins.
            if stem not in row:
                row |= {stem[:end]: len(rows) for end in range(len(stem) + 1)}
                rows.append(torch.tensor(query.context[skip:] + stem))
        places += [(row[stem], len(query.context) - skip + len(stem) - 1) for stem in query.stems]
    tokens = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
    ends = torch.tensor([skip + len(row) for row in rows])
    mask = (torch.arange(skip + tokens.shape[1]) < ends[:, None]).long()
    return Layout({"input_ids": tokens, "attention_mask": mask}, torch.tensor(places))
