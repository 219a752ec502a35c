"""Draws from an urn or a Markov chain, written as text for a language model to go on with."""

import string
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Int
from torch import Tensor

from iclscope.errors import UserError
from iclscope.llm.interface import Request
from iclscope.llm.tokens import Encoder

TEMPLATES = {"urn": "Random draws from one urn: {draws}", "markov": "A random walk: {draws}"}

_NAMES = string.digits + string.ascii_uppercase  # After "A B", a model expects the alphabet.
_IN_A_CHAT = "\nReply with the next one alone."


@dataclass(frozen=True)
class DrawTokens:
    """A wording in a tokenizer's terms, where each class's name is one token.

    Attributes:
        opening: The tokens before the first draw.
        spelled: For each class, the token of its name and then those of the separator, if any.
    """

    opening: Int[Tensor, " opening"]
    spelled: Int[Tensor, "classes stride"]

    @property
    def names(self) -> Int[Tensor, " classes"]:
        """The token of each class's name."""
        return self.spelled[:, 0]

    @property
    def stride(self) -> int:
        """The tokens that one draw takes."""
        return self.spelled.shape[1]

    def encode(self, draws: Int[Tensor, "batch n"]) -> Int[Tensor, "batch length"]:
        """Return the prompts' tokens. The name of draw i is at `len(opening) + i * stride`, and
        the position before it predicts it."""
        opening = self.opening.expand(len(draws), -1)
        return torch.cat([opening, self.spelled[draws].flatten(1)], 1)


@dataclass(frozen=True)
class Wording:
    """The text before the draws, the classes' names, and what stands between two draws."""

    opening: str
    names: tuple[str, ...]
    separator: str

    @staticmethod
    def of(template: str, names: Sequence[str] | None, separator: str, classes: int) -> "Wording":
        """Check what a user asked for. With no `names`, the classes are 0, 1, 2 and so on."""
        opening, slot, rest = template.partition("{draws}")
        if not slot or rest:
            raise UserError(
                f"The template must end in {{draws}}, which the model continues. Write it like "
                f"{TEMPLATES['urn']!r}."
            )
        names = tuple(names or _NAMES[:classes])
        if not (len(set(names)) == len(names) == classes and all(names)):
            raise UserError(
                f"The names {','.join(names)} are not {classes} different names. Give one for "
                "each class, or change task.classes."
            )
        return Wording(opening, names, separator)

    def request(self, draws: Sequence[int], chat: bool) -> Request:
        """Return the request for the draw that follows these."""
        text = self.opening + "".join(self.names[draw] + self.separator for draw in draws)
        prompt = (("user", text.rstrip() + _IN_A_CHAT),) if chat else text
        return Request(prompt, self.names, self.separator + self.names[0])

    def tokens(self, encoder: Encoder) -> DrawTokens | None:
        """Return the wording as tokens, or None if some name is not one token."""
        before_any = encoder.query(self.request([], chat=False))
        if any(len(name) != 1 for name in before_any.answers):
            return None
        after_one = encoder.query(self.request([0], chat=False))
        separator = after_one.context[len(before_any.context) + 1 :]
        spelled = [name + separator for name in before_any.answers]
        return DrawTokens(torch.tensor(before_any.context), torch.tensor(spelled))
