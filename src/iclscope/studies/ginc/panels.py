"""The paper's kind of plot: accuracy against n, with a line for each k."""

from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.figure import Figure

from iclscope.report.grid import by_length, examples_axis, grid_legend
from iclscope.report.style import DASHED, PALETTE, WIDTH
from iclscope.runs.folder import Results
from iclscope.runs.formats import Row
from iclscope.studies.curves import BANDS, curve
from iclscope.studies.ginc.design import grid_of

CAPTION = (
    "Accuracy on prompts of n examples of k tokens from seen concepts. The exact predictor is that "
    f"of the pretraining data. A line ends where its prompts outgrow the model's window. {BANDS}"
)


def grid_panels(variants: Mapping[str, Sequence[Results]]) -> tuple[Figure, list[dict[str, Any]]]:
    """A panel for each variant, and the numbers drawn."""
    figure, rows = Figure(figsize=(WIDTH, 3.4)), []
    panels = figure.subplots(1, len(variants), sharey=True, squeeze=False)[0]
    for panel, (name, runs) in zip(panels, variants.items(), strict=True):
        lines = [by_length(grid_of(run)) for run in runs]
        for k, colour in zip(lines[0], PALETTE, strict=False):
            n = [row["value"] for row in lines[0][k]]
            ours = curve(panel, n, [[r["accuracy"] for r in line[k]] for line in lines], colour)
            exact = [[r["references"]["memorising"]["accuracy"] for r in line[k]] for line in lines]
            theirs = curve(panel, n, exact, colour, band=False, **DASHED)
            rows += [
                {"model": name, "length": k, "examples": x, "accuracy": y, "exact": z}
                for x, y, z in zip(n, ours, theirs, strict=True)
            ]
        examples_axis(panel, [row["value"] for row in grid_of(runs[0])])
        panel.set(title=name, ylim=(-0.03, 1.04))
    panels[0].set_ylabel("Accuracy")
    grid_legend(figure, lines[0])
    return figure, rows


def cell_in_words(cell: Row) -> str:
    return f"k = {cell['length']} and n = {cell['value']}"
