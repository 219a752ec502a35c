"""A user's own architecture between our embedding and our read-out.

A backbone is an `nn.Module` that is built from a width, maps batch × length × width to the same
shape, and is causal. `docs/extending.md` gives the contract.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import fields
from functools import cache
from typing import Any, Literal, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor, nn

from iclscope.errors import UserError
from iclscope.models.base import SequenceModel
from iclscope.models.config import ModelConfig
from iclscope.models.embedding import Stream, make_embedding
from iclscope.prompts import Layout, Tokens
from iclscope.seeds import seeded_globals, stream
from iclscope.settings import bounded
from iclscope.user_code import UserClass, arguments_of, config_class, key_field, source_of

_LEAK = 1e-4  # Of the outputs' size. Rounding in a convolution by FFT stays well below it.


class _Surround(NamedTuple):
    """The keys of the embedding and the read-out. A class's own argument may take such a name."""

    positions: Literal["learned", "none"] = "learned"
    tied: bool = False
    init_std: float | None = None


@cache
def backbone_config(source: UserClass) -> type:
    """Its keys are `width`, the class's own, and those of `_Surround` that it leaves free."""
    if not issubclass(source.kind, nn.Module):
        raise UserError(f"{source.kind.__name__} is not a model. Derive it from torch.nn.Module.")
    own = {field[0]: field for field in _own_fields(source)}
    ours = {
        "width": ("width", int, bounded(64, at_least=2, at_most=16384)),
        "positions": ("positions", Literal["learned", "none"], "learned"),
        "tied": ("tied", bool, False),
        "init_std": ("init_std", float | None, bounded(None, above=0, at_most=100)),
    }
    return config_class(source, list((ours | own).values()))


class Backbone(SequenceModel):
    """`blocks` is the user's module, with the initial weights that its constructor gave it."""

    def __init__(self, config: Any, layout: Layout, generator: torch.Generator) -> None:
        source = source_behind(config)
        own = _own_keys(config, source)
        free = {name: getattr(config, name) for name in _Surround._fields if name not in own}
        frame = ModelConfig(width=config.width, heads=1, **_Surround(**free)._asdict())
        super().__init__(frame, layout)
        self.embedding = make_embedding(frame, layout, generator)
        self.add_read_out(generator)
        self.blocks = _construct(config, generator.initial_seed())

    def features(
        self, tokens: Tokens, query_only: bool = False
    ) -> Float[Tensor, "batch answers width"]:
        # A token is a sum over its fields of rows of unit length. This gives it unit variance.
        x = self.blocks(self.embedding(tokens) * (self.config.width / self.layout.fields) ** 0.5)
        return self.norm(x[:, self.answer_positions(query_only)])


@cache
def backbone_weights(config: Any) -> int:
    return sum(weight.numel() for weight in _construct(config, 0).parameters())


def check_backbone(config: Any, length: int, device: str) -> None:
    """Try all that a run will ask of the class, so that a mistake in it costs no training."""
    shape = (length, config.width)
    check_causal(source_behind(config), lambda: _construct(config, 0), shape, device)


def check_causal(
    source: UserClass, build: Callable[[], nn.Module], shape: tuple[int, int], device: str
) -> None:
    """Raise unless `build` gives a causal map that can be trained, on prompts of length × width."""
    name = source.kind.__name__
    generator = stream(0, "trial")
    module = build()
    _check_weights(name, module, twin=build())
    with torch.no_grad():
        for weight in module.parameters():  # A branch that starts at zero would hide what it reads.
            weight.add_(0.05 * torch.randn(weight.shape, generator=generator) * (weight == 0))
    module.to(device)
    x, other = torch.randn(2, 3, *shape, generator=generator).to(device)

    def outputs(x: Stream) -> Stream:
        with seeded_globals(0, device), source.blamed():
            y = module(x.clone())
        if not (isinstance(y, Tensor) and y.shape == x.shape):
            given = f"shape {tuple(y.shape)}" if isinstance(y, Tensor) else f"a {type(y).__name__}"
            raise UserError(
                f"{name} gave {given} for an input of shape {tuple(x.shape)}. Return one tensor of "
                "the input's shape, batch × length × width."
            )
        if not y.isfinite().all():
            raise UserError(f"{name} gave a NaN or an infinity on ordinary inputs. Correct it.")
        return y

    with torch.no_grad():
        module.eval()
        for fault in _leaks(outputs, x, other):
            raise UserError(f"{name} {fault}")
        outputs(x[:1, :1])  # The context probe shortens the prompts.
        module.train()
        if next(_leaks(outputs, x, other), None):
            warnings.warn(
                f"In training mode {name} looks ahead or across prompts, as batch normalisation "
                "does. Its readings are sound, but it may learn to lean on that. Use nn.LayerNorm.",
                stacklevel=2,
            )
    y = outputs(x.requires_grad_())
    with source.blamed():
        y.sum().backward()
    if x.grad is None:
        raise UserError(f"{name} passes no gradient to its input. Leave out detach and no_grad.")


