"""Parting the rows into those that test a predictor, those that choose it, and the examples.

Every promise rests on the test rows being a plain random sample, so they are drawn first, with no
look at their labels or texts. Whatever else needs rows gives way to them.

Copies of a text may be real traffic, which `predict` will meet again, or a slip of the export,
which adds no evidence. So there are two samples, and a promise must hold on both: one of the rows,
and one of the different texts. A text is in the second if its first row was drawn.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from jaxtyping import Int

from iclscope.auditing.answers import Rows
from iclscope.auditing.data import Dataset, Item, shuffled

FEWEST = 40  # Labelled items, below which nothing is chosen and all test the first prompt.
FEWEST_TO_CHOOSE = FEWEST // 4  # Texts, below which nothing is chosen or trained on them.

_ENOUGH_TO_CHOOSE = 100  # Up to so many rows, half of the items choose, and past it a third.
_MOST_TO_CHOOSE = 500


@dataclass(frozen=True)
class Split:
    """The rows to score, the part that each plays, and the examples that may be shown.

    Attributes:
        items: The rows to score, in the file's order.
        examples: Labelled rows, of which no two, and none with an item, share a text.
        test_rows: The plain random sample of the labelled rows.
        test_texts: The plain random sample of their different texts.
        choosing: Labelled items that choose the predictor, one for each text that no test row has.
        untested: The labelled items that are not test rows, with their copies.
        shortage: Why there are fewer examples than the rows would allow, if there are.
        notes: What the user should know of the split.
    """

    items: list[Item]
    examples: list[Item]
    test_rows: Rows
    test_texts: Rows
    choosing: Rows
    untested: Rows
    shortage: str | None
    notes: list[str]

    @cached_property
    def truth(self) -> Int[np.ndarray, " items"]:
        """Each item's label, or −1."""
        return np.array([-1 if item.label is None else item.label for item in self.items], int)

    @cached_property
    def distinct(self) -> Rows:
        """One item for each text: the first that has a label, or else the first."""
        labelled_first = sorted(enumerate(self.items), key=lambda pair: pair[1].label is None)
        first: dict[tuple[str, ...], int] = {}
        for index, item in labelled_first:
            first.setdefault(item.key, index)
        return np.array(sorted(first.values()), int)


def draw_split(data: Dataset, most: int, least: int, limit: int | None, seed: int) -> Split:
    """Draw `limit` items at random, and among them the test rows.

    With no file of examples, a third of the labelled rows are left unscored to be examples, but
    no fewer than `least` and no more than `most`.
    """
    order = shuffled(data.items, seed, "items")
    spare = 0 if data.examples is not None else _spare_count(order, most, least)
    labelled = _labelled(order)
    reserved = {item.row for item in labelled[len(labelled) - spare :]}
    drawn = [item for item in order if item.row not in reserved][:limit]

    test_rows, test_texts = _draw_tests(_labelled(drawn), data.items, min(least, spare))
    tested = _texts([*test_rows, *test_texts])
    others = _distinct(item for item in _labelled(drawn) if item.key not in tested)

    scored = _texts(drawn)
    offered = _labelled(data.examples or data.items)
    examples = _distinct(item for item in offered if item.key not in scored)
    unlabelled = _texts(item for item in drawn if item.label is None)
    lent = _lend([item for item in others if item.key not in unlabelled], examples, spare, least)
    shown = _texts(lent)
    items = sorted((item for item in drawn if item.key not in shown), key=lambda item: item.row)
    choosing = [item for item in others if item.key not in shown]

    shortage = _shortage(data, scored, len(examples) + len(lent), spare)
    notes = [shortage] if shortage else []
    if len(items) < len(order):
        rest = " The examples come from the rest." if spare else ""
        notes.append(f"{len(items):,} of the {len(order):,} rows were drawn to be scored.{rest}")

    place = {item.row: index for index, item in enumerate(items)}

    def places(part: Iterable[Item]) -> Rows:
        return np.array([place[item.row] for item in part], int)

    return Split(
        items=items,
        examples=examples + lent,
        test_rows=places(test_rows),
        test_texts=places(test_texts),
        choosing=places(choosing if len(choosing) >= FEWEST_TO_CHOOSE else []),
        untested=np.setdiff1d(places(_labelled(items)), places(test_rows)),
        shortage=shortage,
        notes=notes,
    )


def _shortage(data: Dataset, scored: set[tuple[str, ...]], examples: int, spare: int) -> str | None:
    """Why there are fewer examples than the rows would allow, given the texts that are `scored`."""
    offered = _labelled(data.examples or [])
    shared = sum(item.key in scored for item in offered)
    if data.examples and not offered:
        return "No row of the examples has a label."
    if shared:
        return f"Examples left out because their text is also an item's: {shared:,}."
    if examples < spare:
        return (
            f"Since texts have copies among the scored rows, only {examples:,} were left to be "
            "examples. If the copies are a slip, remove them."
        )
    return None


def _spare_count(rows: Sequence[Item], most: int, least: int) -> int:
    """How many labelled rows to keep for examples. Some row is always left to score."""
    labelled = len(_labelled(rows))
    available = labelled if labelled < len(rows) else max(0, labelled - 2)
    return min(most, max(least, labelled // 3), available)


def _draw_tests(
    drawn: Sequence[Item], rows: Sequence[Item], needed: int
) -> tuple[list[Item], list[Item]]:
    """The sample of rows and the sample of texts, from labelled items in a random order.

    If every text has many copies, a large sample of rows holds them all. It is then halved until
    `needed` texts of the file's `rows` are left to be examples. That loses little, since the
    evidence is limited by the number of texts.
    """
    count = len(drawn)
    choosing = min(count // 2, max(_ENOUGH_TO_CHOOSE, count // 3), _MOST_TO_CHOOSE)
    test_rows = list(drawn[: count - choosing] if count >= FEWEST else drawn)

    firsts = {item.key: item.row for item in reversed(_labelled(rows))}
    test_texts = [item for item in test_rows if firsts[item.key] == item.row]
    while len(test_rows) // 2 >= max(1, len(test_texts)):
        if len(firsts) - len(_texts([*test_rows, *test_texts])) >= needed:
            break
        test_rows = test_rows[: len(test_rows) // 2]
    return test_rows, test_texts


def _lend(free: Sequence[Item], examples: Sequence[Item], wanted: int, least: int) -> list[Item]:
    """The rows of `free` that become examples instead of choosing the prompt.

    They are one for each label that has no example, and as many as make up for those that were
    lost to copies. The examples then have half of the texts, or `least`, up to `wanted`.
    """
    shown = {item.label for item in examples}
    absent = {item.label: item for item in free if item.label not in shown}
    lent = list(absent.values())[: max(0, wanted - len(shown))]
    due = min(wanted, max(least, (len(examples) + len(free)) // 2))
    rest = [item for item in free if absent.get(item.label) is not item]
    return lent + rest[: max(0, due - len(examples) - len(lent))]


def _labelled(items: Iterable[Item]) -> list[Item]:
    return [item for item in items if item.label is not None]


def _texts(items: Iterable[Item]) -> set[tuple[str, ...]]:
    return {item.key for item in items}


def _distinct(items: Iterable[Item]) -> list[Item]:
    return list({item.key: item for item in items}.values())
