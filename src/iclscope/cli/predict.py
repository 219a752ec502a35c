"""`iclscope predict`."""

import re
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from iclscope.cli import display, scoring
from iclscope.cli.audit import SaidOnce
from iclscope.cli.output import AsJson, emit, resumable
from iclscope.cli.scoring import DATA, MODEL, option
from iclscope.progress import ProgressDisplay
from iclscope.terminal import printable

if TYPE_CHECKING:
    from iclscope.auditing.predict import PredictionSummary


def predict(
    audit: Annotated[
        Path, typer.Argument(metavar="AUDIT", help="An audit's folder, or its predictor.json.")
    ],
    data: Annotated[Path, typer.Argument(metavar="DATA", help="The rows to label.")],
    max_error: Annotated[
        float | None,
        typer.Option(metavar="R", help="Answer only as many rows as keeps the error under R."),
    ] = None,
    per_class: Annotated[
        bool, typer.Option("--per-class", help="Keep to --max-error for each label's answers.")
    ] = False,
    coverage: Annotated[
        float | None,
        typer.Option(metavar="C", help="Add sets that hold the true label in a share C of rows."),
    ] = None,
    accept_drift: Annotated[
        bool,
        typer.Option("--accept-drift", help="Answer rows unlike the audit's, with no promise."),
    ] = False,
    out: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="The CSV to write. By default, one under runs/."),
    ] = None,
    text_column: Annotated[
        str | None, option(DATA, "The column of texts. By default, the audit's.", "NAME")
    ] = None,
    label_column: Annotated[
        str | None, option(DATA, "Any labels to compare with. By default, the audit's.", "NAME")
    ] = None,
    sheet: scoring.Sheet = None,
    encoding: scoring.Encoding = None,
    model: Annotated[
        str | None, option(MODEL, "The audited model, if it has moved.", "NAME")
    ] = None,
    encoder: Annotated[
        str | None, option(MODEL, "The audited sentence encoder, if it has moved.", "NAME")
    ] = None,
    device: scoring.Device = "auto",
    batch_size: scoring.BatchSize = None,
    trust_remote_code: scoring.TrustRemoteCode = False,
    server: scoring.Server = None,
    concurrency: scoring.Concurrency = 8,
    timeout: scoring.Timeout = 120,
    as_json: AsJson = False,
) -> None:
    """Label new rows with what an audit shipped, unless they have drifted. A repeat resumes."""
    from iclscope.auditing import predict as predicting
    from iclscope.hardware import keep_freed_memory
    from iclscope.identity import fingerprint

    keep_freed_memory()
    folder = audit.resolve().parent if audit.is_file() else audit.resolve()
    name = re.sub(r"[^\w.]+", "-", f"predict-{data.name}-{folder.name}")[:80]
    places = fingerprint(str(data.resolve()), str(folder))[:6]  # Two folders may have a new.csv.
    lines = SaidOnce()
    with resumable(), ProgressDisplay() as progress:
        result = predicting.predict(
            audit,
            data,
            max_error=max_error,
            per_class=per_class,
            coverage=coverage,
            accept_drift=accept_drift,
            out=out or Path("runs") / f"{name}-{places}.csv",
            text_column=text_column,
            label_column=label_column,
            sheet=sheet,
            encoding=encoding,
            model=model,
            encoder=encoder,
            server=server,
            device=device,
            batch_size=batch_size,
            trust_remote_code=trust_remote_code,
            concurrency=concurrency,
            timeout=timeout,
            progress=progress.scored,
            say=lines.say,
        )
    emit(as_json, result.summary, partial(_print, lines=lines))


def _print(summary: "PredictionSummary", lines: SaidOnce) -> None:
    from iclscope.auditing.predict import findings

    for line in findings(summary):
        display.paragraph(line)
    lines.print_notes(summary["notes"])
    print(printable(f"Predictions: {summary['csv']}"))
