"""A language model behind a server, which lists only the likeliest next tokens.

An answer of several tokens is a walk down the tree of all the answers, with a request at each
node. An answer that is not listed gets an upper bound, marked as one, and never a zero.
"""

import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from functools import lru_cache
from itertools import combinations, islice, pairwise
from typing import Any

import torch
from torch import Tensor

from iclscope.errors import UserError
from iclscope.llm.interface import (
    REJECTED,
    TOO_LONG,
    Advance,
    Request,
    Scores,
    TooLongError,
    as_dicts,
    drift,
    spaced,
    unheeded,
)
from iclscope.llm.server import Listed, Prompt, RejectedError, Server, Token

DRIFT = 0.15  # Nats by which one model's replies may differ, as the server's batches change.

Score = tuple[float, bool]  # A log-probability, and whether it is exact or an upper bound.
Ending = str | tuple[int, ...]  # An answer or a part of one, as text or as token numbers.

_AT_ONCE = 1000  # Requests that are held in memory.
_CHARACTERS = 4  # In a token, roughly.
_NEGLIGIBLE = math.log(1e-3)  # A bound so far under the listed answers earns no further request.
_TIE = 1e-4  # A bound may equal the least listed token, which still comes first.
_AS_TEXT = (
    "Send the prompt to /completions at temperature 1, and ask for log-probabilities. An answer's "
    "score is the sum of those of its tokens, each asked for after the ones before it."
)
_AS_CHAT = (
    "Send the messages to /chat/completions at temperature 1, and ask for top_logprobs. An "
    "answer's score is the log-probability of the longest listed token that begins it and no other."
)


