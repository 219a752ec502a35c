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
    """A prompt is a document with a `label`. `concept` is the true one, where the file says."""

    place: str
    tokens: Int[Tensor, " length"]
    label: int | None = None
    examples: int | None = None
    concept: int | None = None


def read_documents(
    path: Path, vocabulary: Sequence[str], encoding: str | None = None
) -> list[Document]:
    """JSON Lines, a JSON list of the same objects, or plain text with a document on each line."""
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
        unit, records = "item", enumerate(parse_json(file.read(), path, lower_keys=True), 1)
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
    return Document(
        place,
        tokens,
        None if label is None else positions[str(label).strip()],
        _count(place, record, "n_examples"),
        _count(place, record, "hmm_idx" if "hmm_idx" in record else "hmm_id"),
    )


def _count(place: str, record: dict[str, Any], key: str) -> int | None:
    """A table's export writes whole numbers as 3, 3.0 or "3"."""
    if record.get(key) is None:
        return None
    text = str(record[key]).strip().removesuffix(".0")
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
