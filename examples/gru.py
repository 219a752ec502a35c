"""An architecture of your own: a GRU.

iclscope run regression model=examples/gru.py:GRU
"""

import torch.nn.functional as F
from torch import nn


class GRU(nn.Module):
    """A backbone maps batch × length × width to the same shape, and never looks ahead. iclscope
    adds the embedding and the read-out, and `depth` becomes the key `model.depth`."""

    def __init__(self, width: int, depth: int = 2):
        super().__init__()
        self.layers = nn.ModuleList(Layer(width) for _ in range(depth))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x


class Layer(nn.Module):
    """The GRU remembers the examples, and a gated MLP multiplies that memory with the input."""

    def __init__(self, width):
        super().__init__()
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(2))
        self.rnn = nn.GRU(width, width, batch_first=True)
        self.up = nn.Linear(width, 4 * width)
        self.down = nn.Linear(2 * width, width)

    def forward(self, x):
        memory, _ = self.rnn(self.norms[0](x))
        x = x + memory
        gate, value = self.up(self.norms[1](x)).chunk(2, -1)
        return x + self.down(F.silu(gate) * value)