class ServedModel:
    """A `LanguageModel` that keeps up to `concurrency` requests under way."""

    def __init__(self, name: str, server: Server, concurrency: int) -> None:
        self.name, self.chat, self.server = name, server.can.chat, server
        self._concurrency = concurrency
        self._verified = server.is_new
        self._numbers = lru_cache(4096)(self._tokenised)

    def literal(self, text: str) -> str:
        """The server does the tokenising, and decides whether a special token's name is one."""
        return text

    def text(self, request: Request) -> str:
        prompt = request.prompt
        return prompt if isinstance(prompt, str) else "\n\n".join(map(":\n".join, prompt))

    def size(self, request: Request) -> int:
        return len(self.text(request))

    def overflow(self, request: Request) -> str | None:
        """Found by sending it."""
        return "the server's window" if self.score([request]).unscored == (TOO_LONG,) else None

    def cost(self, requests: Iterable[Request]) -> str:
        """What scoring these would send, to be said before it is."""
        count = size = 0
        for request in requests:
            if not self._is_stored(request):
                count, size = count + 1, size + self.size(request)
        if not count:
            return "Every reply is stored already."
        more = "" if self.chat else " A label that is not one listed token takes further requests."
        return (
            f"Sending about {count:,} requests with about {size // _CHARACTERS:,} tokens of prompt "
            f"to {self.server.url}, {self._concurrency} at a time.{more}"
        )

    def score(
        self, requests: Iterable[Request], advance: Advance = unheeded, draw: int | None = 0
    ) -> Scores:
        """`draw` numbers the repeats of a request. With None nothing is kept or reused."""
        stream, rows = iter(requests), []
        while chunk := list(islice(stream, _AT_ONCE)):
            stored = [request for request in chunk if draw == 0 and self._is_stored(request)]
            if stored and not self._verified:
                self._verify(stored[0])
                self._verified = True
            rows += self._score_chunk(chunk, set(stored), advance, draw)
            width = len(chunk[0].answers)
        unscored = tuple(row if isinstance(row, str) else None for row in rows)
        rows = [[(_TIE, False)] * width if isinstance(row, str) else row for row in rows]
        log_probs = torch.tensor([[p if exact else p - _TIE for p, exact in row] for row in rows])
        exact = torch.tensor([[exact for _, exact in row] for row in rows])
        return Scores(log_probs, exact, exact[:0], torch.empty(0, 0), unscored)

    def describe(self) -> dict[str, Any]:
        route = "chat" if self.chat else "completions"
        return {"name": self.name, "server": self.server.url, "route": route}

    def export(self, request: Request) -> dict[str, Any]:
        if isinstance(request.prompt, str):
            prompt, answers = spaced(request.prompt, _ended(request))
            return {"prompt": prompt, "answers": answers, "scoring": _AS_TEXT}
        options = {k: v for k, v in self.server.can.options.items() if k == "chat_template_kwargs"}
        messages, answers = as_dicts(request.prompt), list(request.answers)
        return {"messages": messages, **options, "answers": answers, "scoring": _AS_CHAT}

    def _score_chunk(
        self, chunk: list[Request], stored: set[Request], advance: Advance, draw: int | None
    ) -> list[list[Score] | str]:
        """After a failure nothing more is sent, and requests under way are awaited and kept."""
        with ThreadPoolExecutor(self._concurrency) as pool:
            try:
                jobs = {pool.submit(self._outcome, r, draw): r for r in dict.fromkeys(chunk)}
                found = {}
                for job in as_completed(jobs):
                    found[jobs[job]] = job.result()
                    advance(1, jobs[job] in stored)
            except BaseException:
                self.server.stopped = True
                pool.shutdown(cancel_futures=True)
                self.server.stopped = False
                raise
        advance(len(chunk) - len(found), True)
        return [found[request] for request in chunk]

    def _outcome(self, request: Request, draw: int | None) -> list[Score] | str:
        try:
            return self._answers(request, draw)
        except TooLongError:
            return TOO_LONG
        except RejectedError as error:
            return REJECTED + error.reason

    def _is_stored(self, request: Request) -> bool:
        prompt, endings = self._start(request)
        return self.server.has(prompt, self.server.can.tops[0], _openings(endings))

    def _verify(self, request: Request) -> None:
        """A name on a server says little, so one reply from an earlier command is asked again."""

        def asked(draw: int | None) -> Tensor:
            return torch.tensor([[log_prob for log_prob, _ in self._answers(request, draw)]])

        stored, fresh = asked(0), [asked(None)]
        if drift(stored, fresh[0]) <= DRIFT:
            return
        fresh += [asked(None) for _ in range(4)]
        noise = max(drift(a, b) for a, b in combinations(fresh, 2))
        if (gap := min(drift(stored, new) for new in fresh)) > DRIFT + 2 * noise:
            raise UserError(
                f"{self.server.url} no longer answers as it did when the stored replies were made "
                f"(by {gap:.2f} nats), so {self.name} is another model now. Serve the old one, or "
                "pass another --out."
            )

    def _start(self, request: Request) -> tuple[Prompt, Sequence[Ending]]:
        """The prompt as it is sent, and the answers as they continue it."""
        if not isinstance(request.prompt, str):
            _check_first_words(request.answers)
            return request.prompt, request.answers
        if not self.server.can.numbers:
            return spaced(request.prompt, _ended(request))
        prompt, answers = spaced(request.prompt, request.answers)
        tail = "".join(re.findall(r"\s?\S{0,32}\Z", prompt)[:1])
        endings = [self._numbers(tail, answer) for answer in answers]
        if any(b[: len(a)] == a for a, b in pairwise(sorted(endings))):
            ended = (self._numbers(tail, answer + request.after) for answer in answers)
            endings = [e[: len(t) + 1] for e, t in zip(ended, endings, strict=True)]
        return prompt, endings

    def _tokenised(self, tail: str, answer: str) -> tuple[int, ...]:
        """The answer's tokens where they follow `tail`, or else on their own."""
        before, whole = map(self.server.tokenised, (tail, tail + answer))
        parts = whole[: len(before)] == before and len(whole) > len(before)
        return tuple(whole[len(before) :] if parts else self.server.tokenised(answer))

    def _answers(self, request: Request, draw: int | None) -> list[Score]:
        prompt, endings = self._start(request)
        if self.chat:
            return self._first_tokens(prompt, request.answers, draw)
        assert isinstance(prompt, str)
        found = self._walk(prompt, dict(enumerate(endings)), draw)
        return [found[index] for index in range(len(endings))]

    def _walk(self, prompt: Any, endings: dict[int, Ending], draw: int | None) -> dict[int, Score]:
        """Without the server's tokenizer, the next token is the longest listed one that fits."""
        listed = self._listed(prompt, endings.values(), draw)
        found: dict[int, Score] = {}
        onward: dict[Token, dict[int, Ending]] = defaultdict(dict)
        for index, ending in endings.items():
            token = _longest(ending, listed)
            rest = ending[len(token) if isinstance(token, str) else 1 :]
            if token is not None and not rest:
                found[index] = (listed.log_probs[token], True)
            elif self.server.can.echo and (
                (echoed := self.server.echoed(prompt, str(ending), draw)) is not None
            ):
                found[index] = (echoed, True)
            elif token is None:
                found[index] = (listed.bound, False)
            else:
                onward[token][index] = rest
        for token, rests in onward.items():
            if isinstance(token, str):
                longer = prompt + token
            else:
                longer = [*([prompt] if isinstance(prompt, str) else prompt), token]
            for index, (log_prob, exact) in self._walk(longer, rests, draw).items():
                total = listed.log_probs[token] + log_prob
                # Less than an unlisted token might have: the answer may well be one of those.
                unsure = isinstance(token, str) and total < listed.bound
                found[index] = (listed.bound, False) if unsure else (total, exact)
        return found

    def _first_tokens(
        self, prompt: Prompt, answers: Sequence[str], draw: int | None
    ) -> list[Score]:
        """A chat cannot be continued, so an answer is known by its first token."""
        listed = self._listed(prompt, answers, draw)
        found = []
        for answer in answers:
            token = _longest(answer, listed)
            sharing = [a for a in answers if token is not None and a.startswith(str(token))]
            if len(sharing) > 1 and token == listed.best:
                raise UserError(_alike(sharing))
            if token is None:
                found.append((listed.bound, False))
            else:
                found.append((listed.log_probs[token], len(sharing) == 1))
        return found

    def _listed(self, prompt: Prompt, endings: Collection[Ending], draw: int | None) -> Listed:
        """Asks for a longer list while an answer that might matter is missing from it."""
        for top in self.server.can.tops:
            listed = self.server.next_tokens(prompt, top, _openings(endings), draw)
            tokens = [_longest(ending, listed) for ending in endings]
            best = max((listed.log_probs[t] for t in tokens if t is not None), default=-math.inf)
            # A listed token that only begins a text may stand before a longer, unlisted one.
            whole = all(isinstance(t, int) or t in endings for t in tokens)
            if whole or listed.bound - best < _NEGLIGIBLE or self.server.can.echo:
                break
        return listed


