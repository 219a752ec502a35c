"""A language model whose weights are here, with scores that can be kept in a folder."""

import hashlib
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from datetime import date
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError

from iclscope.errors import UserError
from iclscope.files.atomic import write_atomically
from iclscope.llm.fingerprint import settings_fingerprint, weights_fingerprint
from iclscope.llm.interface import (
    TOO_LONG,
    UNREADABLE,
    Advance,
    Request,
    Scores,
    as_dicts,
    spaced,
    texts_of,
    unheeded,
)
from iclscope.llm.models import is_seq2seq
from iclscope.llm.scorer import Scorer, Seq2SeqScorer
from iclscope.llm.tokens import CHAT_OPTIONS, Encoder, Query

FORMAT_VERSION = 1

_CHUNK = 100  # Queries in a file, and so the most that an interruption loses.
_SUM = "The answer's score is the sum of the log-probabilities of"
_AS_TEXT = (
    "Tokenise the prompt and an answer as one text, less any token that the tokenizer adds at the "
    f"end. {_SUM} all the tokens."
)
_AS_CHAT = (
    "Tokenise the messages by apply_chat_template, with add_generation_prompt=True and "
    f"chat_template_kwargs, on the model's date. Append an answer's answer_tokens. {_SUM} those."
)
_AS_TARGET = (
    "Tokenise the prompt for the encoder, and pass an answer's answer_tokens as labels. "
    f"{_SUM} those."
)


