"""JSON and JSON Lines."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from iclscope.errors import UserError
from iclscope.files.text import TextFile

_MAX_CONTAINERS = 4_000_000  # An empty list is two bytes in a file, and about 70 in memory.


@dataclass(frozen=True)
class JsonLines:
    """Each line's number and value, to go through as often as `lines` can be."""

    lines: Iterable[str]
    path: Path
    lower_keys: bool = False

    def __iter__(self) -> Iterator[tuple[int, Any]]:
        for before, line in enumerate(self.lines):
            if line.strip():
                yield before + 1, parse_json(line.rstrip(), self.path, self.lower_keys, before)


def read_json(path: Path, limit: int, encoding: str | None = None) -> Any:
    """The one value in a file of at most `limit` bytes, with its keys in lower case."""
    return parse_json(TextFile(path, limit, encoding).read(), path, lower_keys=True)


def is_json_lines(lines: Iterable[str]) -> bool:
    """Whether the first line closes an object, and the next does not go on with a larger one."""
    top = [line.strip() for line in islice(filter(str.strip, lines), 2)]
    if len(top) < 2:
        return False
    first, second = top
    return first.startswith("{") and first.endswith("}") and second[0] not in ",]}"


def parse_json(text: str, path: Path, lower_keys: bool = False, lines_before: int = 0) -> Any:
    """The value of some text that comes after `lines_before` lines of the file `path`."""

    def lower(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        tree = {}
        for key, value in pairs:
            name = key.strip().lower()
            if name in tree:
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