def _openings(endings: Iterable[Ending]) -> set[Token]:
    """Every token that one of the endings could start with."""
    found: set[Token] = set()
    for ending in endings:
        if isinstance(ending, str):  # A prompt that ended in a bare space would mislead the model.
            found |= {ending[:n] for n in range(1, len(ending) + 1) if ending[:n].strip(" ")}
        else:
            found.add(ending[0])
    return found


def _longest(ending: Ending, listed: Listed) -> Token | None:
    return max(_openings([ending]) & listed.log_probs.keys(), default=None)


def _ended(request: Request) -> list[str]:
    """An answer that begins another could never be the less likely, so then each is closed."""
    nested = any(b.startswith(a) for a, b in pairwise(sorted(request.answers)))
    return [answer + request.after[: int(nested)] for answer in request.answers]


def _check_first_words(answers: Sequence[str]) -> None:
    for first, second in pairwise(sorted(answers)):
        word = re.match(r"[^\W_]+[\W_]|.*", first, re.DOTALL)  # With the mark that ends it.
        if word and second.startswith(word[0]):
            raise UserError(_alike([first, second]))


def _alike(answers: Sequence[str]) -> str:
    return (
        f"The labels {' and '.join(map(repr, answers))} begin alike, and a served chat shows only "
        "the first token of its answer. Give them names that begin differently, with --label-names."
    )
