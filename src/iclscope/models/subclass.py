"""A user's subclass of `Transformer`, which has the transformer's keys and runs as written."""

from dataclasses import field, fields
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from iclscope.models.backbone import check_causal, source_behind
from iclscope.models.config import ModelConfig
from iclscope.models.embedding import Stream
from iclscope.models.transformer import Transformer
from iclscope.prompts import Layout
from iclscope.seeds import seeded_globals, stream
from iclscope.user_code import UserClass, config_class

_KEYS = [key for key in fields(ModelConfig) if key.name != "kind"]


@cache
def subclass_config(source: UserClass) -> type:
    """The dataclass of its keys."""
    keys = [(k.name, k.type, field(default=k.default, metadata=k.metadata)) for k in _KEYS]
    return config_class(source, keys)


def plain_config(config: Any) -> ModelConfig:
    """The same keys, as the transformer's constructor takes them."""
    return ModelConfig(**{key.name: getattr(config, key.name) for key in _KEYS})


def build_subclass(config: Any, layout: Layout, generator: torch.Generator) -> Transformer:
    source = source_behind(config)
    with source.blamed():
        return source.kind(plain_config(config), layout, generator)


def check_subclass(config: Any, layout: Layout, device: str) -> None:
    """Its blocks must keep to all that a backbone does."""

    def build() -> nn.Module:
        with seeded_globals(0):
            return _Blocks(build_subclass(config, layout, stream(0, "trial")))

    check_causal(source_behind(config), build, (layout.length, config.width), device)


class _Blocks(nn.Module):
    """A transformer from the output of its embedding to the input of its last norm."""

    def __init__(self, model: Transformer) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Stream) -> Tensor:
        for block in self.model.blocks:
            x = block(x)
        return x
