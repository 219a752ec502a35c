"""Loading a causal language model, and saying plainly why one cannot be."""

import errno
import json
import logging
import os
import zlib
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

from iclscope.errors import UserError, suggestion
from iclscope.files.extras import require
from iclscope.hardware import choose_hardware

_DTYPES = ("auto", "float32", "bfloat16", "float16")
# A config can name kernels on the hub, which are code too.
_OWN_KERNELS = {"attn_implementation": None, "experts_implementation": None}
_EXAMPLES = "such as gpt2 or HuggingFaceTB/SmolLM2-135M-Instruct"


def obtain(
    model: Any, tokenizer: Any, device: str, dtype: str, trust_remote_code: bool
) -> tuple[str, Any, Any]:
    """A name, a model and a tokenizer, given either a name or a model that is already loaded."""
    if isinstance(model, str | os.PathLike):
        loaded, own_tokenizer = load(str(model), device, dtype, trust_remote_code)
        return str(model), loaded, own_tokenizer if tokenizer is None else tokenizer
    if tokenizer is None or not hasattr(model, "config"):
        raise UserError(
            "model is neither a name nor a transformers model with its tokenizer. "
            "Pass a name or a folder, or pass tokenizer= as well."
        )
    name = model.config.name_or_path or type(model).__name__
    _check_causal(model.config, name)
    if model.get_output_embeddings() is None:
        raise UserError(f"{name} has no output layer. Load it with AutoModelForCausalLM.")
    return name, model, tokenizer


def load(
    name: str, device: str = "auto", dtype: str = "auto", trust_remote_code: bool = False
) -> tuple[Any, Any]:
    """A model and its tokenizer, from the hub or a folder. Weights come from safetensors only.

    With `dtype="auto"`, a CPU computes in float32 and a GPU in the type that was saved.
    """
    if dtype not in _DTYPES:
        raise UserError(f"--dtype {dtype} is not an option. {suggestion(dtype, _DTYPES)}")
    device = choose_hardware(device, "float32").device
    transformers = require("transformers", "llm")
    source = _source(name)
    local = Path(source).is_dir() or _hub_is_out_of_reach(source)
    access = {"trust_remote_code": trust_remote_code, "local_files_only": local}
    with _explained(name), _quiet(transformers), _no_conversion():
        config = transformers.AutoConfig.from_pretrained(source, **access)
        _check_causal(config, name)
        if not all(file.endswith(".safetensors") for file in _named_weights(source, config, local)):
            raise UserError(_no_safetensors(name))
        if not trust_remote_code and getattr(config, "activation_function", None) == "gelu_new":
            config.activation_function = "gelu_pytorch_tanh"  # The same, in one operation.
        tokenizer = transformers.AutoTokenizer.from_pretrained(source, **access)
        if not tokenizer.encode("a b", add_special_tokens=False):
            raise UserError(f"{name} has no tokenizer. Save one there with save_pretrained.")
        model, loading = transformers.AutoModelForCausalLM.from_pretrained(
            source,
            config=config,
            dtype="float32" if (dtype, device) == ("auto", "cpu") else dtype,
            use_safetensors=True,
            output_loading_info=True,
            **{} if trust_remote_code else _OWN_KERNELS,
            **access,
        )
    if missing := sorted(loading["missing_keys"]):
        raise UserError(
            f"{name} lacks weights that a language model needs, such as {missing[0]}. "
            f"Use a model that was saved for text generation, {_EXAMPLES}."
        )
    return model.to(device), tokenizer


def _check_causal(config: Any, name: str) -> None:
    """`transformers` would load BERT as a causal model, and its answers would mean nothing."""
    transformers = require("transformers", "llm")
    masked = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
    custom = "AutoModelForCausalLM" in getattr(config, "auto_map", {})
    if getattr(config, "is_encoder_decoder", False):
        kind = "an encoder-decoder model"
    elif masked and not getattr(config, "is_decoder", False):
        kind = "an encoder-only model"
    elif custom or type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return
    else:
        kind = "another kind of model"
    raise UserError(
        f"{name} is {kind} ({config.model_type}), which does not continue a prompt. "
        f"Use a causal language model, {_EXAMPLES}."
    )


def fingerprint(model: Any) -> str:
    """Changes with any weight or setting, whatever name or folder the model came from."""
    settings = model.config.to_diff_dict()
    for key in ("_name_or_path", "transformers_version"):
        settings.pop(key, None)
    weights = 0
    for parameter in model.parameters():
        if not parameter.is_meta:  # Offloaded.
            content = parameter.detach().reshape(-1).cpu().view(torch.uint8)
            weights = zlib.crc32(content.numpy().data, weights)
    return f"{weights:08x}{zlib.crc32(repr(sorted(settings.items())).encode()):08x}"


