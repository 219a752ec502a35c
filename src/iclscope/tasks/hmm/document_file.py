"""Documents and prompts as the GINC release stores them: JSON Lines, with tokens in `text`."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unicodedata import normalize

import torch
from jaxtyping import Int
from torch import Tensor

from iclscope.errors import UserError
from iclscope.files.json_file import JsonLines, parse_json
from iclscope.files.text import TextFile

_MAX_BYTES = 2**28
_MAX_LINES = 1_100_000


@dataclass(frozen=True)
class Document:
    """One document or prompt of a file.

    Attributes:
        place: Where it stands, for messages.
        tokens: Its tokens, as positions in the vocabulary.
        label: The token that should follow, if it is a prompt.
        examples: A prompt's number of examples, if the file says.
        concept: The true concept, if the file says.
    """

    place: str
    tokens: Int[Tensor, " length"]
    label: int | None = None
    examples: int | None = None
    concept: int | None = None


def read_documents(
    path: Path, vocabulary: Sequence[str], encoding: str | None = None
) -> list[Document]:
    """Read JSON Lines, a JSON list of the same objects, or text with a document on each line."""
    file = TextFile(path, _MAX_BYTES, encoding, lines=_MAX_LINES)
    positions = {token: index for index, token in enumerate(vocabulary)}
    for form in ("NFC", "NFD"):  # An accent may be part of its letter, or a character after it.
        positions = {normalize(form, token): i for token, i in positions.items()} | positions
    first = next((line[:1000].split() for line in file if line[:1000].strip()), [""])[0]
    is_json = first[:1] in ("{", "[") and first not in positions
    unit = "line"
    records: Iterable[tuple[int, Any]]
    if not (is_json or path.suffix.lower().startswith(".json")):
        records = ((n, {"text": line}) for n, line in enumerate(file, 1) if line.strip())
    elif first.startswith("["):
        unit = "item"
        records = enumerate(parse_json(file.read(), path, lower_keys=True), 1)
    else:
        records = JsonLines(file, path, lower_keys=True)
    documents = [_document(f"{path}, {unit} {n}", record, positions) for n, record in records]
    if not documents:
        raise UserError(f'{path} holds no documents. Write one on each line, as {{"text": "a b"}}.')
    return documents


def _document(place: str, record: Any, positions: dict[str, int]) -> Document:
    text = record.get("text") if isinstance(record, dict) else None
    if not isinstance(text, str) or not text.strip():
        raise UserError(
            f'{place} has no tokens under `text`. Write each document like {{"text": "a b / c"}}.'
        )
    words = text.split()
    try:
        tokens = torch.tensor([positions[word] for word in words], dtype=torch.int32)
    except KeyError as error:
        (word,) = error.args
        raise _unknown(f"{place}, token {words.index(word) + 1:,}", word, positions) from None
    label = record.get("label")
    if label is not None and str(label).strip() not in positions:
        raise _unknown(f"{place}, `label`", str(label), positions)
    concept_key = "hmm_idx" if "hmm_idx" in record else "hmm_id"
    return Document(
        place,
        tokens,
        None if label is None else positions[str(label).strip()],
        _count(place, "n_examples", record.get("n_examples")),
        _count(place, concept_key, record.get(concept_key)),
    )


def _count(place: str, key: str, value: object) -> int | None:
    """The whole number under `key`. A table's export writes one as 3, 3.0 or "3"."""
    if value is None:
        return None
    text = str(value).strip().removesuffix(".0")
    if not (text.isdecimal() and len(text) < 10):
        raise UserError(f"{place} has {text[:40]!r} as `{key}`. Write a whole number from 0.")
    return int(text)


def _unknown(place: str, word: str, positions: dict[str, int]) -> UserError:
    alike = [token for token in positions if token.casefold() == word.casefold()]
    fix = (
        f"Letter case counts: did you mean {alike[0]!r}?"
        if alike
        else "Separate tokens by spaces, and check that the concepts are those of these documents."
    )
    return UserError(f"{place}: {word[:40]!r} is not in the mixture's vocabulary. {fix}")
