"""The transformer, computed in less time for as long as it is unchanged.

The last block skips the positions that nothing reads. Attention is fused. A small table of tokens
is projected once, in place of each token. On a CPU, a small model runs in C.
"""

from dataclasses import replace
from typing import NamedTuple, cast

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from iclscope.likelihoods import likelihood_of
from iclscope.models import transformer
from iclscope.models.base import SequenceModel, Site
from iclscope.models.config import ModelConfig
from iclscope.models.embedding import Embedding, Projection, Stream
from iclscope.models.quick.attention import Attend, Keys, Queries, attend
from iclscope.models.quick.kernels import NORM_EPS, Gradient, Kernels, Weights
from iclscope.models.quick.products import Multiply
from iclscope.models.transformer import Block, Rotations, Transformer, rope, rotate
from iclscope.prompts import Layout, Tokens
from iclscope.seeds import seeded_globals, stream

_ALL = slice(0, None, 1)
_TRIAL_LENGTH = 32
_WIDEST_TRIAL = 128
_AGREEMENT = 1e-4  # Rounding alone gives under a tenth of this.

_ATTENTION_LAYERS = ("attention_norm", "query", "key", "value", "mix")
_MLP_LAYERS = ("mlp_norm", "up", "down")

# The functions that the shortcuts stand in for, as they were defined.
_FUNCTIONS = [
    (owner, name, function)
    for owner in (transformer, Block, Transformer, SequenceModel, Embedding, Projection)
    for name, function in vars(owner).items()
    if callable(function) and not name.startswith("__")
]


def is_patched() -> bool:
    """Whether one of the plain model's functions has been replaced since it was imported."""
    return any(getattr(owner, name) is not function for owner, name, function in _FUNCTIONS)


class _Lookup(NamedTuple):
    """A stream that consists of rows of a small table."""

    rows: Int[Tensor, "batch length"]
    table: Float[Tensor, "vocabulary width"]


