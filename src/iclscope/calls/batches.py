"""What a batch is: telling one from several, passing it to a model, and taking some of its rows."""

import inspect
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from iclscope.calls.isolation import unwrapped
from iclscope.errors import UserError

Forward = Callable[[nn.Module, Any], Any]  # Runs a model on a batch.
Mask = Callable[[Any], Any]  # Marks the positions of a batch that count.

LABEL_KEYS = ("labels", "label", "targets", "target", "y")
MASK_KEYS = ("loss_mask", "mask", "attention_mask")


class AmbiguousBatchWarning(UserWarning):
    """Two tensors could be inputs and targets, or two batches of inputs."""


def batches_in(source: Any, model: nn.Module, name: str) -> Iterable[Any]:
    """The batches of the argument `name`, which is one batch, a data set, or any iterable."""
    if is_one_batch(source, model):
        return [torch.as_tensor(source) if isinstance(source, np.ndarray) else source]
    if isinstance(source, Dataset):
        return DataLoader(source, batch_size=32)
    if isinstance(source, str | bytes) or not isinstance(source, Iterable):
        raise UserError(
            f"{name} is of type {type(source).__name__}, which holds no batches. Pass a tensor, a "
            "tuple or a dict of tensors, or a loader of them. Tokenise text first."
        )
    return source


def batches_to_predict(source: Any, model: nn.Module, forward: Forward) -> Iterable[Any]:
    """The batches of the argument `x`. A user's own `forward` may take anything as one batch."""
    if forward is call or isinstance(source, DataLoader) or _are_consecutive(source):
        return batches_in(source, model, "x")
    return [source]


def is_one_batch(source: Any, model: nn.Module) -> bool:
    """Whether `source` is one batch, and not several.

    A tuple or list is several batches if its items are alike, and otherwise the parts of one. That
    tells `x.split(64)` from `(x, y)`, unless the targets look just like the inputs.
    """
    if not isinstance(source, tuple | list):
        return isinstance(source, Tensor | np.ndarray | Mapping)
    is_named_tuple = hasattr(source, "_fields")
    if is_named_tuple or len(set(map(_kind, source))) > 1:
        return True
    if len(source) < 2 or not isinstance(source[0], Tensor):
        return False
    if 1 < required_inputs(model) <= len(source):
        return True
    if _are_consecutive(source) or len({part.shape for part in source}) > 1:
        return False
    first, *rest = source
    if any(_is_mask_or_labels(other, first) for other in rest):
        return True
    if len(rest) > 1 or not _could_be_targets(rest[0], model):
        return False
    if isinstance(source, tuple):
        return True
    is_pair = first.is_floating_point()
    warnings.warn(
        f"A list of two tensors of shape {tuple(first.shape)} is taken for "
        f"{'inputs and targets' if is_pair else 'two batches of inputs'}. To be sure, pass (x, y) "
        "for inputs and targets, or iter([a, b]) for two batches.",
        AmbiguousBatchWarning,
        stacklevel=4,
    )
    return is_pair


def call(model: nn.Module, batch: Any) -> Any:
    """Run `model` on a tensor, on the first items of a tuple, or on the entries of a dict.

    A tuple gives as many items as `forward` requires. A dict gives all that `forward` takes but the
    labels. If it takes none of them, it is given the dict itself, or else the dict's only input.
    """
    weight = next(model.parameters(), None)
    while isinstance(batch, tuple | list) and batch:
        count = required_inputs(model) if isinstance(batch[0], Tensor) else 1
        if 1 < count <= len(batch):
            return model(*(_moved(part, weight) for part in batch[:count]))
        batch = batch[0]
    if isinstance(batch, Tensor):
        return model(_moved(batch, weight))
    if isinstance(batch, Mapping):
        return _call_on_entries(model, {key: _moved(value, weight) for key, value in batch.items()})
    raise TypeError(
        f"A batch of type {type(batch).__name__} holds no input for the model. Use a tensor, "
        "a tuple or a dict, or pass forward=lambda model, batch: ..."
    )


def required_inputs(model: nn.Module) -> int:
    """How many positional arguments the model's `forward` cannot do without."""
    positional = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
    parameters = _parameters(model).values()
    return len([p for p in parameters if p.default is p.empty and p.kind in positional])


def size(batch: Any) -> int:
    """The number of prompts in a batch. One that holds no tensor counts as one."""
    return next((len(tensor) for tensor in tensors_in(batch) if tensor.ndim), 1)


