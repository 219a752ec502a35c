"""A stack of LSTM layers between the transformer's own embedding and read-out."""

from dataclasses import replace

import torch
from jaxtyping import Float
from torch import Tensor, nn

from iclscope.models.base import SequenceModel, draw_weights
from iclscope.models.config import ModelConfig
from iclscope.models.embedding import Stream, make_embedding
from iclscope.prompts import Layout, Tokens


class LSTM(SequenceModel):
    """It reads tokens in order, so it has no embedding of positions."""

    def __init__(self, config: ModelConfig, layout: Layout, generator: torch.Generator) -> None:
        super().__init__(config, layout)
        self.embedding = make_embedding(replace(config, positions="none"), layout, generator)
        self.blocks = nn.LSTM(config.width, config.width, config.layers, batch_first=True)
        for weight in self.blocks.parameters():
            if weight.ndim == 1:
                nn.init.zeros_(weight)
            else:
                draw_weights(weight, 1 / (3 * config.width), config, generator)
        self.add_read_out(generator)

    def features(
        self, tokens: Tokens, query_only: bool = False
    ) -> Float[Tensor, "batch answers width"]:
        x = self._inputs(tokens)
        # Many CPUs have no bfloat16 LSTM kernel, and rounding builds up along the recurrence.
        with torch.autocast(x.device.type, enabled=False):
            x, _ = self.blocks(x)
        return self.norm(x[:, self.answer_positions(query_only)])

    def decode_step(
        self, tokens: Tokens, state: list[Tensor] | None
    ) -> tuple[Float[Tensor, "batch classes"], list[Tensor]]:
        """The last token's outputs and the new state, which is the hidden and the cell state."""
        before = tuple(part.transpose(0, 1).contiguous() for part in state) if state else None
        x, after = self.blocks(self._inputs(tokens), before)
        return self.outputs(self.norm(x[:, -1])), [part.transpose(0, 1) for part in after]

    def _inputs(self, tokens: Tokens) -> Stream:
        """Rows start at unit length. The gates want unit variance, as a norm would give."""
        return self.embedding(tokens) * self.config.width**0.5
