"""A run folder: its files, and who may write them. `docs/reference/files.md` has the format."""

import shlex
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from iclscope.errors import UserError
from iclscope.files.atomic import append_durably, write_atomically
from iclscope.files.yaml_file import read_settings
from iclscope.outputs import FolderKind, claim_folder
from iclscope.runs import formats, shapes
from iclscope.runs.formats import Row
from iclscope.runs.migrations import complete_setup

RUN_FOLDER = FolderKind("a run folder", ("config.yaml",))

_SETUP = ("task", "references", "departures", "hardware", "versions", "weights", "posterior")
_SUMMARY = ("steps", "planned_steps", "seconds", "phase", "final", "events")
_ROW = ("step", "split", "prompts", "accuracy", "aleatoric", "epistemic", "epistemic_se")


@dataclass(frozen=True)
class Results:
    """All that was measured, which is all that a report may read."""

    name: str
    config: dict[str, Any]
    setup: dict[str, Any]
    summary: dict[str, Any]
    rows: list[Row]
    probes: dict[str, dict[str, Any]]
    task_uncertainty: dict[str, Any] | None = None
    example: dict[str, Any] | None = None

    @property
    def last(self) -> Row:
        """The latest reading of the held-out split."""
        return self.summary["final"][self.setup["task"]["held_out"]]

    @property
    def score(self) -> str:
        """The metric to judge it by: the accuracy, or the loss where there is none."""
        return "accuracy" if self.has("accuracy") else "loss"

    def has(self, metric: str) -> bool:
        """Whether any split's latest reading holds a value of it."""
        return any(row.get(metric) is not None for row in self.summary["final"].values())

    def rows_of(self, split: str) -> list[Row]:
        return [row for row in self.rows if row["split"] == split]

    def series(self, split: str, metric: str) -> list[Any]:
        return [row.get(metric) for row in self.rows_of(split)]


