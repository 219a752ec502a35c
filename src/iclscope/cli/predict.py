"""`iclscope predict`."""

import re
from pathlib import Path
from typing import Annotated, Any

import typer

from iclscope.cli import display, scoring
from iclscope.cli.output import AsJson, emit, resumable
from iclscope.cli.scoring import DATA, MODEL, option
from iclscope.progress import ProgressDisplay
from iclscope.terminal import printable, say


def predict(
    audit: Annotated[
        Path, typer.Argument(metavar="AUDIT", help="An audit's folder, or its predictor.json.")
    ],
    data: Annotated[Path, typer.Argument(metavar="DATA", help="The rows to label.")],
    max_error: Annotated[
        float | None,
        typer.Option(metavar="R", help="Answer only as many rows as keeps the error under R."),
    ] = None,
    coverage: Annotated[
        float | None,
        typer.Option(metavar="C", help="Add sets that hold the true label in a share C of rows."),
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A CSV file. By default, one under runs/.")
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
        str | None, option(MODEL, "The audited model, if it goes by another name now.", "NAME")
    ] = None,
    device: scoring.Device = "auto",
    batch_size: scoring.BatchSize = None,
    trust_remote_code: scoring.TrustRemoteCode = False,
    server: scoring.Server = None,
    concurrency: scoring.Concurrency = 8,
    timeout: scoring.Timeout = 120,
    as_json: AsJson = False,
) -> None:
    """Label new rows with the prompt that an audit chose. The same command again resumes."""
    from iclscope.auditing import predict as predicting
    from iclscope.hardware import keep_freed_memory
    from iclscope.identity import fingerprint

    keep_freed_memory()
    folder = audit.resolve().parent if audit.is_file() else audit.resolve()
    name = re.sub(r"[^\w.]+", "-", f"predict-{data.name}-{folder.name}")[:80]
    places = fingerprint(str(data.resolve()), str(folder))[:6]  # Two folders may have a new.csv.
    with resumable(), ProgressDisplay() as progress:
        result = predicting.predict(
            audit,
            data,
            max_error=max_error,
            coverage=coverage,
            out=out or Path("runs") / f"{name}-{places}.csv",
            text_column=text_column,
            label_column=label_column,
            sheet=sheet,
            encoding=encoding,
            model=model,
            server=server,
            device=device,
            batch_size=batch_size,
            trust_remote_code=trust_remote_code,
            concurrency=concurrency,
            timeout=timeout,
            progress=progress.scored,
            say=say,
        )
    emit(as_json, result.summary, _print)


def _print(summary: dict[str, Any]) -> None:
    items, answered = summary["items"], summary["answered"]
    lines = [f"Answered {answered:,} of {items:,} rows ({answered / items:.0%})."]
    if left := ", ".join(f"{count:,} {why}" for why, count in summary["unanswered"].items()):
        lines.append(f"Left unanswered: {left}.")
    if (promise := summary["guarantee"]) and promise["bound"]:
        lines.append(
            f"With {promise['confidence']:.0%} confidence, the error on rows like the answered "
            f"ones is at most {promise['bound']:.1%}."
        )
    if summary["accuracy"] is not None:
        lines.append(
            f"Of the {summary['graded']:,} answered rows with a label, {summary['accuracy']:.1%} "
            "are right."
        )
    if (sets := summary["sets"]) and sets["coverage"] and sets["mean_size"] is not None:
        held = "" if sets["covered"] is None else f", and {sets['covered']:.1%} hold the true one"
        lines.append(f"Sets have {sets['mean_size']:.2f} labels on average{held}.")
    for line in (*lines, *(f"Note: {note}" for note in summary["notes"])):
        display.paragraph(line)
    print(printable(f"Predictions: {summary['csv']}"))
