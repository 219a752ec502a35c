"""A pretrained language model as a `Network`, which reads an urn's or a chain's draws as text.

A draw may take several tokens of the text. Its activations are read at the last of them, which
predicts the next draw, and the attention on all of them counts as attention on that draw. The words
before the first draw count as the start token.
"""

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor, nn

from iclscope.calls.isolation import evaluating
from iclscope.errors import UserError
from iclscope.identity import fingerprint
from iclscope.llm.local import LocalModel
from iclscope.llm.wording import DrawTokens, Wording
from iclscope.mechanisms.network import Attention, HeadLayer, Network
from iclscope.prompts import Tokens
from iclscope.seeds import seeded_globals

# The names that `transformers` gives to the layer which mixes the outputs of the heads.
_MIXERS = ("o_proj", "c_proj", "out_proj", "dense")


class LanguageNetwork(Network):
    """A causal `transformers` model, inside `instrumented`. Its outputs are the names' logits."""

    module: Any

    def __init__(self, module: nn.Module, trial: Tokens, text: DrawTokens, weights: str) -> None:
        super().__init__(module, trial)
        self._text = text
        self._weights = weights

    @property
    def fingerprint(self) -> str:
        return fingerprint(self._weights, self._text)

    @cached_property
    def sites(self) -> list[str]:
        """The embedding, each block, and the parts of a block that have parts of their own, such
        as its attention and its MLP."""
        modules = dict(self.module.named_modules())

        def is_block(name: str) -> bool:
            return isinstance(modules[name.rpartition(".")[0]], nn.ModuleList)

        def is_part(name: str) -> bool:
            parent = name.rpartition(".")[0]
            return bool(parent) and is_block(parent) and any(modules[name].children())

        first, *rest = self._on_trial
        return [first, *(name for name in rest if is_block(name) or is_part(name))]

    @cached_property
    def head_layers(self) -> list[HeadLayer]:
        sites = [name for name, _ in self.module.named_modules() if name.endswith(".heads")]
        if not sites:
            return []
        patterns = self._patterns(self._trial)
        if len(patterns) != len(sites):
            return []
        return [HeadLayer(layer, site, patterns[0].shape[1]) for layer, site in enumerate(sites)]

    def places(self, length: int) -> Int[Tensor, " length"]:
        return len(self._text.opening) - 1 + self._text.stride * torch.arange(length)

    def attention(self, tokens: Tokens) -> Attention:
        return self._by_draw(torch.stack(self._patterns(tokens)).float().cpu(), tokens.shape[1])

    def uniform_attention(self, length: int) -> Float[Tensor, "length length"]:
        in_text = super().uniform_attention(int(self.places(length)[-1]) + 1)
        return self._by_draw(in_text, length)

    def _patterns(self, tokens: Tokens) -> list[Tensor]:
        with evaluating(self.module):
            inputs = self._inputs(tokens)
            output = self.module(input_ids=inputs, use_cache=False, output_attentions=True)
        return [one for one in getattr(output, "attentions", None) or () if one is not None]

    def _by_draw(self, attention: Tensor, length: int) -> Tensor:
        places = self.places(length)
        draw_of_token = torch.searchsorted(places, torch.arange(attention.shape[-1]))
        return attention[..., places, :] @ F.one_hot(draw_of_token, length).float()

    def _inputs(self, tokens: Tokens) -> Tensor:
        return super()._inputs(self._text.encode(tokens[:, 1:, 0]))

    def _forward(self, inputs: Tensor) -> Tensor:
        logits = self.module(input_ids=inputs, use_cache=False).logits
        return logits[:, len(self._text.opening) - 1 :: self._text.stride]


@contextmanager
def language_network(model: LocalModel, wording: Wording, trial: Tokens) -> Iterator[Network]:
    """Give the model as a network until the block ends, and then leave it as it was."""
    text = _as_tokens(model, wording, trial.shape[1])
    weights = model.fingerprint
    with _instrumented(_plain(model), text.names) as module:
        yield LanguageNetwork(module, trial, text, weights)


@contextmanager
def untrained_network(
    model: LocalModel, wording: Wording, trial: Tokens, seed: int
) -> Iterator[Network]:
    """Give the same architecture, with the weights that it would have before any training."""
    trained = _plain(model)
    with seeded_globals(seed):
        fresh = type(trained)(copy.deepcopy(trained.config))
    fresh.to(trained.device, trained.dtype)
    text = _as_tokens(model, wording, trial.shape[1])
    with _instrumented(fresh, text.names) as module:
        yield LanguageNetwork(module, trial, text, "untrained")


def _plain(model: LocalModel) -> Any:
    """Return the `transformers` model within a PEFT wrapper. It keeps its adapters."""
    network = model.network
    return network.get_base_model() if hasattr(network, "get_base_model") else network


def _as_tokens(model: LocalModel, wording: Wording, length: int) -> DrawTokens:
    if model.encoder.seq2seq:
        raise UserError(
            f"{model.name} has an encoder and a decoder, so no one position both holds the draws "
            "and predicts the next. Choose a causal model."
        )
    text = wording.tokens(model.encoder)
    if text is None:
        raise UserError(
            f"{model.name} writes one of {', '.join(wording.names)} as several tokens. Choose "
            "names of one token each."
        )
    most = 1 + (model.scorer.window - len(text.opening)) // text.stride
    if length > most:
        raise UserError(
            f"task.length={length} draws pass the window of {model.name}, which holds {most:,}. "
            "Lower task.length."
        )
    return text


@contextmanager
def _instrumented(network: Any, names: Int[Tensor, " classes"]) -> Iterator[nn.Module]:
    """Inside, the model gives its attention, has a site `heads` in each attention layer, and has
    logits for these tokens alone."""
    with ExitStack() as undo:
        undo.callback(network.set_attn_implementation, network.config._attn_implementation)
        network.set_attn_implementation("eager")
        for layer in list(network.modules()):
            mixers = [child for name, child in layer.named_children() if name in _MIXERS]
            if "Attention" in type(layer).__name__ and len(mixers) == 1:
                undo.enter_context(_with_heads_site(layer, mixers[0]))
        head = network.get_output_embeddings()
        undo.callback(network.set_output_embeddings, head)
        network.set_output_embeddings(_NamesHead(head, names))
        yield network


@contextmanager
def _with_heads_site(attention: nn.Module, mixer: nn.Module) -> Iterator[None]:
    site = nn.Identity()
    attention.add_module("heads", site)
    try:
        with mixer.register_forward_pre_hook(lambda _, inputs: (site(inputs[0]), *inputs[1:])):
            yield
    finally:
        del attention.heads


class _NamesHead(nn.Module):
    """An output layer cut down to some tokens. The whole can cost as much as all of the blocks."""

    def __init__(self, head: nn.Module, names: Int[Tensor, " classes"]) -> None:
        super().__init__()
        self.head = head
        self._names = names

    @property
    def weight(self) -> Any:
        """Some models look at this for the dtype of their output layer."""
        return self.head.weight

    def forward(self, x: Tensor) -> Tensor:
        head = self.head
        if type(head) is not nn.Linear or head.weight.is_meta:  # It is adapted, or offloaded.
            return head(x)[..., self._names]
        bias = None if head.bias is None else head.bias[self._names].float()
        return F.linear(x.float(), head.weight[self._names].float(), bias)
