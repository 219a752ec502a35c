"""What a server's reply says of the next token, and what it leaves open.

Tokens are bytes, since one may be part of a character. Every list has gaps: it holds only the
likeliest tokens, and it shows them as text, which loses some. Each gap becomes an upper bound.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypedDict

from iclscope.llm.interface import Score
from iclscope.llm.server.connection import dig

Token = bytes | int  # By its number where the server's tokenizer can be asked.

_UNLIKELY = -9999  # OpenAI's mark for a token whose log-probability it does not give.
_NEVER = -1e4  # A log-probability for what cannot happen, since JSON has no infinity.
_ROUNDING = 1e-6  # In the sum of the listed probabilities.
_REPLACEMENT = "\ufffd"


class _Entry(NamedTuple):
    token: Token
    log_prob: float
    text: str
    garbled: bool  # It may be part of a character, shown as something else.


class StoredListing(TypedDict):
    """A `Listing` as the cache holds it, with bytes in hexadecimal."""

    scores: list[tuple[str | int, float, bool]]
    unlisted: float
    garbled: float
    spaces: bool
    likeliest: tuple[str, float]
    written: str | int | None


@dataclass(frozen=True)
class Listing:
    """The tokens that may come at one position, and the one that the server wrote there.

    Attributes:
        unlisted: The most that a token which is not listed can have.
        garbled: The most that a token can have which is listed, but not by its own bytes.
        spaces: Whether any token begins with a space. Some servers drop that space.
        likeliest: The text and the log-probability of the likeliest token.
    """

    scores: dict[Token, Score]
    unlisted: float
    garbled: float
    spaces: bool
    likeliest: tuple[str, float]
    written: Token | None

    def get(self, token: Token) -> Score | None:
        """Return the token's score, if it is listed."""
        if isinstance(token, bytes) and not self.spaces:
            token = token.removeprefix(b" ") or token
        return self.scores.get(token)

    def bound(self, missing: Token) -> float:
        """The most that a token can have which begins `missing`, and which `get` does not find."""
        plain = isinstance(missing, int) or missing.isascii()
        return self.unlisted if plain else max(self.unlisted, self.garbled)

    def only(self, wanted: Callable[[Token], bool]) -> "Listing":
        """Return the list without the tokens that are not wanted. Its bounds stay as they are."""
        return replace(self, scores={t: score for t, score in self.scores.items() if wanted(t)})

    def record(self) -> StoredListing:
        return {
            "scores": [(_stored(token), *score) for token, score in self.scores.items()],
            "unlisted": self.unlisted,
            "garbled": self.garbled,
            "spaces": self.spaces,
            "likeliest": self.likeliest,
            "written": None if self.written is None else _stored(self.written),
        }

    @classmethod
    def of(cls, record: StoredListing) -> "Listing":
        return cls(
            {
                _restored(token): Score(log_prob, exact)
                for token, log_prob, exact in record["scores"]
            },
            record["unlisted"],
            record["garbled"],
            record["spaces"],
            record["likeliest"],
            None if record["written"] is None else _restored(record["written"]),
        )


def read_listings(response: object, top: int, numbers: bool) -> list[Listing]:
    """Return the list at each token of the reply, up to the first that has no sensible list.

    Args:
        top: How many tokens were asked for at each position.
        numbers: Whether to know tokens by their numbers.
    """
    found = []
    for written, listed in _positions(dig(response, "choices", 0, "logprobs")):
        entries = list(filter(None, (_entry(item, numbers) for item in listed)))
        total = math.fsum(math.exp(min(entry.log_prob, 1)) for entry in entries)
        if len(entries) < len(listed) or not 0 < total < 1.01:
            break
        left = math.log(max(0, 1 - total) + _ROUNDING)
        found.append(_listing(entries, _entry(written, numbers), left, len(entries) < top))
    return found


def echoed(response: object) -> list[tuple[str, float | None]]:
    """Return the prompt's own tokens and their log-probabilities, less the one that was written."""
    tokens = dig(response, "choices", 0, "logprobs", "tokens")
    log_probs = dig(response, "choices", 0, "logprobs", "token_logprobs")
    if not (isinstance(tokens, list) and isinstance(log_probs, list)):
        return []
    given = [p if isinstance(p, float | int) and p > _UNLIKELY else None for p in log_probs]
    return list(zip(map(str, tokens), given, strict=False))[:-1]


def _positions(given: Any) -> list[tuple[Any, list[Any]]]:
    """The written token and the listed ones at each position, all in the shape that a chat has."""
    content = dig(given, "content")
    if isinstance(content, list):
        tops = [dig(written, "top_logprobs") for written in content]
        return [(w, t if isinstance(t, list) else []) for w, t in zip(content, tops, strict=True)]
    positions = []
    tops = dig(given, "top_logprobs")
    for index, top in enumerate(tops if isinstance(tops, list) else []):
        written = {
            "token": dig(given, "tokens", index),
            "logprob": dig(given, "token_logprobs", index),
        }
        pairs = top.items() if isinstance(top, dict) else []
        positions.append((written, [{"token": text, "logprob": p} for text, p in pairs]))
    return positions


def _entry(item: Any, numbers: bool) -> _Entry | None:
    text, log_prob = dig(item, "token"), dig(item, "logprob")
    log_prob = -math.inf if log_prob is None else log_prob
    if not isinstance(text, str) or not isinstance(log_prob, float | int):
        return None
    if numbers:
        number = dig(item, "id")
        return _Entry(number, log_prob, text, False) if isinstance(number, int) else None
    given = dig(item, "bytes")
    if isinstance(given, list) and given:
        with suppress(TypeError, ValueError):
            return _Entry(bytes(given), log_prob, text, _REPLACEMENT.encode() in bytes(given))
    # Part of a character comes as nothing, as U+FFFD, as escapes, or as its bytes in Latin-1.
    latin = not text.isascii() and max(text) <= "\xff"
    garbled = latin or not text or _REPLACEMENT in text or "\\x" in text or "<0x" in text
    return _Entry(text.encode(errors="replace"), log_prob, text, garbled)


def _listing(given: Sequence[_Entry], written: _Entry | None, left: float, short: bool) -> Listing:
    """Read one list, in which `left` is the mass that is missing.

    A server that keys tokens by their text lets a rare one overwrite its likelier twin. That
    leaves the list `short`, with an entry out of order and the twin's mass missing.
    """
    entries = [entry for entry in given if entry.log_prob > _UNLIKELY]
    scores: dict[Token, Score] = {}
    later = -math.inf
    for entry in reversed(entries):
        score = Score(entry.log_prob, True)
        if written and written.token == entry.token and written.log_prob > _UNLIKELY:
            score = Score(max(entry.log_prob, written.log_prob), True)
        elif short and entry.log_prob < later <= left:
            score = Score(left, False)
        scores[entry.token] = max(score, scores.get(entry.token, score))
        later = max(later, entry.log_prob)
    # The written token is listed even from far outside the top, so it bounds no other.
    ranked = [entry.log_prob for entry in entries if not written or entry.token != written.token]
    best = max(entries, key=lambda entry: scores[entry.token])
    return Listing(
        scores,
        unlisted=min([left, *ranked]),
        garbled=max((entry.log_prob for entry in entries if entry.garbled), default=_NEVER),
        spaces=any(entry.text.startswith(" ") for entry in entries),
        likeliest=(best.text, scores[best.token].log_prob),
        written=written.token if written else None,
    )


def _stored(token: Token) -> str | int:
    return token.hex() if isinstance(token, bytes) else token


def _restored(token: str | int) -> Token:
    return bytes.fromhex(token) if isinstance(token, str) else token
