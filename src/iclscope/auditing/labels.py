"""From the labels as they were typed to the words that the model is asked for."""

import csv
import re
import unicodedata
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from iclscope.errors import UserError
from iclscope.files.tables import cell_text, folded

MAX_LABELS = 200

Names = Sequence[str] | Mapping[Any, str]

_WHOLE = re.compile(r"\+?(-?\d{1,9})([.,]0{1,2})?")
_MAYBE_MISSING = {"n/a", "#n/a", "na", "nan", "null", "<na>", "?", "-100", "-999"}
_ABSENT = "-1"  # How Hugging Face's data sets mark a row that has no label.
_LIST = re.compile(r"""\[(\s*('[^']*'|"[^"]*"|\d+)\s*,?)*\]""")


@dataclass(frozen=True)
class Labels:
    """`names` go in the prompt. `index` gives the place among them of each typed label.

    A typed label that stands for none is not in `index`.
    """

    names: list[str]
    index: dict[str, int]
    notes: list[str]


def parse_names(text: str) -> Names:
    """`negative,positive` or `0=negative,1=positive`. Double quotes keep a name's commas."""
    cells = next(csv.reader([" ".join(text.splitlines())], skipinitialspace=True))
    parts = [part.strip() for part in cells or [""]]
    pairs = [part.partition("=") for part in parts]
    if not any(key and equals for key, equals, _ in pairs):
        return parts
    names = {key: name for key, _, name in pairs}
    if len(names) < len(pairs) or not all(key and equals for key, equals, _ in pairs):
        raise UserError(
            f"--label-names {text} names a label twice, or mixes two forms. "
            "Write it like negative,positive or like 0=negative,1=positive."
        )
    return names


def resolve(
    typed: Sequence[tuple[str, str]], names: Names | None, examples: Sequence[tuple[str, str]] = ()
) -> Labels:
    """`typed` holds each label cell of the data that is not empty, and where it is, for messages.

    Labels that differ only in letter case, spacing, or a final `.` or `.0` are one label.
    """
    names = parse_names(names) if isinstance(names, str) else names
    notes: list[str] = []
    own, shown = ({_key(label) for label in dict(cells)} for cells in (typed, examples))
    typed = [*typed, *examples]
    if _ABSENT in own | shown and _marks_absence(own, shown, names):
        typed = [(label, where) for label, where in typed if _key(label) != _ABSENT]
        notes.append("The label -1 was read as no label. If it is one, name it in --label-names.")
    elif own | shown == {_ABSENT, "0", "1"} and names is None:
        notes.append("The label -1 was read as a class. If it means none, leave its cells empty.")
    counts = Counter(label for label, _ in typed)
    place = {_key(label): f"{where} has the label {label[:60]!r}" for label, where in typed[::-1]}
    if names is None:
        _check_single(place)
    if len(place) > MAX_LABELS:
        raise UserError(
            f"There are {len(place):,} different labels, and the limit is {MAX_LABELS}. "
            "Check that --label-column names a column of classes."
        )
    if names is None:
        if unclear := sorted(_MAYBE_MISSING & place.keys()):
            raise UserError(
                f"{place[unclear[0]]}, which may mean that it has none. Leave such cells empty, "
                "or list all the labels in --label-names if it is one."
            )
        naming, merged = _usual_spellings(counts)
        notes += merged
    else:
        naming = _given(names, list(place))
        if unnamed := sorted(place.keys() - naming.keys()):
            raise UserError(
                f"{place[unnamed[0]]}, which --label-names does not name. Correct the cell, or "
                f"name every label, as in {unnamed[0][:60]}=NAME."
            )
    words = sorted(set(naming.values()), key=lambda word: (_order(_key(word)), word))
    if len(words) < 2:
        found = f"only one label, {words[0]!r}" if words else "no label"
        raise UserError(
            f"There is {found}, and a choice needs two. Add rows with the others, pass a labelled "
            "file as --examples, or list the labels with --label-names."
        )
    return Labels(words, {label: words.index(naming[_key(label)]) for label in counts}, notes)


