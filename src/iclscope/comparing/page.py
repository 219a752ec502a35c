"""Several runs on one page."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from iclscope.errors import UserError
from iclscope.files.atomic import write_atomically
from iclscope.outputs import FolderKind, claim_folder
from iclscope.report.figures import column
from iclscope.report.findings import finding
from iclscope.report.style import PALETTE, WIDTH, remove_figure, render, save_figure, styled
from iclscope.report.words import TERMS, terms_of
from iclscope.runs.folder import Results, RunFolder, distinct_names
from iclscope.runs.formats import read_record, write_record
from iclscope.settings import flatten

_RECORD = "comparison.json"
_FOLDER = FolderKind("a comparison", (_RECORD,))
_DASHES = ("-", (0, (4, 1.5)), (0, (1, 1)), (0, (5, 1.5, 1, 1.5)))
_MAX_RUNS = len(PALETTE) * len(_DASHES)
_LABEL = 44  # Characters of a name that a legend has room for.
_PANELS = ("accuracy", "loss", "epistemic", "aleatoric")


def write_comparison(folders: Sequence[RunFolder], runs: Sequence[Results], out: Path) -> Path:
    """Write the page and its figures into `out`, and return the page. The runs are only read."""
    if len(runs) > _MAX_RUNS:
        raise UserError(
            f"{len(runs):,} runs are more than the {_MAX_RUNS} that one figure can tell apart. "
            "Pass fewer, or plot iclscope.load_readings() of them all."
        )
    if (out / _RECORD).exists():
        read_record(out / _RECORD, ("runs",), "Delete it, and repeat the command.")
    names = distinct_names([folder.path for folder in folders])
    entries = [_entry(*each, out) for each in zip(names, folders, runs, strict=True)]
    keys = _differing(runs)
    labels = _labels(names, keys)
    with claim_folder(out, _FOLDER), styled():
        write_record(out / _RECORD, {"runs": [str(folder.path) for folder in folders]})
        images = {}
        # Entropies and variances share no axis, so each kind of answer has a figure of its own.
        for kind, terms in {terms.answers: terms for terms in TERMS.values()}.items():
            lines = {i: run for i, run in enumerate(runs) if terms_of(run).answers == kind}
            if lines:
                panels = {metric: terms.labels[metric] for metric in _PANELS}
                images[kind] = save_figure(_figure(lines, labels, panels), out / "figures", kind)
            else:
                remove_figure(out / "figures", kind)
        page = render("comparing/page.html.jinja", runs=entries, keys=keys, images=images)
        write_atomically(out / "report.html", page)
    return out / "report.html"


def _entry(name: str, folder: RunFolder, run: Results, out: Path) -> dict[str, Any]:
    place = Path(os.path.relpath(folder.report.resolve(), out.resolve())).as_posix()
    return {
        "name": name,
        "link": quote(place) if folder.report.exists() else None,
        "summary": run.summary,
        "last": run.last,
        "finding": finding(run),
    }


def _differing(runs: Sequence[Results]) -> dict[str, list[str]]:
    """Each run's value of every key that is not the same in all."""
    configs = [flatten(run.config) for run in runs]
    keys = dict.fromkeys(key for config in configs for key in config)
    values = {key: [str(config.get(key, "–")) for config in configs] for key in keys}
    return {key: row for key, row in values.items() if len(set(row)) > 1}


def _labels(names: Sequence[str], keys: dict[str, list[str]]) -> list[str]:
    """The folders' names, or where those are too long, the settings that tell the runs apart."""
    if keys and max(map(len, names)) > _LABEL:
        settings = [" ".join(f"{k}={v[i]}" for k, v in keys.items()) for i in range(len(names))]
        names = min(names, settings, key=lambda texts: max(map(len, texts)))
    half = _LABEL // 2
    short = (name if len(name) <= _LABEL else f"{name[:half]}…{name[-half:]}" for name in names)
    return [f"{number}: {name}" for number, name in enumerate(short, 1)]


def _figure(runs: dict[int, Results], labels: Sequence[str], panels: dict[str, str]) -> Figure:
    """Each run's held-out readings. A panel that no run has values for is left out."""
    rows = {i: run.rows_of(run.setup["task"]["held_out"]) for i, run in runs.items()}
    shown = [m for m in panels if any(np.isfinite(column(r, m)).any() for r in rows.values())]
    shape = (2, 2) if len(shown) == 4 else (1, len(shown))
    figure = Figure(figsize=(WIDTH, 2.2 * shape[0] + 0.1 * len(runs) + 0.2))
    for panel, metric in zip(figure.subplots(*shape, squeeze=False).flat, shown, strict=True):
        for i, own in rows.items():
            dashes, colour = divmod(i, len(PALETTE))
            panel.plot(
                column(own, "step"),
                column(own, metric),
                color=PALETTE[colour],
                linestyle=_DASHES[dashes],
                marker="o" if len(own) == 1 else None,
                label=labels[i],
            )
        panel.set(xlabel="Training step", ylabel=panels[metric], xlim=(0, None))
        panel.set_ylim(
            (-0.03, 1.04) if metric == "accuracy" else (0, 1.05 * panel.dataLim.ymax or 1)
        )
        panel.xaxis.set_major_locator(MaxNLocator(5, integer=True))
        panel.xaxis.set_major_formatter("{x:,.0f}")
    figure.legend(handles=list(figure.axes[0].lines), loc="outside upper center", ncols=2)
    return figure
