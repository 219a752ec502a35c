"""A stack of LSTM layers between the transformer's own embedding and read-out."""

import torch
from jaxtyping import Float
from torch import Tensor, nn

from iclscope.models.base import SequenceModel
from iclscope.models.config import ModelConfig
from iclscope.models.embedding import make_embedding
from iclscope.prompts import Layout, Tokens


class LSTM(SequenceModel):
    def __init__(self, config: ModelConfig, layout: Layout, generator: torch.Generator) -> None:
        super().__init__(config, layout)
        with torch.device("meta"):  # Skips the default initialisation, and its global randomness.
            self.embedding = make_embedding(config.width, layout, positions=False)
            self.blocks = nn.LSTM(config.width, config.width, config.layers, batch_first=True)
            self.norm = nn.LayerNorm(config.width, bias=False)
        self._initialise(generator)

    def features(
        self, tokens: Tokens, query_only: bool = False
    ) -> Float[Tensor, "batch answers width"]:
        # Rows start at unit length. The gates want inputs of unit variance, as a norm would give.
        x = self.embedding(tokens) * self.config.width**0.5
        # Many CPUs have no bfloat16 LSTM kernel, and rounding builds up along the recurrence.
        with torch.autocast(x.device.type, enabled=False):
            x, _ = self.blocks(x)
        return self.norm(x[:, -1:] if query_only else x[:, self.layout.answers])

    def decode_step(
        self, tokens: Tokens, state: list[Tensor] | None
    ) -> tuple[Float[Tensor, "batch classes"], list[Tensor]]:
        """Read on from `state`, the hidden and the cell state. The last token's outputs."""
        before = tuple(part.transpose(0, 1).contiguous() for part in state) if state else None
        x, after = self.blocks(self.embedding(tokens) * self.config.width**0.5, before)
        return self.outputs(self.norm(x[:, -1])), [part.transpose(0, 1) for part in after]
