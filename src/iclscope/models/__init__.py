"""Models. They know a task only by its `Layout`."""

from collections.abc import Callable

import torch

from iclscope.models.base import SequenceModel
from iclscope.models.config import ModelConfig
from iclscope.models.lstm import LSTM
from iclscope.models.transformer import Transformer
from iclscope.prompts import Layout

MODELS: dict[str, Callable[[ModelConfig, Layout, torch.Generator], SequenceModel]] = {
    "transformer": Transformer,
    "lstm": LSTM,
}
