"""Documents and prompts as the GINC release stores them: JSON Lines, with tokens in `text`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from jaxtyping import Int
from torch import Tensor

from iclscope.errors import UserError
from iclscope.files.json_file import is_json_list, json_records
from iclscope.files.text import read_lined_text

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


def read_documents(path: Path, vocabulary: Sequence[str]) -> list[Document]:
    """JSON Lines, a JSON list of the same objects, or plain text with a document on each line."""
    text = read_lined_text(path, _MAX_BYTES, _MAX_LINES)
    positions = {token: index for index, token in enumerate(vocabulary)}
    first = next(iter(text[:1000].split()), "")
    if (first[:1] in ("{", "[") and first not in positions) or path.suffix.lower().startswith(
        ".json"
    ):
        unit = "item" if is_json_list(text) else "line"
        records = json_records(text, path, lower_keys=True)
    else:
        unit, lines = "line", enumerate(text.splitlines(), 1)
        records = ((n, {"text": line}) for n, line in lines if line.strip())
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
