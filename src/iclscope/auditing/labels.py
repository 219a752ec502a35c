"""From the labels as they were typed to the words that the model is asked for."""

import csv
import re
import unicodedata
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import median
from typing import Any, NamedTuple

from iclscope.errors import UserError
from iclscope.files.tables import cell_text, folded

MAX_LABELS = 200

Names = Sequence[str] | Mapping[Any, str]

_WHOLE = re.compile(r"\+?(-?\d{1,9})([.,]0{1,2})?")
_MAYBE_MISSING = {"n/a", "#n/a", "na", "nan", "null", "<na>", "?", "-100", "-999"}
_ABSENT = "-1"  # How Hugging Face's data sets mark a row that has no label.
_LIST = re.compile(r"""\[(\s*('[^']*'|"[^"]*"|\d+)\s*,?)*\]""")
_NUMBER = re.compile(r"[-+]?[$€£¥]? ?(\d[\d., ]*|[.,]\d+)(e[-+]?\d+)? ?[%$€£¥]?")

_FEW = 7  # So few different labels are classes, however rare each is.
_SCALE = 12  # So many fractions can still be the steps of a scale, as half stars are.
_MANY = 20
_SENTENCE = 5  # Words, past which a label reads as an answer and not as a name.


class TypedLabel(NamedTuple):
    """A label cell that is not empty, and where it is, for messages."""

    cell: str
    place: str


@dataclass(frozen=True)
class LabelSet:
    """The labels of some rows.

    Attributes:
        names: The words that go in the prompt.
        index: The place among them of each typed label, unless it stands for no label.
        notes: What the user should know of how the labels were read.
    """

    names: list[str]
    index: dict[str, int]
    notes: list[str]


def parse_names(text: str) -> Names:
    """Read `negative,positive` or `0=negative,1=positive`. Double quotes keep a name's commas."""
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
    typed: Sequence[TypedLabel], names: Names | None, examples: Sequence[TypedLabel] = ()
) -> LabelSet:
    """Read the label cells of the data, and of any file of examples.

    Labels that differ only in letter case, spacing, or a final `.` or `.0` are one label.
    """
    names = parse_names(names) if isinstance(names, str) else names
    cells, notes = _without_absent(typed, examples, names)
    counts = Counter(cell for cell, _ in cells)
    places = {_key(cell): f"{place} has the label {cell[:60]!r}" for cell, place in cells[::-1]}
    if names is None:
        _check_classes([_key(cell) for cell, _ in cells], places, len(cells) > len(examples))
        _check_single(places)
    if len(places) > MAX_LABELS:
        raise UserError(
            f"There are {len(places):,} different labels, and the limit is {MAX_LABELS}. "
            "Check that --label-column names a column of classes."
        )
    if names is None:
        _check_present(places)
        naming, merged = _usual_spellings(counts)
        notes += merged
    else:
        naming = _given(names, list(places))
        if unnamed := sorted(places.keys() - naming.keys()):
            raise UserError(
                f"{places[unnamed[0]]}, which --label-names does not name. Correct the cell, or "
                f"name every label, as in {unnamed[0][:60]}=NAME."
            )
    words = sorted(set(naming.values()), key=lambda word: (_order(_key(word)), word))
    if len(words) < 2:
        found = f"only one label, {words[0]!r}" if words else "no label"
        raise UserError(
            f"There is {found}, and a choice needs two. Add rows with the others, pass a labelled "
            "file as --examples, or list the labels with --label-names."
        )
    return LabelSet(words, {cell: words.index(naming[_key(cell)]) for cell in counts}, notes)


def _without_absent(
    typed: Sequence[TypedLabel], examples: Sequence[TypedLabel], names: Names | None
) -> tuple[list[TypedLabel], list[str]]:
    """All the cells, less any -1 that stands for no label, and a note on how -1 was read."""
    own = {_key(cell) for cell, _ in typed}
    shown = {_key(cell) for cell, _ in examples}
    cells = [*typed, *examples]
    if _ABSENT in own | shown and _marks_absence(own, shown, names):
        kept = [label for label in cells if _key(label[0]) != _ABSENT]
        return kept, ["The label -1 was read as no label. If it is one, name it in --label-names."]
    if own | shown == {_ABSENT, "0", "1"} and names is None:
        return cells, ["The label -1 was read as a class. If it means none, leave its cells empty."]
    return cells, []


def _key(label: str) -> str:
    """What all the ways to type a label have in common."""
    label = folded(unicodedata.normalize("NFKC", label)).replace("\u200b", "").replace("−", "-")
    label = label.rstrip(".") or label
    whole = _WHOLE.fullmatch(label)
    return str(int(whole[1])) if whole else label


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


