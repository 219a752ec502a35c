"""A decoder-only transformer: pre-LayerNorm, no biases and no dropout.

A quick path that skips calling a layer is taken only while `untouched.py` finds the layer plain.
So a hook, a subclass or a replaced layer takes effect. So does an edit to this file, since a run
checks the C kernels against it before it uses them.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Complex, Float, Int
from torch import Tensor, nn

from iclscope.models.base import SequenceModel
from iclscope.models.config import ModelConfig
from iclscope.models.embedding import Embedding, Stream, make_embedding
from iclscope.models.quick.attention import Attend, Keys, Queries, attend
from iclscope.models.quick.kernels import Kernels
from iclscope.models.quick.products import Multiply
from iclscope.models.quick.untouched import is_bare_linear, is_bare_norm, is_untouched
from iclscope.prompts import Layout, Tokens

Turns = Complex[Tensor, "length 1 pairs"]

_ALL, _LAST = slice(0, None, 1), slice(-1, None, 1)


class Lookup(NamedTuple):
    """A stream that is rows of a small table, so that a block can project just the table."""

    stream: Stream
    rows: Int[Tensor, "batch length"]
    table: Float[Tensor, "vocabulary width"]


class Transformer(SequenceModel):
    """Nothing reads the last block's output away from the answers, so that block skips the rest."""

    blocks: nn.ModuleList

    def __init__(self, config: ModelConfig, layout: Layout, generator: torch.Generator) -> None:
        super().__init__(config, layout)
        with torch.device("meta"):  # Skips the default initialisation, and its global randomness.
            self.embedding = make_embedding(config.width, layout, config.positions == "learned")
            self.blocks = nn.ModuleList(
                Block(config, attends=index > 0 or config.first_attention)
                for index in range(config.layers)
            )
            self.norm = nn.LayerNorm(config.width, bias=False)
        self._initialise(generator)
        self._embeds_by_rows = _embeds_by_rows(self.embedding, layout)

    def compute_with(self, kernels: Kernels | None, multiply: Multiply) -> None:
        """Use quicker kernels in each block, for as long as its layers are untouched."""
        for block in self.blocks:
            block.kernels, block.multiply = kernels, multiply  # type: ignore[assignment]

    def features(
        self, tokens: Tokens, query_only: bool = False
    ) -> Float[Tensor, "batch answers width"]:
        x = self.embedding(tokens)
        lookup = self._lookup(tokens, x)
        turns = self._turns(x)
        *early, last = self.blocks
        for block in early:
            x = block(x, turns, _ALL, lookup)
        return self.norm(last(x, turns, _LAST if query_only else self.layout.answers))

    @torch.no_grad()
    def attention(self, tokens: Tokens) -> Float[Tensor, "layers batch heads length length"]:
        """How much each position attends to each, in every layer that has attention."""
        patterns = []

        def recording(q: Queries, k: Keys, v: Keys, keep: slice) -> Queries:
            scores = torch.einsum("bqhd,bkhd->bhqk", q, k) * q.shape[-1] ** -0.5
            patterns.append((scores + torch.full_like(scores, -torch.inf).triu(1)).softmax(-1))
            return torch.einsum("bhqk,bkhd->bqhd", patterns[-1], v)

        x = self.embedding(tokens)
        turns = self._turns(x)
        for block in self.blocks:
            x = block(x, turns, _ALL, kernel=recording)
        return torch.stack(patterns)

    def decode_step(
        self, tokens: Tokens, state: list[Tensor] | None
    ) -> tuple[Float[Tensor, "batch classes"], list[Tensor]]:
        """Read on from `state`, which is each layer's keys and values. The last token's outputs."""
        start, earlier = state[0].shape[1] if state else 0, iter(state or ())
        kept: list[Tensor] = []

        def caching(q: Queries, k: Keys, v: Keys, keep: slice) -> Queries:
            kept.extend(torch.cat([next(earlier), new], 1) if state else new for new in (k, v))
            return attend(q, kept[-2], kept[-1], slice(start, None))

        x = self.embedding(tokens, start)
        turns = self._turns(x, start)
        for block in self.blocks:
            x = block(x, turns, _ALL, kernel=caching)
        return self.outputs(self.norm(x[:, -1])), kept

    def _turns(self, x: Stream, start: int = 0) -> Turns | None:
        if self.config.positions != "rotary":
            return None
        return rotations(start + x.shape[1], self.config.head_width, x.device)[start:]

    def _lookup(self, tokens: Tokens, x: Stream) -> Lookup | None:
        if self._embeds_by_rows and is_untouched(self.embedding, Embedding):
            return Lookup(x, tokens[..., 0], self.embedding.table())  # type: ignore[operator]
        return None


