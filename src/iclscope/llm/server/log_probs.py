"""An OpenAI-compatible server, and the replies of its that are kept."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from typing import Any, TypeVar

from iclscope.cache import Cache
from iclscope.identity import fingerprint
from iclscope.llm.interface import REJECTED, TOO_LONG, Messages
from iclscope.llm.server import listings as replies
from iclscope.llm.server.capabilities import (
    GREEDY,
    Capabilities,
    Discovery,
    Prompt,
    probe,
    tokenize,
)
from iclscope.llm.server.connection import Connection, Json, StatusError, dig
from iclscope.llm.server.listings import Listing, Token
from iclscope.llm.server.truncation import TruncationCheck

# Replies cost money, so a change in our code does not discard them unless this is raised.
FORMAT_VERSION = 2

T = TypeVar("T")

_ATTEMPTS = 3  # A server lists nothing if the token that it draws ends the text.


class UnscoredError(Exception):
    """One prompt has no scores, though the server is well. The text is the reason."""


@dataclass(frozen=True)
class Question:
    """What may follow `prompt`, with a list of `top` tokens at each of `length` positions.

    `wanted` names the tokens that are kept of each list.
    """

    prompt: Prompt
    top: int
    length: int
    wanted: str


@dataclass(frozen=True)
class Reply:
    listings: Sequence[Listing]
    prompt_tokens: int | None


class Server:
    """Each reply is kept in `store` as it arrives, under the address and the model's name.

    Wherever a method takes `draw`, that numbers the repeats of one request. With None the request
    is sent, and its reply is not kept.
    """

    def __init__(self, connection: Connection, model: str, chat: bool | None, store: Cache) -> None:
        self.connection, self.url = connection, connection.url
        self._model, self._store = model, store
        self.fingerprint = fingerprint(FORMAT_VERSION, self.url, model)
        discovery = Discovery(connection, model)
        found = self.kept(["capabilities", chat], lambda: asdict(discovery.find(chat)))
        self.can = Capabilities(**found)
        self._truncation = TruncationCheck(self.can, self._count)

    def first_tokens(
        self, question: Question, keep: Callable[[Token], bool], draw: int | None
    ) -> Reply:
        """Ask about a request's own prompt, which must have been read whole and have a list."""

        def ask() -> Json:
            reply, found = self._listed(question)
            if not found:
                filtered = dig(reply, "choices", 0, "finish_reason") == "content_filter"
                fault = "content_filter" if filtered else "a reply with no log-probabilities"
                raise self.connection.unusable(fault)
            assert not isinstance(question.prompt, list)
            if self._truncation.was_cut(question.prompt, replies.prompt_tokens(reply)):
                raise UnscoredError(TOO_LONG)
            return _record(reply, found, keep)

        return _restored(self.kept(asdict(question), ask, draw))

    def next_tokens(
        self, question: Question, keep: Callable[[Token], bool], draw: int | None
    ) -> Reply:
        """Ask about a prompt and the beginning of an answer."""

        def ask() -> Json:
            return _record(*self._listed(question), keep)

        return _restored(self.kept(asdict(question), ask, draw))

    def echo(self, text: str, last: int, draw: int | None = 0) -> list[tuple[str, float | None]]:
        """The `last` tokens of a text, with their log-probabilities."""

        def ask() -> list[tuple[str, float | None]]:
            return replies.echoed(self._complete(text, 1, echo=True))[-last:]

        return self.kept(["echo", text, last], ask, draw)

    def tokenize(self, text: str) -> list[tuple[int, bytes]]:
        def ask() -> list[tuple[int, str]]:
            tokens = tokenize(self.connection, self._model, text)
            return [(number, piece.hex()) for number, piece in tokens]

        return [
            (number, bytes.fromhex(piece)) for number, piece in self.kept(["tokens", text], ask)
        ]

    def write(self, prompt: str | Messages, length: int) -> Sequence[Listing]:
        """The lists of a reply of up to `length` tokens, greedy if the server can be."""

        def ask() -> Json:
            top = min(self.can.top, 20)
            reply = self._complete(prompt, top, length, **GREEDY if self.can.greedy else {})
            return _record(reply, replies.listings(reply, top, False), lambda _: True)

        return _restored(self.kept(["write", prompt, length], ask)).listings

    def blame(self, error: StatusError) -> str:
        """Say why one request is unscored, or raise if a harmless one fails too."""
        if error.too_long:
            return TOO_LONG
        if not self._listed(Question(probe(self.can.chat), self.can.tops[0], 1, ""))[1]:
            raise error
        return REJECTED + error.reason

    def has(self, question: Question) -> bool:
        return self.recall(asdict(question)) is not None

    def recall(self, key: object, draw: int = 0) -> Any:
        return self._store.get([self.fingerprint, key, draw])

    def remember(self, key: object, value: object, draw: int = 0) -> None:
        self._store.put([([self.fingerprint, key, draw], value)])

    def kept(self, key: object, ask: Callable[[], T], draw: int | None = 0) -> T:
        """The value that is stored under `key`, which `ask` makes if there is none."""
        if draw is None:
            return ask()
        if (value := self.recall(key, draw)) is None:
            self.remember(key, value := ask(), draw)
        return value

    def _listed(self, question: Question) -> tuple[Json, list[Listing]]:
        for _ in range(_ATTEMPTS):
            reply = self._complete(question.prompt, question.top, question.length)
            if found := replies.listings(reply, question.top, self.can.numbers):
                break
        return reply, found

    def _count(self, prompt: str | Messages) -> int | None:
        return replies.prompt_tokens(self._complete(prompt, 1))

    def _complete(self, prompt: Prompt, top: int, length: int = 1, **more: object) -> Json:
        body = self.can.body(self._model, prompt, top, length)
        return self.connection.post(self.can.path, body | more)


def _record(reply: Json, listings: Sequence[Listing], keep: Callable[[Token], bool]) -> Json:
    return {
        "listings": [listing.only(keep).record() for listing in listings],
        "prompt_tokens": replies.prompt_tokens(reply),
    }


def _restored(record: Json) -> Reply:
    return Reply(list(map(Listing.of, record["listings"])), record["prompt_tokens"])
