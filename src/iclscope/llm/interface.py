"""What every language model answers to, whether its weights are here or behind a server."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from iclscope.errors import UserError

Messages = tuple[tuple[str, str], ...]  # A chat: each turn's role and text.
Advance = Callable[[int, bool], None]  # Told of requests that are done, and if they were stored.

# Why a request was not scored. `REJECTED` is followed by the server's own reason.
TOO_LONG, UNREADABLE, REJECTED = "too long", "unreadable", "rejected: "


class TooLongError(UserError):
    """A request does not fit the model's window."""


@dataclass(frozen=True)
class Request:
    """A text to be continued or a chat to be replied to, and the answers to weigh.

    `after` is what would follow an answer. It tells apart an answer that begins another.
    `row` holds the cells in the prompt that the request asks about. If the tokenizer cannot write
    them, the request is unreadable, whatever it makes of the template and the examples.
    With `any_case`, an answer that the model writes in another letter case counts as that answer.
    """

    prompt: str | Messages
    answers: tuple[str, ...]
    after: str = ""
    row: tuple[str, ...] = field(default=(), compare=False)
    any_case: bool = False


class Score(NamedTuple):
    """One answer's log-probability, which is an upper bound unless it is `exact`."""

    log_prob: float
    exact: bool


@dataclass(frozen=True)
class Scores:
    """The log-probability of each answer to each request, not normalised over the answers.

    Where `exact` is False, `log_probs` is an upper bound. So the likeliest answer is known only if
    the highest score is exact.

    `unscored` is None for a request that was scored, and otherwise a short reason for a person.
    Such a request has the trivial bound of zero for each answer. By default, all were scored.

    `greedy` says whether greedy decoding writes the answer. `features` holds the output layer's
    input at each fork of each scored query, in that order. `openings` holds the token that each
    reply is likely to open with, or -1 if there is none. A server gives none of these three.
    """

    log_probs: Float[Tensor, "queries answers"]
    exact: Bool[Tensor, "queries answers"]
    greedy: Bool[Tensor, "queries answers"]
    features: Float[Tensor, "forks d"]
    unscored: tuple[str | None, ...] = ()
    openings: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        if not self.unscored:
            object.__setattr__(self, "unscored", (None,) * len(self.log_probs))

    @property
    def scored(self) -> Bool[Tensor, " queries"]:
        return torch.tensor([reason is None for reason in self.unscored], dtype=torch.bool)

    def complete(self) -> "Scores":
        """Return these scores, or raise if any request is unscored."""
        reason = next(filter(None, self.unscored), None)
        if reason == TOO_LONG:
            raise TooLongError(
                "A prompt is longer than the model's window. "
                "Shorten it, or use a model with a longer window."
            )
        if reason:
            raise UserError(
                f"The model cannot score a prompt ({reason}). Reword it, or use another model."
            )
        return self

    @staticmethod
    def join(parts: Sequence["Scores"]) -> "Scores":
        features = [part.features for part in parts if len(part.features)]
        return Scores(
            torch.cat([part.log_probs for part in parts]),
            torch.cat([part.exact for part in parts]),
            torch.cat([part.greedy for part in parts]),
            torch.cat(features) if features else parts[0].features,
            tuple(reason for part in parts for reason in part.unscored),
            tuple(token for part in parts for token in part.openings),
        )


class LanguageModel(Protocol):
    """`chat` says whether it is to be sent chats or texts."""

    name: str
    chat: bool

    @property
    def fingerprint(self) -> str:
        """A name for stored results, which changes with anything that changes a score."""

    def literal(self, text: str) -> str:
        """`text` as it must stand in a request, so that it is read as its characters."""

    def text(self, request: Request) -> str:
        """What the model reads, for a person."""

    def size(self, request: Request) -> int:
        """In tokens, or in characters where they are not known. Past the window, an estimate."""

    def overflow(self, request: Request) -> str | None:
        """If the request does not fit the model's window, that window in words."""

    def score(self, requests: Iterable[Request], advance: Advance = ...) -> Scores:
        """Score each request, or say in `Scores.unscored` why not. One never stops the rest.

        Requests that begin alike should come together, since their beginning is cached.
        """

    def describe(self) -> dict[str, Any]:
        """Plain values that say which model this is and how it was run."""

    def export(self, request: Request) -> dict[str, Any]:
        """The prompt and answers as another program would send them, and how it should."""


def texts_of(prompt: str | Messages) -> list[str]:
    """The prompt, or the text of each turn of a chat."""
    return [prompt] if isinstance(prompt, str) else [text for _, text in prompt]


def is_unicode(prompt: str | Messages) -> bool:
    """Whether it has no half of a surrogate pair, which no tokenizer or server takes."""
    return not any(re.search(r"[\ud800-\udfff]", text) for text in texts_of(prompt))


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
