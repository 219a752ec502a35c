"""What a study is asked, and what it answers."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from matplotlib.figure import Figure

from iclscope.intervals import Verdict
from iclscope.outputs import FolderKind
from iclscope.sweeps.placement import Placement
from iclscope.sweeps.sweep import RECORD

RESULT = "result.json"
STUDY_FOLDER = FolderKind(
    "a study's folder",
    markers=(RESULT, RECORD),
    tolerated=frozenset({"progress.sqlite", "progress.sqlite-wal", "readings", "scores"}),
)

Scale = Literal["laptop", "paper"]


@dataclass(frozen=True)
class Request:
    """`folder` is the study's own. `runs` is shared, so that studies reuse each other's runs.

    `options` holds those of the study's own flags that were given, and `overrides` the
    `KEY=VALUE` arguments for its runs. `say` reports progress, and `placement` is where the runs
    go. `look` counts the times that the claims have been judged, this one included.
    """

    scale: Scale
    folder: Path
    runs: Path
    options: Mapping[str, Any] = field(default_factory=dict)
    overrides: Sequence[str] = ()
    say: Callable[[str], None] = lambda _: None
    placement: Placement = field(default_factory=Placement)
    dry_run: bool = False
    look: int = 1


class DryRun(Exception):
    """Ends a dry run at the point where the study would start to train."""

    def __init__(self, plan: dict[str, Any]) -> None:
        self.plan = plan


@dataclass(frozen=True)
class Claim:
    """What a paper says, the rule that judges it here, and the numbers that the rule was given."""

    name: str
    paper: str
    rule: str
    verdict: Verdict
    evidence: str


@dataclass(frozen=True)
class Outcome:
    """`rows` are the plotted numbers, as plain JSON values. `departures` are short phrases for how
    the study differs from the paper's, and go in the figure's caption."""

    claims: Sequence[Claim]
    figure: Figure
    caption: str
    rows: Sequence[Mapping[str, Any]]
    departures: Sequence[str]
