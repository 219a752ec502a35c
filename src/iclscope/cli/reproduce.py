"""`reproduce`: a paper's study, with a computed verdict on each claim."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Never, TypedDict

import typer

from iclscope.cli.display import paragraph, print_table
from iclscope.cli.output import AsJson, Overrides, emit, resumable
from iclscope.cli.sweep import Address, DryRunFlag, Gpus, On, Slurm, Threads, Workers, print_plan
from iclscope.sweeps.placement import Placement
from iclscope.terminal import printable, say

if TYPE_CHECKING:
    from iclscope.studies.reproduce import StudyPlan, StudyResult


class _ListedStudy(TypedDict):
    name: str
    question: str


class _StudyList(TypedDict):
    """What `reproduce` prints with no study. It has the key `claims` too, with nothing in it."""

    studies: list[_ListedStudy]
    claims: list[Never]


def reproduce(
    study: Annotated[
        str | None,
        typer.Argument(metavar="[STUDY]", help="The study to run. Without it, all are listed."),
    ] = None,
    overrides: Overrides = None,
    scale: Annotated[
        str, typer.Option(metavar="laptop|paper", help="The size of the study's models and data.")
    ] = "laptop",
    out: Annotated[
        Path,
        typer.Option(
            metavar="DIR", help="Where the results go. Studies in one folder share their runs."
        ),
    ] = Path("studies"),
    seeds: Annotated[
        str | None,
        typer.Option(metavar="A,B,...", help="Seeds to use in place of the study's own."),
    ] = None,
    looks: Annotated[
        int | None,
        typer.Option(
            metavar="K",
            help="Double the seeds while a verdict is inconclusive, and judge at most K times.",
        ),
    ] = None,
    data: Annotated[
        Path | None,
        typer.Option(
            metavar="PATH",
            help="The test file for the lambada studies, the folder of texts for monitors, or that "
            "of the release for ginc-released and ginc-size.",
        ),
    ] = None,
    model: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="The language model to test. bayes-language-models and lambada-size take several, "
            "as A,B,C.",
        ),
    ] = None,
    limit: Annotated[
        int | None,
        typer.Option(metavar="N", help="How many passages or prompts a model is scored on."),
    ] = None,
    device: Annotated[
        str | None, typer.Option(help="Where the models run: auto, cpu, cuda or cuda:N.")
    ] = None,
    dry_run: DryRunFlag = False,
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
        studies = [_ListedStudy(name=name, question=own.question) for name, own in STUDIES.items()]
        emit(as_json, _StudyList(studies=studies, claims=[]), _print_list)
        return
    from iclscope.hardware import keep_freed_memory
    from iclscope.studies.base import StudyFlags
    from iclscope.studies.reproduce import plan_study, prepare, run_study

    keep_freed_memory()
    flags = StudyFlags(seeds=seeds, data=data, model=model, limit=limit, device=device, looks=looks)
    placement = Placement(on.lower(), workers, threads, gpus, address, slurm or ())
    name = study.lower()
    spec = prepare(name, scale.lower(), out.expanduser(), flags, overrides or (), placement, say)
    with resumable():
        if dry_run:
            emit(as_json, plan_study(spec), _print_plan)
        else:
            emit(as_json, run_study(spec), _print_claims)


def _print_list(listed: _StudyList) -> None:
    rows = ((study["name"], study["question"]) for study in listed["studies"])
    print_table(("study", "question"), rows, justify="left")


def _print_plan(plan: "StudyPlan") -> None:
    print_plan(plan)
    paragraph("The study then scores its models, which is not timed here and can take minutes.")


def _print_claims(result: "StudyResult") -> None:
    from iclscope.studies.seeds import tuning_caveat

    for claim in result["claims"]:
        paragraph(f"{claim['verdict'].capitalize()}: {claim['paper']}", style="bold")
        paragraph(f"{claim['evidence']} Rule: {claim['rule']}")
        print()
    for table in result["tables"]:
        print_table(table["titles"], table["rows"])
        paragraph(table["caption"])
    if result["departures"]:
        paragraph(f"Departs from the paper: {'; '.join(result['departures'])}.")
    if result["tuned_seeds"]:
        paragraph(tuning_caveat(result["tuned_seeds"]), style="bold")
    print(printable(f"Report: {result['report']}"))
