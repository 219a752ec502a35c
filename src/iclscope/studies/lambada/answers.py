"""What a language model makes of a passage's last word, after some examples."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from iclscope.cache import Cache
from iclscope.errors import UserError
from iclscope.llm.interface import Request
from iclscope.llm.local import LocalModel
from iclscope.llm.spec import ModelSpec, open_model
from iclscope.llm.tokens import Encoder, TokenQuery
from iclscope.progress import Tally
from iclscope.runs.migrations import import_score_files
from iclscope.studies.base import StudySpec
from iclscope.studies.lambada.design import ExampleDraw

_SEPARATOR = "\n\n"


class Answers(NamedTuple):
    """A model's answers to some test passages.

    Attributes:
        right: Whether greedy decoding writes the last word.
        log_probs: The log-probability of that word.
        dropped: How many examples had to go, for the prompt to fit the model's window.
    """

    right: np.ndarray
    log_probs: np.ndarray
    dropped: np.ndarray


@contextmanager
def opened(spec: StudySpec, name: str) -> Iterator[LocalModel]:
    """The model of this name, whose scores are kept in the study's folder."""
    model_spec = ModelSpec(name, device=spec.flags.device or "auto")
    with (
        Cache(spec.folder / "scores" / "replies.sqlite") as cache,
        open_model(model_spec, cache, chat=False) as model,
    ):
        assert isinstance(model, LocalModel)
        import_score_files(spec.folder / "scores", cache)
        if model.encoder.seq2seq:
            raise UserError(f"{name} is an encoder-decoder, and continues no passage. Try gpt2.")
        yield model


def ask_draws(
    model: LocalModel,
    passages: Sequence[str],
    draws: Sequence[ExampleDraw],
    conditions: Iterable[str],
    tally: Tally,
) -> dict[str, list[Answers]]:
    """For each condition, the answers to each draw's test passages after that draw's examples."""
    answers: dict[str, list[Answers]] = {condition: [] for condition in conditions}
    for draw in draws:
        tests = [passages[index] for index in draw.tests]
        for condition, own in answers.items():
            examples = [passages[index] for index in draw.examples[condition]]
            own.append(ask(model, examples, tests, tally))
    return answers


def ask(model: LocalModel, examples: Sequence[str], tests: Sequence[str], tally: Tally) -> Answers:
    """Score each test passage's last word, after the same examples."""
    fitted = [last_word_query(model.encoder, examples, test, model.scorer.window) for test in tests]
    queries = [query for query, _ in fitted]
    dropped = np.array([count for _, count in fitted])
    answers = Answers(np.zeros(len(tests), bool), np.zeros(len(tests)), dropped)
    for count in np.unique(dropped):  # Prompts that lost as many examples still share a prefix.
        group = np.flatnonzero(dropped == count)
        scores = model.score_tokens((queries[index] for index in group), tally).complete()
        answers.right[group] = scores.greedy[:, 0].numpy()
        answers.log_probs[group] = scores.log_probs[:, 0].numpy()
    return answers


def last_word_query(
    encoder: Encoder, examples: Sequence[str], passage: str, window: int
) -> tuple[TokenQuery, int]:
    """The query for a passage's last word, and how many of the first examples had to go."""
    context, _, word = encoder.literal(passage).rpartition(" ")
    for dropped in range(len(examples) + 1):
        prompt = _SEPARATOR.join([*map(encoder.literal, examples[dropped:]), context])
        query = encoder.query(Request(prompt, (f" {word}",)))
        if query.length <= window:
            break
    return query, dropped
