"""Short names that change with whatever decides a model's output."""

import json
import zlib
from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from iclscope.files.extras import require

_PLAIN = (bool, int, float, str)
# An adapter's settings that say where it came from, and not what it computes.
_ORIGINS = {"auto_mapping", "base_model_name_or_path", "inference_mode", "peft_version", "revision"}


def weights_fingerprint(model: Any) -> str:
    """Return a checksum of the parameters alone, whatever name, folder or device they came from."""
    checksum = 0
    seen = set()
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False):
            if id(parameter) not in seen:
                seen.add(id(parameter))
                with _in_memory(module) if parameter.is_meta else nullcontext():
                    checksum = _crc(getattr(module, name), checksum)
    return f"{checksum:08x}"


def settings_fingerprint(model: Any) -> str:
    """Return a checksum of the config and of all else that the model has: its saved buffers, and
    which of its adapters are on and how strongly."""
    settings = model.config.to_diff_dict()
    for key in ("_name_or_path", "transformers_version"):
        settings.pop(key, None)
    checksum = zlib.crc32(repr(sorted(settings.items())).encode())
    saved = model.state_dict().keys()
    for name, buffer in model.named_buffers():
        if name in saved and not buffer.is_meta:
            checksum = _crc(buffer, checksum)
    for state in _adapter_states(model):
        text = json.dumps(state, sort_keys=True, default=_sorted_or_kind)
        checksum = zlib.crc32(text.encode(), checksum)
    return f"{checksum:08x}"


def _adapter_states(model: Any) -> Iterator[Any]:
    for config in getattr(model, "peft_config", {}).values():
        yield {key: value for key, value in config.to_dict().items() if key not in _ORIGINS}
    for module in model.modules():
        if type(module).__module__.startswith("peft."):
            yield {k: v for k, v in vars(module).items() if k != "training" and _is_plain(v)}


def _is_plain(value: Any) -> bool:
    if type(value) in (dict, list):
        return bool(value) and all(map(_is_plain, value.values() if type(value) is dict else value))
    return isinstance(value, _PLAIN)


def _sorted_or_kind(value: Any) -> Any:
    return sorted(value) if isinstance(value, set) else type(value).__name__


def _in_memory(module: nn.Module) -> Any:
    return require("accelerate.utils", "llm").align_module_device(module)


def _crc(tensor: Tensor, start: int) -> int:
    return zlib.crc32(tensor.detach().reshape(-1).cpu().view(torch.uint8).numpy().data, start)
