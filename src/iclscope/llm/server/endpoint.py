"""One model at one address, and the replies of its that are kept."""

from collections.abc import Callable
from typing import Any, TypeVar

from iclscope.cache import Cache
from iclscope.identity import fingerprint
from iclscope.llm.interface import Messages
from iclscope.llm.server.connection import Connection

# Replies cost money, so a change in our code does not discard them unless this is raised.
FORMAT_VERSION = 2

PROBE = "One, two, three,"
GREEDY: dict[str, float] = {"temperature": 0}

# A server fills in what a request leaves out from the model's generation_config.json. These turn
# off its cut-offs and penalties. presence_penalty is never sent: TGI would add 2 to it, and use the
# sum as its repetition penalty.
NEUTRAL_OPTIONS: dict[str, float] = {"top_p": 1, "top_k": -1, "min_p": 0, "repetition_penalty": 1}

Value = TypeVar("Value")


class UnscoredError(Exception):
    """One prompt has no scores, though the server is well. The text is the reason."""


class Endpoint:
    """Keeps each reply in the cache as it arrives, under the address and the model's name.

    Wherever a method takes `draw`, that numbers the repeats of one request. With None the request
    is sent, and its reply is not kept.
    """

    def __init__(self, connection: Connection, model: str, cache: Cache) -> None:
        self.connection = connection
        self.model = model
        self.url = connection.url
        self.fingerprint = fingerprint(FORMAT_VERSION, self.url, model)
        self._cache = cache

    def recall(self, key: object, draw: int = 0) -> Any:
        """Return the value that is kept under `key`, or None."""
        return self._cache.get([self.fingerprint, key, draw])

    def remember(self, key: object, value: object, draw: int = 0) -> None:
        self._cache.put([([self.fingerprint, key, draw], value)])

    def kept(self, key: object, ask: Callable[[], Value], draw: int | None = 0) -> Value:
        """Return the value that is kept under `key`, which `ask` makes if there is none."""
        if draw is None:
            return ask()
        value = self.recall(key, draw)
        if value is None:
            value = ask()
            self.remember(key, value, draw)
        return value


def path_of(chat: bool) -> str:
    """Return the route for chats or for texts."""
    return "/chat/completions" if chat else "/completions"


def probe(chat: bool, more: str = "") -> str | Messages:
    """Return a small prompt that any working server answers."""
    return (("user", PROBE + more),) if chat else PROBE + more
