"""Two ways to write examples (x, y, z) as tokens. Neither holds the last answer."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from jaxtyping import Int
from torch import Tensor

from iclscope.prompts import Layout, Tokens

Inputs = Int[Tensor, "batch examples 2"]
Answers = Int[Tensor, "batch context"]  # The answer of every example but the last.


@dataclass(frozen=True)
class TokenPerNumber:
    """The paper's layout, `x y z x y z … x y`. Each answer is predicted at its y."""

    p: int
    note = "The tokens are x, y and the answer of each example in turn."

    def layout(self, examples: int) -> Layout:
        return Layout(self.p, self.p, 3 * examples - 1, first_answer=1, answer_stride=3)

    def encode(self, inputs: Inputs, answers: Answers) -> Tokens:
        triples = torch.cat([inputs, F.pad(answers, (0, 1))[..., None]], -1)
        return triples.flatten(1)[:, :-1, None]

    def decode(self, tokens: Tokens) -> tuple[Inputs, Answers]:
        numbers = tokens[..., 0]
        inputs = torch.stack([numbers[:, 0::3], numbers[:, 1::3]], -1)
        return inputs, numbers[:, 2::3]


@dataclass(frozen=True)
class TokenPerExample:
    """One token an example: its own x and y, then x, y and z of the example before.

    The first token has no example before it, and holds the blank value p there.
    """

    p: int
    note = (
        "A token has its own x and y, and then x, y and the answer of the example before, if any."
    )

    def layout(self, examples: int) -> Layout:
        return Layout(self.p + 1, self.p, examples, fields=5)

    def encode(self, inputs: Inputs, answers: Answers) -> Tokens:
        before = torch.cat([inputs[:, :-1], answers[..., None]], -1)
        return torch.cat([inputs, F.pad(before, (0, 0, 1, 0), value=self.p)], -1)

    def decode(self, tokens: Tokens) -> tuple[Inputs, Answers]:
        return tokens[..., :2], tokens[:, 1:, 4]


Codec = TokenPerNumber | TokenPerExample
CODECS: dict[str, type[Codec]] = {"tokens": TokenPerNumber, "packed": TokenPerExample}
