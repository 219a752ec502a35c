"""From a file's bytes to its lines, in the encoding that chardet finds or the user names."""

import codecs
import io
import logging
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from iclscope.errors import UserError

Note = Callable[[str], None]  # Takes a sentence on how a file was read.

tell: Note = logging.getLogger("iclscope").warning  # Standard error, unless logging is set up.

_WINDOW = 2**23  # The bytes that decide the encoding of a file that is streamed.
# Among all that chardet knows, a short file often passes for one that nobody saves in today.
_ENCODINGS = (
    *("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"),
    *("cp1250", "cp1251", "cp1252", "cp1253", "cp1254", "cp1255", "cp1256", "cp1257"),
    *("cp874", "mac_roman", "iso8859-2", "koi8-r"),
    *("gb18030", "big5", "cp932", "euc-jp", "cp949"),
)
_FENCE = re.compile(r"\s*```\w*\s*")
_FIX = "it as UTF-8, or name its encoding with --encoding where the command has that."


class TextFile:
    """A file's lines, with their own line ends, to go through as often as needed.

    It may hold `limit` bytes and `lines` lines. If it is `streamed` it may have any size, and
    `limit` bounds only what is in memory at once. `note` hears of any encoding but UTF-8.
    """

    def __init__(
        self,
        path: Path,
        limit: int,
        encoding: str | None = None,
        note: Note = tell,
        lines: int | None = None,
        streamed: bool = False,
    ) -> None:
        self.path = path
        self.limit = limit
        self._streamed = streamed and path.is_file()  # A pipe can be read only once.
        window = _WINDOW if self._streamed else limit
        try:
            with path.open("rb") as file:
                self._head = head = file.read(window + 1)
        except OSError as error:
            raise unreadable(path, error) from error
        if not self._streamed:
            self._check_size(len(head))
            if lines and max(head.count(b"\n"), head.count(b"\r")) > lines:
                raise UserError(f"{path} is over the limit of {lines:,} lines. Split it.")
        self.encoding = encoding or _detect(head, window)
        try:
            sample = head[:_WINDOW].decode(self.encoding, "replace")
        except (LookupError, UnicodeError):
            raise UserError(
                f"--encoding {encoding} is not an encoding of text. Pass one such as cp1252."
            ) from None
        # Python's csv module ends a line with \r\r\n on Windows, unless told not to.
        self._newline = "\n" if "\r\r\n" in sample else ""
        if not codecs.lookup(self.encoding).name.startswith("utf-8"):
            note(f"{path} was read as {self.encoding}{_example(sample)}. If wrongly, save {_FIX}")

    def __iter__(self) -> Iterator[str]:
        """The lines. A Markdown fence around them all, as it was pasted, is two blank lines."""
        if not _FENCE.fullmatch(next(filter(str.strip, self._lines()), "")):
            return self._lines()
        fences = [n for n, line in enumerate(self._lines()) if _FENCE.fullmatch(line)]
        outer = (fences[0], fences[-1])
        return ("\n" if n in outer else line for n, line in enumerate(self._lines()))

    def read(self) -> str:
        """The whole text, with each line ended by a newline alone."""
        if self._streamed:
            self._check_size(self.path.stat().st_size)
        return "".join(line.rstrip("\r\n") + "\n" for line in self)

    def _lines(self) -> Iterator[str]:
        raw = self.path.open("rb") if self._streamed else io.BytesIO(self._head)
        number = 1
        with io.TextIOWrapper(raw, self.encoding, newline=self._newline) as file:
            try:
                while line := file.readline(self.limit + 1):
                    self._check_size(len(line))
                    yield line.lstrip("\ufeff")
                    number += 1
            except UnicodeError as error:
                if isinstance(error, UnicodeDecodeError):  # The decoder runs ahead of the lines.
                    number += error.object[: error.start].count(b"\n")
                raise UserError(
                    f"{self.path}, line {number} is not text in {self.encoding}. Save {_FIX}"
                ) from None

    def _check_size(self, size: int) -> None:
        if size > self.limit:
            piece = " for one line or one JSON value" if self._streamed else ""
            fix = "Save it as CSV or JSON Lines" if piece else "Check that it is the right file"
            raise UserError(f"{self.path} is over the limit of {self.limit:,} bytes{piece}. {fix}.")


def unreadable(path: Path, error: OSError) -> UserError:
    """The error for a file that the system will not open."""
    return UserError(f"{path} cannot be read: {error.strerror}. Check the path.")


def _detect(content: bytes, window: int) -> str:
    import chardet

    found = chardet.detect(content, max_bytes=window, include_encodings=_ENCODINGS)
    return "utf-8" if found["encoding"] in (None, "ascii") else str(found["encoding"])


def _example(text: str) -> str:
    """The first words that another encoding would read differently."""
    match = re.search(r"[^\0-\x7f]", text)
    if not match:
        return ""
    lines_before = text[: match.start() + 1].splitlines()
    words = lines_before[-1][-30:] + re.split(r"[\r\n]", text[match.end() : match.end() + 40])[0]
    return f", in which line {len(lines_before)} has {words!r}"
