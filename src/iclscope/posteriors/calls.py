"""Calling somebody else's model on somebody else's batch, and leaving both as they were."""

import inspect
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from jaxtyping import Bool, Float
from torch import Tensor, nn

Forward = Callable[[nn.Module, Any], Any]

LABELS = ("labels", "label", "targets", "target", "y")
_MASKS = ("loss_mask", "mask", "attention_mask")
_IGNORED = -100  # The label that `cross_entropy` skips by default.


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Evaluation mode with no gradients. Afterwards each submodule has its own mode back."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module, mode in modes:
            module.training = mode


def call(model: nn.Module, batch: Any) -> Any:
    """Run `model` on a tensor, on the first items of a tuple, or on the entries of a dict.

    A tuple gives as many items as `forward` requires. A dict's entries go in by name. If `forward`
    names none of them, it is given the dict itself, or failing that the dict's only input.
    """
    device = next(model.parameters()).device
    while isinstance(batch, tuple | list) and batch:
        if isinstance(batch[0], Tensor) and 1 < (count := _required(model)) <= len(batch):
            return model(*(x.to(device) if isinstance(x, Tensor) else x for x in batch[:count]))
        batch = batch[0]
    if isinstance(batch, Tensor):
        return model(batch.to(device))
    if not isinstance(batch, Mapping):
        raise TypeError(
            f"A batch of type {type(batch).__name__} holds no input for the model. Use a tensor, "
            "a tuple or a dict, or pass forward=lambda model, batch: ..."
        )
    moved = {k: v.to(device) if isinstance(v, Tensor) else v for k, v in batch.items()}
    parameters = inspect.signature(model.forward).parameters
    required = {name for name, p in parameters.items() if p.default is p.empty}
    named = {k: v for k, v in moved.items() if k in required or k in parameters.keys() - LABELS}
    if named:
        return model(**named)
    inputs = {k: v for k, v in moved.items() if isinstance(v, Tensor) and k not in LABELS}
    if any(p.kind is p.VAR_KEYWORD for p in parameters.values()):  # A wrapper, such as DDP.
        return model(**{k: v for k, v in inputs.items() if k != "loss_mask"})
    try:
        return model(moved)
    except (TypeError, AttributeError) as error:
        candidates = [v for k, v in inputs.items() if k not in _MASKS]
        if len(candidates) == 1:
            return model(candidates[0])
        raise TypeError(
            f"The model's forward({', '.join(parameters)}) takes none of the batch's keys "
            f"({', '.join(map(str, batch))}). Pass forward=lambda model, batch: ..."
        ) from error


def _required(model: nn.Module) -> int:
    """How many positional arguments `forward` cannot do without."""
    return sum(
        p.default is p.empty and p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)
        for p in inspect.signature(model.forward).parameters.values()
    )


def moments_of(output: Any, noise_variance: float | None) -> tuple[Tensor, Tensor | float]:
    """A regressor's mean and variance. Without `noise_variance` the output must be that pair."""
    if noise_variance is not None:
        if not 0 <= noise_variance < math.inf:
            raise ValueError(f"noise_variance={noise_variance} is not a finite number from 0 up.")
        return logits_of(output), noise_variance
    if isinstance(output, tuple) and len(output) == 2:
        return output
    raise TypeError(
        "The model gives no (mean, variance) pair. Pass noise_variance, or return "
        "such a pair from forward=lambda model, batch: ..."
    )


def logits_of(output: Any) -> Float[Tensor, "*batch classes"]:
    """The logits in a model's output: a tensor, its `logits`, or its first item."""
    if isinstance(output, Mapping):
        output = output.get("logits")
    elif hasattr(output, "logits"):
        output = output.logits
    elif isinstance(output, tuple | list):
        output = output[0]
    if not isinstance(output, Tensor):
        raise TypeError(
            "The model's output holds no logits. Pass forward=lambda model, batch: ..., "
            "and return them from it."
        )
    return output


def supervised(model: nn.Module, batch: Any, shape: torch.Size) -> Bool[Tensor, "..."] | None:
    """The positions that a batch marks as supervised, or None if it marks none.

    A mask entry and labels of -100 both count, where they have one value a position.
    """
    if isinstance(batch, Mapping):
        masks, labels = ([batch.get(key) for key in keys] for keys in (_MASKS, LABELS))
    elif isinstance(batch, tuple | list):
        masks, labels = [], list(batch[1:2])
    else:
        return None

    def fitting(values: list[Any]) -> list[Tensor]:
        return [v for v in values if isinstance(v, Tensor) and v.shape == shape]

    marks = [mask != 0 for mask in fitting(masks)]
    for label in fitting(labels):
        mark = label.long() != _IGNORED
        if isinstance(batch, Mapping) and _shifts_labels(model):
            mark = nn.functional.pad(mark[..., 1:], (0, 1))
        marks.append(mark)
    return torch.stack(marks).all(0) if marks else None


def _shifts_labels(model: Any) -> bool:
    """A causal `transformers` model scores position t against label t + 1."""
    config = getattr(model, "config", None)
    return hasattr(model, "generate") and getattr(config, "is_encoder_decoder", None) is False
