"""What a study is given, what it returns, and the record that is stored of it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NotRequired, TypedDict

from matplotlib.figure import Figure

from iclscope.intervals import Claim
from iclscope.outputs import FolderKind
from iclscope.progress import Say
from iclscope.report.many_runs.tables import Table
from iclscope.sweeps.placement import Placement
from iclscope.sweeps.records import RECORD

RESULT = "result.json"
STUDY_FOLDER = FolderKind(
    "a study's folder",
    markers=(RESULT, RECORD),
    tolerated=frozenset({"progress.sqlite", "progress.sqlite-wal", "readings", "scores"}),
)

Scale = Literal["laptop", "paper"]


@dataclass(frozen=True)
class StudyFlags:
    """The flags of `iclscope reproduce` that only some studies take. None means not given."""

    seeds: str | None = None
    data: Path | None = None
    model: str | None = None
    limit: int | None = None
    device: str | None = None
    looks: int | None = None

    def given(self) -> list[str]:
        """The names of the flags that the user gave."""
        return [name for name, value in vars(self).items() if value is not None]

    def models(self, default: str) -> list[str]:
        """Each model once, of those that `--model` or else `default` lists with commas."""
        return list(dict.fromkeys(name.strip() for name in (self.model or default).split(",")))


@dataclass(frozen=True)
class StudySpec:
    """How the user asked for a study to be run.

    Attributes:
        name: Its name in the catalogue.
        scale: The size of its models and data.
        folder: The study's own folder, for its results and caches.
        runs_folder: Where its training runs go. Studies share it, and so reuse each other's runs.
        flags: Those of the study's own flags that were given.
        overrides: The user's `KEY=VALUE` settings, which apply to every run.
        say: Reports progress.
        placement: Where the runs are trained.
        dry_run: Whether to stop at the plan of the runs.
        look: How many times the claims have been judged, this time included.
    """

    name: str
    scale: Scale
    folder: Path
    runs_folder: Path
    flags: StudyFlags = StudyFlags()
    overrides: Sequence[str] = ()
    say: Say = lambda _: None
    placement: Placement = field(default_factory=Placement)
    dry_run: bool = False
    look: int = 1

    @property
    def device_override(self) -> list[str]:
        """`--device` as a setting of a run, or nothing if it was not given."""
        return [] if self.flags.device is None else [f"device={self.flags.device}"]


class StudyClaim(Claim):
    """A claim of a study. `paper` is the statement in words: the paper's, or else our own."""

    paper: str


class StudyRow(TypedDict):
    """One row of the numbers that a study plots. Each study extends it with its own columns."""


@dataclass(frozen=True)
class Outcome:
    """What a study found.

    Attributes:
        claims: Each claim with its verdict.
        figure: The study's one figure.
        caption: What the figure shows.
        rows: The plotted numbers, as plain JSON values with no NaN.
        departures: Short phrases for how the study differs from its paper's.
        tables: Tables to print, and to save for a paper.
    """

    claims: Sequence[StudyClaim]
    figure: Figure
    caption: str
    rows: Sequence[StudyRow]
    departures: Sequence[str] = ()
    tables: Sequence[Table] = ()


class ShownTable(TypedDict):
    """A table of a study, as a reader sees it."""

    caption: str
    titles: list[str]
    rows: list[list[str]]


class StudyRecord(TypedDict):
    """A study's `result.json`, less its `format_version`.

    `tuned_seeds` are those of the user's `--seeds` on which a setting or a rule was chosen.
    """

    iclscope: str
    study: str
    scale: Scale
    claims: list[StudyClaim]
    looks: NotRequired[int]
    tuned_seeds: NotRequired[list[int]]
    departures: list[str]
    rows: list[StudyRow]
    tables: NotRequired[list[ShownTable]]
