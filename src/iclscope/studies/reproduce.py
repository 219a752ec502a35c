"""Running a study by name, and writing what it found."""

import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Never

from iclscope.errors import UserError, suggestion
from iclscope.files.atomic import write_atomically
from iclscope.outputs import check_folder
from iclscope.progress import Say
from iclscope.report.many_runs.tables import Table
from iclscope.report.style import render, save_figure, styled
from iclscope.runs.formats import read_checked
from iclscope.studies.base import (
    RESULT,
    STUDY_FOLDER,
    Outcome,
    Scale,
    ShownTable,
    StudyFlags,
    StudyRecord,
    StudySpec,
)
from iclscope.studies.catalogue import STUDIES
from iclscope.studies.effects import withheld
from iclscope.studies.looks import corrected_for
from iclscope.studies.seeds import tuned_seeds, tuning_caveat
from iclscope.studies.training import DryRun, nothing_was_learned
from iclscope.sweeps.placement import Placement
from iclscope.sweeps.records import SweepPlan
from iclscope.sweeps.summary import PAGE
from iclscope.version import __version__

_FORMAT_VERSION = 1
_SCALES: dict[str, Scale] = {"laptop": "laptop", "paper": "paper"}
_UNTRAINED = "The study's models have not begun to learn, so train them for longer."


class StudyResult(StudyRecord):
    """What a study prints: its record, and the paths of its folder and its report."""

    format_version: int
    dir: str
    report: str


class StudyPlan(SweepPlan):
    """What the dry run of a study prints. It has judged no claims."""

    study: str
    scale: Scale
    claims: list[Never]


def prepare(
    name: str,
    scale: str,
    out: Path,
    flags: StudyFlags,
    overrides: Sequence[str],
    placement: Placement,
    say: Say,
) -> StudySpec:
    """Check what the user asks of the study `name`. Nothing is written.

    Its results will go to `out/NAME`, or `out/NAME-paper`, and its training runs to `out/runs`.
    """
    _check_arguments(name, scale, flags, overrides)
    if placement != Placement():
        _check_trains(name, "--workers and the other options that place runs")
    folder = out / (name if scale == "laptop" else f"{name}-{scale}")
    check_folder(out if out.is_file() else folder, STUDY_FOLDER)
    if (folder / RESULT).exists():
        read_study(folder)  # A later release's result, or a file of the user's, is not replaced.
    return StudySpec(name, _SCALES[scale], folder, out / "runs", flags, overrides, say, placement)


def plan_study(spec: StudySpec) -> StudyPlan:
    """The runs that the study would train, and their cost. Nothing is written."""
    name = spec.name
    _check_trains(name, "--dry-run")
    try:
        judge_until_settled(STUDIES[name].load(), replace(spec, dry_run=True))
    except DryRun as stop:
        return {"study": name, "scale": spec.scale, "claims": [], **stop.plan}
    raise AssertionError(f"{name} is listed as a study that trains, and never called train_all.")


def run_study(spec: StudySpec) -> StudyResult:
    """Run the study, and write its record, its figure and its report."""
    name = spec.name
    tuned = tuned_seeds(spec)
    with styled():
        outcome, looks = judge_until_settled(STUDIES[name].load(), spec)
        image = save_figure(outcome.figure, spec.folder, "figure")
    record: StudyRecord = {
        "iclscope": __version__,
        "study": name,
        "scale": spec.scale,
        "claims": list(outcome.claims),
        "looks": looks,
        "tuned_seeds": tuned,
        "departures": list(outcome.departures),
        "rows": list(outcome.rows),
        "tables": [_shown(table) for table in outcome.tables],
    }
    for table in outcome.tables:
        table.save(spec.folder)
    stored = json.dumps({"format_version": _FORMAT_VERSION, **record}, indent=1, allow_nan=False)
    write_atomically(spec.folder / RESULT, stored + "\n")
    page = render(
        "studies/page.html.jinja",
        question=STUDIES[name].question,
        caveat=tuning_caveat(tuned) if tuned else None,
        image=image,
        caption=outcome.caption,
        runs=PAGE if (spec.folder / PAGE).exists() else None,
        **record,
    )
    report = spec.folder / "report.html"
    write_atomically(report, page)
    return {
        "format_version": _FORMAT_VERSION,
        **record,
        "dir": str(spec.folder),
        "report": str(report),
    }


def read_study(folder: Path) -> StudyRecord:
    """The record of the study in `folder`. A damaged or newer one is refused."""
    return read_checked(folder / RESULT, StudyRecord, "Move it away, and repeat the command.")


def judge_until_settled(
    study: Callable[[StudySpec], Outcome], spec: StudySpec
) -> tuple[Outcome, int]:
    """The outcome of the first look that settles every claim, or else the last, and its number."""
    max_looks = 1 if spec.flags.looks is None else spec.flags.looks
    with corrected_for(max_looks):
        for look in range(1, max_looks + 1):
            outcome = study(replace(spec, look=look))
            if nothing_was_learned(spec):  # More seeds would not help.
                claims = [withheld(claim, _UNTRAINED) for claim in outcome.claims]
                return replace(outcome, claims=claims), look
            unsettled = [c["name"] for c in outcome.claims if c["verdict"] == "inconclusive"]
            if not unsettled or look == max_looks:
                break
            spec.say(f"Doubling the seeds, to settle: {'; '.join(unsettled)}.")
    return outcome, look


def _shown(table: Table) -> ShownTable:
    return ShownTable(
        caption=" ".join([table.caption, *table.notes]),
        titles=list(table.titles),
        rows=[[cell.text for cell in row] for row in table.shown_rows],
    )


def _check_arguments(name: str, scale: str, flags: StudyFlags, overrides: Sequence[str]) -> None:
    if name not in STUDIES:
        raise UserError(f"{name} is not a study. {suggestion(name, STUDIES)}")
    study = STUDIES[name]
    if scale not in _SCALES:
        raise UserError(f"--scale {scale} is not an option. Choose laptop or paper.")
    if scale == "paper" and not study.has_paper_scale:
        raise UserError(f"{name} has one size only. Leave --scale out.")
    for flag in flags.given():
        if flag not in study.flags:
            raise UserError(f"{name} has no use for --{flag}. Leave it out.")
    if overrides and not study.trains:
        raise UserError(
            f"{name} trains no model, so it has no use for {overrides[0]}. Leave it out."
        )


def _check_trains(name: str, options: str) -> None:
    if not STUDIES[name].trains:
        raise UserError(f"{name} trains no model, so it has no runs to plan. Leave out {options}.")
