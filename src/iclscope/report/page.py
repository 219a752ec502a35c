"""`report.html`, one file that needs no network, and its figures as files for a paper."""

from types import ModuleType

from matplotlib.figure import Figure

from iclscope.files.atomic import write_atomically
from iclscope.monitor import phases
from iclscope.report import custom_finding, figures, finding, monitored_figures, regression_figures
from iclscope.report.style import render, save_figure, styled
from iclscope.runs.folder import Run, RunFolder
from iclscope.settings import flatten


def wording(run: Run) -> ModuleType:
    """What gives the run's `headline`, `evidence`, `finding` and `caveats`."""
    return custom_finding if run.custom else finding


def write_report(run: Run, folder: RunFolder) -> None:
    with styled():
        if run.monitored:
            template, drawn = "monitored", {"trajectory": monitored_figures.trajectory(run)}
        elif run.custom:
            template, drawn = "custom", _custom_figures(run)
        elif run.real:
            template, drawn = "regression", _real_figures(run)
        else:
            template, drawn = "classes", _class_figures(run)
        if any(row.get("memorisation") is not None for row in run.rows):
            drawn["position"] = figures.position(run)
        images = {name: save_figure(figure, folder.figures, name) for name, figure in drawn.items()}
    page = render(
        f"{template}.html.jinja",
        run=run,
        task=run.setup["task"],
        images=images,
        headline=wording(run).headline(run),
        evidence=wording(run).evidence(run),
        caveats=wording(run).caveats(run),
        rule=run.setup["thresholds"] if run.monitored else phases,
        config=flatten(run.config),
    )
    write_atomically(folder.report, page)


def _class_figures(run: Run) -> dict[str, Figure]:
    drawn = {"trajectory": figures.trajectory(run), "splits": figures.splits(run)}
    if "sequence_loss" in run.rows[0]:
        drawn["distance"] = figures.distance(run)
    for kind in run.probes:
        drawn[f"probe-{kind}"] = figures.grid(run) if kind == "grid" else figures.probe(run, kind)
    return drawn


def _custom_figures(run: Run) -> dict[str, Figure]:
    if run.real:
        drawn = _real_figures(run)
        return {"loss": drawn.pop("trajectory"), **drawn}
    drawn = {"loss": regression_figures.trajectory(run), "trajectory": figures.trajectory(run)}
    return drawn | {f"probe-{kind}": figures.probe(run, kind) for kind in run.probes}


def _real_figures(run: Run) -> dict[str, Figure]:
    drawn = {
        "trajectory": regression_figures.trajectory(run),
        "uncertainty": regression_figures.uncertainty(run),
    }
    return drawn | {f"probe-{kind}": regression_figures.probe(run, kind) for kind in run.probes}
