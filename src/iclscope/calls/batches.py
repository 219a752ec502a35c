"""What a batch is: telling one from several, passing it to a model, and the positions it marks."""

import inspect
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any, Literal

import numpy as np
import torch
from jaxtyping import Bool
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from iclscope.calls.isolation import unwrapped
from iclscope.errors import UserError

Forward = Callable[[nn.Module, Any], Any]
Mask = Callable[[Any], Any]

LABELS = ("labels", "label", "targets", "target", "y")
_MASKS = ("loss_mask", "mask", "attention_mask")
_IGNORED = -100  # The label that `cross_entropy` skips by default.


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
    """As `batches_in`, but a `forward` of the user's own may take anything as one batch."""
    if forward is call or isinstance(source, DataLoader) or _consecutive(source):
        return batches_in(source, model, "x")
    return [source]


def is_one_batch(source: Any, model: nn.Module) -> bool:
    """A tuple or list is several batches if its items are alike, and otherwise the parts of one.

    That tells `x.split(64)` from `(x, y)`, unless the targets look just like the inputs.
    """
    if not isinstance(source, tuple | list):
        return isinstance(source, Tensor | np.ndarray | Mapping)
    if hasattr(source, "_fields") or len(set(map(_kind, source))) > 1:
        return True
    if len(source) < 2 or not isinstance(source[0], Tensor):
        return False
    if 1 < _required(model) <= len(source):
        return True
    if _consecutive(source) or len({part.shape for part in source}) > 1:
        return False
    first, *rest = source
    if any(_annotates(first, other) for other in rest):
        return True
    if len(rest) > 1 or not _could_be_targets(rest[0], model):
        return False
    if isinstance(source, tuple):
        return True
    pair = first.is_floating_point()
    warnings.warn(
        f"A list of two tensors of shape {tuple(first.shape)} is taken for "
        f"{'inputs and targets' if pair else 'two batches of inputs'}. To be sure, pass (x, y) "
        "for inputs and targets, or iter([a, b]) for two batches.",
        AmbiguousBatchWarning,
        stacklevel=4,
    )
    return pair


def call(model: nn.Module, batch: Any) -> Any:
    """Run `model` on a tensor, on the first items of a tuple, or on the entries of a dict.

    A tuple gives as many items as `forward` requires. A dict gives all that `forward` takes but the
    labels. If it takes none of them, it is given the dict itself, or else the dict's only input.
    """
    weight = next(model.parameters(), None)
    while isinstance(batch, tuple | list) and batch:
        if isinstance(batch[0], Tensor) and 1 < (count := _required(model)) <= len(batch):
            return model(*(_moved(part, weight) for part in batch[:count]))
        batch = batch[0]
    if isinstance(batch, Tensor):
        return model(_moved(batch, weight))
    if not isinstance(batch, Mapping):
        raise TypeError(
            f"A batch of type {type(batch).__name__} holds no input for the model. Use a tensor, "
            "a tuple or a dict, or pass forward=lambda model, batch: ..."
        )
    moved = {key: _moved(value, weight) for key, value in batch.items()}
    parameters = _parameters(model)
    required = {name for name, p in parameters.items() if p.default is p.empty}
    named = {k: v for k, v in moved.items() if k in required or k in parameters.keys() - LABELS}
    if any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
        others = {k: v for k, v in moved.items() if k not in (*named, *LABELS, "loss_mask")}
        return _call_with(model, named, others)
    if named:
        return model(**named)
    try:
        return model(moved)
    except (TypeError, AttributeError) as error:
        inputs = [v for k, v in moved.items() if isinstance(v, Tensor) and k not in LABELS + _MASKS]
        if len(inputs) == 1:
            return model(inputs[0])
        raise TypeError(
            f"The model's forward({', '.join(parameters)}) takes none of the batch's keys "
            f"({', '.join(map(str, batch))}). Pass forward=lambda model, batch: ..."
        ) from error


def supervised(model: nn.Module, batch: Any, shape: Sequence[int]) -> Bool[Tensor, "..."]:
    """Of the positions `shape`, those that the batch does not exclude.

    A mask entry and labels of -100 both count, where they have one value a position.
    """
    masks, labels = [], []
    if isinstance(batch, Mapping):
        masks, labels = ([batch.get(key) for key in keys] for keys in (_MASKS, LABELS))
    elif isinstance(batch, tuple | list):
        labels = list(batch[1:2])
        if batch and isinstance(batch[0], Mapping):
            masks = [batch[0].get(key) for key in _MASKS]
    virtual = virtual_tokens(model, batch, shape)
    given = (shape[0], shape[1] - virtual) if virtual else tuple(shape)

    def fitting(values: list[Any], excluded: int) -> list[Tensor]:
        marks = (v.cpu() != excluded for v in values if isinstance(v, Tensor) and v.shape == given)
        return [nn.functional.pad(mark, (virtual, 0)) if virtual else mark for mark in marks]

    marks = fitting([torch.ones(given), *masks], 0)
    may_need_shift = isinstance(batch, Mapping) and _is_causal(unwrapped(model))
    for label in (v.long() for v in labels if isinstance(v, Tensor)):
        for mark in fitting([label], _IGNORED):
            needs_shift = may_need_shift and _alignment(label, _tokens_of(batch)) != "next tokens"
            marks.append(nn.functional.pad(mark[..., 1:], (0, 1)) if needs_shift else mark)
    return torch.stack(marks).all(0)


