"""The checkpoints that a run resumes from, and the form of any stored step.

A step is a safetensors file and a JSON file beside it. The JSON file is written second, and a step
counts only once both are there. A checkpoint also names its readings, by their number and their
digest, so weights and rows can never be out of step.
"""

import hashlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NotRequired, TypedDict, cast

from torch import Tensor

from iclscope.errors import UserError
from iclscope.evaluation.records import ReadingRow
from iclscope.files.atomic import append_durably, write_atomically
from iclscope.runs import formats, migrations
from iclscope.runs.records import HardwareRecord
from iclscope.runs.tensor_files import encode_tensors, read_tensors

_KEEP = 2  # The older checkpoint is the way back if the newer is ever damaged.
_JOURNAL = "readings.jsonl"  # A second copy of `metrics.jsonl`. Either can rebuild the other.
_STEP_FILE = re.compile(r"\.?step-\d+\.(json|safetensors)(\.partial)?")


class ReadingsDigest(TypedDict):
    """The readings of a checkpoint: so many rows from the journal's start, with their SHA-256."""

    rows: int
    sha256: str


class StepRecord(TypedDict):
    """A step's JSON file. `state` is all but its tensors, and `sha256` is of their file."""

    step: int
    seconds: float
    hardware: HardwareRecord
    state: dict[str, Any]
    sha256: str
    readings: NotRequired[ReadingsDigest]


@dataclass(frozen=True)
class Checkpoint:
    """A run at one step. `state` is nested dicts of tensors and JSON values."""

    step: int
    seconds: float
    hardware: HardwareRecord
    rows: list[ReadingRow]
    state: dict[str, Any]

    @property
    def nbytes(self) -> int:
        """The size of its files, with an allowance for each tensor's name and for the JSON."""
        tensors: dict[str, Tensor] = {}
        _extract_tensors(self.state, "", tensors)
        return 1024 + sum(256 + tensor.nbytes for tensor in tensors.values())


class CheckpointWriter:
    """Saves checkpoints in turn. Each one's rows begin with the last one's, and are appended."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._start_journal()

    def save(self, checkpoint: Checkpoint) -> None:
        """Write a checkpoint, and delete all but the one before it."""
        readings = self._append_to_journal(checkpoint.rows)
        write_step(self._directory, checkpoint, readings)
        steps = [step for step in saved_steps(self._directory) if step <= checkpoint.step]
        kept = {path for step in steps[-_KEEP:] for path in _files(self._directory, step)}
        for path in self._directory.iterdir():
            if _STEP_FILE.fullmatch(path.name) and path not in kept:
                path.unlink()

    def _start_journal(self) -> None:
        self._digest = hashlib.sha256()
        self._rows = 0
        self._bytes = 0

    def _append_to_journal(self, rows: Sequence[ReadingRow]) -> ReadingsDigest:
        journal = self._directory / _JOURNAL
        if not journal.exists():
            self._start_journal()
        new = formats.json_lines(rows[self._rows :])
        if self._bytes:
            append_durably(journal, new, self._bytes)
        else:
            write_atomically(journal, new)
        self._digest.update(new)
        self._rows = len(rows)
        self._bytes += len(new)
        return {"rows": self._rows, "sha256": self._digest.hexdigest()}


def load_checkpoint(directory: Path) -> Checkpoint | None:
    """Return the latest checkpoint with its readings, if there is one."""
    steps = saved_steps(directory)
    if not steps:
        return None
    start = f"step {steps[-2]:,}" if len(steps) > 1 else "the start"
    remedy = (
        f"Restore it from a copy, or delete it and repeat `iclscope run` to go on from {start}."
    )
    record = _read_record(directory, steps[-1], remedy)
    checkpoint = _with_tensors(directory, steps[-1], record, remedy)
    rows = migrations.checkpoint_rows(
        record,
        read_journal=lambda: _read_journal(directory, record.get("readings")),
        summary_file=directory.parent / "summary.json",
    )
    _, json_file = _files(directory, steps[-1])
    return replace(checkpoint, rows=formats.checked(rows, list[ReadingRow], json_file, remedy))


def saved_steps(directory: Path) -> list[int]:
    """Return the steps that have both of their files, in rising order."""
    names = (re.fullmatch(r"step-(\d+)\.json", path.name) for path in directory.glob("*.json"))
    steps = sorted({int(name[1]) for name in names if name})
    return [step for step in steps if all(path.exists() for path in _files(directory, step))]


def write_step(
    directory: Path, checkpoint: Checkpoint, readings: ReadingsDigest | None = None
) -> None:
    """Write a step's two files. Its rows are not written."""
    tensors: dict[str, Tensor] = {}
    state = _extract_tensors(checkpoint.state, "", tensors)
    content, sha256 = encode_tensors(tensors)
    record = StepRecord(
        step=checkpoint.step,
        seconds=checkpoint.seconds,
        hardware=checkpoint.hardware,
        state=state,
        sha256=sha256,
    )
    if readings:
        record["readings"] = readings
    tensor_file, json_file = _files(directory, checkpoint.step)
    json_file.unlink(missing_ok=True)
    write_atomically(tensor_file, content)
    formats.write_record(json_file, record)