@torch.no_grad()
def _embeds_by_rows(embedding: nn.Module, layout: Layout) -> bool:
    """Whether a token's vector is just its row of a table that is shorter than a prompt."""
    if not isinstance(embedding, Embedding) or embedding.positions is not None:
        return False
    if layout.fields > 1 or layout.vocabulary > layout.length:
        return False
    rows = torch.arange(layout.length) % layout.vocabulary
    return torch.equal(embedding(rows[None, :, None])[0], embedding.table()[rows])


class Block(nn.Module):
    def __init__(self, config: ModelConfig, attends: bool) -> None:
        super().__init__()
        width, hidden = config.width, config.mlp_ratio * config.width
        self.heads, self.gated = config.heads, config.mlp == "gated"
        self.attends = attends
        self.kernels: Kernels | None = None
        self.multiply: Multiply | None = None
        if attends:
            self.attention_norm = nn.LayerNorm(width, bias=False)
            self.query, self.key, self.value, self.mix = (
                nn.Linear(width, width, bias=False) for _ in range(4)
            )
        self.mlp_norm = nn.LayerNorm(width, bias=False)
        self.up = nn.Linear(width, 2 * hidden if self.gated else hidden, bias=False)
        self.down = nn.Linear(hidden, width, bias=False)

    def forward(
        self,
        x: Stream,
        turns: Turns | None,
        keep: slice,
        lookup: Lookup | None = None,
        kernel: Attend | None = None,
    ) -> Float[Tensor, "batch kept width"]:
        """The block's output at the positions `keep`, which attend to all that precede them."""
        if self.kernels and keep == _ALL and turns is kernel is None and self._is_plain():
            whole = self.kernels.block(x, [layer.weight for layer in self.children()])  # type: ignore[misc]
            if whole is not None:
                return whole
        kept = x if keep == _ALL else x[:, keep]
        if self.attends:
            kernel = kernel or (self.kernels.attend if self.kernels else attend)
            kept = kept + self._attention(x, turns, keep, lookup, kernel)
        return kept + self._mlp(self.mlp_norm(kept))

    def _mlp(self, h: Float[Tensor, "batch kept width"]) -> Float[Tensor, "batch kept width"]:
        h = _cast_once(h)
        if not is_bare_linear(self.up):
            h = self.up(h)
            h = _gate(*h.chunk(2, -1)) if self.gated else F.relu(h)
        elif self.gated:  # Two products, since the halves of one are not contiguous.
            h = _gate(*((self.multiply or F.linear)(h, w) for w in self.up.weight.chunk(2)))
        else:  # On rows, since an in-place ReLU on the view that a 3-D linear returns costs a copy.
            h = self._through(self.up, h.flatten(0, 1)).relu_().unflatten(0, h.shape[:2])
        return self._through(self.down, h)

    def _attention(
        self, x: Stream, turns: Turns | None, keep: slice, lookup: Lookup | None, kernel: Attend
    ) -> Float[Tensor, "batch kept width"]:
        if lookup and lookup.stream is x and self._is_plain():
            rows, h = lookup.rows, self.attention_norm(lookup.table)
            parts = [F.embedding(rows, part(h)) for part in (self.query, self.key, self.value)]
        else:
            h = _cast_once(self.attention_norm(x))
            asking = h if keep == _ALL else h[:, keep]
            inputs = (self.query, asking), (self.key, h), (self.value, h)
            parts = [self._through(layer, own) for layer, own in inputs]
        q, k, v = (part.unflatten(-1, (self.heads, -1)) for part in parts)
        if turns is not None:
            q, k = rotate(q, turns[keep]), rotate(k, turns)
        return self._through(self.mix, kernel(q, k, v, keep).flatten(2))

    def _through(self, layer: nn.Module, x: Float[Tensor, "*rows _"]) -> Float[Tensor, "*rows _"]:
        if self.multiply and is_bare_linear(layer):
            return self.multiply(x, layer.weight)  # type: ignore[arg-type]
        return layer(x)

    def _is_plain(self) -> bool:
        """Whether this block and all its layers are as they were built."""
        layers_plain = all(is_bare_linear(one) or is_bare_norm(one) for one in self.children())
        return layers_plain and is_untouched(self, Block)


def _gate(gate: Float[Tensor, "*shape"], value: Float[Tensor, "*shape"]) -> Float[Tensor, "*shape"]:
    return F.silu(gate) * value


def _cast_once(x: Float[Tensor, "*shape"]) -> Float[Tensor, "*shape"]:
    """Autocast would cast `x` again for each product that it enters."""
    kind = x.device.type
    due = x.dtype == torch.float32 and torch.is_autocast_enabled(kind)
    return x.to(torch.get_autocast_dtype(kind)) if due else x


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
