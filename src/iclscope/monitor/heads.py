"""Finding the layer that makes a model's prediction, and reading the features that enter it."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from jaxtyping import Bool, Float
from torch import Tensor, nn

from iclscope.errors import NonFiniteError, UserError
from iclscope.monitor.batches import tensors_in
from iclscope.posteriors.calls import Forward, supervised

Mask = Callable[[Any], Any]


class Tapped(NamedTuple):
    """What a head receives, which positions count, and the model's own variance if it gives one."""

    features: Float[Tensor, "*batch d"]
    keep: Bool[Tensor, "*batch"]
    variance: Float[Tensor, "*batch outputs"] | None


class _Reached(BaseException):
    """Ends a forward pass at the head. A model's own `except Exception` lets it through."""


@dataclass(frozen=True)
class Tap:
    """`picks`: the model returns one of the head's positions. `varies`: and a variance."""

    model: nn.Module
    head: nn.Linear
    forward: Forward
    mask: Mask | None
    picks: bool
    varies: bool

    def __call__(self, batch: Any) -> Tapped:
        """Unless the output is needed the pass ends at the head, whose logits can be huge."""
        inputs: list[Tensor] = []
        logits: list[Tensor] = []

        def before(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            inputs.append(args[0] if args else kwargs["input"])
            if not (self.picks or self.varies):
                raise _Reached

        with (
            self.head.register_forward_pre_hook(before, with_kwargs=True),
            self.head.register_forward_hook(lambda _, __, result: logits.append(result)),
        ):
            try:
                output = self.forward(self.model, batch)
            except _Reached:
                output = None
        if not inputs:
            raise UserError("The model no longer calls head. Make a new Monitor with its new one.")
        features = torch.atleast_2d(inputs[0])
        shape = features.shape[:-1]
        if self.mask:
            keep = torch.as_tensor(self.mask(batch))
        elif self.picks:
            keep = _picked(logits[0], _predictions(output)[0])
        else:
            marked = supervised(self.model, batch, shape)
            keep = torch.ones(shape) if marked is None else marked
        if keep.shape != shape and keep.shape != shape[1:]:
            raise UserError(
                f"The mask has shape {tuple(keep.shape)}, but the head predicts at {tuple(shape)} "
                "positions. Return one value for each of those."
            )
        variance = output[1].reshape(*shape, -1) if self.varies else None
        return Tapped(features, keep.to(features.device, torch.bool).expand(shape), variance)


def find_tap(
    model: nn.Module, head: Any, forward: Forward, mask: Mask | None, batch: Any, name: str
) -> Tap:
    """Run `batch`, which comes from the argument `name`, to find the head or to check `head`."""
    names = {part: key for key, part in model.named_modules() if isinstance(part, nn.Linear)}
    calls, output = _trace(model, list(names), forward, batch, name)
    predictions = _predictions(output)
    once = {layer: results[0] for layer, results in calls.items() if len(results) == 1}
    exact = [
        layer for layer, result in once.items() if any(_returned(result, p) for p in predictions)
    ]
    alike = [
        layer for layer, result in once.items() if any(_shaped(result, p) for p in predictions)
    ]
    # After the head may come a softmax or a temperature, and then only its place gives it away.
    likely = exact or [layer for layer in alike if layer is list(calls)[-1]]

    def advice() -> str:
        options = [f"head=model.get_submodule({names[layer]!r})" for layer in likely or once]
        if options:
            return f"Pass {' or '.join(options[-3:] if likely else options[-1:])}."
        return "The model must make its prediction with an nn.Linear that it calls once."

    if head is None:
        if len(likely) != 1:
            fact = "Several layers give" if likely else "No nn.Linear clearly gives"
            raise UserError(f"{fact} the model's output, so the head was not found. {advice()}")
        head = likely[0]
    elif not isinstance(head, nn.Linear) or head not in names:
        raise UserError(f"head is not an nn.Linear of this model. {advice()}")
    elif head not in once:
        raise UserError(
            f"The model called head {len(calls.get(head, ()))} times in one forward pass, and it "
            f"must be once. {advice()}"
        )
    elif likely and head not in likely:
        raise UserError(
            f"head ({names[head]}) is an inner layer: the model's output comes from "
            f"{names[likely[-1]]}. {advice()}"
        )
    result = once[head]
    if not result.isfinite().all():
        raise NonFiniteError(
            f"The model's outputs on {name} hold NaN or inf. Pass finite inputs with no wholly "
            "masked prompt, and a model that has not diverged."
        )
    picks = bool(predictions) and _picks(result, predictions[0])
    return Tap(model, head, forward, mask, picks and not mask, _varies(output, result, calls))


def _trace(
    model: nn.Module, layers: list[nn.Linear], forward: Forward, batch: Any, name: str
) -> tuple[dict[nn.Linear, list[Tensor]], Any]:
    """Each layer's results, in the order of their last calls, and the model's output."""
    calls: dict[nn.Linear, list[Tensor]] = {}

    def record(layer: Any, _: Any, result: Tensor) -> None:
        calls[layer] = [*calls.pop(layer, []), result]

    with ExitStack() as stack:
        for layer in layers:
            stack.enter_context(layer.register_forward_hook(record))
        try:
            return calls, forward(model, batch)
        except Exception as error:
            held = ", ".join(f"{tuple(t.shape)} {t.dtype}" for t in tensors_in(batch))
            raise UserError(
                f"The model cannot run on {name}, whose batches are a {type(batch).__name__} of "
                f"{held or 'no tensors'} ({type(error).__name__}: {error}). Pass batches as the "
                "model takes them, with prompts along the first dimension, or pass "
                "forward=lambda model, batch: ... to unpack them."
            ) from error


def _predictions(output: Any) -> list[Tensor]:
    """The tensors of an output that could be its prediction."""
    logits = (
        output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", None)
    )
    found = tensors_in(output if logits is None else logits)
    return [tensor for tensor in found if tensor.ndim and tensor.is_floating_point()]


def _shaped(result: Tensor, prediction: Tensor) -> bool:
    return result.numel() == prediction.numel() or result.shape[-1] == prediction.shape[-1]


def _returned(result: Tensor, prediction: Tensor) -> bool:
    if result.numel() != prediction.numel():
        return _picks(result, prediction)
    return torch.equal(result.flatten().to(prediction), prediction.flatten())


def _picks(result: Tensor, prediction: Tensor) -> bool:
    """Whether `prediction` is one position of each prompt, as in `logits[:, -1]`."""
    if result.ndim != 3 or result.shape[1] == 1 or result[:, 0].numel() != prediction.numel():
        return False
    return bool(_picked(result, prediction).any(1).all())


def _picked(
    result: Float[Tensor, "batch length classes"], prediction: Tensor
) -> Bool[Tensor, "batch length"]:
    """The last position that equals the prediction."""
    equal = (result.to(prediction) == prediction.reshape(len(result), 1, -1)).all(-1)
    return equal & (equal.flip(1).cumsum(1).flip(1) == 1)


def _varies(output: Any, result: Tensor, calls: dict[nn.Linear, list[Tensor]]) -> bool:
    """Whether the output is a (mean, variance) pair. A layer's raw result is not a variance."""
    if not (isinstance(output, tuple) and len(output) == 2 and isinstance(output[1], Tensor)):
        return False
    raw = any(_returned(results[-1], output[1]) for results in calls.values())
    return output[1].numel() == result.numel() and bool((output[1] > 0).all()) and not raw
