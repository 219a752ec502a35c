"""What every language model answers to, whether its weights are here or behind a server."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from iclscope.errors import UserError

Messages = tuple[tuple[str, str], ...]  # A chat: each turn's role and text.
Advance = Callable[[int, bool], None]  # Told of requests that are done, and if they were stored.


class TooLongError(UserError):
    """A request does not fit the model's window."""


@dataclass(frozen=True)
class Request:
    """A text to be continued or a chat to be replied to, and the answers to weigh.

    `after` is what would follow an answer. It tells apart an answer that begins another.
    """

    prompt: str | Messages
    answers: tuple[str, ...]
    after: str = ""


@dataclass(frozen=True)
class Scores:
    """Where `exact` is False a server did not list the answer, and `log_probs` is an upper bound.

    `greedy` says whether greedy decoding writes the answer. `features` holds the output layer's
    input at each fork of each query, in that order. A server gives neither.
    """

    log_probs: Float[Tensor, "queries answers"]
    exact: Bool[Tensor, "queries answers"]
    greedy: Bool[Tensor, "queries answers"]
    features: Float[Tensor, "forks d"]

    @staticmethod
    def join(parts: Sequence["Scores"]) -> "Scores":
        return Scores(*map(torch.cat, zip(*(vars(part).values() for part in parts), strict=True)))


class LanguageModel(Protocol):
    """`chat` says whether it is to be sent chats or texts."""

    name: str
    chat: bool

    def literal(self, text: str) -> str:
        """`text` as it must stand in a request, so that it is read as its characters."""

    def text(self, request: Request) -> str:
        """What the model reads, for a person."""

    def size(self, request: Request) -> int:
        """In tokens, or in characters where they are not known."""

    def overflow(self, request: Request) -> str | None:
        """If the request does not fit the model's window, that window in words."""

    def score(self, requests: Iterable[Request], advance: Advance = ...) -> Scores:
        """Requests that begin alike should come together, since their beginning is cached."""

    def describe(self) -> dict[str, Any]:
        """Plain values that say which model this is and how it was run."""

    def export(self, request: Request) -> dict[str, Any]:
        """The prompt and answers as another program would send them, and how it should."""


def unheeded(count: int, stored: bool) -> None:
    """The `Advance` of a caller who shows no progress."""


def as_dicts(messages: Messages) -> list[dict[str, str]]:
    return [{"role": role, "content": content} for role, content in messages]


def spaced(prompt: str, answers: Sequence[str]) -> tuple[str, list[str]]:
    """Spaces that end a prompt are moved to the answers, whose first tokens they belong to."""
    bare = prompt.rstrip(" ")
    return bare, [prompt[len(bare) :] + answer for answer in answers]


def drift(
    first: Float[Tensor, "requests answers"], second: Float[Tensor, "requests answers"]
) -> float:
    """How far two scorings of the same requests lie apart: the mean of each one's largest gap."""
    return (first - second).abs().amax(-1).mean().item()
