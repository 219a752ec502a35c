"""A language model behind a server, scored as a local one is or else marked as a bound."""

import math
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import asdict
from itertools import combinations, islice

import torch

from iclscope.errors import UserError
from iclscope.identity import fingerprint
from iclscope.llm import letter_case
from iclscope.llm.interface import (
    TOO_LONG,
    UNREADABLE,
    Advance,
    ExportedRequest,
    ModelRecord,
    Request,
    Score,
    Scores,
    as_turns,
    drift,
    is_unicode,
    spaced,
    texts_of,
    unheeded,
)
from iclscope.llm.server.connection import Json, StatusError
from iclscope.llm.server.log_probs import Server, UnscoredError
from iclscope.llm.server.spelling import Speller
from iclscope.llm.server.walk import Walk

DRIFT = 0.15  # Nats by which one model's replies may differ, as the server's batches change.

Outcome = Sequence[Score] | str  # The score of each answer, or the reason why there is none.

_AT_ONCE = 1000  # Requests that are held in memory.
_CHARACTERS = 4  # In a token, roughly.
_LONGEST_PROMPT = 4_000_000  # Characters, or about a million tokens. No longer one is sent.
_WITNESSES = 8  # Earlier requests that are sent again, to see that the model is the same.
_REPEATS = 4  # Further times that they are sent if they differ, to see the server's own noise.
_FAINT = -5.0  # Log-probabilities under this are too noisy to know a model by.
_SUM = (
    "An answer's score is the sum of the log-probabilities of the tokens in which the model's "
    "tokenizer writes it, each given those before it. If one answer's tokens begin another's, each "
    "also takes the token that follows it: the first of after, or else the end of the turn."
)
_ASK = "at temperature 1 with no penalty, and ask for log-probabilities."


