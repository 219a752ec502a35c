"""Loading a language model or its adapter, and saying plainly why one cannot be."""

import errno
import json
import logging
import os
import warnings
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

from iclscope.errors import UserError, suggestion
from iclscope.files.extras import require
from iclscope.hardware import choose_hardware
from iclscope.seeds import seeded_globals

_DTYPES = ("auto", "float32", "bfloat16", "float16")
# A config can name kernels on the hub, which are code too.
_OWN_KERNELS = {"attn_implementation": None, "experts_implementation": None}
_ADAPTER = "adapter_config.json"
_EXAMPLES = "such as gpt2 or google/flan-t5-small"


def obtain(
    model: Any, tokenizer: Any, device: str, dtype: str, trust_remote_code: bool
) -> tuple[str, Any, Any]:
    """Return a name, a model and a tokenizer, given a name or a model that is already loaded."""
    if isinstance(model, str | os.PathLike):
        loaded, own_tokenizer = load(str(model), device, dtype, trust_remote_code)
        return str(model), loaded, own_tokenizer if tokenizer is None else tokenizer
    if tokenizer is None or not hasattr(model, "config"):
        raise UserError(
            "model is neither a name nor a transformers model with its tokenizer. "
            "Pass a name or a folder, or pass tokenizer= as well."
        )
    name = model.config.name_or_path or type(model).__name__
    _check_generative(model.config, name)
    if model.get_output_embeddings() is None:
        raise UserError(
            f"{name} has no output layer. Load it with AutoModelForCausalLM, or for an "
            "encoder-decoder with AutoModelForSeq2SeqLM."
        )
    return name, model, tokenizer


def load(
    name: str, device: str = "auto", dtype: str = "auto", trust_remote_code: bool = False
) -> tuple[Any, Any]:
    """Return a model and its tokenizer, from the hub or a folder that has safetensors.

    An adapter's folder gives its base model with the adapter on it. With `dtype="auto"`, a CPU
    computes in float32 and a GPU in the type that was saved.
    """
    if dtype not in _DTYPES:
        raise UserError(f"--dtype {dtype} is not an option. {suggestion(dtype, _DTYPES)}")
    device = choose_hardware(device, "float32").device
    dtype = "float32" if (dtype, device) == ("auto", "cpu") else dtype
    with _explained(name), _quiet(require("transformers", "llm")), _no_conversion():
        source, local = _located(name)
        if _has_adapter(name, source, local) and not _file(source, "config.json", local):
            model, tokenizer = _adapted(name, source, local, dtype, trust_remote_code)
        else:
            model = _model(name, source, local, dtype, trust_remote_code)
            tokenizer = _tokenizer(name, source, local, trust_remote_code)
    return model.to(device), tokenizer


def check_models(names: Iterable[str]) -> None:
    """Refuse a name that is no language model's, before any time is spent on the others."""
    transformers = require("transformers", "llm")
    for name in names:
        with _explained(name), _quiet(transformers):
            source, local = _located(name)
            if not _has_adapter(name, source, local):
                config = transformers.AutoConfig.from_pretrained(
                    source, trust_remote_code=False, local_files_only=local
                )
                _check_generative(config, name)


def load_classifier(name: str, classes: int) -> tuple[Any, Any]:
    """Return a pretrained encoder under a new head, and its tokenizer."""
    transformers = require("transformers", "llm")
    with _explained(name), _quiet(transformers), _no_conversion():
        source, local = _located(name)
        config = transformers.AutoConfig.from_pretrained(
            source, trust_remote_code=False, local_files_only=local
        )
        _check_safetensors(name, source, config, local)
        model = transformers.AutoModelForSequenceClassification.from_pretrained(
            source, num_labels=classes, use_safetensors=True, local_files_only=local
        )
        return model, _tokenizer(name, source, local, False)


def load_encoder(
    name: str, device: str = "auto", trust_remote_code: bool = False
) -> tuple[Any, Any]:
    """Return a pretrained text encoder with no head, ready to evaluate, and its tokenizer."""
    transformers = require("transformers", "llm")
    device = choose_hardware(device, "float32").device
    with _explained(name), _quiet(transformers), _no_conversion():
        source, local = _located(name)
        access = {"trust_remote_code": trust_remote_code, "local_files_only": local}
        config = transformers.AutoConfig.from_pretrained(source, **access)
        _check_safetensors(name, source, config, local)
        model = transformers.AutoModel.from_pretrained(
            source,
            config=config,
            dtype="float32",
            use_safetensors=True,
            **{} if trust_remote_code else _OWN_KERNELS,
            **access,
        )
        tokenizer = _tokenizer(name, source, local, trust_remote_code)
    return model.to(device).eval(), tokenizer


