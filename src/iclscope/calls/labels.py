"""What a batch says of a model's predictions: which positions count, and their right answers."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float
from torch import Tensor, nn

from iclscope.calls.batches import LABEL_KEYS, MASK_KEYS, required_inputs, tensors_in
from iclscope.calls.isolation import unwrapped
from iclscope.errors import UserError

IGNORED = -100  # The label that `cross_entropy` skips by default.


def supervised(model: nn.Module, batch: Any, shape: Sequence[int]) -> Bool[Tensor, "..."]:
    """Which of the positions `shape` the batch does not exclude.

    A mask entry and labels of -100 both count, where they have one value a position.
    """
    virtual = virtual_tokens(model, batch, shape)
    own_shape = _own_shape(shape, virtual)
    masks, labels = _masks_and_labels(batch)

    def padded(marks: Tensor) -> Tensor:
        return F.pad(marks.cpu(), (virtual, 0)) if virtual else marks.cpu()

    keep = padded(torch.ones(own_shape, dtype=torch.bool))
    for mask in masks:
        if mask.shape == own_shape:
            keep &= padded(mask != 0)
    may_need_shift = isinstance(batch, Mapping) and _is_causal(model)
    for label in labels:
        if label.shape != own_shape:
            continue
        is_labelled = padded(label.long() != IGNORED)
        if may_need_shift and _alignment(label.long(), _tokens_of(batch)) != "next tokens":
            is_labelled = F.pad(is_labelled[..., 1:], (0, 1))
        keep &= is_labelled
    return keep


def virtual_tokens(model: nn.Module, batch: Any, shape: Sequence[int]) -> int:
    """How many of the positions `shape` a PEFT prompt adapter has put before the batch's own."""
    tokens = next((tensor for tensor in tensors_in(batch) if tensor.ndim > 1), None)
    if tokens is None or len(shape) != 2 or shape[1] <= tokens.shape[1]:
        return 0
    has_prompt_adapter = any(name.endswith("prompt_encoder") for name, _ in model.named_modules())
    return shape[1] - tokens.shape[1] if has_prompt_adapter else 0


def is_all_input(model: nn.Module, batch: Any) -> bool:
    """Whether the model takes every item of the batch, so that none of them is a target."""
    return isinstance(batch, tuple | list) and len(batch) <= required_inputs(model)


def has_class_labels(model: nn.Module, batch: Any) -> bool:
    """Whether the batch is the one input that the model takes, and a row of whole numbers."""
    if not (isinstance(batch, tuple | list) and len(batch) == 2 and required_inputs(model) == 1):
        return False
    labels = batch[1]
    return isinstance(labels, Tensor) and labels.ndim == 1 and labels.dtype == torch.long


def targets_of(
    batch: Any, shape: Sequence[int], outputs: int, *, broadcast: bool = False
) -> Float[Tensor, "*shape outputs"] | None:
    """A target for each output at each of the positions `shape`, if the batch has them.

    With `broadcast`, one target for a whole sequence serves for all its positions.
    """
    targets = _labels_of_size(batch, torch.Size(shape).numel() * outputs)
    if targets is not None:
        return targets.float().reshape(*shape, outputs)
    if not broadcast or len(shape) != 2:
        return None
    targets = _labels_of_size(batch, shape[0] * outputs)
    if targets is None or (targets.shape == tuple(shape) and not targets.is_floating_point()):
        return None  # Sequences that are as long as there are classes have a class a position.
    return targets.float().reshape(shape[0], 1, outputs).expand(*shape, outputs)


def classes_of(model: nn.Module, batch: Any, shape: Sequence[int], classes: int) -> Tensor | None:
    """The right class at each of the positions `shape`, or NaN. None if the batch does not say.

    A causal `transformers` model predicts the next token, with or without labels. So does any model
    whose labels are its own tokens. Labels that are already the next tokens are not shifted again.
    """
    if is_all_input(model, batch):
        return None
    virtual = virtual_tokens(model, batch, shape)
    own_shape = _own_shape(shape, virtual)
    tokens = _tokens_of(batch)
    if tokens is not None and (len(own_shape) != 2 or tokens.shape != own_shape):
        tokens = None  # The input is no text with a prediction at each token.
    labels = _hard_labels(batch, own_shape, classes)
    if labels is None and _is_causal(model):
        labels = tokens
    if labels is None:
        return None

    is_known = labels != IGNORED
    is_no_class = (labels < 0) | (labels >= classes) | (labels != labels.long())
    if is_no_class[is_known].any():
        return None
    answers = labels.cpu().double().masked_fill(~is_known.cpu(), torch.nan)
    if tokens is not None and _needs_shift(model, batch, labels, tokens):
        mask = batch.get("attention_mask") if isinstance(batch, Mapping) else None
        if mask is not None:
            answers = answers.masked_fill(mask.cpu() == 0, torch.nan)
        answers = F.pad(answers[:, 1:], (0, 1), value=torch.nan)
    return F.pad(answers, (virtual, 0), value=torch.nan) if virtual else answers


