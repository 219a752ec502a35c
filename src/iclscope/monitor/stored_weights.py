"""A folder of somebody's checkpoints: which there are, and loading one. No pickle is opened."""

import copy
import re
import warnings
from collections import defaultdict
from collections.abc import Iterator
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
_ADAPTER, _PEFT = "adapter_model.safetensors", "base_model.model."
# The keys of an adapter's config that leave its predictions as they are, given its weights.
_NO_EFFECT = re.compile(
    "inference_mode|_path$|revision|version|auto_mapping|dropout|_modules$|^modules_|^init_weights$"
)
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
    """From a safetensors file, a folder of its shards, or the folder of a PEFT adapter."""
    files = _tensor_files(path)
    if adapter := next((file for file in files if file.name == _ADAPTER), None):
        return _load_adapter(model, adapter)
    state, filled, unused = model.state_dict(keep_vars=True), set(), []
    for key, tensor in _tensors(files):
        if (target := state.get(key, state.get(re.sub(_WRAPPERS, "", key)))) is None:
            unused.append(key)
        elif tensor.shape != target.shape:
            raise UserError(
                f"{path} has {key} of shape {tuple(tensor.shape)}, and the model has "
                f"{tuple(target.shape)}. Pass the model that it was saved from."
            )
        else:
            with torch.no_grad():
                filled.add(id(target.copy_(tensor)))
    # Tied weights need be there only once.
    if any(id(target) not in filled for target in state.values()):
        renamed, unused = _load_renamed(model, files) or (set(), unused)
        if missing := [key for key, target in state.items() if id(target) not in filled | renamed]:
            raise UserError(
                f"{path} lacks {len(missing)} of the model's tensors, such as {missing[0]}. Pass "
                "the model that it was saved from, or load=lambda model, path: ... to load it "
                "your way."
            )
    parts = {key.partition(".")[0] for key in state}
    if extra := [key for key in unused if re.sub(_WRAPPERS, "", key).partition(".")[0] in parts]:
        warnings.warn(
            f"{path} has {len(extra)} tensors that the model lacks, such as {extra[0]}. Check that "
            "it was saved from this model.",
            stacklevel=3,
        )


def _load_renamed(model: nn.Module, files: list[Path]) -> tuple[set[int], list[str]] | None:
    """`save_pretrained` renames and splits some weights, and `from_pretrained` undoes that. It
    gives the ids of the tensors that it filled, and the keys that it had no use for."""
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
    """Into the model's active adapter, which must be of the same kind."""
    owner: Any = next((m for m in model.modules() if getattr(m, "peft_config", None)), None)
    advice = f"Make the Monitor on peft.PeftModel.from_pretrained(base, {str(file.parent)!r})."
    if owner is None:
        raise UserError(f"{file.parent} holds a PEFT adapter, and the model has none. {advice}")
    peft, active = require("peft", "llm"), owner.active_adapters
    name = (active() if callable(active) else active)[0]
    config, stored = owner.peft_config[name], dict(_tensors([file]))
    saved = peft.PeftConfig.from_pretrained(str(file.parent)) if _has_config(file) else config
    if saved.peft_type == "XLORA":
        raise UserError(
            f"{file.parent} is an X-LoRA mixture, whose experts lie elsewhere. Pass "
            "load=lambda model, path: ... to replay."
        )
    for key, value in saved.to_dict().items():
        own = config.to_dict().get(key)
        same = set(value) == own if isinstance(own, set) and value is not None else value == own
        filled_in = value is None and config.is_prompt_learning  # From the base model.
        if not (same or filled_in or _NO_EFFECT.search(key)):
            raise UserError(
                f"{file.parent} is an adapter with {key}={value}, and the model's has {own}. "
                f"{advice}"
            )
    if config.peft_type == "ADALORA" and config.rank_pattern:
        raise UserError(
            f"{file.parent} is an AdaLoRA adapter with pruned ranks, and loading it would reshape "
            "the model. Make a Monitor on each such checkpoint, and call observe."
        )

    def held() -> dict[str, Tensor]:
        state = peft.get_peft_model_state_dict(
            owner, adapter_name=name, save_embedding_layers=False
        )
        return {key.removeprefix(_PEFT): tensor for key, tensor in state.items()}

    try:
        unused = peft.set_peft_model_state_dict(owner, stored, name).unexpected_keys
    except (RuntimeError, KeyError) as error:
        raise UserError(f"{file} does not fit the model's adapter ({error}). {advice}") from error
    if unused and not config.is_prompt_learning:
        raise UserError(f"The model has no place for {unused[0]} of {file}. {advice}")
    stored = {key.removeprefix(_PEFT): tensor for key, tensor in stored.items()}
    for key, tensor in held().items():
        if key not in stored or not torch.equal(tensor, stored[key].to(tensor)):
            raise UserError(f"{file} does not give the model's adapter its {key}. {advice}")


def _has_config(adapter: Path) -> bool:
    return adapter.with_name("adapter_config.json").is_file()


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
