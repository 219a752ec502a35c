"""Checkpoints: tensors in a safetensors file, and everything else in a JSON file beside it.

The JSON file is written second, and a checkpoint counts only once both are there. It holds the
readings too, so weights and rows can never be out of step.
"""

import hashlib
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from iclscope.files.atomic import write_atomically
from iclscope.runs import formats
from iclscope.runs.formats import Row

_KEEP = 2  # The older one is the way back if the newer is ever damaged.
_FIELDS = ("step", "seconds", "hardware", "rows", "state", "sha256")


@dataclass(frozen=True)
class Checkpoint:
    step: int
    seconds: float
    hardware: dict[str, Any]
    rows: list[Row]
    state: dict[str, Any]  # Nested dicts of tensors and JSON values.


def save_checkpoint(directory: Path, checkpoint: Checkpoint) -> None:
    tensors: dict[str, Tensor] = {}
    skeleton = _extract(checkpoint.state, "", tensors)
    content = safetensors.torch.save(tensors)
    tensor_file, json_file = _files(directory, checkpoint.step)
    json_file.unlink(missing_ok=True)
    write_atomically(tensor_file, content)
    digest = hashlib.sha256(content).hexdigest()
    formats.write_record(json_file, {**vars(checkpoint), "state": skeleton, "sha256": digest})
    kept = {path for step in saved_steps(directory)[-_KEEP:] for path in _files(directory, step)}
    for path in directory.iterdir():
        ours = re.fullmatch(r"\.?step-\d+\.(json|safetensors)(\.partial)?", path.name)
        if ours and path not in kept:
            path.unlink()


def load_checkpoint(directory: Path) -> Checkpoint | None:
    """The latest checkpoint, if there is one."""
    steps = saved_steps(directory)
    if not steps:
        return None
    tensor_file, json_file = _files(directory, steps[-1])
    start = f"step {steps[-2]:,}" if len(steps) > 1 else "the start"
    remedy = (
        f"Restore it from a copy, or delete it and repeat `iclscope run` to go on from {start}."
    )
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
    return Checkpoint(*(record[name] for name in _FIELDS[:-1]))


def saved_steps(directory: Path) -> list[int]:
    """Those with both of their files, in rising order."""
    names = (re.fullmatch(r"step-(\d+)\.json", path.name) for path in directory.glob("*.json"))
    steps = sorted({int(name[1]) for name in names if name})
    return [step for step in steps if all(path.exists() for path in _files(directory, step))]


def _extract(tree: Mapping[str, Any], prefix: str, tensors: dict[str, Tensor]) -> dict[str, Any]:
    """Move the tensors of `tree` into `tensors`, named by their paths, and return the rest."""
    rest = {}
    for key, value in tree.items():
        if isinstance(value, Tensor):
            tensors[prefix + key] = value.cpu().contiguous()
        else:
            nested = isinstance(value, Mapping)
            rest[key] = _extract(value, f"{prefix}{key}/", tensors) if nested else value
    return rest


def _files(directory: Path, step: int) -> tuple[Path, Path]:
    stem = directory / f"step-{step:08d}"
    return stem.with_suffix(".safetensors"), stem.with_suffix(".json")
