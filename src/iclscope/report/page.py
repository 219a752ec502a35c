"""A run's `report.html`, one file that needs no network, and its figures as files for a paper.

There is one report. Each figure, row and sentence is there if the folder holds its metrics.
"""

from pathlib import Path

from matplotlib.figure import Figure

from iclscope.errors import UserError, suggestion
from iclscope.evaluation import events, phases
from iclscope.files.atomic import write_atomically
from iclscope.report.figures import figures_of
from iclscope.report.findings import departures_of, finding
from iclscope.report.style import render, save_figure, showable, styled
from iclscope.report.words import terms_of
from iclscope.runs.folder import Results, RunFolder
from iclscope.settings import flatten


def write_report(run: Results, folder: RunFolder) -> None:
    write_atomically(folder.report, render_report(run, folder.figures))


def render_report(run: Results, files: Path | None = None) -> str:
    """The page. Its figures are also saved in the folder `files`."""
    with styled():
        images = {name: save_figure(draw(), files, name) for name, draw in figures_of(run).items()}
    return render(
        "report/page.html.jinja",
        run=run,
        task=run.setup["task"],
        terms=terms_of(run),
        images=images,
        finding=finding(run),
        departures=departures_of(run),
        events=events,
        phases=phases,
        config=flatten(run.config),
    )


def draw_figure(run: Results, name: str) -> Figure:
    if name not in (figures := figures_of(run)):
        raise UserError(f"{name} is not a figure of this run. {suggestion(name, figures)}")
    with styled():
        return showable(figures[name]())
