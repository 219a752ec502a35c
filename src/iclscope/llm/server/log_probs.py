"""Asking a server for lists of the likeliest tokens."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from typing import TypedDict

from iclscope.llm.interface import TOO_LONG, Messages
from iclscope.llm.server.capabilities import Capabilities, Prompt, tokenize
from iclscope.llm.server.connection import StatusError, dig
from iclscope.llm.server.endpoint import GREEDY, Endpoint, UnscoredError, probe
from iclscope.llm.server.listings import Listing, StoredListing, Token, echoed, read_listings
from iclscope.llm.server.replies import prompt_tokens
from iclscope.llm.server.truncation import TruncationCheck

_ATTEMPTS = 3  # A server lists nothing if the token that it draws ends the text.


@dataclass(frozen=True)
class TokenQuestion:
    """What may follow `prompt`, with a list of `top` tokens at each of `length` positions.

    `wanted` names the tokens that are kept of each list.
    """

    prompt: Prompt
    top: int
    length: int
    wanted: str


@dataclass(frozen=True)
class ListedReply:
    """The list at each position of a reply, and how many tokens the server says that it read."""

    listings: Sequence[Listing]
    prompt_tokens: int | None


class _StoredReply(TypedDict):
    listings: list[StoredListing]
    prompt_tokens: int | None


class LogProbClient:
    """Sends each question once, and keeps the reply. `draw` is as for `Endpoint`."""

    def __init__(self, endpoint: Endpoint, capabilities: Capabilities) -> None:
        self.endpoint = endpoint
        self.capabilities = capabilities
        self._truncation = TruncationCheck(
            capabilities.chat, capabilities.padding_tokens, self._count
        )

    def first_tokens(
        self, question: TokenQuestion, keep: Callable[[Token], bool], draw: int | None
    ) -> ListedReply:
        """Ask about a request's own prompt, which must have been read whole and have a list."""

        def ask() -> _StoredReply:
            response, listings = self._listed(question)
            if not listings:
                filtered = dig(response, "choices", 0, "finish_reason") == "content_filter"
                fault = "content_filter" if filtered else "a reply with no log-probabilities"
                raise self.endpoint.connection.unusable(fault)
            assert not isinstance(question.prompt, list)
            if self._truncation.was_cut(question.prompt, prompt_tokens(response)):
                raise UnscoredError(TOO_LONG)
            return _stored(response, listings, keep)

        return _restored(self.endpoint.kept(asdict(question), ask, draw))

    def next_tokens(
        self, question: TokenQuestion, keep: Callable[[Token], bool], draw: int | None
    ) -> ListedReply:
        """Ask about a prompt and the beginning of an answer."""

        def ask() -> _StoredReply:
            return _stored(*self._listed(question), keep)

        return _restored(self.endpoint.kept(asdict(question), ask, draw))

    def echo(self, text: str, last: int, draw: int | None = 0) -> list[tuple[str, float | None]]:
        """Return the `last` tokens of a text, with their log-probabilities."""

        def ask() -> list[tuple[str, float | None]]:
            return echoed(self._complete(text, 1, echo=True))[-last:]

        return self.endpoint.kept(["echo", text, last], ask, draw)

    def tokenize(self, text: str) -> list[tuple[int, bytes]]:
        """Return the number and the bytes of each token of a text."""

        def ask() -> list[tuple[int, str]]:
            tokens = tokenize(self.endpoint.connection, self.endpoint.model, text)
            return [(number, piece.hex()) for number, piece in tokens]

        stored = self.endpoint.kept(["tokens", text], ask)
        return [(number, bytes.fromhex(piece)) for number, piece in stored]

    def write(self, prompt: str | Messages, length: int) -> Sequence[Listing]:
        """Return the lists of a reply of up to `length` tokens, greedy if the server can be."""

        def ask() -> _StoredReply:
            top = min(self.capabilities.top, 20)
            options = GREEDY if self.capabilities.greedy else {}
            response = self._complete(prompt, top, length, **options)
            return _stored(response, read_listings(response, top, False), lambda _: True)

        return _restored(self.endpoint.kept(["write", prompt, length], ask)).listings

    def blame(self, error: StatusError) -> str:
        """Say why one request is unscored, or raise if a harmless one fails too."""
        harmless = TokenQuestion(probe(self.capabilities.chat), self.capabilities.tops[0], 1, "")
        return error.as_reason(lambda: bool(self._listed(harmless)[1]))

    def has(self, question: TokenQuestion) -> bool:
        """Whether the reply to a question is kept."""
        return self.endpoint.recall(asdict(question)) is not None

    def _listed(self, question: TokenQuestion) -> tuple[object, list[Listing]]:
        for _ in range(_ATTEMPTS):
            response = self._complete(question.prompt, question.top, question.length)
            listings = read_listings(response, question.top, self.capabilities.numbers)
            if listings:
                break
        return response, listings

    def _count(self, prompt: str | Messages) -> int | None:
        return prompt_tokens(self._complete(prompt, 1))

    def _complete(self, prompt: Prompt, top: int, length: int = 1, **more: object) -> object:
        body = self.capabilities.body(self.endpoint.model, prompt, top, length)
        return self.endpoint.connection.post(self.capabilities.path, body | more)


def _stored(
    response: object, listings: Sequence[Listing], keep: Callable[[Token], bool]
) -> _StoredReply:
    return {
        "listings": [listing.only(keep).record() for listing in listings],
        "prompt_tokens": prompt_tokens(response),
    }


def _restored(stored: _StoredReply) -> ListedReply:
    return ListedReply(list(map(Listing.of, stored["listings"])), stored["prompt_tokens"])
