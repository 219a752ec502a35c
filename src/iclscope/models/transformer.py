"""A decoder-only transformer: pre-LayerNorm, a ReLU MLP, no biases and no dropout."""

import torch
import torch.nn.functional as F
from jaxtyping import Complex, Float
from torch import Tensor, nn

from iclscope.models.base import SequenceModel
from iclscope.models.config import ModelConfig
from iclscope.models.embedding import Stream, make_embedding
from iclscope.prompts import Layout, Tokens

Turns = Complex[Tensor, "length 1 pairs"]

_ALL, _LAST = slice(0, None, 1), slice(-1, None, 1)


class Transformer(SequenceModel):
    """Nothing reads the last block's output away from the answers, so that block skips the rest."""

    blocks: nn.ModuleList

    def __init__(self, config: ModelConfig, layout: Layout, generator: torch.Generator) -> None:
        super().__init__(config, layout)
        with torch.device("meta"):  # Skips the default initialisation, and its global randomness.
            self.embedding = make_embedding(config.width, layout, config.positions == "learned")
            self.blocks = nn.ModuleList(Block(config) for _ in range(config.layers))
            self.norm = nn.LayerNorm(config.width, bias=False)
        self._initialise(generator)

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
