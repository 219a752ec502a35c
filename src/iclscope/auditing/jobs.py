"""Long scoring runs that tell their progress, and that resume from a folder."""

import hashlib
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import islice
from pathlib import Path

import safetensors.torch
from safetensors import SafetensorError

from iclscope.files.atomic import write_atomically
from iclscope.llm.models import fingerprint
from iclscope.llm.scorer import Scorer, Scores
from iclscope.llm.tokens import Query
from iclscope.report.words import duration

FORMAT_VERSION = 1

_CHUNK = 100  # Queries in a file, and so the most that an interruption loses.
_FIRST_WORD, _NEXT_WORD = 5.0, 30.0  # Seconds of scoring before a line of progress.

Progress = Callable[[int, int, float], None]  # Queries done, their total, and seconds left.


def progress_line(done: int, total: int, left: float) -> str:
    return f"Scored {done:,} of {total:,} prompts. Estimated time left: {duration(left)}."


def in_lines(say: Callable[[str], None]) -> Progress:
    """Progress as a line now and then, for a log."""
    due: float | None = None

    def show(done: int, total: int, left: float) -> None:
        nonlocal due
        now = time.monotonic()
        due = due or now + _FIRST_WORD
        if now >= due:
            say(progress_line(done, total, left))
            due = now + _NEXT_WORD

    return show


class Job:
    """`total` queries, scored in chunks. With a `folder`, no chunk is ever scored twice.

    A chunk's file is named by a hash of the weights and its tokens. So other data, or another
    template or model, can never be answered from an old result.
    """

    def __init__(self, scorer: Scorer, total: int, folder: Path | None, progress: Progress) -> None:
        self._scorer, self._total, self._folder, self._progress = scorer, total, folder, progress
        self._model = fingerprint(scorer.model) if folder else ""
        self._began = time.monotonic()
        self.computed = self.reused = 0

    def score(self, queries: Iterable[Query], features: bool = False) -> Scores:
        """`features` are large, so they are dropped unless asked for."""
        stream, parts = iter(queries), []
        while chunk := list(islice(stream, _CHUNK)):
            parts.append(self._score_chunk(chunk, features))
        return Scores.join(parts)

    def _score_chunk(self, chunk: list[Query], features: bool) -> Scores:
        key = repr((FORMAT_VERSION, self._model, features, [(q.context, q.answers) for q in chunk]))
        name = hashlib.blake2b(key.encode(), digest_size=16).hexdigest()
        path = self._folder / f"{name}.safetensors" if self._folder else None
        if path:
            with suppress(FileNotFoundError, SafetensorError):  # A damaged file is made again.
                stored = safetensors.torch.load(path.read_bytes())
                self.reused += len(chunk)
                if not self.computed:  # Catching up says nothing of how fast the model is.
                    self._began = time.monotonic()
                return Scores(stored["log_probs"], stored["greedy"], stored["features"])
        scores = self._scorer.score(chunk, self._advance)
        if not features:
            scores = Scores(scores.log_probs, scores.greedy, scores.features[:0].clone())
        if path:
            write_atomically(path, safetensors.torch.save(vars(scores)))
        return scores

    def _advance(self, count: int) -> None:
        self.computed += count
        done, seconds = self.computed + self.reused, time.monotonic() - self._began
        self._progress(done, self._total, seconds / self.computed * (self._total - done))