def random_model() -> tuple[Any, Any]:
    """Return a tiny GPT-2 of bytes, with large weights that are always alike, and its tokenizer."""
    transformers = require("transformers", "llm")
    tokenizer = transformers.ByT5Tokenizer(extra_ids=0)
    shape = {"n_embd": 32, "n_layer": 2, "n_head": 2, "initializer_range": 0.2}
    ends = dict.fromkeys(("bos_token_id", "eos_token_id"), tokenizer.eos_token_id)
    config = transformers.GPT2Config(vocab_size=len(tokenizer), **shape, **ends)
    with seeded_globals(0):
        return transformers.GPT2LMHeadModel(config).eval(), tokenizer


def _model(name: str, source: str, local: bool, dtype: str, trust: bool) -> Any:
    transformers = require("transformers", "llm")
    access = {"trust_remote_code": trust, "local_files_only": local}
    config = transformers.AutoConfig.from_pretrained(source, **access)
    _check_generative(config, name)
    _check_safetensors(name, source, config, local)
    if not trust and getattr(config, "activation_function", None) == "gelu_new":
        config.activation_function = "gelu_pytorch_tanh"  # The same, in one operation.
    kind = "AutoModelForSeq2SeqLM" if is_seq2seq(config) else "AutoModelForCausalLM"
    model, loading = getattr(transformers, kind).from_pretrained(
        source,
        config=config,
        dtype=dtype,
        use_safetensors=True,
        output_loading_info=True,
        **{} if trust else _OWN_KERNELS,
        **access,
    )
    if missing := sorted(loading["missing_keys"]):
        raise UserError(
            f"{name} lacks weights that a language model needs, such as {missing[0]}. "
            f"Use a model that was saved for text generation, {_EXAMPLES}."
        )
    return model


def _tokenizer(name: str, source: str, local: bool, trust: bool) -> Any:
    tokenizer = require("transformers", "llm").AutoTokenizer.from_pretrained(
        source, trust_remote_code=trust, local_files_only=local
    )
    if not tokenizer.encode("a b", add_special_tokens=False):
        raise UserError(f"{name} has no tokenizer. Save one there with save_pretrained.")
    return tokenizer


def _has_adapter(name: str, source: str, local: bool) -> bool:
    """Whether it has a safe adapter. `transformers` itself opens one that lies beside a model."""
    if not _file(source, _ADAPTER, local):
        return False
    require("peft", "llm")
    if not _file(source, "adapter_model.safetensors", local):
        raise UserError(
            f"The adapter {name} has no adapter_model.safetensors, and a pickle such as "
            "adapter_model.bin is never opened. Save it again with a recent peft."
        )
    return True


def _adapted(name: str, source: str, local: bool, dtype: str, trust: bool) -> tuple[Any, Any]:
    """The tokenizer is the adapter's own if it has one, since tuning may have added tokens."""
    peft = require("peft", "llm")
    folder = str(Path(_file(source, _ADAPTER, local) or "").parent)
    config = peft.PeftConfig.from_pretrained(folder)
    in_python = "Load it in Python, and pass it to iclscope.audit with its tokenizer."
    if config.task_type not in (None, "CAUSAL_LM", "SEQ_2_SEQ_LM"):
        raise UserError(
            f"The adapter {name} is for {config.task_type}, and does not write text. "
            "Use one whose task_type is CAUSAL_LM or SEQ_2_SEQ_LM."
        )
    if config.peft_type == "XLORA":
        raise UserError(
            f"The adapter {name} names further files, which are not opened. {in_python}"
        )
    base = config.base_model_name_or_path
    if not base:
        raise UserError(f"The adapter {name} does not name its base model. {in_python}")
    try:
        with _explained(base):
            home = _located(base)
            _has_adapter(base, *home)
            model = _model(base, *home, dtype, trust)
    except UserError as error:
        raise UserError(
            f"The adapter {name} needs the model that base_model_name_or_path names in its "
            f"{_ADAPTER}. {error}"
        ) from error
    if _file(source, "tokenizer_config.json", local):
        tokenizer = _tokenizer(name, source, local, trust)
    else:
        tokenizer = _tokenizer(base, *home, trust)
    if len(tokenizer) > model.get_input_embeddings().weight.shape[0]:
        model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = peft.PeftModel.from_pretrained(model, folder, torch_device="cpu")
    if any("missing adapter keys" in str(warning.message) for warning in caught):
        raise UserError(
            f"The adapter {name} lacks weights for some layers of {base}. "
            f"Check base_model_name_or_path in its {_ADAPTER}, and that its files are whole."
        )
    return model, tokenizer


