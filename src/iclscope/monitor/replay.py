"""A user's checkpoints, for `Monitor.replay`: finding them, and loading one but never a pickle."""

import copy
import os
import re
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from iclscope.errors import UserError
from iclscope.files.extras import require
from iclscope.seeds import global_generators_kept

_PICKLES = (".pt", ".pth", ".bin", ".ckpt", ".pkl")
_WRAPPERS = r"^((module|_orig_mod)\.|model/)+"
_ADAPTER_FILE = "adapter_model.safetensors"
_PEFT_PREFIX = "base_model.model."
# The keys of an adapter's config that leave its predictions as they are, given its weights.
_NO_EFFECT = re.compile(
    "inference_mode|_path$|revision|version|auto_mapping|dropout|_modules$|^modules_|^init_weights$"
)
_OWN_LOADER = (
    "Save them as safetensors, or, if you trust them, pass load=lambda model, path: "
    "model.load_state_dict(...)."
)


def find_checkpoints(
    checkpoints: str | os.PathLike[str] | Mapping[int, str | os.PathLike[str]], any_format: bool
) -> dict[int, Path]:
    """The checkpoints of a folder or a dict, by rising step. Unless the user's own loader takes
    `any_format`, each must be in safetensors."""
    if not isinstance(checkpoints, Mapping):
        checkpoints = _list_folder(Path(checkpoints).expanduser(), any_format)
    paths = {step: Path(checkpoints[step]) for step in sorted(checkpoints)}
    if not any_format:
        for path in paths.values():
            _require_safetensors(path)
    return paths


def load_weights(model: nn.Module, path: Path) -> None:
    """Load a safetensors file, a folder of its shards, or the folder of a PEFT adapter."""
    files = _tensor_files(path)
    if adapter := next((file for file in files if file.name == _ADAPTER_FILE), None):
        _load_adapter(model, adapter)
        return
    state = model.state_dict(keep_vars=True)
    filled, unused = _load_by_name(state, files, path)
    # Tensors are known by their ids, since tied weights need be there only once.
    if any(id(target) not in filled for target in state.values()):
        renamed, unused = _load_renamed(model, files) or (set(), unused)
        filled |= renamed
    if missing := [key for key, target in state.items() if id(target) not in filled]:
        raise UserError(
            f"{path} lacks {len(missing)} of the model's tensors, such as {missing[0]}. Pass the "
            "model that it was saved from, or load=lambda model, path: ... to load it your way."
        )
    children = {key.partition(".")[0] for key in state}
    if extra := [key for key in unused if _unwrapped(key).partition(".")[0] in children]:
        warnings.warn(
            f"{path} has {len(extra)} tensors that the model lacks, such as {extra[0]}. Check that "
            "it was saved from this model.",
            stacklevel=3,
        )


def _list_folder(folder: Path, any_format: bool) -> dict[int, Path]:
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
    checkpoints = {}
    for step, paths in by_step.items():
        loadable = [path for path in paths if any_format or _tensor_files(path)]
        first, *others = loadable or paths
        if others:
            raise UserError(
                f"{first} and {others[0].name} are both at step {step}. Pass a dict from step to "
                "path in place of the folder."
            )
        checkpoints[step] = first
    return checkpoints


def _require_safetensors(path: Path) -> None:
    if not path.exists():
        raise UserError(f"{path} does not exist. Check the path.")
    if not _tensor_files(path):
        raise UserError(
            f"{path} is not in safetensors, and a pickle can run code when opened. {_OWN_LOADER}"
        )


@torch.no_grad()
def _load_by_name(
    state: Mapping[str, Tensor], files: list[Path], path: Path
) -> tuple[set[int], list[str]]:
    """Fill the model's `state`. Return the ids of the filled tensors, and the keys left over."""
    filled = set()
    unused = []
    for key, tensor in _tensors(files):
        target = state.get(key, state.get(_unwrapped(key)))
        if target is None:
            unused.append(key)
            continue
        if tensor.shape != target.shape:
            raise UserError(
                f"{path} has {key} of shape {tuple(tensor.shape)}, and the model has "
                f"{tuple(target.shape)}. Pass the model that it was saved from."
            )
        target.copy_(tensor)
        filled.add(id(target))
    return filled, unused


def _unwrapped(key: str) -> str:
    return re.sub(_WRAPPERS, "", key)