class ServedModel:
    """A `LanguageModel` that keeps up to `concurrency` requests under way."""

    def __init__(self, name: str, server: Server, concurrency: int) -> None:
        self.name, self.chat, self.server = name, server.can.chat, server
        self._concurrency, self._speller = concurrency, Speller(server)
        self._witnesses_key = ["witnesses", self.chat]
        self._witnesses: dict[str, Json] = server.recall(self._witnesses_key) or {}
        self._verified = not self._witnesses

    @property
    def fingerprint(self) -> str:
        """Of the address, the name and the route. Only `score` can see what model is there."""
        return fingerprint(self.server.fingerprint, self.chat, self.server.can.options)

    def literal(self, text: str) -> str:
        """The server does the tokenising, and decides whether a special token's name is one."""
        return text

    def text(self, request: Request) -> str:
        prompt = request.prompt
        return prompt if isinstance(prompt, str) else "\n\n".join(map(":\n".join, prompt))

    def size(self, request: Request) -> int:
        return sum(map(len, texts_of(request.prompt)))

    def overflow(self, request: Request) -> str | None:
        """Found by sending the request, whether the server then refuses it or cuts it."""
        return "the server's window" if self.score([request]).unscored == (TOO_LONG,) else None

    def cost(self, requests: Iterable[Request]) -> str:
        """What scoring these would send, to be said before it is."""
        count = size = 0
        for request in requests:
            if not self._unsendable(request) and not self._is_stored(request):
                count, size = count + 1, size + self.size(request)
        if not count:
            return "Every reply is stored already."
        more = " A label that is not one listed token takes further requests."
        more = more if self.server.can.continues else ""
        return (
            f"Sending about {count:,} requests with about {size // _CHARACTERS:,} tokens of prompt "
            f"to {self.server.url}, {self._concurrency} at a time.{more}"
        )

    def score(
        self, requests: Iterable[Request], advance: Advance = unheeded, *, draw: int | None = 0
    ) -> Scores:
        """`draw` numbers the repeats of a request. With None nothing is kept or reused."""
        if draw is not None and not self._verified:
            self._verify()
            self._verified = True
        stream, parts = iter(requests), []
        while chunk := list(islice(stream, _AT_ONCE)):
            parts.append(_as_scores(self._score_chunk(chunk, advance, draw), len(chunk[0].answers)))
        return Scores.join(parts)

    def describe(self) -> ModelRecord:
        return {
            "name": self.name,
            "server": self.server.url,
            "route": "chat" if self.chat else "completions",
        }

    def export(self, request: Request) -> ExportedRequest:
        rule = f"{_SUM} {letter_case.IN_WORDS}" if request.any_case else _SUM
        if isinstance(request.prompt, str):
            prompt, answers = spaced(request.prompt, request.answers)
            scoring = f"Send the prompt to /completions {_ASK} {rule}"
            return {
                "prompt": prompt,
                "answers": answers,
                "after": request.after,
                "scoring": scoring,
            }
        return {
            "messages": as_turns(request.prompt),
            **self.server.can.options,  # type: ignore[typeddict-item]
            "answers": list(request.answers),
            "after": request.after,
            "scoring": f"Send the messages to /chat/completions {_ASK} {rule}",
        }

    def _score_chunk(
        self, chunk: Sequence[Request], advance: Advance, draw: int | None
    ) -> list[Outcome]:
        """After a failure nothing more is sent, and requests under way are awaited and kept."""
        stored = {request for request in chunk if draw == 0 and self._is_stored(request)}
        found: dict[Request, Outcome] = {}
        with ThreadPoolExecutor(self._concurrency) as pool:
            try:
                jobs = {pool.submit(self._outcome, r, draw): r for r in dict.fromkeys(chunk)}
                for job in as_completed(jobs):
                    request = jobs[job]
                    found[request] = job.result()
                    if draw == 0:
                        self._consider_as_witness(request, found[request])
                    advance(1, request in stored)
            except BaseException:
                self.server.connection.stopped = True
                pool.shutdown(cancel_futures=True)
                self.server.connection.stopped = False
                raise
        advance(len(chunk) - len(found), True)
        return [found[request] for request in chunk]

    def _outcome(self, request: Request, draw: int | None) -> Outcome:
        if reason := self._unsendable(request):
            return reason
        try:
            return self._answers(request, draw)
        except UnscoredError as error:
            return str(error)
        except StatusError as error:
            return self.server.blame(error)

    def _answers(self, request: Request, draw: int | None) -> list[Score]:
        walk = self._walk(request, draw)
        scores = walk.scores()
        opening, log_prob = walk.first.likeliest
        others = letter_case.in_other_cases(request, opening)
        if not others or log_prob <= letter_case.LIKELY:
            return scores
        scored = [(other, self._walk(other, draw).scores()) for other in others]
        return letter_case.add_cases([(request, scores), *scored])

    def _walk(self, request: Request, draw: int | None) -> Walk:
        return Walk(self.server, request, self._speller.spell(request), draw)

    def _unsendable(self, request: Request) -> str | None:
        if self.size(request) > _LONGEST_PROMPT:
            return TOO_LONG
        return None if is_unicode(request.prompt) else UNREADABLE

    def _is_stored(self, request: Request) -> bool:
        return not self._unsendable(request) and self.server.has(self._walk(request, 0).question)

    def _consider_as_witness(self, request: Request, outcome: Outcome) -> None:
        """Keep the requests with the lowest fingerprints, which are a fair sample of them all."""
        if isinstance(outcome, str):
            return
        name = fingerprint(request.prompt, request.answers)
        full = len(self._witnesses) == _WITNESSES
        if name in self._witnesses or (full and name > max(self._witnesses)):
            return
        if full:
            del self._witnesses[max(self._witnesses)]
        self._witnesses[name] = {"request": asdict(request) | {"row": ()}, "scores": outcome}
        self.server.remember(self._witnesses_key, self._witnesses)

    def _verify(self) -> None:
        """A name on a server says little, so some requests of earlier commands are sent again."""
        witnesses = list(self._witnesses.values())
        requests = [_restored(witness["request"]) for witness in witnesses]
        stored = [[Score(*score) for score in witness["scores"]] for witness in witnesses]
        fresh = [self._score_chunk(requests, unheeded, None)]
        if _gap(stored, fresh[0]) <= DRIFT:
            return
        fresh += [self._score_chunk(requests, unheeded, None) for _ in range(_REPEATS)]
        noise = max(_gap(first, second) for first, second in combinations(fresh, 2))
        if (gap := min(_gap(stored, new) for new in fresh)) > DRIFT + 2 * noise:
            raise UserError(
                f"{self.server.url} no longer answers as it did when the stored replies were made "
                f"(by {gap:.2f} nats), so {self.name} is another model now. Serve the old one, or "
                "pass another --out."
            )


def _as_scores(outcomes: Sequence[Outcome], answers: int) -> Scores:
    trivial = [Score(0.0, False)] * answers
    rows = [trivial if isinstance(outcome, str) else outcome for outcome in outcomes]
    log_probs = torch.tensor([[float(score.log_prob) for score in row] for row in rows])
    exact = torch.tensor([[score.exact for score in row] for row in rows])
    # A bound may equal the least listed token, which still comes first.
    best = log_probs.where(exact, -math.inf).amax(-1, keepdim=True)
    log_probs = log_probs.where(exact | (log_probs != best), log_probs - 1e-5)
    reasons = tuple(outcome if isinstance(outcome, str) else None for outcome in outcomes)
    return Scores(log_probs, exact, torch.zeros_like(exact), torch.empty(0, 0), reasons)


def _gap(first: Sequence[Outcome], second: Sequence[Outcome]) -> float:
    """How far two scorings of the same requests lie apart, over those that both have scored."""
    gaps = []
    for one, other in zip(first, second, strict=True):
        if not isinstance(one, str) and not isinstance(other, str):
            pair = torch.tensor([[score.log_prob for score in row] for row in (one, other)])
            gaps.append(drift(*pair.clamp(min=_FAINT)[:, None]))
    return sum(gaps) / max(1, len(gaps))


def _restored(record: Json) -> Request:
    prompt = record["prompt"]
    prompt = prompt if isinstance(prompt, str) else tuple(map(tuple, prompt))
    return Request(prompt, tuple(record["answers"]), record["after"], any_case=record["any_case"])
