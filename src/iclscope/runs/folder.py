"""A run folder: its files, and who may write them. `docs/reference/files.md` has the format.

Each record is migrated and checked as it is read, so what comes out of here has its type.
"""

import shlex
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypedDict, TypeVar

import yaml

from iclscope.errors import UserError
from iclscope.evaluation.records import (
    ProbeRecord,
    ReadingRow,
    RolloutTable,
    Summary,
    WorkedExample,
)
from iclscope.files.atomic import append_durably, write_atomically
from iclscope.files.yaml_file import read_settings
from iclscope.outputs import FolderKind, claim_folder
from iclscope.runs import consistency, formats, migrations
from iclscope.runs.records import Measure, MeasuresRecord, Setup, StoredConfig
from iclscope.runs.results import Results

RUN_FOLDER = FolderKind("a run folder", ("config.yaml",))

_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_FinalRecord = TypeVar("_FinalRecord", RolloutTable, WorkedExample)


class _StepsTaken(TypedDict):
    """The part of a summary that says which rows count."""

    steps: int


@dataclass(frozen=True)
class _WrittenRows:
    """The list that `metrics.jsonl` was last written from, and how much of it the file holds."""

    rows: Sequence[ReadingRow]
    count: int
    size: int


class RunFolder:
    """Reads and writes the files of one run. A change of working directory does not move them.

    Attributes:
        path: The folder as the user named it, for messages.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._root = root = path.absolute()
        self.config_file = root / "config.yaml"
        self.setup_file = root / "setup.json"
        self.metrics_file = root / "metrics.jsonl"
        self.summary_file = root / "summary.json"
        self.measures_file = root / "measures.json"
        self.checkpoints = root / "checkpoints"
        self.weights = root / "weights"
        self.figures = root / "figures"
        self.report = root / "report.html"
        self._probes = root / "probes"
        self._rollouts_file = root / "task_uncertainty.json"
        self._example_file = root / "example.json"
        self._written: _WrittenRows | None = None

        # What to do about a file that training writes again, and about one that it writes once.
        command = shlex.join(["iclscope", "run", str(path / "config.yaml"), "--out", str(path)])
        self._rebuild = f"Rebuild it with: {command}"
        self._discard = f"Delete any copy that is there. {self._rebuild}"

    def lock(self) -> AbstractContextManager[None]:
        """Return a context that holds the folder against other writers."""
        return claim_folder(self._root, RUN_FOLDER)

    def read(self) -> Results:
        """Return all that the folder holds. This is safe while the run is being written."""
        config = self.read_config()
        summary, rows = self.read_readings()
        setup = self.read_setup()
        _refuse(consistency.faults_of_setup(setup, summary), self.setup_file, self._discard)

        # A run that trains on has no probes of its present weights until it ends again.
        step = summary["planned_steps"]
        probes = {path.stem: self._read_probe(path, step) for path in self._probe_files()}
        results = Results(
            name=self._root.resolve().name,
            config=config,
            setup=setup,
            summary=summary,
            rows=rows,
            probes={kind: probe for kind, probe in probes.items() if probe["step"] == step},
            task_uncertainty=self.read_task_uncertainty(step),
            example=self.read_example(step),
            measures=self.read_measures(),
            config_file=self.config_file,
        )
        _refuse(consistency.faults_of_grid(results.grid), self._probes / "grid.json", self._discard)
        return results

    def read_config(self) -> StoredConfig:
        """Return the config, with each value in the type that it was written in."""
        path = self.config_file
        if not path.is_file():
            raise UserError(
                f"{self.path} is not a run folder: it has no config.yaml. "
                "Pass a folder that `iclscope run` wrote."
            )
        # This reader explains bad YAML, and refuses a file that is too large or too deep to load.
        formats.check_version(read_settings(path, "utf-8").get("format_version"), path)
        remedy = "Undo any edit to it, or restore it from a copy."
        try:
            tree = yaml.load(path.read_bytes(), _LOADER)
        except (yaml.YAMLError, ValueError) as error:
            raise formats.damaged(path, remedy) from error
        tree.pop("format_version", None)
        config = formats.checked(tree, StoredConfig, path, remedy)
        migrations.migrate_config(config)
        if "monitor" in config:
            self._rebuild = self._discard = "The Monitor writes it again at its next reading."
        return config

    def read_setup(self) -> Setup:
        """Return what kind of run this is, with its task, hardware and origin."""
        stored = formats.read_record(self.setup_file, (), self._discard)
        migrations.migrate_setup(stored, self.read_config)
        return formats.checked(stored, Setup, self.setup_file, self._discard)

    def read_readings(self) -> tuple[Summary, list[ReadingRow]]:
        """Return the summary and the rows. Rows that are ahead of the summary are left out."""
        stored = formats.read_record(self.summary_file, (), self._rebuild)
        steps = formats.checked(stored, _StepsTaken, self.summary_file, self._rebuild)["steps"]
        rows = [row for row in self._read_rows() if row["step"] <= steps]
        migrations.migrate_readings(stored, rows)
        summary = formats.checked(stored, Summary, self.summary_file, self._rebuild)
        if summary["final"] and not _are_whole(rows, summary):
            raise formats.damaged(self.metrics_file, self._rebuild)
        faults = consistency.faults_of_summary(summary, {row["step"] for row in rows})
        _refuse(faults, self.summary_file, self._rebuild)
        return summary, rows

    def read_task_uncertainty(self, step: int) -> RolloutTable | None:
        """Return the table of rollouts at that step, if it can be read."""
        return _read_final(self._rollouts_file, RolloutTable, consistency.faults_of_rollouts, step)

    def read_example(self, step: int) -> WorkedExample | None:
        """Return the worked example at that step, if it can be read."""
        return _read_final(self._example_file, WorkedExample, consistency.faults_of_example, step)

    def read_measures(self) -> list[Measure]:
        """Return what `Run.measure` has stored."""
        if not self.measures_file.exists():
            return []
        remedy = "Delete it, and call run.measure again for each name."
        record = formats.read_checked(self.measures_file, MeasuresRecord, remedy)
        _refuse(consistency.faults_of_measures(record), self.measures_file, remedy)
        return record["measures"]

    def has_probe(self, kind: str, step: int) -> bool:
        """Return whether a probe of that step is stored, and can be read."""
        try:
            return self._read_probe(self._probes / f"{kind}.json", step)["step"] == step
        except UserError:
            return False

    def has_results(self, rows: Sequence[ReadingRow], steps: int, planned_steps: int) -> bool:
        """Return whether it holds just these readings, of a run that has come so far."""
        try:
            summary, stored = self.read_readings()
        except UserError:
            return False
        has_steps = summary["steps"] == steps and summary["planned_steps"] == planned_steps
        return has_steps and stored == rows

    def finished_steps(self) -> int | None:
        """Return the step at which the run ended, if it did and its readings are whole."""
        try:
            summary, _ = self.read_readings()
        except UserError:
            return None
        return summary["steps"] if summary["steps"] == summary["planned_steps"] else None

    def refuse_newer(self) -> None:
        """Refuse to go on with a later release's run. What is only damaged is written again."""
        records = [self.setup_file, self.summary_file, self._rollouts_file, self._example_file]
        for path in [*records, self.measures_file, *self._probe_files()]:
            try:
                formats.read_record(path, (), "")
            except formats.NewerFormatError:
                raise
            except UserError:
                continue

    def check_in_place(self) -> None:
        """Refuse to write to a folder that has gone, which would leave half of the run in each."""
        if not self.config_file.exists():
            raise UserError(
                f"{self.path} was moved or deleted during the run, which has stopped. If it was "
                "moved, repeat the command with its new place as --out, to resume."
            )

    def write_config(self, config: StoredConfig) -> None:
        """Write the config, with its plain keys before its sections."""
        plain_first = dict(sorted(config.items(), key=lambda item: isinstance(item[1], Mapping)))
        tree = {"format_version": formats.FORMAT_VERSION, **plain_first}
        write_atomically(self.config_file, yaml.safe_dump(tree, sort_keys=False))

    def write_setup(self, setup: Setup) -> None:
        formats.write_record(self.setup_file, setup)

    def write_results(self, rows: Sequence[ReadingRow], summary: Summary) -> None:
        """Write the readings. Given the same list again, grown at its end, it only appends."""
        path = self.metrics_file
        written = self._written
        self._written = None  # If this write fails, the next one starts afresh.
        is_same_list = written is not None and written.rows is rows
        if written and is_same_list and path.exists() and path.stat().st_size == written.size:
            new = formats.json_lines(rows[written.count :])
            append_durably(path, new, written.size)
            size = written.size + len(new)
        else:
            content = formats.json_lines(rows)
            write_atomically(path, content)
            size = len(content)
        formats.write_record(self.summary_file, summary)
        self._written = _WrittenRows(rows, len(rows), size)

    def write_probe(self, probe: ProbeRecord) -> None:
        self.check_in_place()
        formats.write_record(self._probes / f"{probe['probe']}.json", probe)

    def write_example(self, example: WorkedExample) -> None:
        self.check_in_place()
        formats.write_record(self._example_file, example)

    def write_task_uncertainty(self, table: RolloutTable) -> None:
        self.check_in_place()
        formats.write_record(self._rollouts_file, table)

    def write_measures(self, measures: list[Measure]) -> None:
        self.check_in_place()
        formats.write_record(self.measures_file, MeasuresRecord(measures=measures))

    def _read_rows(self) -> list[ReadingRow]:
        path = self.metrics_file
        lines = formats.read_stored(path, self._rebuild).splitlines(keepends=True)
        if lines and not lines[-1].rstrip().endswith(b"}"):  # It is being written.
            lines.pop()
        parsed = [formats.parse_object(line, path, self._rebuild) for line in lines if line.strip()]
        rows = formats.checked(parsed, list[ReadingRow], path, self._rebuild)
        _refuse(consistency.faults_of_rows(rows), path, self._rebuild)
        return rows

    def _probe_files(self) -> list[Path]:
        return sorted(self._probes.glob("[!.]*.json"))

    def _read_probe(self, path: Path, last_step: int) -> ProbeRecord:
        stored = formats.read_record(path, (), self._discard)
        migrations.migrate_probe(stored, last_step)
        probe = formats.checked(stored, ProbeRecord, path, self._discard)
        _refuse(consistency.faults_of_probe(probe), path, self._discard)
        return probe


