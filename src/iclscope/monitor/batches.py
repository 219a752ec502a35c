"""From whatever holds a user's prompts to a short, fixed list of batches."""

import copy
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset

from iclscope.errors import UserError
from iclscope.posteriors.calls import LABELS
from iclscope.seeds import stream

_PROMPTS, _TOKENS = 1024, 2**16  # The default limit is whichever comes first.
_PASS_PROMPTS, _PASS_TOKENS = 256, 2**13


def collect(source: Any, name: str, limit: int | None) -> list[Any]:
    """Copies of up to `limit` prompts: a loader's first, or a fixed random choice of the rest.

    The first dimension of a tensor counts prompts. Iterating can draw on the global generators.
    """
    batches, count = [], 0
    with ExitStack() as stack:
        for batch in _batches(source, name, limit, stack):
            if size(batch) == 0:
                continue
            if isinstance(batch, Mapping) and getattr(batch.get("input_ids"), "ndim", 2) < 2:
                raise UserError(
                    f"{name} gives single examples, not batches. Pass a DataLoader over it."
                )
            most = limit or _fitting(batch, _PROMPTS, _TOKENS)
            batches.append(take(batch, torch.arange(max(1, min(size(batch), most - count)))))
            if (count := count + size(batch)) >= most:
                break
    if not batches:
        raise UserError(
            f"{name} is empty. Pass a tensor, a tuple, a dict or a loader with prompts in it. A "
            "generator is empty after one use, and drop_last=True can leave a small loader empty."
        )
    return batches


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


def targets_of(batch: Any, count: int) -> Tensor | None:
    """The batch's targets, if it has `count` of them."""
    if isinstance(batch, Mapping):
        found = [batch.get(key) for key in LABELS]
    else:
        found = list(batch[1:][-1:]) if isinstance(batch, tuple | list) else []
    return next((t for t in found if isinstance(t, Tensor) and t.numel() == count), None)


def _batches(source: Any, name: str, limit: int | None, stack: ExitStack) -> Iterable[Any]:
    if isinstance(source, np.ndarray):
        source = torch.as_tensor(source)
    if _is_one_batch(source):
        order = torch.randperm(size(source), generator=stream(0, "prompts"))
        at_once = _fitting(source, _PASS_PROMPTS, _PASS_TOKENS)
        return (take(source, rows) for rows in order.split(at_once))
    if isinstance(source, IterableDataset):
        return DataLoader(source, batch_size=32)
    if isinstance(source, Dataset):
        order = torch.randperm(len(source), generator=stream(0, "prompts"))  # type: ignore[arg-type]
        return DataLoader(Subset(source, order[: limit or _PROMPTS].tolist()), batch_size=32)
    if isinstance(source, DataLoader):
        # Training may use this loader too, so its generators and its workers must not move on.
        for owner in (source, source.sampler, getattr(source.batch_sampler, "sampler", None)):
            if isinstance(generator := getattr(owner, "generator", None), torch.Generator):
                stack.callback(generator.set_state, generator.get_state())
        source = copy.copy(source)
        source._iterator = None
    if isinstance(source, str | bytes) or not isinstance(source, Iterable):
        raise UserError(
            f"{name} is of type {type(source).__name__}, which holds no batches. Pass a tensor, a "
            "tuple or a dict of tensors, or a loader of them. Tokenise text first."
        )
    return source


def _is_one_batch(source: Any) -> bool:
    """Tells `(x, y)` from `x.split(64)`."""
    if not isinstance(source, tuple | list):
        return isinstance(source, Tensor | Mapping)
    if len(source) < 2 or not all(isinstance(part, Tensor) and part.ndim for part in source):
        return False
    pair = isinstance(source, tuple) and len(source) == 2
    # Batches of tokens may be padded to different lengths.
    kinds = {(t.dtype, t.shape[1:] if t.is_floating_point() else t.ndim) for t in source}
    return len(set(map(len, source))) == 1 and (pair or len(kinds) > 1)


def _fitting(batch: Any, prompts: int, tokens: int) -> int:
    """How many such prompts stay within both bounds. Whole numbers are taken for tokens."""
    first = next(tensors_in(batch), None)
    if first is None or first.is_floating_point() or first.ndim < 2:
        return prompts
    return max(1, min(prompts, tokens // max(1, first.shape[1])))
