"""Text files in the encodings that editors really save."""

import codecs
from pathlib import Path

from iclscope.errors import UserError

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def read_lined_text(path: Path, limit: int, lines: int) -> str:
    """For a file that will be split: a short line takes many times its size in memory."""
    text = read_text(path, limit)
    if max(text.count("\n"), text.count("\r")) > lines:
        raise UserError(f"{path} is over the limit of {lines:,} lines. Split it.")
    return text


def read_text(path: Path, limit: int) -> str:
    """The text of a file of at most `limit` bytes: UTF-8, -16 or -32, or else Windows-1252."""
    try:
        with path.open("rb") as file:
            content = file.read(limit + 1)
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}. Check the path.") from error
    if len(content) > limit:
        raise UserError(
            f"{path} is over the limit of {limit:,} bytes. Check that it is the right file."
        )
    marked = [name for mark, name in _MARKS.items() if content.startswith(mark)]
    for encoding in marked[:1] or ["utf-8-sig", "cp1252"]:
        try:
            text = content.decode(encoding)
        except UnicodeDecodeError:
            continue
        if "\0" not in text:
            return text
    raise UserError(f"{path} is not text in a known encoding. Save it as UTF-8.")
