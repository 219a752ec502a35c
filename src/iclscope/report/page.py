"""`report.html`, one file that needs no network, and its figures as files for a paper."""

from iclscope.files.atomic import write_atomically
from iclscope.monitor import phases
from iclscope.report import figures, finding
from iclscope.report.style import render, save_figure, styled
from iclscope.runs.folder import Run, RunFolder
from iclscope.settings import flatten


def write_report(run: Run, folder: RunFolder) -> None:
    with styled():
        drawn = {"trajectory": figures.trajectory(run), "splits": figures.splits(run)}
        if "sequence_loss" in run.rows[0]:
            drawn["distance"] = figures.distance(run)
        for kind in run.probes:
            drawn[f"probe-{kind}"] = (
                figures.grid(run) if kind == "grid" else figures.probe(run, kind)
            )
        images = {name: save_figure(figure, folder.figures, name) for name, figure in drawn.items()}
    page = render(
        "report.html.jinja",
        run=run,
        task=run.setup["task"],
        images=images,
        headline=finding.headline(run),
        evidence=finding.evidence(run),
        caveats=finding.caveats(run),
        rule=phases,
        config=flatten(run.config),
    )
    write_atomically(folder.report, page)
