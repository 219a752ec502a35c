"""What happened in a run, in plain words.

Each kind of run has a module with its `headline`, `evidence` and `caveats`.
"""

from collections.abc import Container
from dataclasses import dataclass
from pathlib import PurePath

from iclscope.report.findings import classes, custom, monitored, regression
from iclscope.runs.folder import Run
from iclscope.settings import spelled

_KINDS = {"classes": classes, "custom": custom, "monitored": monitored, "regression": regression}


@dataclass(frozen=True)
class Finding:
    """`caveats` are what a reader must know before quoting the rest."""

    headline: str
    evidence: str
    caveats: list[str]

    def __str__(self) -> str:
        return f"{self.headline}. {self.evidence}"


def kind_of(run: Run) -> str:
    """The name of the module that words it, and of its page's template."""
    if run.monitored:
        return "monitored"
    if run.custom:
        return "custom"
    return "regression" if run.real else "classes"


def finding(run: Run) -> Finding:
    kind = _KINDS[kind_of(run)]
    return Finding(kind.headline(run), kind.evidence(run), _caveats(run, kind.caveats(run)))


def departures_of(run: Run, but: Container[str] = ()) -> list[str]:
    """`key=value` for each setting that is not the paper's. A file is named without its folder."""
    entries = (entry for entry in run.setup["departures"] if entry["key"] not in but)
    return [f"{entry['key']}={PurePath(spelled(entry['here'])).name}" for entry in entries]


def _caveats(run: Run, own: list[str]) -> list[str]:
    summary, notes = run.summary, []
    if summary["steps"] < summary["planned_steps"]:
        notes.append(
            f"The run is unfinished, at step {summary['steps']:,} of {summary['planned_steps']:,}."
        )
    notes += own
    final = summary["final"][run.setup["task"]["held_out"]]
    if (share := final.get("initial_curvature_share", 0)) > 0.5:
        notes.append(
            f"{share:.0%} of IVON's curvature is still its initial value, so EU reflects the "
            "chosen noise more than the data. Train for longer, or lower "
            f"{'beta2' if run.monitored else 'ivon.beta2'}."
        )
    if departures := len(run.setup["departures"]):
        notes.append(
            f"The run departs from the paper's set-up in {departures} "
            f"setting{'s' * (departures > 1)}, which the report lists."
        )
    return notes
