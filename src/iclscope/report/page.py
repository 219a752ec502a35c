"""`report.html`, one file that needs no network, and its figures as files for a paper."""

from matplotlib.figure import Figure

from iclscope.evaluation import phases
from iclscope.files.atomic import write_atomically
from iclscope.report.figures import classes, monitored, regression, shared
from iclscope.report.findings import finding, kind_of
from iclscope.report.style import render, save_figure, styled
from iclscope.runs.folder import Run, RunFolder
from iclscope.settings import flatten


def write_report(run: Run, folder: RunFolder) -> None:
    kind = kind_of(run)
    with styled():
        drawn = _FIGURES[kind](run)
        if any(row.get("memorisation") is not None for row in run.rows):
            drawn["position"] = shared.position(run)
        images = {name: save_figure(figure, folder.figures, name) for name, figure in drawn.items()}
    page = render(
        f"{kind}.html.jinja",
        run=run,
        task=run.setup["task"],
        images=images,
        finding=finding(run),
        rule=run.setup["thresholds"] if run.monitored else phases,
        config=flatten(run.config),
    )
    write_atomically(folder.report, page)


def _class_figures(run: Run) -> dict[str, Figure]:
    drawn = {"trajectory": classes.trajectory(run), "splits": classes.splits(run)}
    if "sequence_loss" in run.rows[0]:
        drawn["distance"] = classes.distance(run)
    for kind in run.probes:
        drawn[f"probe-{kind}"] = classes.grid(run) if kind == "grid" else classes.probe(run, kind)
    return drawn


def _custom_figures(run: Run) -> dict[str, Figure]:
    if run.real:
        drawn = _real_figures(run)
        return {"loss": drawn.pop("trajectory"), **drawn}
    drawn = {"loss": regression.trajectory(run), "trajectory": classes.trajectory(run)}
    return drawn | {f"probe-{kind}": classes.probe(run, kind) for kind in run.probes}


def _real_figures(run: Run) -> dict[str, Figure]:
    drawn = {
        "trajectory": regression.trajectory(run),
        "uncertainty": regression.uncertainty(run),
    }
    return drawn | {f"probe-{kind}": regression.probe(run, kind) for kind in run.probes}


def _monitored_figures(run: Run) -> dict[str, Figure]:
    return {"trajectory": monitored.trajectory(run)}


_FIGURES = {
    "classes": _class_figures,
    "custom": _custom_figures,
    "monitored": _monitored_figures,
    "regression": _real_figures,
}
