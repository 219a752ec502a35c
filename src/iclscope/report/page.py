"""`report.html`, one file that needs no network, and its figures as files for a paper."""

import base64
import io
from typing import Any

import matplotlib.style
from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib.figure import Figure

from iclscope.files.atomic import write_atomically
from iclscope.monitor import phases
from iclscope.report import figures, finding
from iclscope.report.words import duration, metric
from iclscope.runs.folder import Run, RunFolder
from iclscope.settings import flatten

# No dates, so that the same run gives the same bytes.
_METADATA: dict[str, dict[str, Any]] = {
    "svg": {"Date": None},
    "pdf": {"CreationDate": None},
    "png": {},
}


def write_report(run: Run, folder: RunFolder) -> None:
    images = {}
    with matplotlib.style.context(["default", figures.STYLE]):
        drawn = {"trajectory": figures.trajectory(run), "splits": figures.splits(run)}
        drawn |= {f"probe-{kind}": figures.probe(run, kind) for kind in run.probes}
        for name, figure in drawn.items():
            images[name] = base64.b64encode(_render(figure, "svg")).decode()
            figure.set_layout_engine("none")  # Laid out once, for all three formats.
            for suffix in ("pdf", "png"):
                write_atomically(folder.figures / f"{name}.{suffix}", _render(figure, suffix))
    environment = Environment(
        loader=PackageLoader("iclscope.report", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(duration=duration, metric=metric, count="{:,}".format)
    page = environment.get_template("report.html.jinja").render(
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


def _render(figure: Figure, suffix: str) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format=suffix, dpi=200, metadata=_METADATA[suffix])
    return buffer.getvalue()