class QuickTransformer(Transformer):
    """A `Transformer` that can cache its keys and values, and take shortcuts.

    Shortcuts round differently, and a hook or a replaced layer suspends them. So only training
    turns them on: the model that a user opens gives the same bits with a hook as without.
    """

    takes_shortcuts = False
    kernels: Kernels | None = None
    multiply: Multiply = staticmethod(F.linear)

    def features(
        self, tokens: Tokens, query_only: bool = False
    ) -> Float[Tensor, "batch answers width"]:
        # `torch.compile` cannot trace the check, so whoever compiles the model makes it.
        if not (self.takes_shortcuts and (torch.compiler.is_compiling() or self.is_unchanged())):
            return super().features(tokens, query_only)
        keep = self.answer_positions(query_only)
        x = None
        if self.kernels and self.kernels.block and not torch.is_grad_enabled():
            x = self.kernels.stream(self._weights(), self.layout, tokens, keep)
        return self.norm(self._stream(tokens, keep) if x is None else x)

    def backward_in_c(self, tokens: Tokens, targets: Tensor, share: float) -> Gradient | None:
        """Set each weight's `grad` for `share` times the training loss, in one call of the kernels.

        Returns:
            The loss with its gradient, or None if the kernels cannot take this model or batch.
        """
        if not (self.kernels and self.kernels.block and self.is_unchanged()):
            return None
        if not self._has_plain_read_out():
            return None
        with torch.no_grad():
            weights = self._weights()
        batch = (tokens, targets)
        gradient = self.kernels.gradient(weights, self.layout, batch, share, self.variance_share)
        if gradient:
            self._set_grads(weights, gradient.by_weight)
        return gradient

    def decode_step(
        self, tokens: Tokens, state: list[Tensor] | None
    ) -> tuple[Float[Tensor, "batch classes"], list[Tensor]]:
        """The last token's outputs and the new state, which is each layer's keys and values.

        A changed model keeps the tokens instead, and reads them all again.
        """
        if not self.is_unchanged():
            prompt = torch.cat([*(state or ()), tokens], 1)
            return self(prompt, query_only=True)[:, 0], [prompt]
        start = state[0].shape[1] if state else 0
        earlier = iter(state or ())
        cache: list[Tensor] = []

        def attend_with_cache(q: Queries, k: Keys, v: Keys, _keep: slice) -> Queries:
            if state:
                k = torch.cat([next(earlier), k], 1)
                v = torch.cat([next(earlier), v], 1)
            cache.extend([k, v])
            return attend(q, k, v, slice(start, None))

        x = self.embedding(tokens, start)
        rotations = self._rotations(x, start)
        for block in self._blocks:
            x = self._block(block, x, rotations, _ALL, None, attend_with_cache)
        return self.outputs(self.norm(x[:, -1])), cache

    def is_unchanged(self) -> bool:
        """Whether the embedding and the blocks are as they were built, with no hooks."""
        if _has_global_hooks() or is_patched() or not len(self.blocks):
            return False
        embedding_is_plain = _is_plain(
            self.embedding, Projection if self.layout.real else Embedding
        )
        return embedding_is_plain and all(map(self._is_plain_block, self.blocks))

    def _is_plain_block(self, block: nn.Module) -> bool:
        if not _is_plain(block, Block) or block.config is not self.config:
            return False
        return all(_is_plain_layer(name, layer) for name, layer in block._modules.items())

    @property
    def _blocks(self) -> list[Block]:
        return cast(list[Block], list(self.blocks))

    def _has_plain_read_out(self) -> bool:
        if self.layout.real and not _is_plain(self.spread, nn.Linear):
            return False
        is_head_plain = _is_plain(self.head, nn.Linear) and self.head.bias is None
        return is_head_plain and _is_plain_norm(self.norm) and _is_plain(self, QuickTransformer)

    def _weights(self) -> Weights:
        blocks: list[Tensor | None] = []
        for block in self._blocks:
            layers = [block._modules.get(name) for name in (*_ATTENTION_LAYERS, *_MLP_LAYERS)]
            blocks += [layer._parameters["weight"] if layer else None for layer in layers]
        embedding = self.embedding
        if isinstance(embedding, Embedding):
            table, head, bias = embedding.table(), self.head.weight, None
        else:
            head = torch.cat([self.head.weight, self.spread.weight])
            table, bias = embedding.fields, self.spread.bias
        return Weights(table, embedding.positions, head, bias, self.norm.weight, blocks)

    def _set_grads(self, weights: Weights, grads: Weights) -> None:
        """Share out the gradients of what `_weights` joined, and set the others as they are."""
        embedding = self.embedding
        if isinstance(embedding, Projection):
            embedding.fields.grad = grads.table
            self.head.weight.grad, self.spread.weight.grad = grads.head.chunk(2)
            self.spread.bias.grad = grads.bias
        else:
            answers = grads.table[: len(embedding.answers)]
            embedding.answers.grad = answers
            if embedding.others is not None:
                embedding.others.grad = grads.table[len(embedding.answers) :]
            if self.head.weight is embedding.answers:
                answers += grads.head
                grads.head.zero_()
            else:
                self.head.weight.grad = grads.head
        own = [weights.positions, weights.norm, *weights.blocks]
        for weight, grad in zip(own, [grads.positions, grads.norm, *grads.blocks], strict=True):
            if weight is not None:
                weight.grad = grad

    def _stream(self, tokens: Tokens, keep: slice) -> Float[Tensor, "batch kept width"]:
        """The last block's output at the positions `keep`, a layer at a time."""
        attention = self.kernels.attend if self.kernels else attend
        x = self.embedding(tokens)
        rotations = self._rotations(x)
        lookup = self._lookup(tokens)
        *early, last = self._blocks
        for block in early:
            x = self._block(block, x, rotations, _ALL, lookup, attention)
            lookup = None
        return self._block(last, x, rotations, keep, None, attention)

    def _block(
        self,
        block: Block,
        x: Stream,
        rotations: Rotations | None,
        keep: slice,
        lookup: _Lookup | None,
        attention: Attend,
    ) -> Float[Tensor, "batch kept width"]:
        """The block's output at the positions `keep`."""
        kept = x if keep == _ALL else x[:, keep]
        if block.attends:
            by_head = (self.config.heads, -1)
            q, k, v = (part.unflatten(-1, by_head) for part in self._qkv(block, x, keep, lookup))
            if rotations is not None:
                q = rotate(q, rotations[keep])
                k = rotate(k, rotations)
            heads = attention(q, k, v, keep).flatten(2)
            kept = kept + self.multiply(heads, block.mix.weight)
        return kept + self._feed_forward(block, _cast_once(block.mlp_norm(kept)))

    def _qkv(self, block: Block, x: Stream, keep: slice, lookup: _Lookup | None) -> list[Tensor]:
        if lookup:
            table = block.attention_norm(lookup.table)
            layers = (block.query, block.key, block.value)
            return [F.embedding(lookup.rows, layer(table)) for layer in layers]
        normed = _cast_once(block.attention_norm(x))
        asking = normed if keep == _ALL else normed[:, keep]
        return [
            self.multiply(asking, block.query.weight),
            self.multiply(normed, block.key.weight),
            self.multiply(normed, block.value.weight),
        ]

    def _feed_forward(
        self, block: Block, x: Float[Tensor, "batch kept width"]
    ) -> Float[Tensor, "batch kept width"]:
        if self.config.mlp == "gated":  # Two products, since the halves of one are not contiguous.
            gate, value = (self.multiply(x, half) for half in block.up.weight.chunk(2))
            hidden = F.silu(gate) * value
        else:  # On rows, since an in-place ReLU on the view that a 3-D linear returns costs a copy.
            rows = self.multiply(x.flatten(0, 1), block.up.weight)
            hidden = rows.relu_().unflatten(0, x.shape[:2])
        return self.multiply(hidden, block.down.weight)

    def _rotations(self, x: Stream, start: int = 0) -> Rotations | None:
        if self.config.positions != "rotary":
            return None
        return rope(start + x.shape[1], self.config.head_width, x.device)[start:]

    def _lookup(self, tokens: Tokens) -> _Lookup | None:
        """None unless a token's vector is just its row of a table that is shorter than a prompt."""
        embedding, layout = self.embedding, self.layout
        if not isinstance(embedding, Embedding) or embedding.positions is not None:
            return None
        if layout.fields > 1 or layout.vocabulary > layout.length:
            return None
        return _Lookup(tokens[..., 0], embedding.table())