def is_seq2seq(config: Any) -> bool:
    """Whether a model's config is that of an encoder-decoder."""
    return bool(getattr(config, "is_encoder_decoder", False))


def _check_generative(config: Any, name: str) -> None:
    """`transformers` would load BERT as a causal model, and its answers would mean nothing."""
    transformers = require("transformers", "llm")
    own = getattr(config, "auto_map", {})
    kind = "another kind of model"
    if is_seq2seq(config):
        known = transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING
        if "AutoModelForSeq2SeqLM" in own or type(config) in known:
            return
    elif type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(
        config, "is_decoder", False
    ):
        kind = "an encoder-only model"
    elif "AutoModelForCausalLM" in own or type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return
    raise UserError(
        f"{name} is {kind} ({config.model_type}), which does not answer a prompt. "
        f"Use a causal or encoder-decoder language model, {_EXAMPLES}."
    )


def _located(name: str) -> tuple[str, bool]:
    """Return where the model's files are, and whether to look for them on this machine alone.

    A downloaded model is then named by its folder, since `transformers` may still ask the hub.
    """
    source = _source(name)
    if Path(source).is_dir() or not _hub_is_out_of_reach(source):
        return source, Path(source).is_dir()
    config = _file(source, "config.json", True) or _file(source, _ADAPTER, True)
    return str(Path(config).parent) if config else source, True


def _file(source: str, name: str, local: bool) -> str | None:
    """Return the path of one of a model's files, if it has it. Loading says what else is amiss."""
    try:
        return require("transformers.utils", "llm").cached_file(
            source, name, local_files_only=local
        )
    except OSError:
        return None


def _source(name: str) -> str:
    path = Path(name).expanduser()
    if (path / "config.json").is_file() or (path / _ADAPTER).is_file():
        return str(path)
    if path.exists() or name.startswith((".", "/", "~")) or not name.strip():
        raise UserError(
            f"--model {name} is not a folder with a config.json. Pass the folder that "
            f"save_pretrained wrote, or a name on the Hugging Face hub, {_EXAMPLES}."
        )
    return name


def _hub_is_out_of_reach(name: str) -> bool:
    """Ask the hub once. Otherwise each file is retried for half a minute, even if it is cached."""
    hub = require("huggingface_hub", "llm")
    try:
        hub.get_hf_file_metadata(hub.hf_hub_url(name, "config.json"), timeout=15)
    except (hub.errors.HfHubHTTPError, ValueError):  # It answered, or the name is malformed.
        return False
    except Exception:  # The kinds are those of whichever HTTP client the hub's package uses.
        return True
    return False


def _check_safetensors(name: str, source: str, config: Any, local: bool) -> None:
    """A config or an index can point at a pickle, which `use_safetensors` does not prevent."""
    if not all(file.endswith(".safetensors") for file in _named_weights(source, config, local)):
        raise UserError(_no_safetensors(name))


def _named_weights(source: str, config: Any, local: bool) -> list[str]:
    named = getattr(config, "transformers_weights", None)
    if named and not named.endswith(".index.json"):
        return [named]
    index = _file(source, named or "model.safetensors.index.json", local)
    return list(json.loads(Path(index).read_bytes())["weight_map"].values()) if index else []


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
            "Check its name. Then connect to the network and unset HF_HUB_OFFLINE, or pass a "
            "folder as --model."
        )
    return (
        f"{name} cannot be loaded: {text.partition(chr(10))[0].rstrip('.')}. "
        "Check that its files are whole, and that transformers is recent enough for it."
    )