def take(batch: Any, rows: Tensor) -> Any:
    """A copy of those prompts of a batch. Entries that have no row for each stay as they are."""
    count = size(batch)

    def cut(part: Any) -> Any:
        if isinstance(part, Tensor):
            return part.detach()[rows] if part.ndim and len(part) == count else part
        if isinstance(part, Mapping):
            return {key: cut(value) for key, value in part.items()}
        if isinstance(part, list) and len(part) == count and set(map(type, part)) == {str}:
            return [part[row] for row in rows.tolist()]
        if isinstance(part, tuple | list):
            items = [cut(item) for item in part]
            return part._make(items) if hasattr(part, "_make") else type(part)(items)
        return part

    return cut(batch)


def tensors_in(tree: Any) -> Iterator[Tensor]:
    """Every tensor in nested dicts, tuples and lists, in order."""
    if isinstance(tree, Tensor):
        yield tree
    elif isinstance(tree, Mapping | tuple | list):
        for part in tree.values() if isinstance(tree, Mapping) else tree:
            yield from tensors_in(part)


def _call_on_entries(model: nn.Module, entries: dict[str, Any]) -> Any:
    parameters = _parameters(model)
    named = {}
    others = {}
    for key, value in entries.items():
        is_required = key in parameters and parameters[key].default is inspect.Parameter.empty
        if is_required or (key in parameters and key not in LABEL_KEYS):
            named[key] = value
        elif key not in (*LABEL_KEYS, "loss_mask"):
            others[key] = value
    if any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
        return _call_with_keywords(model, named, others)
    if named:
        return model(**named)
    try:
        return model(entries)
    except (TypeError, AttributeError) as error:
        inputs = [v for key, v in others.items() if isinstance(v, Tensor) and key not in MASK_KEYS]
        if len(inputs) == 1:
            return model(inputs[0])
        raise TypeError(
            f"The model's forward({', '.join(parameters)}) takes none of the batch's keys "
            f"({', '.join(map(str, entries))}). Pass forward=lambda model, batch: ..."
        ) from error


def _call_with_keywords(model: nn.Module, named: dict[str, Any], others: dict[str, Any]) -> Any:
    """Pass those of `others` that `**kwargs` leads somewhere, which only a call can show."""
    try:
        return model(**named, **others)
    except TypeError as error:
        kept = {
            key: value for key, value in others.items() if f"argument {key!r}" not in str(error)
        }
        if len(kept) == len(others):
            raise
        return _call_with_keywords(model, named, kept)


def _kind(part: Any) -> object:
    """What the batches of one source have in common. Their sequences may differ in length."""
    if not isinstance(part, Tensor):
        return isinstance(part, Mapping), isinstance(part, tuple | list)
    is_table = part.is_floating_point() and part.ndim == 2
    return part.dtype, part.ndim, part.shape[-1:] if is_table else None


def _are_consecutive(parts: Any) -> bool:
    """Whether these are pieces of one tensor, one after another, as `split` and slices give."""
    if not isinstance(parts, tuple | list) or len(parts) < 2:
        return False
    if not all(isinstance(p, Tensor) and p.ndim and p.layout == torch.strided for p in parts):
        return False
    were_stacked = getattr(parts[0]._base, "shape", None) == (len(parts), *parts[0].shape)
    return not were_stacked and all(
        a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr()
        and a.shape[1:] == b.shape[1:]
        and a.storage_offset() + len(a) * a.stride(0) == b.storage_offset()
        for a, b in pairwise(parts)
    )


def _is_mask_or_labels(other: Tensor, tokens: Tensor) -> bool:
    """Whether `other` is plainly the labels or the mask of `tokens`."""
    if tokens.is_floating_point() or tokens.ndim != 2 or tokens.numel() < 8 or other is tokens:
        return False
    is_shifted = tokens.shape[1] > 1 and torch.equal(tokens[:, 1:], other[:, :-1].to(tokens))
    has_ignored_labels = (other < 0).any() and not (tokens < 0).any()
    is_mask = other.max() < 2 < tokens.max()
    return bool(is_shifted or has_ignored_labels or is_mask)


def _could_be_targets(tensor: Tensor, model: nn.Module) -> bool:
    if tensor.ndim < 2 or not tensor.is_floating_point():
        return tensor.ndim <= 2
    widths = [part.out_features for part in model.modules() if isinstance(part, nn.Linear)]
    return not widths or widths[-1] == tensor.shape[-1]


def _moved(value: Any, weight: Tensor | None) -> Any:
    """A tensor on the device of `weight`. One that was made for autocast is widened to float32."""
    if not isinstance(value, Tensor) or weight is None or weight.is_meta:
        return value
    moved = value.to(weight.device)
    is_half = value.dtype in (torch.float16, torch.bfloat16)
    return moved.float() if is_half and weight.dtype == torch.float32 else moved


def _parameters(model: nn.Module) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(unwrapped(model).forward).parameters
