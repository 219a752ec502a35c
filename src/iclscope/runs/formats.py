"""Versioned JSON, the form of everything in a run folder but its tensors."""

import json
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar, cast

import msgspec

from iclscope.errors import UserError
from iclscope.files.atomic import write_atomically

FORMAT_VERSION = 2

Row = dict[str, Any]
Record = TypeVar("Record")


class NewerFormatError(UserError):
    """A later release wrote the file, so it is neither damaged nor ours to replace."""


def check_version(version: object, path: Path) -> None:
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


def record_text(record: Mapping[str, Any]) -> str:
    versioned = {"format_version": FORMAT_VERSION, **record}
    return json.dumps(versioned, indent=1, allow_nan=False) + "\n"


def write_record(path: Path, record: Mapping[str, Any]) -> None:
    write_atomically(path, record_text(record))


def json_lines(rows: Iterable[Row]) -> bytes:
    return "".join(json.dumps(row, allow_nan=False) + "\n" for row in rows).encode()


def read_record(path: Path, required: tuple[str, ...], remedy: str) -> dict[str, Any]:
    """The object in `path`, less its version. `remedy` ends the message if it is damaged."""
    record = parse_object(read_stored(path, remedy), path, ("format_version",), remedy)
    check_version(record.pop("format_version"), path)
    if not record.keys() >= set(required):
        raise damaged(path, remedy)
    return record


def checked(stored: object, kind: type[Record], path: Path, remedy: str) -> Record:
    """`stored`, once it is seen to fit the TypedDict `kind`. Keys that `kind` lacks are kept."""
    try:
        msgspec.convert(stored, kind)
    except msgspec.ValidationError as error:
        raise UserError(f"{path} is not as iclscope wrote it: {error}. {remedy}") from error
    return cast(Record, stored)


def read_stored(path: Path, remedy: str) -> bytes:
    try:
        return path.read_bytes()
    except FileNotFoundError as error:
        raise UserError(f"{path} is missing. {remedy}") from error


def parse_object(
    content: bytes, path: Path, required: tuple[str, ...], remedy: str
) -> dict[str, Any]:
    try:
        record = json.loads(content, parse_constant=_refuse)
    except (ValueError, RecursionError) as error:
        raise damaged(path, remedy) from error
    if not isinstance(record, dict) or not record.keys() >= set(required):
        raise damaged(path, remedy)
    return record


def damaged(path: Path, remedy: str) -> UserError:
    return UserError(f"{path} is truncated or damaged. {remedy}")


def _refuse(constant: str) -> None:
    raise ValueError(f"{constant} is not JSON")
