"""JSON and JSON Lines, with keys in any letter case."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from iclscope.errors import UserError
from iclscope.files.text import read_text


def read_json(path: Path, limit: int) -> Any:
    """The one value in a file of at most `limit` bytes, with its keys in lower case."""
    return _parse(read_text(path, limit), path, 0)


def json_records(text: str, path: Path) -> Iterator[tuple[str, Any]]:
    """Each value of a JSON list or of JSON Lines, with its place in the file."""
    if text.lstrip().startswith("["):
        yield from ((f"item {n}", item) for n, item in enumerate(_parse(text, path, 0), 1))
        return
    for before, line in enumerate(text.replace("\r\n", "\n").replace("\r", "\n").split("\n")):
        if line.strip():
            yield f"line {before + 1}", _parse(line, path, before)


def _parse(text: str, path: Path, lines_before: int) -> Any:
    def lower(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        tree: dict[str, Any] = {}
        for key, value in pairs:
            if (name := key.strip().lower()) in tree:
                raise UserError(f"{path} sets `{name[:40]}` twice in one object. Keep one.")
            tree[name] = value
        return tree

    try:
        return json.loads(text, object_pairs_hook=lower)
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
