"""Running a study by name, and writing what it found."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from importlib import import_module
from pathlib import Path
from typing import Any

from iclscope.errors import UserError, suggestion
from iclscope.files.atomic import write_atomically
from iclscope.outputs import check_folder
from iclscope.report.style import render, save_figure, styled
from iclscope.runs.formats import read_record
from iclscope.studies.base import RESULT, STUDY_FOLDER, DryRun, Outcome, Request, Scale
from iclscope.studies.catalogue import STUDIES
from iclscope.studies.seeds import looking
from iclscope.sweeps.placement import Placement
from iclscope.sweeps.sweep import PAGE
from iclscope.version import __version__

FORMAT_VERSION = 1


def reproduce(
    name: str,
    scale: str,
    out: Path,
    options: Mapping[str, Any],
    overrides: Sequence[str],
    say: Callable[[str], None],
    placement: Placement,
    dry_run: bool,
) -> dict[str, Any]:
    """Results go to `out/NAME`, or `out/NAME-paper`, and training runs to `out/runs`."""
    name, scale = name.lower(), scale.lower()
    _check(name, scale, options, overrides)
    if not STUDIES[name].trains and (dry_run or placement != Placement()):
        raise UserError(f"{name} trains no model, so it has no runs to plan or place. Just run it.")
    folder = out / (name if scale == "laptop" else f"{name}-{scale}")
    check_folder(out if out.is_file() else folder, STUDY_FOLDER)
    if (folder / RESULT).exists():
        read_record(folder / RESULT, ("study",), "Move it away, and repeat the command.")
    size: Scale = "paper" if scale == "paper" else "laptop"
    request = Request(size, folder, out / "runs", options, overrides, say, placement, dry_run)
    with styled():
        module = import_module(f"iclscope.studies.{STUDIES[name].module}")
        try:
            outcome, looks = _settle(getattr(module, STUDIES[name].function), request)
        except DryRun as stop:
            return {"study": name, "scale": scale, "claims": [], **stop.plan}
        image = save_figure(outcome.figure, folder, "figure")
    record = {
        "format_version": FORMAT_VERSION,
        "iclscope": __version__,
        "study": name,
        "scale": scale,
        "claims": [asdict(claim) for claim in outcome.claims],
        "looks": looks,
        "departures": list(outcome.departures),
        "rows": [dict(row) for row in outcome.rows],
    }
    write_atomically(folder / RESULT, json.dumps(record, indent=1, allow_nan=False) + "\n")
    words = {"question": STUDIES[name].question, "caption": outcome.caption}
    runs = PAGE if (folder / PAGE).exists() else None
    write_atomically(
        folder / "report.html",
        render("studies/page.html.jinja", image=image, runs=runs, **record, **words),
    )
    return record | {"dir": str(folder), "report": str(folder / "report.html")}


def _settle(study: Callable[[Request], Outcome], request: Request) -> tuple[Outcome, int]:
    """The first look at which every claim has a verdict, or else the last, and its number."""
    with looking(most := request.options.get("looks", 1)):
        for look in range(1, most + 1):
            outcome = study(replace(request, look=look))
            left = [claim.name for claim in outcome.claims if claim.verdict == "inconclusive"]
            if not left or look == most:
                break
            request.say(f"Doubling the seeds, to settle: {'; '.join(left)}.")
    return outcome, look


def _check(name: str, scale: str, options: Mapping[str, Any], overrides: Sequence[str]) -> None:
    if name not in STUDIES:
        raise UserError(f"{name} is not a study. {suggestion(name, STUDIES)}")
    if scale not in ("laptop", "paper"):
        raise UserError(f"--scale {scale} is not an option. Choose laptop or paper.")
    for flag in options:
        if flag not in STUDIES[name].flags:
            raise UserError(f"{name} has no use for --{flag}. Leave it out.")
    if overrides and not STUDIES[name].trains:
        raise UserError(
            f"{name} trains no model, so it has no use for {overrides[0]}. Leave it out."
        )