class RunFolder:
    def __init__(self, path: Path) -> None:
        """`path` is for messages. A change of working directory does not move the files."""
        self.path, self._root = path, path.absolute()
        self.rebuild = "Rebuild it with: " + shlex.join(
            ["iclscope", "run", str(path / "config.yaml"), "--out", str(path)]
        )
        path = self._root
        self.config_file = path / "config.yaml"
        self.checkpoints = path / "checkpoints"
        self.weights = path / "weights"
        self.figures = path / "figures"
        self.report = path / "report.html"
        self._setup = path / "setup.json"
        self._metrics = path / "metrics.jsonl"
        self._summary = path / "summary.json"
        self._probes = path / "probes"
        self._rollouts = path / "task_uncertainty.json"
        self._example = path / "example.json"
        self._written: tuple[Sequence[Row], int, int] = (), 0, 0  # Rows, their number and bytes.
        self._discard = f"Delete any copy that is there. {self.rebuild}"

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Hold the folder against other writers."""
        with claim_folder(self._root, RUN_FOLDER):
            yield

    def write_config(self, config: Mapping[str, Any]) -> None:
        plain_first = dict(sorted(config.items(), key=lambda item: isinstance(item[1], Mapping)))
        tree = {"format_version": formats.FORMAT_VERSION, **plain_first}
        write_atomically(self.config_file, yaml.safe_dump(tree, sort_keys=False))

    def read_config(self) -> dict[str, Any]:
        if not self.config_file.is_file():
            raise UserError(
                f"{self.path} is not a run folder: it has no config.yaml. "
                "Pass a folder that `iclscope run` wrote."
            )
        tree = read_settings(self.config_file, "utf-8")
        formats.check_version(tree.pop("format_version", None), self.config_file)
        if "monitor" in tree:
            self.rebuild = self._discard = "The Monitor writes it again at its next reading."
        return tree

    def refuse_newer(self) -> None:
        """Before going on with a run. A record that is only damaged will be written again."""
        records = (self._setup, self._summary, self._rollouts, self._example)
        for path in (*records, *self._probes.glob("[!.]*.json")):
            try:
                formats.read_record(path, (), "")
            except formats.NewerFormatError:
                raise
            except UserError:
                continue

    def has_setup(self) -> bool:
        return self._setup.exists()

    def read_setup(self) -> dict[str, Any]:
        return formats.read_record(self._setup, _SETUP, self._discard)

    def setup_so_far(self) -> dict[str, Any]:
        """Empty if there is none that can be read."""
        try:
            return self.read_setup()
        except UserError:
            return {}

    def finished_steps(self) -> int | None:
        """The step at which the run ended, if it did and its readings are whole."""
        try:
            summary, _ = self.read_readings()
        except UserError:
            return None
        return summary["steps"] if summary["steps"] == summary["planned_steps"] else None

    def has_results(self, rows: Sequence[Row], steps: int, planned_steps: int) -> bool:
        """Whether it holds just these readings, of a run that has come so far."""
        try:
            summary, stored = self.read_readings()
        except UserError:
            return False
        return (stored, summary["steps"], summary["planned_steps"]) == (rows, steps, planned_steps)

    def check_in_place(self) -> None:
        """Writing on would begin a second folder, with half of the run in each."""
        if not self.config_file.exists():
            raise UserError(
                f"{self.path} was moved or deleted during the run, which has stopped. If it was "
                "moved, repeat the command with its new place as --out, to resume."
            )

    def write_setup(self, setup: Mapping[str, Any]) -> None:
        formats.write_record(self._setup, setup)

    def write_results(self, rows: Sequence[Row], summary: Mapping[str, Any]) -> None:
        """Given the same list again, grown at its end, this writes only the rows that are new."""
        (before, count, size), self._written = self._written, ((), 0, 0)
        if rows is before and self._metrics.exists() and self._metrics.stat().st_size == size:
            append_durably(self._metrics, content := formats.json_lines(rows[count:]), size)
        else:
            write_atomically(self._metrics, content := formats.json_lines(rows))
            size = 0
        formats.write_record(self._summary, summary)
        self._written = rows, len(rows), size + len(content)

    def has_probe(self, kind: str, step: int) -> bool:
        try:
            return (
                formats.read_record(self._probes / f"{kind}.json", (), "").get("step", step) == step
            )
        except UserError:
            return False

    def write_probe(self, probe: Mapping[str, Any]) -> None:
        self.check_in_place()
        formats.write_record(self._probes / f"{probe['probe']}.json", probe)

    def task_uncertainty(self, step: int) -> dict[str, Any] | None:
        return _record_of(step, self._rollouts, "rows")

    def example(self, step: int) -> dict[str, Any] | None:
        return _record_of(step, self._example, "answers")

    def write_example(self, example: Mapping[str, Any]) -> None:
        self.check_in_place()
        formats.write_record(self._example, example)

    def write_task_uncertainty(self, table: Mapping[str, Any]) -> None:
        self.check_in_place()
        formats.write_record(self._rollouts, table)

    def read(self) -> Results:
        """Safe while the run is being written: rows that are ahead of the summary are left out."""
        with as_written([self]):
            return self._read()

    def read_readings(self) -> tuple[dict[str, Any], list[Row]]:
        """The summary and the rows."""
        with as_written([self]):
            summary = self._read_summary()
            rows = [row for row in self._read_rows() if row["step"] <= summary["steps"]]
            if any(row not in rows[-len(summary["final"]) :] for row in _final_rows(summary)):
                raise formats.damaged(self._metrics, self.rebuild)
        return summary, rows

    def check_shapes(self) -> None:
        """Raise a `UserError` for the first value that no release would have written."""
        config, setup, summary = self.read_config(), self.read_setup(), self._read_summary()
        self._require(self._summary, summary, shapes.SUMMARY)
        finals, is_monitor = summary["final"], "monitor" in config
        self._require(self._setup, setup, shapes.setup_shape(finals, not is_monitor))
        last = finals[setup["task"]["held_out"]]
        self._require(self.config_file, config, shapes.config_shape(last, is_monitor))
        self._check_rows(summary)
        for kind, probe in self._read_probes().items():
            path = self._probes / f"{kind}.json"
            self._require(path, probe, shapes.probe_shape(last))
            if not probe["rows"]:
                raise formats.damaged(path, self._discard)
        if table := self.task_uncertainty(summary["planned_steps"]):
            self._require(self._rollouts, table, shapes.rollouts_shape(table))
        if example := self.example(summary["planned_steps"]):
            self._require(self._example, example, shapes.example_shape(example))

    def _check_rows(self, summary: Mapping[str, Any]) -> None:
        """Each reading has one row for every split."""
        rows, finals = self._read_rows(), summary["final"]
        self._require(self._metrics, rows, [{"step": int, "split": set(finals)}], "rows")
        for index, row in enumerate(rows):
            shape = shapes.row_shape(finals[row["split"]])
            self._require(self._metrics, row, shape, f"rows[{index}]")
        counts = Counter(row["step"] for row in rows if row["step"] <= summary["steps"])
        if set(counts.values()) != {len(finals)}:
            raise formats.damaged(self._metrics, self.rebuild)

    def _require(self, path: Path, record: Any, shape: Any, name: str = "") -> None:
        if misfit := next(shapes.misfits(record, shape, name), None):
            raise UserError(
                f"{self.path / path.relative_to(self._root)} is not as iclscope writes it: "
                f"{misfit}. Undo any edit to it. {self.rebuild}"
            )

    def _read_summary(self) -> dict[str, Any]:
        return formats.read_record(self._summary, _SUMMARY, self.rebuild)

    def _read_rows(self) -> list[Row]:
        lines = formats.read_stored(self._metrics, self.rebuild).splitlines(keepends=True)
        if lines and not lines[-1].rstrip().endswith(b"}"):  # It is being written.
            lines.pop()
        return [
            formats.parse_object(line, self._metrics, _ROW, self.rebuild)
            for line in lines
            if line.strip()
        ]

    def _read_probes(self) -> dict[str, dict[str, Any]]:
        return {
            path.stem: formats.read_record(path, ("label", "split", "rows"), self._discard)
            for path in sorted(self._probes.glob("[!.]*.json"))
        }

    def _read(self) -> Results:
        config, (summary, rows) = self.read_config(), self.read_readings()
        probes = self._read_probes()
        # A run that trains on has no probes of its present weights until it ends again.
        step = summary["planned_steps"]
        probes = {kind: probe for kind, probe in probes.items() if probe.get("step", step) == step}
        complete_setup(setup := self.read_setup(), config)
        name, rolled = self._root.resolve().name, self.task_uncertainty(step)
        return Results(name, config, setup, summary, rows, probes, rolled, self.example(step))


@contextmanager
def as_written(folders: Sequence[RunFolder]) -> Iterator[None]:
    """Around code that takes the folders' records to have the shape that a run gives them.

    If it fails, a record that lacks that shape is named. With none, the fault is ours, and the
    error goes on as it is.
    """
    try:
        yield
    except (UserError, OSError):
        raise
    except Exception:
        for folder in folders:
            folder.check_shapes()
        raise


def distinct_names(paths: Sequence[Path]) -> list[str]:
    """The folders' own names, or their paths if those do not tell them apart."""
    names = [path.resolve().name for path in paths]
    return names if len(set(names)) == len(names) else list(map(str, paths))


def _record_of(step: int, path: Path, key: str) -> dict[str, Any] | None:
    """None unless a record of that step can be read. The next `run` then measures it again."""
    try:
        record = formats.read_record(path, ("step", key), "")
    except UserError:
        return None
    return record if record["step"] == step else None


def _final_rows(summary: Mapping[str, Any]) -> list[Row]:
    return [{**metrics, "split": split} for split, metrics in summary["final"].items()]
