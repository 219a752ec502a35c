"""What a server's reply says in words, apart from any thinking that came first."""

import re
from typing import Literal, TypedDict

from iclscope.llm.server.connection import dig

_THOUGHT = r"[\w:|]*(?:think|thought|reasoning)[\w|]*"
# A chat template may write the opening tag itself, so that a reply holds only the closing one.
_THOUGHT_ENDS = re.compile(
    rf"</{_THOUGHT}>|\[/THINK\]|◁/think▷|<\|channel\|>final<\|message\|>", re.IGNORECASE
)
THOUGHT_BEGINS = re.compile(rf"<{_THOUGHT}|\[THINK\]|◁think▷|<\|channel\|>", re.IGNORECASE)

_CUT_OFF = ("length", "max_tokens", "model_length")
_REFUSED = ("content_filter", "refusal")


class Reply(TypedDict):
    """One sampled reply, as the cache holds it.

    Attributes:
        text: What follows any thinking.
        ending: Whether the model ended it, the token limit did, or the model or a filter refused.
        thought: Whether it shows that the model thought first.
    """

    text: str
    ending: Literal["finished", "cut off", "refused"]
    thought: bool


def read_replies(response: object) -> list[Reply]:
    """Return each of the response's choices, but for those at which the server failed."""
    choices = dig(response, "choices")
    hidden = bool(dig(response, "usage", "completion_tokens_details", "reasoning_tokens"))
    replies = [_reply(choice, hidden) for choice in choices] if isinstance(choices, list) else []
    return [reply for reply in replies if reply]


def shows_reasoning(message: object) -> bool:
    """Whether a chat's message has its thinking in a field of its own."""
    return any(dig(message, name) for name in ("reasoning", "reasoning_content"))


def is_from_llama_cpp(response: object) -> bool:
    """Whether the response has the timings that only llama.cpp reports."""
    return dig(response, "timings") is not None


def prompt_tokens(response: object) -> int | None:
    """Return how many tokens the server says that it read, if it says."""
    count = dig(response, "usage", "prompt_tokens")
    return count if isinstance(count, int) else None


def _reply(choice: object, thought_unseen: bool) -> Reply | None:
    message = dig(choice, "message")
    content = dig(message, "content") or dig(choice, "text")
    reason = dig(choice, "finish_reason")
    thought = thought_unseen or shows_reasoning(message)
    if isinstance(content, list):  # Mistral gives the thinking and the text as parts.
        thought |= any(dig(part, "type") == "thinking" for part in content)
        texts = [dig(part, "text") for part in content if dig(part, "type") == "text"]
        content = "".join(map(str, texts))
    if reason in _REFUSED or dig(message, "refusal"):
        return {"text": "", "ending": "refused", "thought": thought}
    if reason == "error" or not (reason or isinstance(content, str)):
        return None
    *thinking, text = _THOUGHT_ENDS.split(content if isinstance(content, str) else "")
    if THOUGHT_BEGINS.match(text.lstrip()):
        return {"text": "", "ending": "cut off", "thought": True}
    if reason in _CUT_OFF:
        # Some servers show nothing at all of thinking that took every token.
        return {"text": text, "ending": "cut off", "thought": thought or bool(thinking) or not text}
    return {"text": text, "ending": "finished", "thought": thought or bool(thinking)}