def _own_shape(shape: Sequence[int], virtual: int) -> torch.Size:
    """The positions `shape`, without those of a prompt adapter."""
    return torch.Size((shape[0], shape[1] - virtual) if virtual else shape)


def _masks_and_labels(batch: Any) -> tuple[list[Tensor], list[Tensor]]:
    def entries(part: Any, keys: tuple[str, ...]) -> list[Tensor]:
        values = [part.get(key) for key in keys] if isinstance(part, Mapping) else []
        return [value for value in values if isinstance(value, Tensor)]

    if isinstance(batch, tuple | list) and batch:
        labels = [item for item in batch[1:2] if isinstance(item, Tensor)]
        return entries(batch[0], MASK_KEYS), labels
    return entries(batch, MASK_KEYS), entries(batch, LABEL_KEYS)


def _labels_of_size(batch: Any, count: int) -> Tensor | None:
    """A dict's labels or a tuple's last item, if that is a tensor of `count` values."""
    candidates = []
    if isinstance(batch, Mapping):
        candidates = [batch.get(key) for key in LABEL_KEYS]
    elif isinstance(batch, tuple | list) and len(batch) > 1:
        candidates = [batch[-1]]
    for candidate in candidates:
        if isinstance(candidate, Tensor) and candidate.numel() == count:
            return candidate
    return None


def _hard_labels(batch: Any, shape: torch.Size, classes: int) -> Tensor | None:
    """The batch's class at each position. Of soft labels, the likeliest class counts."""
    labels = _labels_of_size(batch, shape.numel())
    if labels is not None:
        return labels.reshape(shape)
    soft_labels = _labels_of_size(batch, shape.numel() * classes)
    return None if soft_labels is None else soft_labels.reshape(*shape, classes).argmax(-1)


def _tokens_of(batch: Any) -> Tensor | None:
    tokens = batch.get("input_ids") if isinstance(batch, Mapping) else None
    return next(tensors_in(batch), None) if tokens is None else tokens


def _alignment(
    labels: Tensor, tokens: Tensor | None
) -> Literal["same tokens", "next tokens"] | None:
    """Which tokens most of a language model's labels repeat, or None if they repeat neither."""
    if tokens is None or tokens.shape != labels.shape or tokens.ndim != 2:
        return None
    same = _agreement(labels, tokens)
    following = _agreement(labels[:, :-1], tokens[:, 1:])
    if max(same, following) <= 0.5:
        return None
    return "same tokens" if same >= following else "next tokens"


def _agreement(labels: Tensor, tokens: Tensor) -> float:
    """The share of the known labels that equal their token."""
    matches = (labels.cpu() == tokens.cpu())[labels.cpu() != IGNORED]
    return matches.double().mean().item() if len(matches) else 1.0


def _needs_shift(model: nn.Module, batch: Any, labels: Tensor, tokens: Tensor) -> bool:
    """Whether the answer at a position is the label of the position after it."""
    if not (_is_causal(model) and isinstance(batch, Mapping)):
        is_known = labels != IGNORED
        return torch.equal(labels[is_known], tokens[is_known].to(labels))
    alignment = _alignment(labels, tokens)
    if alignment is None:
        raise UserError(
            "The labels are neither the input tokens nor the next ones, so it is not clear which "
            "prediction each belongs to. Pass (batch, targets) with no labels in batch, where "
            "targets[:, t] is the right answer for the model's output at position t."
        )
    return alignment == "same tokens"


def _is_causal(model: nn.Module) -> bool:
    """Whether it is a causal `transformers` model, whose own loss shifts the labels by one."""
    inner: Any = unwrapped(model)
    generates = (
        inner.can_generate() if hasattr(inner, "can_generate") else hasattr(inner, "generate")
    )
    config = getattr(inner, "config", None)
    return generates and getattr(config, "is_encoder_decoder", None) is False
