"""Models. They know a task only by its `Layout`. A new one is a module and a line in `MODELS`, or
a user's own backbone."""

from collections.abc import Callable
from typing import Any

import torch

from iclscope.errors import UserError, suggestion
from iclscope.models.backbone import Backbone, backbone_config, backbone_weights
from iclscope.models.base import SequenceModel
from iclscope.models.config import ModelConfig
from iclscope.models.lstm import LSTM
from iclscope.models.transformer import Transformer
from iclscope.prompts import Layout
from iclscope.user_code import Code, find_source, is_custom, source_of

MODELS: dict[str, Callable[[ModelConfig, Layout, torch.Generator], SequenceModel]] = {
    "transformer": Transformer,
    "lstm": LSTM,
}


def model_config(kind: Code) -> type:
    """This imports `module:Class`, so such a name must come from the user's own command."""
    if is_custom(kind):
        return backbone_config(find_source(kind, "model"))
    if str(kind).lower() not in MODELS:
        raise UserError(
            f"model.kind={kind} is not an option. {suggestion(str(kind), MODELS)} "
            "A class of your own is named like model=my_file.py:MyModel."
        )
    return ModelConfig


def build_model(config: Any, layout: Layout, generator: torch.Generator) -> SequenceModel:
    return (Backbone if source_of(config) else MODELS[config.kind])(config, layout, generator)


def block_weights(config: Any) -> int:
    """The weights between the embedding and the read-out."""
    return max(1, backbone_weights(config)) if source_of(config) else config.block_weights


def activations(config: Any) -> int:
    """A lower bound on the numbers that a training step keeps for each token."""
    return config.width * (2 if source_of(config) else config.layers * (6 + config.mlp_ratio))
