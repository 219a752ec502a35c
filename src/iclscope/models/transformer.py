"""A decoder-only transformer: pre-LayerNorm, a ReLU MLP, no biases and no dropout."""

from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from jaxtyping import Complex, Float
from torch import Tensor, nn

from iclscope.errors import UserError
from iclscope.prompts import Layout, Tokens
from iclscope.settings import bounded

Stream = Float[Tensor, "batch length width"]
Turns = Complex[Tensor, "length 1 pairs"]

_ALL, _LAST = slice(0, None, 1), slice(-1, None, 1)


@dataclass(frozen=True)
class ModelConfig:
    layers: int = bounded(2, at_least=1, at_most=256)
    width: int = bounded(64, at_least=2, at_most=16384)
    heads: int = bounded(8, at_least=1)
    mlp_ratio: int = bounded(4, at_least=1, at_most=64)
    positions: Literal["rotary", "learned"] = "learned"
    tied: bool = False
    init_std: float | None = bounded(None, above=0, at_most=100)

    def __post_init__(self) -> None:
        multiple = self.heads * (2 if self.positions == "rotary" else 1)
        if self.width % multiple:
            raise UserError(
                f"model.width={self.width} does not divide into model.heads={self.heads} heads "
                f"with {self.positions} positions. Make model.width a multiple of {multiple}."
            )

    @property
    def block_weights(self) -> int:
        return self.layers * (4 + 2 * self.mlp_ratio) * self.width**2


class Transformer(nn.Module):
    """Maps tokens to logits at the layout's answer positions.

    Nothing reads the last block's output at other positions, so that block skips them.
    """

    def __init__(self, config: ModelConfig, layout: Layout, generator: torch.Generator) -> None:
        super().__init__()
        self.config, self.layout = config, layout
        with torch.device("meta"):  # Skips the default initialisation, and its global randomness.
            self.embedding = Embedding(config, layout)
            self.blocks = nn.ModuleList(Block(config) for _ in range(config.layers))
            self.norm = nn.LayerNorm(config.width, bias=False)
            self.head = nn.Linear(config.width, layout.classes, bias=False)
        self.to_empty(device="cpu")
        if config.tied:
            self.head.weight = self.embedding.answers
        self._initialise(generator)

    def _initialise(self, generator: torch.Generator) -> None:
        """A separate read-out starts small, so that the untrained model predicts near uniformly."""
        for name, weight in self.named_parameters():
            if weight.ndim == 1:
                nn.init.ones_(weight)
            elif weight is self.embedding.positions:
                nn.init.zeros_(weight)
            else:
                n = weight.shape[1]
                variance = {"embedding": 1 / n, "blocks": 1 / (3 * n), "head": 1 / n**2}
                std = self.config.init_std or variance[name.partition(".")[0]] ** 0.5
                nn.init.normal_(weight, std=std, generator=generator)

    def forward(
        self, tokens: Tokens, query_only: bool = False
    ) -> Float[Tensor, "batch answers classes"]:
        """With `query_only`, the one answer is the last."""
        return self.head(self.features(tokens, query_only))

    def features(
        self, tokens: Tokens, query_only: bool = False
    ) -> Float[Tensor, "batch answers width"]:
        x = self.embedding(tokens)
        turns = None
        if self.config.positions == "rotary":
            turns = rotations(x.shape[1], self.config.width // self.config.heads, x.device)
        *early, last = self.blocks
        for block in early:
            x = block(x, turns, _ALL)
        return self.norm(last(x, turns, _LAST if query_only else self.layout.answers))


class Embedding(nn.Module):
    """The sum of one table row for each field of a token, and of a learned position if any.

    The rows that spell answers are a parameter of their own, which a tied read-out shares.
    """

    def __init__(self, config: ModelConfig, layout: Layout) -> None:
        super().__init__()
        self.layout = layout

        def table(rows: int) -> nn.Parameter | None:
            return nn.Parameter(torch.empty(rows, config.width)) if rows else None

        self.answers = nn.Parameter(torch.empty(layout.classes, config.width))
        self.others = table(layout.fields * layout.vocabulary - layout.classes)
        self.positions = table(layout.length if config.positions == "learned" else 0)

    def forward(self, tokens: Tokens) -> Stream:
        table = self.answers if self.others is None else torch.cat([self.answers, self.others])
        if self.layout.fields == 1:
            x = F.embedding(tokens[..., 0], table)
        else:
            # The last field's rows come first. One small product is quicker than a look-up per
            # field, above all in the backward pass.
            starts = torch.arange(self.layout.fields - 1, -1, -1, device=tokens.device)
            rows = tokens + starts * self.layout.vocabulary
            hot = table.new_zeros(*tokens.shape[:2], len(table)).scatter_(-1, rows, 1.0)
            x = (hot @ table).to(table.dtype)
        return x if self.positions is None else x + self.positions[: x.shape[1]]


class Block(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        width, hidden = config.width, config.mlp_ratio * config.width
        self.heads = config.heads
        self.attention_norm = nn.LayerNorm(width, bias=False)
        self.query, self.key, self.value, self.mix = (
            nn.Linear(width, width, bias=False) for _ in range(4)
        )
        self.mlp_norm = nn.LayerNorm(width, bias=False)
        self.up = nn.Linear(width, hidden, bias=False)
        self.down = nn.Linear(hidden, width, bias=False)

    def forward(
        self, x: Stream, turns: Turns | None, keep: slice
    ) -> Float[Tensor, "batch kept width"]:
        """The block's output at the positions `keep`, which attend to all that precede them."""
        everywhere = keep == _ALL
        h = self.attention_norm(x)
        q, k, v = (
            part.unflatten(-1, (self.heads, -1))
            for part in (self.query(h if everywhere else h[:, keep]), self.key(h), self.value(h))
        )
        if turns is not None:
            q, k = rotate(q, turns[keep]), rotate(k, turns)
        mask = None
        if not everywhere:
            place = torch.arange(x.shape[1], device=x.device)
            x, mask = x[:, keep], place[keep, None] >= place
        attended = F.scaled_dot_product_attention(
            q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), mask, is_causal=everywhere
        )
        x = x + self.mix(attended.transpose(1, 2).flatten(2))
        # On rows, since an in-place ReLU on the view that a 3-D linear returns costs a copy.
        return x + self.down(self.up(self.mlp_norm(x).flatten(0, 1)).relu_()).view_as(x)


def rotations(length: int, head_width: int, device: torch.device) -> Turns:
    """Rotary positions as unit complex numbers: position t turns pair i by t·10000^(−2i/d)."""
    rates = 10_000 ** -(torch.arange(0, head_width, 2, device=device) / head_width)
    angles = torch.arange(length, device=device)[:, None, None] * rates
    return torch.polar(torch.ones_like(angles), angles)


def rotate(
    x: Float[Tensor, "batch length heads d"], turns: Turns
) -> Float[Tensor, "batch length heads d"]:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))  # There is no complex bfloat16.
    pairs = torch.view_as_complex(wide.unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * turns).flatten(-2).to(x.dtype)
