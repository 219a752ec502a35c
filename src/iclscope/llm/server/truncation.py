"""Noticing that a server cut a prompt to its window, and answered as if it had not.

All that shows it is `usage`, which counts the tokens that were read. If a prompt was cut, words
added to it are lost too, or push others out, so the count does not rise by as many. That test
takes a second request. It is skipped for a prompt that is well within what the server has been
seen to read.
"""

import sys
import threading
from collections.abc import Callable

from iclscope.errors import UserError
from iclscope.llm.interface import Messages, texts_of
from iclscope.llm.server.connection import StatusError

PADDING = " word" * 8

_PER_TURN = 8  # Tokens that a chat template may add to each turn.
_PER_PROMPT = 128  # Tokens that it may add to the whole.
_CLOSE = 1.25  # The ratio within which the window is known well enough.


class TruncationCheck:
    """Learns a server's window as prompts come. Threads may share it.

    Args:
        padding_tokens: How many tokens the server counts for `PADDING`, or 0 if it counts none.
        count: Sends a prompt, and returns how many tokens the server says that it read.
    """

    def __init__(
        self, chat: bool, padding_tokens: int, count: Callable[[str | Messages], int | None]
    ) -> None:
        self._chat = chat
        self._padding_tokens = padding_tokens
        self._count = count
        self._read = 0  # The most tokens that the server has read at once.
        self._too_many = sys.maxsize  # The fewest that it has failed to.
        self._refuses = False  # Whether it rejects a long prompt, and so never cuts one.
        self._lock = threading.Lock()

    def was_cut(self, prompt: str | Messages, count: int | None) -> bool:
        """Whether the server, which counted `count` tokens of this prompt, left others out."""
        if not self._padding_tokens or not count:
            return False
        if self._holds(_sufficient_window(prompt, count)):
            return False
        padded, turns = _padded(prompt)
        try:
            longer = self._count(padded)
        except StatusError as error:
            if not error.too_long:
                raise
            return False
        return longer is not None and longer - count < (turns - 0.5) * self._padding_tokens

    def _holds(self, tokens: int) -> bool:
        """Whether a prompt of so many tokens is never cut, as a few prompts of filler show."""
        with self._lock:
            while not self._refuses and self._read < tokens < self._too_many:
                if self._too_many < _CLOSE * self._read:
                    break
                halfway = (self._read + self._too_many) // 2
                self._try_filler(min(max(tokens, 2 * self._read), halfway))
            return self._refuses or self._read >= tokens

    def _try_filler(self, words: int) -> None:
        """In a chat the filler is the oldest turn, since a server may spare the newest."""
        filler: str | Messages = " word" * words
        if self._chat:
            filler = (("user", " word" * words), ("assistant", "Yes."), ("user", "Go on."))
        try:
            read = self._count(filler) or 0
        except UserError as error:  # The filler may be more than the server can bear.
            read = 0
            self._refuses = isinstance(error, StatusError) and error.too_long
        self._read = max(self._read, read)
        if read < words:
            self._too_many = words


def _sufficient_window(prompt: str | Messages, count: int) -> int:
    """Return a window in which this prompt cannot have been cut to `count` tokens.

    A token has at least a byte. And a server that cuts drops whole exchanges until the rest fits,
    or keeps at least half of its window.
    """
    sizes = [len(text.encode()) + _PER_TURN for text in texts_of(prompt)]
    exchange = sum(sorted(sizes[:-1])[-2:])
    return _PER_PROMPT + max(count, min(sum(sizes), 2 * count + exchange))


def _padded(prompt: str | Messages) -> tuple[str | Messages, int]:
    """Return the prompt with `PADDING` in the turns that are dropped first, and their number."""
    if isinstance(prompt, str):
        return prompt + PADDING, 1
    oldest = tuple((role, text + PADDING) for role, text in prompt[:2])
    return oldest + prompt[2:], len(oldest)
