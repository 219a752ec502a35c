"""A folder of somebody's checkpoints: which there are, and loading one. No pickle is opened."""

import re
from collections import defaultdict
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import nn

from iclscope.errors import UserError

_PICKLES = (".pt", ".pth", ".bin", ".ckpt", ".pkl")
_WRAPPERS = r"^((module|_orig_mod)\.|model/)+"
_OWN_LOADER = (
    "Save them as safetensors, or, if you trust them, pass load=lambda model, path: "
    "model.load_state_dict(...)."
)


def list_checkpoints(folder: Path, any_format: bool) -> dict[int, Path]:
    """Files and subfolders by their step: the number after `step` in a name, or else its last."""
    if not folder.is_dir():
        raise UserError(f"{folder} is not a folder. Pass the one that holds the checkpoints.")
    suffixes = (".safetensors", *_PICKLES)
    by_step: dict[int, list[Path]] = defaultdict(list)
    for path in sorted(folder.glob("[!.]*")):
        name = path.name if path.is_dir() else path.stem
        numbers = re.findall(r"step\W?_?(\d+)", name.lower()) or re.findall(r"\d+", name)
        files = path.iterdir() if path.is_dir() else [path]
        if numbers and any(file.suffix.lower() in suffixes for file in files):
            by_step[int(numbers[-1])].append(path)
    if not by_step:
        raise UserError(
            f"{folder} holds no checkpoint with a step in its name. Name them like "
            "step-100.safetensors or checkpoint-100/, or pass a dict from step to path."
        )
    found = {}
    for step, paths in by_step.items():
        first, *others = paths if any_format else [p for p in paths if _tensor_files(p)] or paths
        if others:
            raise UserError(
                f"{first} and {others[0].name} are both at step {step}. Pass a dict from step to "
                "path in place of the folder."
            )
        found[step] = first
    return found


def check_loadable(path: Path) -> None:
    if not path.exists():
        raise UserError(f"{path} does not exist. Check the path.")
    if not _tensor_files(path):
        raise UserError(
            f"{path} is not in safetensors, and a pickle can run code when opened. {_OWN_LOADER}"
        )


def load_weights(model: nn.Module, path: Path) -> None:
    """From a safetensors file, or a folder of its shards. Tied weights need be there only once."""
    state, filled = model.state_dict(keep_vars=True), set()
    try:
        for file in _tensor_files(path):
            with safe_open(file, "pt") as stored, torch.no_grad():
                for key in stored.keys():  # noqa: SIM118
                    target = state.get(key, state.get(re.sub(_WRAPPERS, "", key)))
                    if target is None:
                        continue
                    if (tensor := stored.get_tensor(key)).shape != target.shape:
                        raise UserError(
                            f"{file} has {key} of shape {tuple(tensor.shape)}, and the model has "
                            f"{tuple(target.shape)}. Pass the model that it was saved from."
                        )
                    filled.add(id(target.copy_(tensor)))
    except SafetensorError as error:
        raise UserError(f"{file} is truncated or damaged. Restore it, or move it away.") from error
    if missing := [key for key, target in state.items() if id(target) not in filled]:
        raise UserError(
            f"{path} lacks {len(missing)} of the model's tensors, such as {missing[0]}. Pass the "
            "model that it was saved from, or load=lambda model, path: ... to load it your way."
        )


def _tensor_files(path: Path) -> list[Path]:
    files = sorted(path.glob("[!.]*")) if path.is_dir() else [path]
    return [file for file in files if file.suffix.lower() == ".safetensors"]