def virtual_tokens(model: nn.Module, batch: Any, shape: Sequence[int]) -> int:
    """How many of the positions `shape` a PEFT prompt adapter has put before the batch's own."""
    tokens = next((tensor for tensor in tensors_in(batch) if tensor.ndim > 1), None)
    if tokens is None or len(shape) != 2 or (extra := shape[1] - tokens.shape[1]) <= 0:
        return 0
    return extra if any(name.endswith("prompt_encoder") for name, _ in model.named_modules()) else 0


def targets_of(batch: Any, count: int) -> Tensor | None:
    """The batch's targets, if it has `count` of them."""
    if isinstance(batch, Mapping):
        found = [batch.get(key) for key in LABELS]
    else:
        found = list(batch[1:][-1:]) if isinstance(batch, tuple | list) else []
    return next((t for t in found if isinstance(t, Tensor) and t.numel() == count), None)


def has_class_labels(model: nn.Module, batch: Any) -> bool:
    """Whether the batch is the one input that the model takes, and a row of whole numbers."""
    if not (isinstance(batch, tuple | list) and len(batch) == 2 and _required(model) == 1):
        return False
    return (
        isinstance(labels := batch[1], Tensor) and labels.ndim == 1 and labels.dtype == torch.long
    )


def classes_of(model: nn.Module, batch: Any, shape: Sequence[int], classes: int) -> Tensor | None:
    """The right class at each of the positions `shape`, or NaN, if the batch says.

    A causal `transformers` model predicts the next token, with or without labels. So does any model
    whose labels are its own tokens. Labels that are already the next tokens are not shifted again.
    Of soft labels the likeliest counts.
    """
    if isinstance(batch, tuple | list) and len(batch) <= _required(model):
        return None  # All of it is input.
    virtual, causal = virtual_tokens(model, batch, shape), _is_causal(unwrapped(model))
    given = torch.Size((shape[0], shape[1] - virtual) if virtual else shape)
    tokens = _tokens_of(batch)
    text = len(given) == 2 and tokens is not None and tokens.shape == given
    if (labels := targets_of(batch, given.numel())) is not None:
        labels = labels.reshape(given)
    elif (soft := targets_of(batch, given.numel() * classes)) is not None:
        labels = soft.reshape(*given, classes).argmax(-1)
    elif causal and text:
        labels = tokens
    else:
        return None
    assert labels is not None
    known = labels != _IGNORED
    if ((labels < 0) | (labels >= classes) | (labels != labels.long()))[known].any():
        return None
    found = labels.cpu().double().masked_fill(~known.cpu(), torch.nan)
    if text and tokens is not None and _needs_shift(labels, tokens, batch, causal):
        mask = batch.get("attention_mask") if isinstance(batch, Mapping) else None
        found = found if mask is None else found.masked_fill(mask.cpu() == 0, torch.nan)
        found = nn.functional.pad(found[:, 1:], (0, 1), value=torch.nan)
    return nn.functional.pad(found, (virtual, 0), value=torch.nan) if virtual else found


def size(batch: Any) -> int:
    """The number of prompts. A batch that holds no tensor counts as one."""
    return next((len(tensor) for tensor in tensors_in(batch) if tensor.ndim), 1)


def take(batch: Any, rows: Tensor) -> Any:
    """A copy of those prompts. Entries that do not have one row a prompt stay as they are."""
    count = size(batch)

    def cut(part: Any) -> Any:
        if isinstance(part, Tensor):
            return part.detach()[rows] if part.ndim and len(part) == count else part
        if isinstance(part, Mapping):
            return {key: cut(value) for key, value in part.items()}
        if isinstance(part, list) and len(part) == count and {*map(type, part)} == {str}:
            return [part[row] for row in rows.tolist()]
        if isinstance(part, tuple | list):
            items = [cut(item) for item in part]
            return part._make(items) if hasattr(part, "_make") else type(part)(items)
        return part

    return cut(batch)


def tensors_in(tree: Any) -> Iterator[Tensor]:
    if isinstance(tree, Tensor):
        yield tree
    elif isinstance(tree, Mapping | tuple | list):
        for part in tree.values() if isinstance(tree, Mapping) else tree:
            yield from tensors_in(part)


