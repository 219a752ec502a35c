"""The grid of task counts and input fractions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from iclscope.intervals import quantile_band
from iclscope.report.style import BLUE, ORANGE, WIDTH
from iclscope.runs.folder import Results
from iclscope.studies.base import Outcome, StudyClaim, StudySpec
from iclscope.studies.effects import Effect, effects_claim, rank_correlations
from iclscope.studies.grokking.design import POSTERIORS, grid, notes

TASKS = {"laptop": (6, 12, 24, 36), "paper": (32, 64, 128, 256, 512)}
FRACTIONS = {"laptop": (0.4, 0.6, 0.8), "paper": (0.3, 0.4, 0.5, 0.6, 0.7, 0.8)}
_SEEDS = {"laptop": range(4, 8), "paper": range(4)}  # The settings were tuned on seeds 0 to 3.
# The grid has many runs, so they are at p = 7, where each takes about twenty seconds.
_SIZE = {
    "laptop": (
        *("task.p=7", "task.tasks=36", "task.examples=28", "model.width=48", "model.heads=6"),
        *("train.steps=2000", "train.batch_size=20", "adamw.lr=0.008", "adamw.weight_decay=0.3"),
        *("ivon.ess=5e6", "laplace.prompts=64", "readings.every=1000", "readings.prompts=256"),
    ),
    "paper": (),
}
_SPLITS = ("id_val", "ood_train", "ood_val")
_HIGH = 0.9
_CAPTION = (
    "Heatmaps: the final accuracy, as the median over seeds with its 95% quantile interval. Bars: "
    "the median AU and EU on ood_val, stacked, with the interval of their sum. Within a task count "
    "the input fraction α grows to the right."
)


@dataclass(frozen=True)
class _Grid:
    tasks: Sequence[int]
    fractions: Sequence[float]
    runs: Mapping[tuple[int, float], Sequence[Results]]

    def final(self, metric: str, split: str = "ood_val") -> np.ndarray:
        """Seeds × task counts × fractions."""
        cells = product(self.tasks, self.fractions)
        values = [[run.summary["final"][split][metric] for run in self.runs[c]] for c in cells]
        return np.array(values, float).T.reshape(-1, len(self.tasks), len(self.fractions))


def run(spec: StudySpec) -> Outcome:
    tasks, fractions = TASKS[spec.scale], FRACTIONS[spec.scale]
    cells = {
        (t, a): (f"task.tasks={t}", f"task.input_fraction={a}")
        for t, a in product(tasks, fractions)
    }
    runs = grid(spec, cells, _SIZE[spec.scale], _SEEDS[spec.scale])
    grids = {n: _Grid(tasks, fractions, {c: runs[n, c] for c in cells}) for n in POSTERIORS}
    claims = [claim for name, own in grids.items() for claim in _claims(name, own)]
    counts = {name: (own.final("accuracy") >= _HIGH).sum((1, 2)) for name, own in grids.items()}
    claims.append(
        effects_claim(
            "Laplace generalises more widely",
            "Laplace generalises on more of the ood_val grid.",
            [Effect("Laplace's count less IVON's", counts["Laplace"] - counts["IVON"], above=0)],
            method=f"A cell counts if its ood_val accuracy is at least {_HIGH}.",
            lead=" ".join(
                f"{n}: {np.median(c):g} of {len(cells)} cells." for n, c in counts.items()
            ),
            medians=True,
        )
    )
    varied = notes(runs["Laplace", next(iter(cells))], "task.tasks", "task.input_fraction")
    if spec.scale == "laptop":
        varied.insert(0, f"a {len(tasks)} × {len(fractions)} grid")
    return Outcome(claims, _draw(grids), _CAPTION, _rows(grids), varied)


def _claims(name: str, own: _Grid) -> list[StudyClaim]:
    ood_train = own.final("accuracy", "ood_train").mean(2)
    accuracy, eu, au = (
        own.final(metric).reshape(len(ood_train), -1)
        for metric in ("accuracy", "epistemic", "aleatoric")
    )
    best = np.arange(len(accuracy)), accuracy.argmax(1)
    kept = (au[best] / au.max(1)) / (eu[best] / eu.max(1))
    fewest, enough = own.tasks[0], own.tasks[-2]
    return [
        effects_claim(
            f"task diversity ({name})",
            f"{name}: accuracy on unseen tasks is high once there are enough tasks.",
            [
                Effect(f"ood_train at T = {fewest}", ood_train[:, 0], below=_HIGH),
                Effect(f"The least from T = {enough}", ood_train[:, -2:].min(1), above=_HIGH),
            ],
            method="Accuracy is averaged over the input fractions.",
            medians=True,
        ),
        effects_claim(
            f"EU falls ({name})",
            f"{name}: EU falls where generalisation appears.",
            [
                Effect(
                    "Its rank correlation with accuracy", rank_correlations(eu, accuracy), below=0
                )
            ],
            method="Ranks are over the cells, on ood_val.",
            medians=True,
        ),
        effects_claim(
            f"AU stays ({name})",
            f"{name}: AU can stay large there.",
            [Effect.ratio("AU's share over EU's", np.log(kept), above=1)],
            method="Each is taken in the most accurate cell, as a share of its highest in any.",
            medians=True,
        ),
    ]


def _draw(grids: Mapping[str, _Grid]) -> Figure:
    first = next(iter(grids.values()))
    figure = Figure(figsize=(WIDTH, 4.4 + 1.1 * len(first.fractions)))
    layout = figure.add_gridspec(len(grids) + 2, 6, height_ratios=[1.5] * len(grids) + [1, 0.7])
    for row, (name, own) in enumerate(grids.items()):
        for column, split in enumerate(_SPLITS):
            panel = figure.add_subplot(layout[row, 2 * column : 2 * column + 2])
            _heatmap(panel, own, split)
            panel.set(title=f"{name}: {split}", ylabel="" if column else "Input fraction α")
        both, alone = (figure.add_subplot(layout[r, 3 * row : 3 * row + 3]) for r in (-2, -1))
        _bars(both, own, {"aleatoric": ORANGE, "epistemic": BLUE})
        _bars(alone, own, {"epistemic": BLUE})
        both.set(title=f"{name}: ood_val", ylabel="AU + EU (nats)")
        alone.set(xlabel="Tasks T", ylabel="EU (nats)")
    keys = [Patch(color=ORANGE, label="AU"), Patch(color=BLUE, label="EU")]
    both.legend(handles=keys, ncols=2, loc="lower right", bbox_to_anchor=(1, 0.94), columnspacing=1)
    return figure


def _heatmap(panel: Axes, own: _Grid, split: str) -> None:
    low, median, high = quantile_band(own.final("accuracy", split))
    panel.imshow(median.T, origin="lower", vmin=0, vmax=1, cmap="viridis", aspect="auto")
    for (x, y), value in np.ndenumerate(median):
        style: dict[str, Any] = {"ha": "center", "color": "black" if value > 0.6 else "white"}
        panel.text(x, y, f"{value:.2f}", va="bottom", fontsize=7.5, **style)
        ends = f"{low[x, y]:.2f}–{high[x, y]:.2f}".replace("0.", ".").replace("1.00", "1")
        panel.text(x, y - 0.05, ends, va="top", fontsize=5.5, **style)
    panel.set_xticks(range(len(own.tasks)), map(str, own.tasks))
    panel.set_yticks(range(len(own.fractions)), map(str, own.fractions))
    panel.set_xlabel("Tasks T")
    panel.grid(False)


def _bars(panel: Axes, own: _Grid, parts: Mapping[str, str]) -> None:
    count = len(own.fractions)
    width = 0.8 / count
    x = (np.arange(len(own.tasks))[:, None] + width * (np.arange(count) - (count - 1) / 2)).ravel()
    bottom = np.zeros_like(x)
    for metric, colour in parts.items():
        height = np.median(own.final(metric), 0).ravel()
        panel.bar(x, height, 0.9 * width, bottom, color=colour)
        bottom = bottom + height
    low, _, high = quantile_band(np.sum([own.final(metric) for metric in parts], 0))
    panel.vlines(x, low.ravel(), high.ravel(), color="black", linewidth=0.6)
    panel.set_xticks(range(len(own.tasks)), map(str, own.tasks))
    panel.set_axisbelow(True)
    panel.grid(False, axis="x")


def _rows(grids: Mapping[str, _Grid]) -> list[dict[str, Any]]:
    """Each seed's value in each cell."""
    rows = []
    for name, own in grids.items():
        columns = {f"accuracy_{split}": own.final("accuracy", split) for split in _SPLITS}
        columns |= {metric: own.final(metric) for metric in ("aleatoric", "epistemic")}
        for (i, count), (j, share) in product(enumerate(own.tasks), enumerate(own.fractions)):
            cell = {"posterior": name, "tasks": count, "input_fraction": share}
            rows.append(cell | {key: values[:, i, j].tolist() for key, values in columns.items()})
    return rows
