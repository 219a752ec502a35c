"""Which prompts an audit tries: how many examples, which, in what order, with what labels."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, count, islice, zip_longest

from iclscope.auditing.data import Item, shuffled
from iclscope.llm.templates import Shot

CORRUPTIONS = (0.5, 1.0)  # The shares of a prompt's labels that are made wrong.
EMPTY_INPUTS = ("N/A", "", "[MASK]")  # Zhao et al.'s content-free inputs.

Prompt = list[Shot]


@dataclass(frozen=True)
class PromptDesign:
    """The prompts to try. Lists have an entry for each set of examples, to pair the comparisons.

    Attributes:
        grid: `grid[s][o]` is set s in order o, and `grid[0][0]` is the first prompt.
        fewer: `fewer[k]` holds k of each set's examples.
        corrupted: `corrupted[f]` holds each set's first order, with a share f of its labels wrong.
    """

    grid: list[list[Prompt]]
    fewer: dict[int, list[Prompt]]
    corrupted: dict[float, list[Prompt]]

    @property
    def shots(self) -> int:
        return len(self.grid[0][0])

    def offered(self) -> Iterator[Prompt]:
        """Return the prompts that could be shipped, which are those with the right labels."""
        return chain(*self.grid, *self.fewer.values())

    def prompts(self) -> Iterator[Prompt]:
        """Return every prompt."""
        return chain(self.offered(), *self.corrupted.values())

    def quick(self) -> "PromptDesign":
        """Return the design of a quick audit: each set in its first order, and no examples."""
        fewer = {0: self.fewer[0]} if self.fewer else {}
        return PromptDesign([orders[:1] for orders in self.grid], fewer, {})


def empty_inputs(fields: Iterable[str]) -> list[dict[str, str]]:
    """Return the rows with no content that show a prompt's bias, given the template's fields."""
    return [dict.fromkeys(fields, text) for text in EMPTY_INPUTS]


def draw_design(
    pool: Sequence[Item], labels: int, shots: int, sets: int, orders: int, seed: int
) -> PromptDesign:
    """Draw sets that are even over the labels, and share no example while the pool lasts."""
    if shots == 0:
        return PromptDesign([[[]]], {}, {})
    sets = 1 if shots == len(pool) else sets
    orders = min(orders, math.factorial(min(shots, 10)))
    drawn = list(_draw_sets(pool, labels, shots, sets, seed))

    def arranged(number: int, size: int) -> Iterator[Prompt]:
        seen = []
        for attempt in count():
            order = shuffled(range(size), seed, "order", number, size, attempt)
            if order not in seen:
                seen.append(order)
                yield [drawn[number][place] for place in order]

    grid = [list(islice(arranged(number, shots), orders)) for number in range(sets)]
    sizes = sorted({shots // part for part in (2, 4, 8)} - {0})
    fewer: dict[int, list[Prompt]] = {0: [[]]}
    for size in sizes:
        fewer[size] = [next(arranged(number, size)) for number in range(sets)]
    corrupted = {}
    for wrong in sorted({math.ceil(share * shots) for share in CORRUPTIONS}):
        corrupted[wrong / shots] = [
            _corrupt(grid[number][0], wrong, labels, seed, number) for number in range(sets)
        ]
    return PromptDesign(grid, fewer, corrupted)


def _draw_sets(
    pool: Sequence[Item], labels: int, shots: int, sets: int, seed: int
) -> Iterator[Prompt]:
    used = dict.fromkeys((item.row for item in pool), 0)
    for number in range(sets):
        fresh_first = sorted(shuffled(pool, seed, "set", number), key=lambda item: used[item.row])
        turns = shuffled(range(labels), seed, "turns", number)
        by_label = ([item for item in fresh_first if item.label == label] for label in turns)
        chosen = _interleaved(by_label)
        for item in chosen[:shots]:
            used[item.row] += 1
        yield [(item.fields, item.label) for item in chosen[:shots] if item.label is not None]


def _interleaved(groups: Iterable[Sequence[Item]]) -> list[Item]:
    """One item from each group in turn, so that every beginning is as even as it can be."""
    return [item for turn in zip_longest(*groups) for item in turn if item is not None]


def _corrupt(prompt: Prompt, wrong: int, labels: int, seed: int, number: int) -> Prompt:
    """The prompt with `wrong` of its labels changed, each other label being as likely."""
    changed = list(prompt)
    for place in shuffled(range(len(prompt)), seed, "corrupt", number)[:wrong]:
        fields, label = prompt[place]
        shift = shuffled(range(1, labels), seed, "shift", number, place)[0]
        changed[place] = (fields, (label + shift) % labels)
    return changed
