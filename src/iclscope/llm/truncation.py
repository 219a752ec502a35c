"""Noticing that a server cut a prompt to its window, and answered as if it had not.

All that shows it is `usage`, which counts the tokens that were read. If a prompt was cut, words
added to it are lost too, or push others out, so the count does not rise by as many. That test
takes a second request. It is skipped for a prompt that is well within what the server has been
seen to read.
"""

import threading
from collections.abc import Callable

from iclscope.llm.capabilities import PADDING, Capabilities, probe
from iclscope.llm.connection import StatusError
from iclscope.llm.interface import Messages, texts_of

_PER_TURN, _PER_PROMPT = 8, 128  # Tokens that a chat template may add.


class TruncationCheck:
    """Threads may share it.

    Args:
        count: Sends a prompt, and returns how many tokens the server says that it read.
    """

    def __init__(self, can: Capabilities, count: Callable[[str | Messages], int | None]) -> None:
        self._can, self._count = can, count
        self._read = 0  # The most tokens that the server has read at once.
        self._at_limit = False  # Whether it has been seen to read no more than that.
        self._refuses = False  # Whether it rejects a long prompt, and so never cuts one.
        self._lock = threading.Lock()

    def was_cut(self, prompt: str | Messages, count: int | None) -> bool:
        """Whether the server, which counted `count` tokens of this prompt, left others out."""
        if not self._can.padding_tokens or not count:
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
        return longer is not None and longer - count < (turns - 0.5) * self._can.padding_tokens

    def _holds(self, tokens: int) -> bool:
        """Whether a prompt of so many tokens is never cut, by trying one at most twice as long."""
        with self._lock:
            if self._read < tokens and not (self._at_limit or self._refuses):
                words = max(tokens, 2 * self._read)
                try:
                    read = self._count(probe(self._can.chat, " word" * words)) or 0
                except StatusError as error:
                    read, self._refuses = 0, error.too_long
                self._read, self._at_limit = max(self._read, read), read < words
            return self._refuses or self._read >= tokens


def _sufficient_window(prompt: str | Messages, count: int) -> int:
    """A window in which this prompt cannot have been cut to `count` tokens.

    A token has at least a byte. And a server that cuts drops whole exchanges until the rest fits,
    or keeps at least half of its window.
    """
    sizes = [len(text.encode()) + _PER_TURN for text in texts_of(prompt)]
    exchange = sum(sorted(sizes[:-1])[-2:])
    return _PER_PROMPT + max(count, min(sum(sizes), 2 * count + exchange))


def _padded(prompt: str | Messages) -> tuple[str | Messages, int]:
    """The prompt with `PADDING` in the turns that a server would drop first, and their number."""
    if isinstance(prompt, str):
        return prompt + PADDING, 1
    oldest = tuple((role, text + PADDING) for role, text in prompt[:2])
    return oldest + prompt[2:], len(oldest)
