"""Copying a fixed set of prompts out of whatever holds a user's data."""

import copy
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset

from iclscope.calls.batches import batches_in, is_one_batch, size, take, tensors_in
from iclscope.errors import UserError
from iclscope.seeds import stream

# The default limit on what is kept is whichever of these comes first.
KEPT_PROMPTS = 1024
_KEPT_TOKENS = 2**16
# The same for one forward pass, where it is we who cut the data into batches.
_PASS_PROMPTS = 256
_PASS_TOKENS = 2**13


def collect(source: Any, model: nn.Module, name: str, limit: int | None) -> list[Any]:
    """Batches of up to `limit` copied prompts: a loader's first, or else a fixed random choice.

    The first dimension of a tensor counts prompts. Iterating can draw on the global generators.
    """
    batches = []
    count = 0
    with ExitStack() as stack:
        for batch in _batches(source, model, name, limit, stack):
            if size(batch) == 0:
                continue
            if isinstance(batch, Mapping) and getattr(batch.get("input_ids"), "ndim", 2) < 2:
                raise UserError(
                    f"{name} gives single examples, not batches. Pass a DataLoader over it."
                )
            most = limit or _prompts_within(batch, KEPT_PROMPTS, _KEPT_TOKENS)
            wanted = max(1, min(size(batch), most - count))
            batches.append(take(batch, torch.arange(wanted)))
            count += size(batch)
            if count >= most:
                break
    if not batches:
        raise UserError(
            f"{name} is empty. Pass a tensor, a tuple, a dict or a loader with prompts in it. A "
            "generator is empty after one use, and drop_last=True can leave a small loader empty."
        )
    return batches


def with_labels(held_out: Any, labels: Any) -> Any:
    """A `Monitor`'s argument `held_out`, joined with its `labels` if those were given apart."""
    if labels is None or isinstance(labels, bool):
        return held_out
    is_one_piece = isinstance(held_out, Tensor | np.ndarray | Mapping)
    if is_one_piece and isinstance(labels, Tensor | np.ndarray | list):
        labels = torch.as_tensor(labels)
        inputs = held_out if isinstance(held_out, Mapping) else torch.as_tensor(held_out)
        if labels.shape[:1] == (size(inputs),):
            return {**inputs, "labels": labels} if isinstance(inputs, Mapping) else (inputs, labels)
    raise UserError(
        "labels does not go with held_out. Pass a tensor with a row for each prompt of one tensor "
        "or dict, or labels=True if the batches of held_out carry their own."
    )


def _batches(
    source: Any, model: nn.Module, name: str, limit: int | None, stack: ExitStack
) -> Iterable[Any]:
    if isinstance(source, np.ndarray):
        source = torch.as_tensor(source)
    if is_one_batch(source, model):
        at_once = _prompts_within(source, _PASS_PROMPTS, _PASS_TOKENS)
        return (take(source, rows) for rows in _shuffled(size(source)).split(at_once))
    if isinstance(source, tuple | list):
        return source
    if isinstance(source, Dataset) and not isinstance(source, IterableDataset):
        order = _shuffled(len(source))  # type: ignore[arg-type]
        source = Subset(source, order[: limit or KEPT_PROMPTS].tolist())
    if isinstance(source, DataLoader):
        source = _borrowed(source, stack)
    return batches_in(source, model, name)


def _shuffled(count: int) -> Tensor:
    return torch.randperm(count, generator=stream(0, "prompts"))


def _borrowed(loader: DataLoader, stack: ExitStack) -> DataLoader:
    """A copy of a loader that training may use too, whose workers and generators do not move on."""
    for owner in (loader, loader.sampler, getattr(loader.batch_sampler, "sampler", None)):
        generator = getattr(owner, "generator", None)
        if isinstance(generator, torch.Generator):
            stack.callback(generator.set_state, generator.get_state())
    borrowed = copy.copy(loader)
    borrowed._iterator = None
    return borrowed


def _prompts_within(batch: Any, prompts: int, tokens: int) -> int:
    """How many such prompts stay within both bounds. Whole numbers are taken for tokens."""
    first = next(tensors_in(batch), None)
    if first is None or first.is_floating_point() or first.ndim < 2:
        return prompts
    return max(1, min(prompts, tokens // max(1, first.shape[1])))
