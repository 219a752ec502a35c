"""How the examples (x, y) of a prompt become tokens, and back. The last y is never written."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from iclscope.prompts import Layout

Inputs = Float[Tensor, "batch k d"]
Labels = Float[Tensor, "batch k"]


@dataclass(frozen=True)
class JointTokens:
    """One token an example: its x, with the x and y of the example before."""

    dim: int
    note = "A token has its own x, and then x and y of the example before, if any."

    def layout(self, examples: int) -> Layout:
        return Layout.of_numbers(examples, fields=2 * self.dim + 1)

    def encode(self, x: Inputs, y: Labels) -> Float[Tensor, "batch k fields"]:
        solved = torch.cat([x, y[..., None]], -1)
        before = F.pad(solved, (0, 0, 1, -1))
        return torch.cat([x, before], -1)

    def decode(self, tokens: Float[Tensor, "batch k fields"]) -> tuple[Inputs, Labels]:
        return tokens[..., : self.dim], F.pad(tokens[:, 1:, -1], (0, 1))


@dataclass(frozen=True)
class SeparateTokens:
    """The paper's layout: a token for each x and one for each y, with y predicted at its x."""

    dim: int
    note = "The tokens are x and y of each example in turn, padded with zeros."

    def layout(self, examples: int) -> Layout:
        return Layout.of_numbers(2 * examples - 1, fields=self.dim + 1, answer_stride=2)

    def encode(self, x: Inputs, y: Labels) -> Float[Tensor, "batch length fields"]:
        x_tokens = F.pad(x, (0, 1))
        y_tokens = F.pad(y[..., None], (self.dim, 0))
        return torch.stack([x_tokens, y_tokens], 2).flatten(1, 2)[:, :-1]

    def decode(self, tokens: Float[Tensor, "batch length fields"]) -> tuple[Inputs, Labels]:
        return tokens[:, ::2, :-1], F.pad(tokens[:, 1::2, -1], (0, 1))


CODECS: dict[str, type[JointTokens | SeparateTokens]] = {
    "packed": JointTokens,
    "tokens": SeparateTokens,
}