def _key(label: str) -> str:
    label = folded(unicodedata.normalize("NFKC", label)).replace("\u200b", "").replace("−", "-")
    label = label.rstrip(".") or label
    return str(int(whole[1])) if (whole := _WHOLE.fullmatch(label)) else label


def _order(key: str) -> tuple[int, int, str]:
    return (0, int(key), "") if _WHOLE.fullmatch(key) else (1, 0, key)


def _marks_absence(own: set[str], shown: set[str], names: Names | None) -> bool:
    """Whether -1 stands apart from classes that are numbered from 0, and is not one of a scale."""
    others = (own | shown) - {_ABSENT}
    if names is not None and _ABSENT in (_key(cell_text(name)) for name in names):
        return False
    if isinstance(names, Mapping):
        return True
    if own == {_ABSENT} and _ABSENT not in shown:  # A test split.
        return others != {"1"}
    if "0" not in others or not all(key.isdecimal() for key in others):
        return False
    if names is not None:
        return len(names) != len(others) + 1
    return len(others) > 2 or (len(shown) > 1 and _ABSENT not in shown)


def _check_single(place: Mapping[str, str]) -> None:
    """Refuse a label that is a list, or is made of other labels, or is another in a new order."""
    parts = {key: frozenset(map(str.strip, re.split("[,;|]", key))) - {""} for key in place}
    orders = Counter(parts.values())
    for key, found in parts.items():
        several = any(len(split) > 1 and split <= place.keys() for split in (found, {*key.split()}))
        if several or _LIST.fullmatch(key) or (len(found) > 1 and orders[found] > 1):
            raise UserError(
                f"{place[key]}, which seems to be a list of labels, and a prompt chooses one. Keep "
                "one in each row, or audit each label by itself as yes or no. If it is one label, "
                "list them all in --label-names, with double quotes around any that has a comma."
            )


def _usual_spellings(counts: Counter[str]) -> tuple[dict[str, str], list[str]]:
    """Of a label's spellings, the one in the letter case that most of the file's labels have."""

    def case(label: str) -> tuple[bool, bool]:
        return label.islower(), label.isupper()

    cases = Counter(case(label) for label in counts.elements())
    spellings: dict[str, list[str]] = {}
    for label in sorted(
        counts, key=lambda s: (cases[case(s)], counts[s], -len(s), s), reverse=True
    ):
        spellings.setdefault(_key(label), []).append(label)
    naming = {
        key: key if _WHOLE.fullmatch(key) else " ".join(found[0].split())
        for key, found in spellings.items()
    }
    return naming, [
        f"The labels {', '.join(map(repr, found))} were read as one, {naming[key]!r}."
        for key, found in spellings.items()
        if len(found) > 1
    ]


def _given(names: Names, keys: Sequence[str]) -> dict[str, str]:
    """A list names as many numbers in rising order, or those from 0 or from 1, or itself."""
    given = names.values() if isinstance(names, Mapping) else names
    words = [cell_text(name).strip() for name in given]
    if not all(words) or len(words) > MAX_LABELS:
        raise UserError(
            f"--label-names has an empty name, or more than {MAX_LABELS}. "
            "Write it like negative,positive or like 0=negative,1=positive."
        )
    itself = {_key(word): word for word in words}
    if isinstance(names, Mapping):
        return itself | {_key(cell_text(k)): word for k, word in zip(names, words, strict=True)}
    numbers = sorted((key for key in keys if _WHOLE.fullmatch(key)), key=int)
    if set(numbers) <= itself.keys():
        return itself
    if len(numbers) != len(words):
        low, high = int(numbers[0]), int(numbers[-1])
        if 0 < low <= high < len(words) > 2:  # Two classes are 0 and 1 by custom.
            raise UserError(
                f"--label-names gives {len(words)} names for labels that run from {low} to {high}, "
                f"so {words[0]!r} could be 0 or 1. Give each name its number, as in "
                f"1={words[0]},2={words[1]},…"
            )
        start = int(low > 0 and high == len(words))
        numbers = [str(number) for number in range(start, start + len(words))]
    return itself | dict(zip(numbers, words, strict=True))