def _check_classes(keys: Sequence[str], places: Mapping[str, str], is_sample: bool) -> None:
    """Refuse a column of free text or of measurements, whose values do not recur as classes do.

    Args:
        keys: The label of each row.
        is_sample: False if only the examples have labels, since they may show each class once.
    """
    counts = Counter(keys)
    if len(counts) <= _FEW:
        return
    numbers = [key for key in counts if _NUMBER.fullmatch(key)]
    once = list(counts.values()).count(1)
    seldom_recur = once > len(keys) / 2
    if len(numbers) >= 0.9 * len(counts):
        if not (_are_measurements(numbers, len(keys)) or (is_sample and seldom_recur)):
            return
        kind = "measurements, such as scores or prices"
        fix = "Group the numbers into a few classes"
    else:
        are_sentences = median(len(key.split()) for key in counts) > _SENTENCE
        has_long_tail = once >= max(_MANY, len(keys) / 3)
        are_rare = len(counts) > _MANY and len(keys) < 3 * len(counts)
        if not ((is_sample and (seldom_recur or has_long_tail)) or (are_sentences and are_rare)):
            return
        kind = "free text"
        fix = "Name a column of classes with --label-column"
    rarest = min(counts, key=counts.__getitem__)
    raise UserError(
        f"The labels seem to be {kind}, and not classes: {len(keys):,} rows have {len(counts):,} "
        f"different ones, and {places[rarest]}. An audit chooses among classes. {fix}, or if "
        "these are classes, list them all in --label-names."
    )


def _are_measurements(numbers: Sequence[str], rows: int) -> bool:
    """Whether these different numbers are too many to be a scale, and are not codes for classes.

    Codes are whole numbers that either count up from 0 or 1, or each recur.
    """
    if not all(map(_WHOLE.fullmatch, numbers)):
        return len(numbers) > _SCALE
    codes = list(map(int, numbers))
    count_up = min(codes) <= 3 and max(codes) <= 2 * len(codes)
    return len(codes) > _MANY and not count_up and rows < 5 * len(codes)


def _check_single(places: Mapping[str, str]) -> None:
    """Refuse a label that is a list, or is made of other labels, or is another in a new order."""
    parts = {key: frozenset(map(str.strip, re.split("[,;|]", key))) - {""} for key in places}
    orders = Counter(parts.values())
    for key, found in parts.items():
        splits = (found, set(key.split()))
        is_made_of_others = any(len(split) > 1 and split <= places.keys() for split in splits)
        is_reordered = len(found) > 1 and orders[found] > 1
        if is_made_of_others or is_reordered or _LIST.fullmatch(key):
            raise UserError(
                f"{places[key]}, which seems to be a list of labels, and a prompt chooses one. "
                "Keep one in each row, or audit each label by itself as yes or no. If it is one "
                "label, list them all in --label-names, with double quotes around any that has a "
                "comma."
            )


def _check_present(places: Mapping[str, str]) -> None:
    """Refuse a label such as N/A, which may stand for a missing one."""
    if unclear := sorted(_MAYBE_MISSING & places.keys()):
        raise UserError(
            f"{places[unclear[0]]}, which may mean that it has none. Leave such cells empty, "
            "or list all the labels in --label-names if it is one."
        )


def _usual_spellings(counts: Counter[str]) -> tuple[dict[str, str], list[str]]:
    """Each label's name, and a note on each that is spelt in several ways.

    The name is the spelling in the letter case that most of the file's labels have.
    """

    def case(label: str) -> tuple[bool, bool]:
        return label.islower(), label.isupper()

    cases = Counter(case(label) for label in counts.elements())

    def preference(label: str) -> tuple[int, int, int, str]:
        return cases[case(label)], counts[label], -len(label), label

    spellings: dict[str, list[str]] = {}
    for label in sorted(counts, key=preference, reverse=True):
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
    """Each label's name, by its key, from the names that the user gave.

    A list names as many numbers in rising order, or those from 0 or from 1, or itself.
    """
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
        low = int(numbers[0])
        high = int(numbers[-1])
        if 0 < low <= high < len(words) > 2:  # Two classes are 0 and 1 by custom.
            raise UserError(
                f"--label-names gives {len(words)} names for labels that run from {low} to {high}, "
                f"so {words[0]!r} could be 0 or 1. Give each name its number, as in "
                f"1={words[0]},2={words[1]},…"
            )
        start = 1 if low > 0 and high == len(words) else 0
        numbers = [str(number) for number in range(start, start + len(words))]
    return itself | dict(zip(numbers, words, strict=True))