def _source(name: str) -> str:
    path = Path(name).expanduser()
    if (path / "config.json").is_file():
        return str(path)
    if path.exists() or name.startswith((".", "/", "~")) or not name.strip():
        raise UserError(
            f"--model {name} is not a folder with a config.json. Pass the folder that "
            f"save_pretrained wrote, or a name on the Hugging Face hub, {_EXAMPLES}."
        )
    return name


def _hub_is_out_of_reach(name: str) -> bool:
    """Asked once. Otherwise each file is retried for half a minute, even if it is in the cache."""
    hub = require("huggingface_hub", "llm")
    try:
        hub.get_hf_file_metadata(hub.hf_hub_url(name, "config.json"), timeout=15)
    except (hub.errors.HfHubHTTPError, ValueError):  # It answered, or the name is malformed.
        return False
    except Exception:  # The kinds are those of whichever HTTP client the hub's package uses.
        return True
    return False


def _named_weights(source: str, config: Any, local: bool) -> list[str]:
    """A config or an index can point at a pickle, which `use_safetensors` does not prevent."""
    named = getattr(config, "transformers_weights", None)
    if named and not named.endswith(".index.json"):
        return [named]
    try:
        index = require("transformers.utils", "llm").cached_file(
            source, named or "model.safetensors.index.json", local_files_only=local
        )
    except OSError:  # The weights are in one file, or else loading them will say what is wrong.
        return []
    return list(json.loads(Path(index).read_bytes())["weight_map"].values())


def _no_safetensors(name: str) -> str:
    return (
        f"{name} has no weights in safetensors, and a pickle such as pytorch_model.bin is "
        "never opened. Use a copy that has a model.safetensors."
    )


def _no_conversion() -> AbstractContextManager[object]:
    """Given only a pickle, `transformers` would have a bot open a pull request on the model."""
    return patch.dict(os.environ, DISABLE_SAFETENSORS_CONVERSION="1")


@contextmanager
def _quiet(transformers: Any) -> Iterator[None]:
    """Warnings, retries and a bar for reading the weights would bury our one message."""
    logs = [logging.getLogger(name) for name in ("transformers", "huggingface_hub")]
    levels = [log.level for log in logs]
    for log in logs:
        log.setLevel(logging.ERROR)
    hook = transformers.logging.set_tqdm_hook(
        lambda bar, arguments, options: bar(*arguments, **options | {"disable": True})
    )
    try:
        yield
    finally:
        transformers.logging.set_tqdm_hook(hook)
        for log, level in zip(logs, levels, strict=True):
            log.setLevel(level)


@contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except (UserError, MemoryError):
        raise
    except Exception as error:  # The hub, the tokenizers and each model raise kinds of their own.
        if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise UserError(_explain(name, error)) from error


def _explain(name: str, error: BaseException) -> str:
    causes = [error]
    while cause := causes[-1].__cause__ or causes[-1].__context__:
        causes.append(cause)
    kinds = {kind.__name__ for cause in causes for kind in type(cause).__mro__}
    statuses = {getattr(getattr(cause, "response", None), "status_code", 0) for cause in causes}
    text = str(error).strip()
    if "trust_remote_code" in text:
        return (
            f"{name} comes with code of its own, which was not run. "
            "If you have read it and trust it, add --trust-remote-code."
        )
    if "GatedRepoError" in kinds:
        return f"{name} is gated. Accept its terms on the Hugging Face hub, and run: hf auth login"
    if "file named model.safetensors" in text:
        return _no_safetensors(name)
    if "HFValidationError" in kinds or statuses & {401, 403, 404}:
        return (
            f"The model {name} was not found, as a folder or on the Hugging Face hub. Check its "
            f"name ({_EXAMPLES}). If it is private, run: hf auth login"
        )
    if kinds & {"LocalEntryNotFoundError", "OfflineModeIsEnabled", "HTTPError"}:
        return (
            f"The model {name} is not on this machine, and the Hugging Face hub cannot be reached. "
            "Connect to the network and unset HF_HUB_OFFLINE, or pass a folder as --model."
        )
    return (
        f"{name} cannot be loaded: {text.partition(chr(10))[0].rstrip('.')}. "
        "Check that its files are whole, and that transformers is recent enough for it."
    )
