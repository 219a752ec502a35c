"""From tokens to vectors."""

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn

from iclscope.prompts import Layout, Tokens

Stream = Float[Tensor, "batch length width"]


def make_embedding(width: int, layout: Layout, positions: bool) -> "Embedding | Projection":
    return (Projection if layout.real else Embedding)(width, layout, positions)


class Projection(nn.Module):
    """A linear map of a token's real fields, plus a learned position if any."""

    def __init__(self, width: int, layout: Layout, positions: bool) -> None:
        super().__init__()
        self.fields = nn.Parameter(torch.empty(layout.fields, width))
        self.positions = nn.Parameter(torch.empty(layout.length, width)) if positions else None

    def forward(self, tokens: Tokens, start: int = 0) -> Stream:
        x = (tokens @ self.fields).to(self.fields.dtype)
        return x if self.positions is None else x + self.positions[start : start + x.shape[1]]


class Embedding(nn.Module):
    """The sum of one table row for each field of a token, and of a learned position if any.

    The rows that spell answers are a parameter of their own, which a tied read-out shares.
    """

    def __init__(self, width: int, layout: Layout, positions: bool) -> None:
        super().__init__()
        self.layout = layout

        def table(rows: int) -> nn.Parameter | None:
            return nn.Parameter(torch.empty(rows, width)) if rows else None

        self.answers = nn.Parameter(torch.empty(layout.classes, width))
        self.others = table(layout.fields * layout.vocabulary - layout.classes)
        self.positions = table(layout.length if positions else 0)

    def table(self) -> Float[Tensor, "rows width"]:
        return self.answers if self.others is None else torch.cat([self.answers, self.others])

    def forward(self, tokens: Tokens, start: int = 0) -> Stream:
        table = self.table()
        if self.layout.fields == 1:
            x = F.embedding(tokens[..., 0], table)
        else:
            # The last field's rows come first. One small product is quicker than a look-up per
            # field, above all in the backward pass.
            starts = torch.arange(self.layout.fields - 1, -1, -1, device=tokens.device)
            rows = tokens + starts * self.layout.vocabulary
            hot = table.new_zeros(*tokens.shape[:2], len(table)).scatter_(-1, rows, 1.0)
            x = (hot @ table).to(table.dtype)
        return x if self.positions is None else x + self.positions[start : start + x.shape[1]]
