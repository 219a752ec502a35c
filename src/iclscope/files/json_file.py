"""JSON and JSON Lines."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from iclscope.errors import UserError
from iclscope.files.text import read_text

_MAX_CONTAINERS = 4_000_000  # An empty list is two bytes in a file, and about 70 in memory.


def read_json(path: Path, limit: int) -> Any:
    """The one value in a file of at most `limit` bytes, with its keys in lower case."""
    return _parse(read_text(path, limit), path, 0, lower_keys=True)


def is_json_list(text: str) -> bool:
    return text.lstrip().startswith("[")


def json_records(text: str, path: Path, lower_keys: bool) -> Iterator[tuple[int, Any]]:
    """Each value of a JSON list or of JSON Lines, with its place in the list or its line."""
    if is_json_list(text):
        yield from enumerate(_parse(text, path, 0, lower_keys), 1)
        return
    for before, line in enumerate(text.replace("\r\n", "\n").replace("\r", "\n").split("\n")):
        if line.strip():
            yield before + 1, _parse(line, path, before, lower_keys)


def _parse(text: str, path: Path, lines_before: int, lower_keys: bool) -> Any:
    def lower(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        tree: dict[str, Any] = {}
        for key, value in pairs:
            if (name := key.strip().lower()) in tree:
                raise UserError(f"{path} sets `{name[:40]}` twice in one object. Keep one.")
            tree[name] = value
        return tree

    if text.count("[") + text.count("{") > _MAX_CONTAINERS:
        raise UserError(
            f"{path} is over the limit of {_MAX_CONTAINERS:,} lists and objects. "
            "Check that it is the right file."
        )
    try:
        return json.loads(text, object_pairs_hook=lower if lower_keys else None)
    except json.JSONDecodeError as error:
        if not text.strip():
            raise UserError(f"{path} is empty. Check that it was saved.") from None
        fix = "Check the commas, quotes and brackets there."
        if text.startswith(("#", "//", "/*", "```"), error.pos):
            fix = "JSON has no comments or code fences, so remove that."
        elif error.msg == "Extra data":
            fix = "One JSON value was expected, so check that it is the right file."
        raise UserError(
            f"{path} is not valid JSON at line {lines_before + error.lineno}, column "
            f"{error.colno}: {error.msg}. {fix}"
        ) from None
    except UserError:
        raise
    except (RecursionError, ValueError):
        raise UserError(
            f"{path} holds lists nested too deep, or a number too long, to read. "
            "Check that it is the right file."
        ) from None