def read_step(directory: Path, step: int, remedy: str) -> Checkpoint:
    """Return a stored step, with no rows. `remedy` ends the message if a file is damaged."""
    return _with_tensors(directory, step, _read_record(directory, step, remedy), remedy)


def remove_step(directory: Path, step: int) -> None:
    """Delete a step's files, the JSON file first."""
    for path in reversed(_files(directory, step)):
        path.unlink(missing_ok=True)


def _files(directory: Path, step: int) -> tuple[Path, Path]:
    stem = directory / f"step-{step:08d}"
    return stem.with_suffix(".safetensors"), stem.with_suffix(".json")


def _read_record(directory: Path, step: int, remedy: str) -> StepRecord:
    _, json_file = _files(directory, step)
    return formats.read_checked(json_file, StepRecord, remedy)


def _with_tensors(directory: Path, step: int, record: StepRecord, remedy: str) -> Checkpoint:
    """Put each tensor back into the record's state, at the path that names it."""
    tensor_file, _ = _files(directory, step)
    for name, tensor in read_tensors(tensor_file, record["sha256"], remedy).items():
        *parents, leaf = name.split("/")
        node = record["state"]
        for parent in parents:
            node = node.setdefault(parent, {})
        node[leaf] = tensor
    return Checkpoint(record["step"], record["seconds"], record["hardware"], [], record["state"])


def _extract_tensors(
    tree: Mapping[str, Any], prefix: str, tensors: dict[str, Tensor]
) -> dict[str, Any]:
    """Put the tensors of `tree` into `tensors`, named by their paths, and return the rest."""
    rest = {}
    for key, value in tree.items():
        if isinstance(value, Tensor):
            tensors[prefix + key] = value
        elif isinstance(value, Mapping):
            rest[key] = _extract_tensors(value, f"{prefix}{key}/", tensors)
        else:
            rest[key] = value
    return rest


def _read_journal(directory: Path, wanted: ReadingsDigest | None) -> list[ReadingRow]:
    """The rows with that digest, from the journal or else from `metrics.jsonl`."""
    journal = directory / _JOURNAL
    copies = [journal, directory.parent / "metrics.jsonl"]
    for path in copies:
        if wanted and (rows := _rows_with_digest(path, wanted)) is not None:
            return rows
    raise formats.damaged(
        journal, f"Restore it from a copy, or delete {directory} to train from the start."
    )


def _rows_with_digest(path: Path, wanted: ReadingsDigest) -> list[ReadingRow] | None:
    try:
        lines = formats.read_stored(path, "").splitlines()[: wanted["rows"]]
        rows = [cast(ReadingRow, formats.parse_object(line, path, "")) for line in lines]
    except UserError:
        return None
    for candidate in (rows, migrations.as_first_stored(rows)):
        if hashlib.sha256(formats.json_lines(candidate)).hexdigest() == wanted["sha256"]:
            return candidate
    return None
