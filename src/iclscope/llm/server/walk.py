"""Scoring the answers to one request through a server, token by token.

An answer's score is the sum of the log-probabilities of its tokens, as it is for a local model.
Each comes from the server's list of what may follow the tokens before it. Where the walk cannot go
on, what it has so far is an upper bound, and is marked as one.
"""

import math
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from iclscope.identity import fingerprint
from iclscope.llm.interface import Request, Score
from iclscope.llm.server.capabilities import Prompt, continued
from iclscope.llm.server.listings import Listing, Token
from iclscope.llm.server.log_probs import LogProbClient, TokenQuestion
from iclscope.llm.server.spelling import Echo, Form, Spelling, Spellings

Path = tuple[Token, ...]

_NEGLIGIBLE = math.log(1e-3)  # A bound so far under the best answer earns no longer list.
_LONGEST_REPLY = 32  # Tokens.
_END_OF_TURN = re.compile(rb"(<[^\s<>]*(end|eot|eos|/s|return)[^\s<>]*>)?", re.IGNORECASE)


class _Reached(NamedTuple):
    """The score of an answer, and the tokens by which it was followed so far."""

    log_prob: float
    exact: bool
    path: Path


_START = _Reached(0.0, True, ())


class Walk:
    """The lists that one request's answers need, each asked for once."""

    def __init__(
        self, client: LogProbClient, request: Request, spellings: Spellings, draw: int | None
    ) -> None:
        self._client = client
        self._capabilities = client.capabilities
        self._spellings = spellings
        self._draw = draw
        self._after = request.after.encode()
        self._whole_prompt = request.prompt
        self._prompt = request.prompt[: len(request.prompt) - spellings.merged]
        forms = [form for spelling in spellings.answers for form in spelling.forms]
        tokens = {token for form in forms for token in form}
        self._numbers = tokens if self._capabilities.numbers else set()
        self._texts = "\n".join(request.answers).lower()
        wanted = fingerprint(self._numbers, self._texts, self._after)
        self.question = TokenQuestion(
            self._prompt, client.capabilities.tops[0], self._length(forms), wanted
        )
        self._listings: dict[tuple[Path, int], Listing | None] = {}
        self._prompt_tokens: int | None = None
        self._best = -math.inf

    @property
    def first(self) -> Listing:
        """The list for the first token of the reply."""
        listing = self._listing((), self.question.top)
        assert listing is not None
        return listing

    def scores(self) -> list[Score]:
        reached = self._reach_all(self._spellings.closed)
        if not self._spellings.closed and _one_begins_another(reached):
            reached = self._reach_all(closed=True)
        return [Score(found.log_prob, found.exact) for found in reached]

    def _reach_all(self, closed: bool) -> list[_Reached]:
        """Follow the most promising answers first, since they show which bounds matter."""
        answers = self._spellings.answers
        found = {}
        self._best = -math.inf
        for spelling in sorted(answers, key=self._promise, reverse=True):
            found[spelling] = reached = self._reach(spelling, closed)
            if reached.exact:
                self._best = max(self._best, reached.log_prob)
        return [found[spelling] for spelling in answers]

    def _promise(self, spelling: Spelling) -> float:
        steps = (step for form in spelling.forms for step in _steps(form, self.first))
        return max((score.log_prob for _, score, _ in steps), default=self.first.unlisted)

    def _reach(self, spelling: Spelling, closed: bool) -> _Reached:
        forms = spelling.forms if self.first.spaces else spelling.forms[:1]
        ends = [self._follow(_START, form, closed) for form in forms]
        if len(ends) > 1:
            # The likeliest token shows whether replies open with a space. The other form may
            # still be the answer's own, so it stands as a bound.
            other = 0 if self.first.likeliest[0].startswith(" ") else 1
            ends[other] = ends[other]._replace(exact=False)
        best = max(ends, default=_START._replace(exact=False))
        if spelling.echo and not best.exact:
            log_prob = self._echoed(spelling.echo)
            return best if log_prob is None else _Reached(log_prob, True, ())
        return best

    def _follow(self, start: _Reached, rest: Form, closed: bool) -> _Reached:
        """The likeliest way from `start` to the end of an answer, of which `rest` is left."""
        if not rest and not closed:
            return start
        best = start._replace(exact=False)
        for top in self._capabilities.tops:
            listing = self._listing(start.path, top)
            if listing is None:
                break
            best = self._follow_listed(start, rest, closed, listing)
            under_way = start.path and not isinstance(rest, bytes)
            negligible = best.log_prob - self._best < _NEGLIGIBLE and not under_way
            if best.path != start.path or negligible or self._capabilities.echo:
                break
        return best

    def _follow_listed(
        self, start: _Reached, rest: Form, closed: bool, listing: Listing
    ) -> _Reached:
        steps = list(_steps(rest, listing) if rest else self._closing_steps(listing))
        best = None
        # Where the tokens are not known, a listed one may only happen to begin the answer.
        guessed = isinstance(rest, bytes) and any(left for _, _, left in steps)
        if guessed or not steps:
            missing = rest if isinstance(rest, bytes) else next(iter(rest), b"")
            best = _Reached(start.log_prob + listing.bound(missing), False, start.path)
        for token, score, left in sorted(steps, key=lambda step: step[1], reverse=True):
            log_prob = start.log_prob + score.log_prob
            if best and log_prob <= best.log_prob:
                break
            onward = _Reached(log_prob, start.exact and score.exact, (*start.path, token))
            end = self._follow(onward, left, closed and bool(rest))
            best = max(best or end, end)
        assert best is not None
        return best

    def _closing_steps(self, listing: Listing) -> Iterator[tuple[Token, Score, Form]]:
        for token, score in listing.scores.items():
            if self._closes(token):
                yield token, score, b""

    def _closes(self, token: Token) -> bool:
        """Whether the token begins what follows an answer: `after`, or else the end of the turn."""
        if not isinstance(token, bytes):
            return False
        if self._after:
            return bool(token) and self._after.startswith(token)
        return bool(_END_OF_TURN.fullmatch(token))

    def _is_wanted(self, token: Token) -> bool:
        """Whether a token could be part of an answer in any letter case, and so is to be kept."""
        if isinstance(token, int):
            return token in self._numbers
        text = token.decode(errors="ignore").strip().lower()
        return text in self._texts or self._closes(token)

    def _listing(self, path: Path, top: int) -> Listing | None:
        """What may follow `path`, or None if the server cannot be asked."""
        if (path, top) not in self._listings:
            self._listings[path, top] = None
            written = path
            for listing in self._ask(path, top):  # The reply's own next tokens come with lists too.
                self._listings[written, top] = listing
                if listing.written is None:
                    break
                written = (*written, listing.written)
        return self._listings[path, top]

    def _ask(self, path: Path, top: int) -> list[Listing]:
        question = replace(self.question, top=top)
        if not path:
            reply = self._client.first_tokens(question, self._is_wanted, self._draw)
            self._prompt_tokens = reply.prompt_tokens
            return list(reply.listings)
        prompt = self._continued(path)
        if prompt is None:
            return []
        question = replace(question, prompt=prompt)
        reply = self._client.next_tokens(question, self._is_wanted, self._draw)
        # Sent as text, the path may have been read as other tokens, or not as the reply at all.
        expected = (self._prompt_tokens or 0) + len(path)
        if self._capabilities.counts_exactly and reply.prompt_tokens != expected:
            return []
        return list(reply.listings)

    def _continued(self, path: Path) -> Prompt | None:
        if self._capabilities.numbers:
            return [str(self._prompt), *map(int, path)]
        try:
            text = b"".join(token for token in path if isinstance(token, bytes)).decode()
        except UnicodeDecodeError:  # No request can end within a character.
            return None
        if self._capabilities.chat and not (self._capabilities.continues and text.strip()):
            return None
        return continued(self._prompt, text)

    def _echoed(self, echo: Echo) -> float | None:
        found = self._client.echo(f"{self._whole_prompt}{echo.text}", len(echo.tokens), self._draw)
        log_probs = [p for _, p in found[: echo.counted] if p is not None]
        if tuple(token for token, _ in found) != echo.tokens or len(log_probs) < echo.counted:
            return None
        return sum(log_probs)

    def _length(self, forms: list[Form]) -> int:
        """The tokens to have written: one, unless only the reply itself can show what follows."""
        if self._capabilities.echo or self._capabilities.letter is not None:
            return 1
        if self._capabilities.continues and self._texts.isascii():
            return 1
        closing = 1 if self._spellings.closed else 0
        return min(_LONGEST_REPLY, max(map(len, forms)) + closing)


def _steps(rest: Form, listing: Listing) -> list[tuple[Token, Score, Form]]:
    """Each listed token that may come next, with what is then left of the answer.

    A text that is itself a token is written as that token.
    """
    ways: list[tuple[Token, Form]]
    if not isinstance(rest, bytes):
        ways = [(rest[0], rest[1:])]
    elif listing.get(rest):
        ways = [(rest, b"")]
    else:
        ways = [(rest[:end], rest[end:]) for end in range(1, len(rest))]
    scored = ((token, listing.get(token), left) for token, left in ways)
    return [(token, score, left) for token, score, left in scored if score]


def _one_begins_another(reached: list[_Reached]) -> bool:
    """Whether an answer was followed through the whole of another, which its spelling hid."""
    whole = {found.path for found in reached if found.exact and found.path}
    beginnings = {found.path[:end] for found in reached for end in range(len(found.path))}
    unfinished = {found.path for found in reached if not found.exact}
    return bool(whole & (beginnings | unfinished))
