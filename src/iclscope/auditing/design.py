"""Which prompts an audit tries: how many examples, which, in what order, with what labels."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, count, zip_longest

from iclscope.auditing.data import Item, shuffled
from iclscope.llm.templates import Shot

CORRUPTIONS = (0.5, 1.0)

Prompt = list[Shot]


@dataclass(frozen=True)
class Design:
    """Every list has an entry for each set of examples, so that comparisons are paired.

    `grid[s][o]` is set s in order o, and `grid[0][0]` is the first prompt, that of items.csv.
    `fewer[k]` holds k of each set's examples, and `corrupted[f]` the first order of each set with
    the share f of its labels wrong.
    """

    grid: list[list[Prompt]]
    fewer: dict[int, list[Prompt]]
    corrupted: dict[float, list[Prompt]]

    @property
    def shots(self) -> int:
        return len(self.grid[0][0])

    def offered(self) -> Iterator[Prompt]:
        """The prompts that one might use: those whose labels are right."""
        return chain(*self.grid, *self.fewer.values())

    def prompts(self) -> Iterator[Prompt]:
        return chain(self.offered(), *self.corrupted.values())


def draw_design(
    pool: Sequence[Item], labels: int, shots: int, sets: int, orders: int, seed: int
) -> Design:
    """Sets are even over the labels, and share no example for as long as the pool lasts."""
    if shots == 0:
        return Design([[[]]], {}, {})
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

    grid = [
        [prompt for _, prompt in zip(range(orders), arranged(number, shots), strict=False)]
        for number in range(sets)
    ]
    sizes = sorted({shots // part for part in (2, 4, 8)} - {0})
    fewer: dict[int, list[Prompt]] = {0: [[]]}
    fewer |= {size: [next(arranged(number, size)) for number in range(sets)] for size in sizes}
    wrong = sorted({math.ceil(share * shots) for share in CORRUPTIONS})
    corrupted = {
        n / shots: [_corrupt(row[0], n, labels, seed, number) for number, row in enumerate(grid)]
        for n in wrong
    }
    return Design(grid, fewer, corrupted)


def _draw_sets(
    pool: Sequence[Item], labels: int, shots: int, sets: int, seed: int
) -> Iterator[Prompt]:
    used = dict.fromkeys((item.row for item in pool), 0)
    for number in range(sets):
        fresh_first = sorted(shuffled(pool, seed, "set", number), key=lambda item: used[item.row])
        turns = shuffled(range(labels), seed, "turns", number)
        chosen = _interleaved([item for item in fresh_first if item.label == k] for k in turns)
        for item in chosen[:shots]:
            used[item.row] += 1
        yield [(item.fields, item.label) for item in chosen[:shots] if item.label is not None]


def _interleaved(groups: Iterable[Sequence[Item]]) -> list[Item]:
    """One from each group in turn, so that every beginning is as even as it can be."""
    return [item for turn in zip_longest(*groups) for item in turn if item is not None]


def _corrupt(prompt: Prompt, wrong: int, labels: int, seed: int, number: int) -> Prompt:
    """`wrong` of the examples get another label, each of the others being as likely."""
    changed = list(prompt)
    for place in shuffled(range(len(prompt)), seed, "corrupt", number)[:wrong]:
        fields, label = prompt[place]
        shift = shuffled(range(1, labels), seed, "shift", number, place)[0]
        changed[place] = (fields, (label + shift) % labels)
    return changed
