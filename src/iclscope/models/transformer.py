"""A decoder-only transformer: pre-LayerNorm, with no biases and no dropout.

This file defines the model, and is yours to edit or to subclass. `quick/` computes the same thing
in less time, and steps aside for any edit, subclass, replaced layer or hook.
"""

from contextlib import ExitStack

import torch
import torch.nn.functional as F
from jaxtyping import Complex, Float
from torch import Tensor, nn

from iclscope.errors import UserError
from iclscope.models.base import SequenceModel, Site, draw_weights
from iclscope.models.config import ModelConfig
from iclscope.models.embedding import Stream, make_embedding
from iclscope.prompts import Layout, Tokens

Heads = Float[Tensor, "batch length heads head_width"]
Rotations = Complex[Tensor, "length 1 pairs"]


class Block(nn.Module):
    """Causal self-attention and then an MLP, each added to the residual stream."""

    def __init__(self, config: ModelConfig, attends: bool, generator: torch.Generator) -> None:
        super().__init__()
        self.config = config
        self.attends = attends
        width = config.width
        hidden = config.mlp_ratio * width

        def linear(inputs: int, outputs: int) -> nn.Linear:
            layer = nn.Linear(inputs, outputs, bias=False)
            draw_weights(layer.weight, 1 / (3 * inputs), config, generator)
            return layer

        if attends:
            self.attention_norm = nn.LayerNorm(width, bias=False)
            self.query = linear(width, width)
            self.key = linear(width, width)
            self.value = linear(width, width)
            self.mix = linear(width, width)
            self.pattern = Site()  # The attention weights: batch × heads × length × length.
            self.heads = Site()  # The heads' outputs side by side, before they are mixed.
            self.attention = Site()  # What the attention adds to the stream.
        self.mlp_norm = nn.LayerNorm(width, bias=False)
        self.up = linear(width, 2 * hidden if config.mlp == "gated" else hidden)
        self.down = linear(hidden, width)
        self.mlp = Site()  # What the MLP adds to the stream.

    def forward(self, x: Stream) -> Stream:
        if self.attends:
            x = x + self.attention(self.attend(self.attention_norm(x)))
        return x + self.mlp(self.feed_forward(self.mlp_norm(x)))

    def attend(self, x: Stream) -> Stream:
        """Each position's mixture of the values at itself and at the positions before it."""
        length = x.shape[1]
        by_head = (self.config.heads, self.config.head_width)
        q = self.query(x).unflatten(-1, by_head)
        k = self.key(x).unflatten(-1, by_head)
        v = self.value(x).unflatten(-1, by_head)
        if self.config.positions == "rotary":
            rotations = rope(length, self.config.head_width, x.device)
            q = rotate(q, rotations)
            k = rotate(k, rotations)
        scores = torch.einsum("bqhd,bkhd->bhqk", q, k) / self.config.head_width**0.5
        is_later = torch.ones(length, length, dtype=torch.bool, device=x.device).triu(1)
        pattern = self.pattern(scores.masked_fill(is_later, -torch.inf).softmax(-1))
        heads = self.heads(torch.einsum("bhqk,bkhd->bqhd", pattern, v).flatten(2))
        return self.mix(heads)

    def feed_forward(self, x: Stream) -> Stream:
        hidden = self.up(x)
        if self.config.mlp == "gated":
            gate, value = hidden.chunk(2, -1)
            return self.down(F.silu(gate) * value)
        return self.down(F.relu(hidden))


class Transformer(SequenceModel):
    """An embedding, a stack of blocks, a norm and a read-out.

    To train another block, set `block_class` in a subclass, and name that in `model=FILE.py:Class`.
    """

    block_class: type[Block] = Block
    blocks: nn.ModuleList

    def __init__(self, config: ModelConfig, layout: Layout, generator: torch.Generator) -> None:
        super().__init__(config, layout)
        self.embedding = make_embedding(config, layout, generator)
        self.blocks = nn.ModuleList()
        for layer in range(config.layers):
            attends = layer > 0 or config.first_attention
            self.blocks.append(self.block_class(config, attends, generator))
        self.add_read_out(generator)

    def features(
        self, tokens: Tokens, query_only: bool = False
    ) -> Float[Tensor, "batch answers width"]:
        x = self.embedding(tokens)
        for block in self.blocks:
            x = block(x)
        return self.norm(x[:, self.answer_positions(query_only)])

    @torch.no_grad()
    def attention(self, tokens: Tokens) -> Float[Tensor, "layers batch heads length length"]:
        """How much each position attends to each, in every layer that has attention."""
        patterns: list[Tensor] = []

        def keep(_site: nn.Module, _inputs: object, pattern: Tensor) -> None:
            patterns.append(pattern)

        with ExitStack() as hooks:
            for name, site in self.blocks.named_modules():
                if name.endswith(".pattern"):
                    hooks.enter_context(site.register_forward_hook(keep))
            self.features(tokens)
        if not patterns:
            raise UserError("No block shows its attention. Pass it through `self.pattern`.")
        return torch.stack(patterns)

    def site_names(self) -> list[str]:
        """The embedding, each block's sites of the stream's shape, and each block's output."""
        names = ["embedding"]
        for name, block in self.blocks.named_children():
            inside = block.named_modules(prefix=f"blocks.{name}")
            sites = [own for own, module in inside if isinstance(module, Site)]
            names += [site for site in sites if not site.endswith(".pattern")]
            names.append(f"blocks.{name}")
        return names


def rope(length: int, head_width: int, device: torch.device) -> Rotations:
    """Rotary positions as unit complex numbers: position t turns pair i by t·10000^(−2i/d)."""
    rates = 10_000 ** -(torch.arange(0, head_width, 2, device=device) / head_width)
    angles = torch.arange(length, device=device)[:, None, None] * rates
    return torch.polar(torch.ones_like(angles), angles)


def rotate(x: Heads, rotations: Rotations) -> Heads:
    """Turn each pair of a head's features by its position's angle."""
    wide = x.to(torch.promote_types(x.dtype, torch.float32))  # There is no complex bfloat16.
    pairs = torch.view_as_complex(wide.unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * rotations).flatten(-2).to(x.dtype)
