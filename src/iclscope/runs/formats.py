"""Versioned JSON, the form of everything in a run folder but its config and its tensors."""

import json
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar, cast

import msgspec

from iclscope.errors import UserError
from iclscope.files.atomic import write_atomically

FORMAT_VERSION = 2

Record = TypeVar("Record")


class NewerFormatError(UserError):
    """A later release wrote the file, so it is neither damaged nor ours to replace."""


def check_version(version: object, path: Path) -> None:
    """Refuse a file whose `format_version` is missing, or is that of a later release."""
    if not re.fullmatch(r"[1-9][0-9]*", str(version)):
        raise UserError(
            f"{path} has no valid format_version, so iclscope did not write it as it stands. "
            "Check the path, or restore the file from a copy."
        )
    if str(version) not in map(str, range(1, FORMAT_VERSION + 1)):
        raise NewerFormatError(
            f"{path} has format_version {version}, and this release reads up to {FORMAT_VERSION}. "
            "Upgrade iclscope to open it."
        )


def record_text(record: Mapping[str, object]) -> str:
    """Return the content of a record's file, which begins with the format's version."""
    versioned = {"format_version": FORMAT_VERSION, **record}
    return json.dumps(versioned, indent=1, allow_nan=False) + "\n"


def write_record(path: Path, record: Mapping[str, object]) -> None:
    """Write a record of any type, whole or not at all."""
    write_atomically(path, record_text(record))


def json_lines(rows: Iterable[Mapping[str, object]]) -> bytes:
    """Return the content of a file with one record on each line."""
    return "".join(json.dumps(row, allow_nan=False) + "\n" for row in rows).encode()


def read_checked(path: Path, kind: type[Record], remedy: str) -> Record:
    """Return the record in `path`, once it is seen to fit the TypedDict `kind`."""
    return checked(read_record(path, (), remedy), kind, path, remedy)


def read_record(path: Path, required: tuple[str, ...], remedy: str) -> dict[str, Any]:
    """Return the object in `path`, less its version. `remedy` ends the message if it is damaged."""
    record = parse_object(read_stored(path, remedy), path, remedy)
    if "format_version" not in record:
        raise damaged(path, remedy)
    check_version(record.pop("format_version"), path)
    if not record.keys() >= set(required):
        raise damaged(path, remedy)
    return record


def checked(stored: object, kind: type[Record], path: Path, remedy: str) -> Record:
    """Return `stored`, once it is seen to fit the type `kind`. Keys that `kind` lacks are kept."""
    try:
        msgspec.convert(stored, kind)
    except msgspec.ValidationError as error:
        raise edited(path, str(error), remedy) from error
    return cast(Record, stored)


def read_stored(path: Path, remedy: str) -> bytes:
    """Return the bytes of a file that should be there."""
    try:
        return path.read_bytes()
    except FileNotFoundError as error:
        raise UserError(f"{path} is missing. {remedy}") from error


def parse_object(content: bytes, path: Path, remedy: str) -> dict[str, Any]:
    """Return the strict JSON object in `content`, which was read from `path`."""
    try:
        record = json.loads(content, parse_constant=_refuse)
    except (ValueError, RecursionError) as error:
        raise damaged(path, remedy) from error
    if not isinstance(record, dict):
        raise damaged(path, remedy)
    return record


def damaged(path: Path, remedy: str) -> UserError:
    """Return the error for a file that cannot be parsed, or is not whole."""
    return UserError(f"{path} is truncated or damaged. {remedy}")


def edited(path: Path, problem: str, remedy: str) -> UserError:
    """Return the error for a file that parses, but holds what no release would have written."""
    return UserError(f"{path} is not as iclscope wrote it: {problem}. {remedy}")


def _refuse(constant: str) -> None:
    raise ValueError(f"{constant} is not JSON")
