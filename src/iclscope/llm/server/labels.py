"""Which label a sampled reply gives, if it plainly gives one.

A reply that leaves any doubt is a miss. That costs one reply of several, while a guess would be
counted as the model's own answer.
"""

import re
from collections.abc import Callable, Sequence
from functools import lru_cache

from iclscope.llm.interface import NO_LABEL, SEVERAL_LABELS

_SHORT = 3  # Characters. So short a label, such as "no" or "A", is often just a word of a sentence.

# Not part of a word, of a compound such as "non-toxic", or of a number such as "-1" or "4.5".
_WHOLE = r"(?<![\w-])(?<!\d[.,])(?:{})(?!\w|-\w|[.,]\d|['’]\w)"
_MARKDOWN = re.compile(r"[*_`]")
_ENDS_CLAUSE = re.compile(r" *(\Z|[^\w ?]|(and|because|or|since)\b)", re.IGNORECASE)
_INTRODUCES = re.compile(
    r"(\b(as|be|is|say)|['’]s|:) +(an? +)?((clearly|definitely|likely|mostly|very) +)?[^\w ]*\Z",
    re.IGNORECASE,
)
_CLAUSE_MARK = re.compile(r"[\n.,;:!?=\u3002\uff0c\uff1a]| - ")
_DENIES = re.compile(
    r"\b(cannot|far from|if|neither|never|no|non|nor|not|nothing|unable|whether)\b|n['’]t\b",
    re.IGNORECASE,
)
_DENIED = re.compile(r"\W*:\W*(no|false)\b", re.IGNORECASE)


def read_label(reply: str, labels: tuple[str, ...]) -> int | str:
    """Return the index of the label that the reply gives, or `NO_LABEL` or `SEVERAL_LABELS`.

    Letter case and Markdown are ignored, unless they tell two labels apart. Where one label holds
    another, as "not spam" holds "spam", the longer one is read. In a sentence, a label must be a
    clause by itself or follow a word such as "is", and nothing in the clause may deny it. After a
    first line that is a label alone, the reply may go on to deny the others.
    """
    plain, indices, pattern = _matcher(labels)
    text = plain(reply)
    opens_with_label = text.partition("\n")[0].strip(" .") in indices
    named = set()
    given = set()
    last_end = 0
    for mention in pattern.finditer(text):
        label = mention[0]
        before = text[last_end : mention.start()]
        clause = _CLAUSE_MARK.split(before)[-1]
        after = text[mention.end() :]
        ends_clause = _ENDS_CLAUSE.match(after)
        if len(label) <= _SHORT and not ends_clause:
            continue
        last_end = mention.end()
        is_denied = _DENIES.search(clause) or _DENIED.match(after)
        if not (is_denied and opens_with_label):
            named.add(label)
        stands_alone = ends_clause and not re.search(r"\w", clause)
        if (stands_alone or _INTRODUCES.search(before)) and not is_denied:
            given.add(label)
    if len(named) > 1:
        return SEVERAL_LABELS
    return indices[given.pop()] if given else NO_LABEL


@lru_cache(16)
def _matcher(
    labels: Sequence[str],
) -> tuple[Callable[[str], str], dict[str, int], re.Pattern[str]]:
    """Return the loosest way to write the labels that keeps them apart, the index of each label so
    written, and a pattern that finds them."""
    plain: Callable[[str], str]
    for plain in (_without_case_or_markdown, _without_markdown, str.casefold, str):
        indices = {plain(label): index for index, label in enumerate(labels)}
        if len(indices) == len(labels) and all(indices):
            break
    longest_first = sorted(indices, key=len, reverse=True)
    return plain, indices, re.compile(_WHOLE.format("|".join(map(re.escape, longest_first))))


def _without_markdown(text: str) -> str:
    return re.sub(r"[^\S\n]+", " ", _MARKDOWN.sub(" ", text)).strip()


def _without_case_or_markdown(text: str) -> str:
    return _without_markdown(text).casefold()