def _load_renamed(model: nn.Module, files: list[Path]) -> tuple[set[int], list[str]] | None:
    """Load as `_load_by_name` does, but through `from_pretrained`, or return None if that fails.

    `save_pretrained` renames and splits some weights, and `from_pretrained` undoes that.
    """
    owner: Any = next((m for m in model.modules() if hasattr(m, "config_class")), None)
    if owner is None or hasattr(owner, "peft_config"):
        return None
    try:
        with global_generators_kept():
            twin, report = type(owner).from_pretrained(
                None,
                config=copy.deepcopy(owner.config),
                state_dict=dict(_tensors(files)),
                dtype=owner.dtype,
                output_loading_info=True,
            )
    except (RuntimeError, ValueError):
        return None
    loaded = {k: v for k, v in twin.state_dict().items() if k not in report["missing_keys"]}
    owner.load_state_dict(loaded, strict=False)
    state = owner.state_dict(keep_vars=True)
    return {id(state[key]) for key in loaded}, sorted(report["unexpected_keys"])


def _load_adapter(model: nn.Module, file: Path) -> None:
    """Load a file into the model's active adapter, which must be of the same kind."""
    owner: Any = next((m for m in model.modules() if getattr(m, "peft_config", None)), None)
    advice = f"Make the Monitor on peft.PeftModel.from_pretrained(base, {str(file.parent)!r})."
    if owner is None:
        raise UserError(f"{file.parent} holds a PEFT adapter, and the model has none. {advice}")
    peft = require("peft", "llm")
    active = owner.active_adapters
    name = (active() if callable(active) else active)[0]
    config = owner.peft_config[name]
    stored = dict(_tensors([file]))
    has_config = file.with_name("adapter_config.json").is_file()
    saved_config = peft.PeftConfig.from_pretrained(str(file.parent)) if has_config else config
    _require_same_adapter(saved_config, config, file.parent, advice)
    try:
        unused = peft.set_peft_model_state_dict(owner, stored, name).unexpected_keys
    except (RuntimeError, KeyError) as error:
        raise UserError(f"{file} does not fit the model's adapter ({error}). {advice}") from error
    if unused and not config.is_prompt_learning:
        raise UserError(f"The model has no place for {unused[0]} of {file}. {advice}")

    held = peft.get_peft_model_state_dict(owner, adapter_name=name, save_embedding_layers=False)
    stored = {key.removeprefix(_PEFT_PREFIX): tensor for key, tensor in stored.items()}
    for full_key, tensor in held.items():
        key = full_key.removeprefix(_PEFT_PREFIX)
        if key not in stored or not torch.equal(tensor, stored[key].to(tensor)):
            raise UserError(f"{file} does not give the model's adapter its {key}. {advice}")


def _require_same_adapter(saved_config: Any, config: Any, folder: Path, advice: str) -> None:
    """Refuse an adapter whose weights would predict otherwise under the model's own `config`."""
    if saved_config.peft_type == "XLORA":
        raise UserError(
            f"{folder} is an X-LoRA mixture, whose experts lie elsewhere. Pass "
            "load=lambda model, path: ... to replay."
        )
    settings = config.to_dict()
    for key, value in saved_config.to_dict().items():
        own = settings.get(key)
        is_same = set(value) == own if isinstance(own, set) and value is not None else value == own
        is_from_base_model = value is None and config.is_prompt_learning
        if not (is_same or is_from_base_model or _NO_EFFECT.search(key)):
            raise UserError(
                f"{folder} is an adapter with {key}={value}, and the model's has {own}. {advice}"
            )
    if config.peft_type == "ADALORA" and config.rank_pattern:
        raise UserError(
            f"{folder} is an AdaLoRA adapter with pruned ranks, and loading it would reshape "
            "the model. Make a Monitor on each such checkpoint, and call observe."
        )


def _tensors(files: list[Path]) -> Iterator[tuple[str, Tensor]]:
    for file in files:
        try:
            with safe_open(file, "pt") as stored:
                yield from ((key, stored.get_tensor(key)) for key in stored.keys())  # noqa: SIM118
        except SafetensorError as error:
            raise UserError(
                f"{file} is truncated or damaged. Restore it, or move it away."
            ) from error


def _tensor_files(path: Path) -> list[Path]:
    files = sorted(path.glob("[!.]*")) if path.is_dir() else [path]
    return [file for file in files if file.suffix.lower() == ".safetensors"]
