"""`reproduce`: a paper's study, with a computed verdict on each claim."""

from pathlib import Path
from typing import Annotated, Any

import typer

from iclscope.cli.display import paragraph, print_table
from iclscope.cli.output import AsJson, Overrides, emit, resumable
from iclscope.cli.sweep import Address, DryRun, Gpus, On, Slurm, Threads, Workers, print_plan
from iclscope.sweeps.placement import Placement
from iclscope.terminal import printable, say


def reproduce(
    study: Annotated[
        str | None, typer.Argument(metavar="[STUDY]", help="With no name, the studies are listed.")
    ] = None,
    overrides: Overrides = None,
    scale: Annotated[str, typer.Option(metavar="laptop|paper", help="The size of it.")] = "laptop",
    out: Annotated[
        Path, typer.Option(metavar="DIR", help="Studies with the same folder share their runs.")
    ] = Path("studies"),
    seeds: Annotated[
        str | None, typer.Option(metavar="A,B,...", help="In place of the study's own seeds.")
    ] = None,
    looks: Annotated[
        int | None,
        typer.Option(
            metavar="K", help="Double the seeds while a verdict is open, in up to K looks."
        ),
    ] = None,
    data: Annotated[
        Path | None,
        typer.Option(metavar="PATH", help="lambada: its test file. monitors: its texts."),
    ] = None,
    model: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="For a study of language models. Several are A,B."),
    ] = None,
    limit: Annotated[
        int | None, typer.Option(metavar="N", help="That study's passages or prompts.")
    ] = None,
    device: Annotated[str | None, typer.Option(help="auto, cpu, cuda or cuda:N.")] = None,
    dry_run: DryRun = False,
    on: On = "local",
    workers: Workers = None,
    threads: Threads = 1,
    gpus: Gpus = 0,
    address: Address = None,
    slurm: Slurm = None,
    as_json: AsJson = False,
) -> None:
    """Run one of a paper's studies, and judge its claims. The same command again resumes."""
    from iclscope.studies.catalogue import STUDIES

    if study is None:
        listed = [{"name": name, "question": entry.question} for name, entry in STUDIES.items()]
        emit(as_json, {"studies": listed, "claims": []}, _print_list)
        return
    from iclscope.hardware import keep_freed_memory
    from iclscope.studies.reproduce import reproduce as run_study

    flags = {
        "seeds": seeds,
        "data": data,
        "model": model,
        "limit": limit,
        "device": device,
        "looks": looks,
    }
    options = {name: value for name, value in flags.items() if value is not None}
    keep_freed_memory()
    placement = Placement(on.lower(), workers, threads, gpus, address, slurm or ())
    with resumable():
        record = run_study(
            study, scale, out.expanduser(), options, overrides or (), say, placement, dry_run
        )
    emit(as_json, record, print_plan if dry_run else _print_claims)


def _print_list(record: dict[str, Any]) -> None:
    rows = ((entry["name"], entry["question"]) for entry in record["studies"])
    print_table(("study", "question"), rows, justify="left")


def _print_claims(record: dict[str, Any]) -> None:
    for claim in record["claims"]:
        paragraph(f"{claim['verdict'].capitalize()}: {claim['paper']}", style="bold")
        paragraph(f"{claim['evidence']}\nRule: {claim['rule']}".replace("\n", " "))
        print()
    if record["departures"]:
        paragraph(f"Departs from the paper: {'; '.join(record['departures'])}.")
    print(printable(f"Report: {record['report']}"))