@torch.inference_mode(False)
@torch.enable_grad()
def agrees_with_plain(config: ModelConfig, layout: Layout, kernels: Kernels) -> bool:
    """Whether a trial model has the same features, loss and gradients with the kernels as plain."""
    if config.width > _WIDEST_TRIAL:
        config = replace(config, width=2 * config.head_width, heads=2)
    length = min(layout.length, layout.first_answer + _TRIAL_LENGTH)
    with seeded_globals(0), torch.autocast("cpu", enabled=False):
        return _agrees_on_trial(config, layout, kernels, length)


def _agrees_on_trial(config: ModelConfig, layout: Layout, kernels: Kernels, length: int) -> bool:
    generator = stream(0, "kernels")
    if layout.real:
        tokens = torch.randn(1, length, layout.fields, generator=generator)
    else:
        tokens = torch.randint(layout.vocabulary, (1, length, layout.fields), generator=generator)
    model = QuickTransformer(config, layout, generator)
    model.takes_shortcuts = True
    model.kernels = kernels
    weights = list(model.parameters())
    for weight in weights:
        nn.init.normal_(weight, std=weight.shape[-1] ** -0.5, generator=generator)

    model.variance_share = 0.5
    answers = (1, len(range(length)[layout.answers]))
    if layout.real:
        targets = torch.randn(answers, generator=generator)
    else:
        targets = torch.randint(layout.classes, answers, generator=generator)

    def gradient_through(features: Tensor) -> list[Tensor]:
        loss = likelihood_of(layout).training_loss(model.outputs(features), targets)
        return [loss, *torch.autograd.grad(loss, weights, materialize_grads=True)]

    plain_features = Transformer.features(model, tokens)
    plain = gradient_through(plain_features)
    with torch.no_grad():
        pairs = [([model.features(tokens)], [plain_features])]
    pairs.append((gradient_through(model.features(tokens)), plain))
    if in_c := model.backward_in_c(tokens, targets, 1.0):
        grads = [cast(Tensor, weight.grad) for weight in weights]
        pairs.append(([torch.tensor(in_c.loss), *grads], plain))
    return all(_are_close(*pair) for pair in pairs)


def _are_close(found: list[Tensor], expected: list[Tensor]) -> bool:
    ours, theirs = (torch.cat([part.flatten() for part in side]) for side in (found, expected))
    return bool((ours - theirs).norm() <= _AGREEMENT * theirs.norm())


def _is_plain_layer(name: str, layer: nn.Module | None) -> bool:
    """Whether a block's layer does only what the quick path does in its place."""
    if name.endswith("_norm"):
        return _is_plain_norm(layer)
    if name in _ATTENTION_LAYERS or name in _MLP_LAYERS:
        return layer is not None and _is_plain(layer, nn.Linear) and layer.bias is None
    return layer is not None and _is_plain(layer, Site)


def _is_plain_norm(layer: nn.Module | None) -> bool:
    if not (isinstance(layer, nn.LayerNorm) and _is_plain(layer, nn.LayerNorm)):
        return False
    return layer.weight is not None and layer.bias is None and layer.eps == NORM_EPS


def _is_plain(module: nn.Module, kind: type[nn.Module]) -> bool:
    """Whether `module` is a `kind` with no subclass, no hook and no patched method."""
    is_hooked = (
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
    )
    has_own_method = not vars(module).keys().isdisjoint(("forward", "attend", "feed_forward"))
    return type(module) is kind and not is_hooked and not has_own_method


def _has_global_hooks() -> bool:
    return bool(
        torch_module._global_forward_hooks
        or torch_module._global_forward_pre_hooks
        or torch_module._global_backward_hooks
        or torch_module._global_backward_pre_hooks
    )


def _cast_once(x: Float[Tensor, "*shape"]) -> Float[Tensor, "*shape"]:
    """Under autocast, `x` in its type. Autocast would cast it again for each product."""
    device = x.device.type
    if x.dtype == torch.float32 and torch.is_autocast_enabled(device):
        return x.to(torch.get_autocast_dtype(device))
    return x