def _check_weights(name: str, module: nn.Module, twin: nn.Module) -> None:
    if any(weight.dtype != torch.float32 for weight in module.parameters()):
        raise UserError(
            f"{name} has weights that are not float32. Keep them so, with a complex weight as a "
            "pair of real ones. For mixed precision, set train.precision=bfloat16."
        )
    if not all(map(torch.equal, module.parameters(), twin.parameters())):
        raise UserError(
            f"{name} starts from different weights for the same seed, so its runs could not be "
            "repeated. Draw them from the global generators of torch, numpy or random."
        )


def _leaks(outputs: Callable[[Stream], Stream], x: Stream, other: Stream) -> Iterator[str]:
    """Change part of the input, and see whether outputs that must not depend on it move."""
    before, length = outputs(x), x.shape[1]

    def moves(changed: Stream, kept: Any) -> bool:
        return bool((outputs(changed) - before)[kept].abs().max() > _LEAK * before.abs().max())

    if moves(x, slice(None)):
        yield (
            "gives two outputs for one input, so it keeps a state between calls. Start each call "
            "from a fresh state."
        )
    if moves(torch.cat([other[:1], x[1:2], other[2:]]), 1):
        yield (
            "mixes the prompts of a batch. Its input is batch × length × width, so pass "
            "batch_first=True to PyTorch's recurrent and attention layers."
        )
    for cut in sorted({1, 2, 3, length // 2, length - 1} & set(range(1, length))):
        if moves(torch.cat([x[:, :cut], other[:, cut:]], 1), (slice(None), slice(cut))):
            yield (
                f"looks ahead: its outputs up to position {cut} change with later inputs, which "
                "hold the answers. Make it causal: one direction, a causal mask, or padding on the "
                "left only."
            )


def source_behind(config: Any) -> UserClass:
    """The user's class whose keys these are."""
    source = source_of(config)
    assert source is not None
    return source


def _construct(config: Any, seed: int) -> nn.Module:
    source = source_behind(config)
    keys = {_width_argument(source): config.width, **_own_keys(config, source)}
    with seeded_globals(seed), source.blamed():
        module: nn.Module = source.kind(**keys)
        if any(map(nn.parameter.is_lazy, module.parameters())):
            module(torch.zeros(2, 2, config.width))
    return module


def _width_argument(source: UserClass) -> str:
    """The one of that name, or else the first."""
    names = [argument.name for argument in arguments_of(source)]
    if not names:
        raise UserError(
            f"{source.kind.__name__} takes no width. Begin its constructor like "
            "def __init__(self, width: int)."
        )
    return "width" if "width" in names else names[0]


def _own_fields(source: UserClass) -> list[tuple[str, Any, Any]]:
    """An argument that cannot be a key, such as an activation function, keeps its default."""
    found, width = [], _width_argument(source)
    for argument in arguments_of(source):
        if argument.name != width:
            with suppress(*(() if argument.default is argument.empty else (UserError,))):
                found.append(key_field(source, argument))
    return found


def _own_keys(config: Any, source: UserClass) -> dict[str, Any]:
    own = {name for name, *_ in _own_fields(source)}
    return {f.name: getattr(config, f.name) for f in fields(config) if f.name in own}