def distinct_names(paths: Sequence[Path]) -> list[str]:
    """Return the folders' own names, or their paths if those do not tell them apart."""
    names = [path.resolve().name for path in paths]
    return names if len(set(names)) == len(names) else list(map(str, paths))


def _refuse(faults: Iterator[str], path: Path, remedy: str) -> None:
    """Raise the first of a file's faults, if it has any."""
    for fault in faults:
        raise formats.edited(path, fault, remedy)


def _are_whole(rows: Sequence[ReadingRow], summary: Summary) -> bool:
    """Whether each reading has a row for each split, and the last is the summary's."""
    final = summary["final"]
    latest = rows[-len(final) :]
    if any({**metrics, "split": split} not in latest for split, metrics in final.items()):
        return False
    rows_a_step = Counter(row["step"] for row in rows)
    cells = {(row["step"], row["split"]) for row in rows if row["split"] in final}
    return len(cells) == len(rows) and set(rows_a_step.values()) == {len(final)}


def _read_final(
    path: Path,
    kind: type[_FinalRecord],
    faults_of: Callable[[_FinalRecord], Iterator[str]],
    step: int,
) -> _FinalRecord | None:
    """None unless a sound record of that step is there. The next `run` then measures it again."""
    with suppress(UserError):
        record = formats.read_checked(path, kind, "")
        if record["step"] == step and not any(faults_of(record)):
            return record
    return None
