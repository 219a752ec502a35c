"""The checkpoints that a run resumes from, and the form of any stored step.

Each is a safetensors file and a JSON file beside it. The JSON file is written second, and a step
counts only once both are there. A checkpoint also names its readings, by their number and their
digest, so weights and rows can never be out of step.
"""

import hashlib
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from iclscope.errors import UserError
from iclscope.files.atomic import append_durably, write_atomically
from iclscope.runs import formats
from iclscope.runs.formats import Row

_KEEP = 2  # The older checkpoint is the way back if the newer is ever damaged.
_FIELDS = ("step", "seconds", "hardware", "state", "sha256")
_JOURNAL = "readings.jsonl"  # A second copy of `metrics.jsonl`. Either can rebuild the other.


@dataclass(frozen=True)
class Checkpoint:
    step: int
    seconds: float
    hardware: dict[str, Any]
    rows: list[Row]
    state: dict[str, Any]  # Nested dicts of tensors and JSON values.

    @property
    def nbytes(self) -> int:
        """Of its files, with an allowance for each tensor's name and for the JSON."""
        tensors: dict[str, Tensor] = {}
        _extract(self.state, "", tensors)
        return 1024 + sum(256 + tensor.nbytes for tensor in tensors.values())


class CheckpointWriter:
    """Each checkpoint's rows must begin with the last one's, which are not written again."""

    def __init__(self, directory: Path) -> None:
        self._directory, self._digest = directory, hashlib.sha256()
        self._rows = self._bytes = 0

    def save(self, checkpoint: Checkpoint) -> None:
        journal = self._directory / _JOURNAL
        if not journal.exists():
            self._digest, self._rows, self._bytes = hashlib.sha256(), 0, 0
        new = formats.json_lines(checkpoint.rows[self._rows :])
        if self._bytes:
            append_durably(journal, new, self._bytes)
        else:
            write_atomically(journal, new)
        self._digest.update(new)
        self._rows, self._bytes = len(checkpoint.rows), self._bytes + len(new)
        readings = {"rows": self._rows, "sha256": self._digest.hexdigest()}
        write_step(self._directory, checkpoint, readings=readings)
        steps = [step for step in saved_steps(self._directory) if step <= checkpoint.step]
        kept = {path for step in steps[-_KEEP:] for path in _files(self._directory, step)}
        for path in self._directory.iterdir():
            ours = re.fullmatch(r"\.?step-\d+\.(json|safetensors)(\.partial)?", path.name)
            if ours and path not in kept:
                path.unlink()


def load_checkpoint(directory: Path) -> Checkpoint | None:
    """The latest checkpoint, if there is one."""
    steps = saved_steps(directory)
    if not steps:
        return None
    start = f"step {steps[-2]:,}" if len(steps) > 1 else "the start"
    remedy = (
        f"Restore it from a copy, or delete it and repeat `iclscope run` to go on from {start}."
    )
    record = read_step(directory, steps[-1], remedy)
    if "rows" not in record:  # Format 1 holds the rows themselves.
        record["rows"] = _readings(directory, record.get("readings") or {})
    return Checkpoint(*(record[name] for name in Checkpoint.__dataclass_fields__))


def saved_steps(directory: Path) -> list[int]:
    """Those with both of their files, in rising order."""
    names = (re.fullmatch(r"step-(\d+)\.json", path.name) for path in directory.glob("*.json"))
    steps = sorted({int(name[1]) for name in names if name})
    return [step for step in steps if all(path.exists() for path in _files(directory, step))]


def _readings(directory: Path, named: Mapping[str, Any]) -> list[Row]:
    for path in (journal := directory / _JOURNAL), directory.parent / "metrics.jsonl":
        try:
            lines = formats.read_stored(path, "").splitlines()[: named.get("rows")]
            rows = [formats.parse_object(line, path, (), "") for line in lines]
        except UserError:
            continue
        if hashlib.sha256(formats.json_lines(rows)).hexdigest() == named.get("sha256"):
            return rows
    raise formats.damaged(
        journal, f"Restore it from a copy, or delete {directory} to train from the start."
    )


def write_step(directory: Path, checkpoint: Checkpoint, **more: Any) -> None:
    tensors: dict[str, Tensor] = {}
    skeleton = _extract(checkpoint.state, "", tensors)
    content = safetensors.torch.save(tensors)
    tensor_file, json_file = _files(directory, checkpoint.step)
    json_file.unlink(missing_ok=True)
    write_atomically(tensor_file, content)
    record = {**vars(checkpoint), "state": skeleton, "sha256": hashlib.sha256(content).hexdigest()}
    formats.write_record(json_file, {name: record[name] for name in _FIELDS} | more)


def read_step(directory: Path, step: int, remedy: str) -> dict[str, Any]:
    tensor_file, json_file = _files(directory, step)
    record = formats.read_record(json_file, _FIELDS, remedy)
    content = formats.read_stored(tensor_file, remedy)
    if hashlib.sha256(content).hexdigest() != record["sha256"]:
        raise formats.damaged(tensor_file, remedy)
    for name, tensor in safetensors.torch.load(content).items():
        *parents, leaf = name.split("/")
        node = record["state"]
        for parent in parents:
            node = node.setdefault(parent, {})
        node[leaf] = tensor.clone()  # Into aligned memory, where kernels round as they did before.
    return record


def remove_step(directory: Path, step: int) -> None:
    for path in reversed(_files(directory, step)):
        path.unlink(missing_ok=True)


def _extract(tree: Mapping[str, Any], prefix: str, tensors: dict[str, Tensor]) -> dict[str, Any]:
    """Move the tensors of `tree` into `tensors`, named by their paths, and return the rest."""
    rest = {}
    for key, value in tree.items():
        if isinstance(value, Tensor):  # A copy, since safetensors refuses tied weights.
            tensors[prefix + key] = value.to(
                "cpu", copy=True, memory_format=torch.contiguous_format
            )
        else:
            nested = isinstance(value, Mapping)
            rest[key] = _extract(value, f"{prefix}{key}/", tensors) if nested else value
    return rest


def _files(directory: Path, step: int) -> tuple[Path, Path]:
    stem = directory / f"step-{step:08d}"
    return stem.with_suffix(".safetensors"), stem.with_suffix(".json")
