"""The grid of few-shot prompts: n examples of k tokens each, at the final weights."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from iclscope.intervals import wilson_interval
from iclscope.report.style import DASHED, PALETTE, key
from iclscope.runs.formats import Row


@dataclass(frozen=True)
class Rise:
    """Accuracy at the two ends of one side of the grid, each on `prompts` prompts."""

    first: float
    last: float
    prompts: int

    @property
    def gain(self) -> float:
        return self.last - self.first

    @property
    def clear(self) -> bool:
        """Whether the later 95% interval lies wholly above the earlier one."""
        return bool(
            wilson_interval(self.last, self.prompts)[0]
            > wilson_interval(self.first, self.prompts)[1]
        )


def by_length(rows: Sequence[Row]) -> dict[int, list[Row]]:
    lengths = sorted({row["length"] for row in rows})
    return {k: [row for row in rows if row["length"] == k] for k in lengths}


def rise_with_examples(rows: Sequence[Row]) -> Rise:
    """From no example to the most that fit, averaged over k. The lines share their questions, so
    the average is given the interval of one line."""
    lines = by_length(rows).values()
    first, last = (sum(line[end]["accuracy"] for line in lines) / len(lines) for end in (0, -1))
    return Rise(first, last, rows[0]["prompts"])


def shared_examples(rows: Sequence[Row]) -> int:
    """The most examples that fit at every k."""
    return min(line[-1]["value"] for line in by_length(rows).values())


def rise_with_length(rows: Sequence[Row]) -> Rise:
    """From the shortest examples to the longest, at `shared_examples`."""
    column = [row for row in rows if row["value"] == shared_examples(rows)]
    return Rise(column[0]["accuracy"], column[-1]["accuracy"], rows[0]["prompts"])


def examples_axis(panel: Axes, values: Sequence[float]) -> None:
    """Doublings evenly spaced, with room for zero."""
    panel.set_xscale("symlog", base=2, linthresh=1, linscale=0.5)
    panel.set_xticks(sorted(set(values)), [f"{value:g}" for value in sorted(set(values))])
    panel.set(xlabel="Examples n", xlim=(-0.25, 1.2 * max(1, *values)))


def grid_legend(figure: Figure, lengths: Iterable[int]) -> None:
    """For lines that take the palette's colours in order of k."""
    keys = [key(f"k = {k}", color=colour) for k, colour in zip(lengths, PALETTE, strict=False)]
    keys += [key("model"), key("exact predictor", **DASHED)]
    figure.legend(handles=keys, loc="outside upper center", ncols=len(keys))