def _tokens_of(batch: Any) -> Tensor | None:
    tokens = batch.get("input_ids") if isinstance(batch, Mapping) else None
    return next(tensors_in(batch), None) if tokens is None else tokens


def _alignment(
    labels: Tensor, tokens: Tensor | None
) -> Literal["same tokens", "next tokens"] | None:
    """Which tokens most of a language model's labels repeat, or None if they repeat neither."""
    if tokens is None or tokens.shape != labels.shape or tokens.ndim != 2:
        return None
    labels, tokens = labels.cpu(), tokens.cpu()

    def agreement(targets: Tensor, inputs: Tensor) -> float:
        matches = (targets == inputs)[targets != _IGNORED]
        return matches.double().mean().item() if len(matches) else 1.0

    same, following = agreement(labels, tokens), agreement(labels[:, :-1], tokens[:, 1:])
    if max(same, following) <= 0.5:
        return None
    return "same tokens" if same >= following else "next tokens"


def _needs_shift(labels: Tensor, tokens: Tensor, batch: Any, causal: bool) -> bool:
    """Whether the answer at a position is the label of the position after it."""
    if not (causal and isinstance(batch, Mapping)):
        known = labels != _IGNORED
        return torch.equal(labels[known], tokens[known].to(labels))
    if (alignment := _alignment(labels, tokens)) is None:
        raise UserError(
            "The labels are neither the input tokens nor the next ones, so it is not clear which "
            "prediction each belongs to. Pass (batch, targets) with no labels in batch, where "
            "targets[:, t] is the right answer for the model's output at position t."
        )
    return alignment == "same tokens"


def _kind(part: Any) -> object:
    """What batches of one source have in common. Their sequences may differ in length."""
    if not isinstance(part, Tensor):
        return isinstance(part, Mapping), isinstance(part, tuple | list)
    wide = part.is_floating_point() and part.ndim == 2
    return part.dtype, part.ndim, part.shape[-1:] if wide else None


def _consecutive(parts: Any) -> bool:
    """Whether these are pieces of one tensor, one after another, as `split` and slices give."""
    if not isinstance(parts, tuple | list) or len(parts) < 2:
        return False
    if not all(isinstance(p, Tensor) and p.ndim and p.layout == torch.strided for p in parts):
        return False
    unbound = getattr(parts[0]._base, "shape", None) == (len(parts), *parts[0].shape)
    return not unbound and all(
        a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr()
        and a.shape[1:] == b.shape[1:]
        and a.storage_offset() + len(a) * a.stride(0) == b.storage_offset()
        for a, b in pairwise(parts)
    )


def _annotates(tokens: Tensor, other: Tensor) -> bool:
    """Whether `other` is plainly the labels or the mask of `tokens`."""
    if tokens.is_floating_point() or tokens.ndim != 2 or tokens.numel() < 8 or other is tokens:
        return False
    shifted = tokens.shape[1] > 1 and torch.equal(tokens[:, 1:], other[:, :-1].to(tokens))
    return shifted or bool((other < 0).any() > (tokens < 0).any() or other.max() < 2 < tokens.max())


def _could_be_targets(tensor: Tensor, model: nn.Module) -> bool:
    if tensor.ndim < 2 or not tensor.is_floating_point():
        return tensor.ndim <= 2
    widths = [part.out_features for part in model.modules() if isinstance(part, nn.Linear)]
    return widths[-1:] in ([], [tensor.shape[-1]])


def _moved(value: Any, weight: Tensor | None) -> Any:
    """To the model's device. Inputs that were made for autocast are widened to its type."""
    if not isinstance(value, Tensor) or weight is None or weight.is_meta:
        return value
    half = value.dtype in (torch.float16, torch.bfloat16) and weight.dtype == torch.float32
    return value.to(weight.device).float() if half else value.to(weight.device)


def _call_with(model: nn.Module, named: dict[str, Any], others: dict[str, Any]) -> Any:
    """Only a call can show which of the `others` go through `**kwargs` to nowhere."""
    try:
        return model(**named, **others)
    except TypeError as error:
        kept = {k: v for k, v in others.items() if f"argument {k!r}" not in str(error)}
        if len(kept) == len(others):
            raise
        return _call_with(model, named, kept)


def _parameters(model: nn.Module) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(unwrapped(model).forward).parameters


def _required(model: nn.Module) -> int:
    """How many positional arguments `forward` cannot do without."""
    return sum(
        p.default is p.empty and p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)
        for p in _parameters(model).values()
    )


def _is_causal(model: Any) -> bool:
    """Whether it is a causal `transformers` model, whose own loss shifts the labels by one."""
    generates = getattr(model, "can_generate", lambda: hasattr(model, "generate"))()
    return generates and getattr(getattr(model, "config", None), "is_encoder_decoder", 1) is False
