"""Several runs on one page."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypedDict
from urllib.parse import quote

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from iclscope.errors import UserError
from iclscope.evaluation.records import Metric
from iclscope.files.atomic import write_atomically
from iclscope.outputs import FolderKind, claim_folder
from iclscope.report.figures import metric_axis
from iclscope.report.findings import Finding, finding
from iclscope.report.style import PALETTE, WIDTH, remove_figure, render, save_figure, styled
from iclscope.report.words import TERMS, Terms
from iclscope.runs.folder import RunFolder, distinct_names
from iclscope.runs.formats import read_checked, write_record
from iclscope.runs.results import Results
from iclscope.settings import spelled

_RECORD = "comparison.json"
_FOLDER = FolderKind("a comparison", (_RECORD,))
_DASHES = ("-", (0, (4, 1.5)), (0, (1, 1)), (0, (5, 1.5, 1, 1.5)))
_MAX_RUNS = len(PALETTE) * len(_DASHES)
_LABEL = 44  # Characters of a name that a legend has room for.
_PANELS: tuple[Metric, ...] = ("accuracy", "loss", "epistemic", "aleatoric")


class _ComparisonRecord(TypedDict):
    """The file that marks a comparison's folder, with the paths of its runs."""

    runs: list[str]


@dataclass(frozen=True)
class _Entry:
    """A run on the page. `link` leads to its own report, if it has one."""

    name: str
    link: str | None
    results: Results
    finding: Finding


def write_comparison(folders: Sequence[RunFolder], runs: Sequence[Results], out: Path) -> Path:
    """Write the page and its figures into `out`, and return the page. The runs are only read."""
    if len(runs) > _MAX_RUNS:
        raise UserError(
            f"{len(runs):,} runs are more than the {_MAX_RUNS} that one figure can tell apart. "
            "Pass fewer, or plot iclscope.load_readings() of them all."
        )
    if (out / _RECORD).exists():
        read_checked(out / _RECORD, _ComparisonRecord, "Delete it, and repeat the command.")
    names = distinct_names([folder.path for folder in folders])
    entries = [
        _Entry(name, _link(folder, out), run, finding(run))
        for name, folder, run in zip(names, folders, runs, strict=True)
    ]
    differing = _differing_settings(runs)
    with claim_folder(out, _FOLDER), styled():
        write_record(out / _RECORD, _ComparisonRecord(runs=[str(own.path) for own in folders]))
        images = _save_figures(runs, _labels(names, differing), out / "figures")
        page = render("comparing/page.html.jinja", runs=entries, keys=differing, images=images)
        write_atomically(out / "report.html", page)
    return out / "report.html"


def _link(folder: RunFolder, out: Path) -> str | None:
    if not folder.report.exists():
        return None
    return quote(Path(os.path.relpath(folder.report.resolve(), out.resolve())).as_posix())


def _differing_settings(runs: Sequence[Results]) -> dict[str, list[str]]:
    """Each run's value of every key that is not the same in all."""
    configs = [run.settings for run in runs]
    differing = {}
    for key in dict.fromkeys(key for config in configs for key in config):
        values = [spelled(config.get(key, "–")) for config in configs]
        if len(set(values)) > 1:
            differing[key] = values
    return differing


def _labels(names: Sequence[str], differing: Mapping[str, Sequence[str]]) -> list[str]:
    """The folders' names, or where those are too long, the settings that tell the runs apart."""
    if differing and max(map(len, names)) > _LABEL:
        settings = [
            " ".join(f"{key}={values[index]}" for key, values in differing.items())
            for index in range(len(names))
        ]
        names = min(names, settings, key=lambda texts: max(map(len, texts)))
    half = _LABEL // 2
    short = (name if len(name) <= _LABEL else f"{name[:half]}…{name[-half:]}" for name in names)
    return [f"{number}: {name}" for number, name in enumerate(short, 1)]


def _save_figures(runs: Sequence[Results], labels: Sequence[str], folder: Path) -> dict[str, str]:
    """Entropies and variances share no axis, so each kind of answer has a figure of its own."""
    images = {}
    for terms, is_real in ((TERMS["categorical"], False), (TERMS["gaussian"], True)):
        alike = {index: run for index, run in enumerate(runs) if run.is_real == is_real}
        if alike:
            figure = _figure(alike, labels, terms)
            images[terms.answers] = save_figure(figure, folder, terms.answers)
        else:
            remove_figure(folder, terms.answers)
    return images


def _figure(runs: Mapping[int, Results], labels: Sequence[str], terms: Terms) -> Figure:
    """Each run's held-out readings. A panel that no run has values for is left out."""

    def is_measured(metric: Metric) -> bool:
        return any(np.isfinite(run.series(run.held_out, metric)).any() for run in runs.values())

    shown = list(filter(is_measured, _PANELS))
    shape = (2, 2) if len(shown) == 4 else (1, len(shown))
    figure = Figure(figsize=(WIDTH, 2.2 * shape[0] + 0.1 * len(runs) + 0.2))
    for panel, metric in zip(figure.subplots(*shape, squeeze=False).flat, shown, strict=True):
        for index, run in runs.items():
            dashes, colour = divmod(index, len(PALETTE))
            panel.plot(
                run.steps,
                run.series(run.held_out, metric),
                color=PALETTE[colour],
                linestyle=_DASHES[dashes],
                marker="o" if len(run.steps) == 1 else None,
                label=labels[index],
            )
        metric_axis(panel, metric, terms)
        panel.set(xlabel="Training step", xlim=(0, None))
        panel.xaxis.set_major_locator(MaxNLocator(5, integer=True))
        panel.xaxis.set_major_formatter("{x:,.0f}")
    figure.legend(handles=list(figure.axes[0].lines), loc="outside upper center", ncols=2)
    return figure