class LocalModel:
    """A `LanguageModel` from a loaded model and its tokenizer.

    With a `folder`, no chunk of queries is ever scored twice. A chunk's file is named by a hash of
    the model and the tokens, so other data, templates, weights or adapters are never answered from
    an old result. `chat=None` uses a chat if the model has a template.
    """

    def __init__(
        self,
        name: str,
        model: Any,
        tokenizer: Any,
        chat: bool | None = None,
        batch_size: int | None = None,
        folder: Path | None = None,
        today: date | None = None,
    ) -> None:
        seq2seq = is_seq2seq(model.config)
        has_chat = bool(tokenizer.chat_template) and not seq2seq
        if chat and not has_chat:
            raise UserError("The model has no chat template. Leave out --chat.")
        self.name, self.chat, self._folder = name, has_chat if chat is None else chat, folder
        self.encoder = Encoder(tokenizer, today, seq2seq)
        self.scorer = (Seq2SeqScorer if seq2seq else Scorer)(model, batch_size)

    def literal(self, text: str) -> str:
        return self.encoder.literal(text)

    def text(self, request: Request) -> str:
        prompt = request.prompt
        written = prompt if isinstance(prompt, str) else self.encoder.rendered(prompt)
        return self.encoder.readable(written)

    def size(self, request: Request) -> int:
        estimate = self.encoder.size_past(texts_of(request), self.scorer.window)
        return estimate or self.scorer.length(self.encoder.query(request))

    def overflow(self, request: Request) -> str | None:
        window = self.scorer.window
        return f"the model's window of {window:,} tokens" if self.size(request) > window else None

    def score(
        self, requests: Iterable[Request], advance: Advance = unheeded, features: bool = False
    ) -> Scores:
        """`features` are large, so they are dropped unless asked for."""
        stream, parts = iter(requests), []
        while chunk := list(islice(stream, _CHUNK)):
            parts.append(self._score_requests(chunk, advance, features))
        return Scores.join(parts)

    def score_tokens(
        self, queries: Iterable[Query], advance: Advance, features: bool = False
    ) -> Scores:
        """Score queries that are already tokens. One that is past the window raises."""
        stream, parts = iter(queries), []
        while chunk := list(islice(stream, _CHUNK)):
            parts.append(self._score_chunk(chunk, advance, features))
        return Scores.join(parts)

    def describe(self) -> dict[str, Any]:
        folder = Path(self.name).expanduser()
        return {
            "name": str(folder.resolve()) if folder.is_dir() else self.name,
            "server": None,
            "weights": self._weights,
            "device": str(self.scorer.device),
            "dtype": str(self.scorer.model.dtype).removeprefix("torch."),
            "date": self.encoder.today.isoformat(),
        }

    def export(self, request: Request) -> dict[str, Any]:
        query, prompt, plain = self.encoder.query(request), request.prompt, self.encoder.readable
        tokens = {"answer_tokens": [list(answer) for answer in query.answers]}
        if not isinstance(prompt, str):
            messages = as_dicts(tuple((role, plain(text)) for role, text in prompt))
            options = {"chat_template_kwargs": CHAT_OPTIONS}
            return {"messages": messages, **options, **tokens, "scoring": _AS_CHAT}
        if self.encoder.seq2seq:
            return {"prompt": plain(prompt).rstrip(), **tokens, "scoring": _AS_TARGET}
        bare, answers = spaced(plain(prompt), list(map(plain, request.answers)))
        if query != self.encoder.query(replace(request, after="")):
            decode = self.encoder.tokenizer.decode
            ends = (decode(whole)[len(decode(whole[:-1])) :] for whole in query.answers)
            answers = [answer + end for answer, end in zip(answers, ends, strict=True)]
        return {"prompt": bare, "answers": answers, "scoring": _AS_TEXT}

    @cached_property
    def _weights(self) -> str:
        return weights_fingerprint(self.scorer.model)

    @cached_property
    def _fingerprint(self) -> str:
        """With a mark for each way in which the scorer's own arithmetic suits the model."""
        scorer = self.scorer
        narrow = " float32 head" * (scorer.model.dtype.itemsize < 4)
        rescaled = " rescaled" * (scorer.rescales_at < scorer.window)
        return self._weights + settings_fingerprint(scorer.model) + narrow + rescaled

    def _query_or_reason(self, request: Request) -> Query | str:
        if self.encoder.size_past(texts_of(request), self.scorer.window):
            return TOO_LONG
        query = self.encoder.query(request)
        if self.scorer.length(query) > self.scorer.window:
            return TOO_LONG
        return query if self.encoder.can_write(request.row) else UNREADABLE

    def _score_requests(self, chunk: list[Request], advance: Advance, features: bool) -> Scores:
        outcomes = [self._query_or_reason(request) for request in chunk]
        queries = [outcome for outcome in outcomes if isinstance(outcome, Query)]
        if len(queries) == len(chunk):
            return self._score_chunk(queries, advance, features)
        advance(len(chunk) - len(queries), True)
        bounds = torch.zeros(len(chunk), len(chunk[0].answers))
        reasons = tuple(outcome if isinstance(outcome, str) else None for outcome in outcomes)
        scores = Scores(bounds, bounds.bool(), bounds.bool(), torch.empty(0, 0), reasons)
        if not queries:
            return scores
        found = self._score_chunk(queries, advance, features)
        scores.log_probs[scores.scored] = found.log_probs
        scores.exact[scores.scored] = found.exact
        scores.greedy[scores.scored] = found.greedy
        return replace(scores, features=found.features)

    def _score_chunk(self, chunk: list[Query], advance: Advance, features: bool) -> Scores:
        path = None
        if self._folder:
            tokens = [(query.context, query.answers) for query in chunk]
            key = repr((FORMAT_VERSION, self._fingerprint, features, tokens)).encode()
            path = self._folder / f"{hashlib.blake2b(key, digest_size=16).hexdigest()}.safetensors"
            with suppress(FileNotFoundError, SafetensorError):  # A damaged file is made again.
                stored = safetensors.torch.load(path.read_bytes())
                advance(len(chunk), True)
                return Scores(**stored, exact=torch.ones_like(stored["greedy"]))
        scores = self.scorer.score(chunk, lambda count: advance(count, False))
        if not features:
            scores = replace(scores, features=scores.features[:0].clone())
        if path:
            kept = {name: getattr(scores, name) for name in ("log_probs", "greedy", "features")}
            write_atomically(path, safetensors.torch.save(kept))
        return scores
