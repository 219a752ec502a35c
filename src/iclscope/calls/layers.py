"""A model's linear layers, with or without an adapter around them, and their effective weights."""

from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor, nn

from iclscope.calls.batches import Forward
from iclscope.calls.isolation import uncompiled
from iclscope.calls.outputs import predictions_in
from iclscope.errors import UserError

_WRAPPED = ("base_layer", "original_module", "token_adapter")  # Where PEFT keeps a layer.
_STRETCH = 2**8  # Inputs this large keep a weight's digits from being lost beside the bias.
_MERGE = "Merge its adapter into the weights, or pass the plain nn.Linear that ends it."


class LayerSample(NamedTuple):
    """Some inputs of a layer, and what it made of them."""

    features: Float[Tensor, "rows inputs"]
    result: Float[Tensor, "rows outputs"]


class LayerResults(NamedTuple):
    """The last result of each linear layer that ran, in their order, and the model's output."""

    results: dict[nn.Module, Tensor]
    output: Any

    def returned_in(self, output: Any) -> list[nn.Module]:
        """The layers whose result is in `output` as it stands."""
        predictions = predictions_in(output)
        return [
            layer
            for layer, result in self.results.items()
            if any(_hold_same_values(result, prediction) for prediction in predictions)
        ]


def linear_layers(model: nn.Module) -> dict[nn.Module, str]:
    """Each linear layer with its name. An adapter and the layer that it wraps count as one."""
    layers: dict[nn.Module, str] = {}
    inner: set[nn.Module] = set()
    for name, module in model.named_modules():
        if module not in inner and isinstance(_innermost(module), nn.Linear):
            layers[module] = name
            inner.update(module.modules())
    return layers


def record_results(model: nn.Module, forward: Forward, batch: Any) -> LayerResults:
    """Run the model once, and note what each of its linear layers gives."""
    results: dict[nn.Module, Tensor] = {}

    def record(layer: nn.Module, _: Any, result: Tensor) -> None:
        results.pop(layer, None)  # A layer that runs again takes its later place in the order.
        results[layer] = result

    with ExitStack() as stack:
        stack.enter_context(uncompiled())
        for layer in linear_layers(model):
            stack.enter_context(layer.register_forward_hook(record))
        return LayerResults(results, forward(model, batch))


def is_linear(layer: nn.Module) -> bool:
    """Whether a layer has the sizes of a linear one, as quantised layers do too."""
    inner = _innermost(layer)
    return hasattr(inner, "in_features") and hasattr(inner, "out_features")


def weight_shape(layer: nn.Module) -> tuple[int, int]:
    """The shape of a linear layer's weights, with its bias as one more column."""
    inner = _innermost(layer)
    columns = inner.in_features + 1 if _has_bias(layer) else inner.in_features
    return inner.out_features, columns


def is_plain(layer: nn.Module) -> bool:
    """Whether a layer's `weight` and `bias` say all that it does."""
    if getattr(layer.forward, "__func__", None) is not nn.Linear.forward:
        return False
    is_hooked = layer._forward_hooks or layer._forward_pre_hooks
    return not is_hooked and type(layer.weight) in (Tensor, nn.Parameter)


def measure_weights(
    layer: nn.Module, name: str, sample: LayerSample, *, check: bool
) -> tuple[Tensor, Tensor | None]:
    """The weight and the bias of any linear map, from what it makes of zero and of each axis.

    With `check`, a layer is refused unless they give the result of its `sample`.
    """
    features, result = sample
    width = features.shape[-1]
    axes_and_zero = torch.eye(width + 1, width, dtype=features.dtype, device=features.device)
    try:
        with uncompiled():
            images = layer(_STRETCH * axes_and_zero[None])[0]
    except (RuntimeError, TypeError, ValueError, IndexError) as error:
        raise UserError(
            f"head ({name}) cannot run apart from the model ({error}). {_MERGE}"
        ) from error
    images = images.to(torch.promote_types(result.dtype, torch.float32))
    bias = images[-1]
    weight = (images[:-1] - bias).T / _STRETCH
    if check:
        inputs = features.to(weight)
        largest = (inputs.abs() @ weight.abs().T + bias.abs()).max()
        if (inputs @ weight.T + bias - result).abs().max() > relative_rounding(result) * largest:
            raise UserError(
                f"head ({name}), a {type(layer).__name__}, is not a linear map of its input. "
                f"{_MERGE}"
            )
    return weight, bias if _has_bias(layer) or bias.any() else None


def relative_rounding(tensor: Tensor) -> float:
    """The relative error that a layer may make in a result of this type."""
    return max(1e-4, 2 * torch.finfo(tensor.dtype).eps)


def _innermost(module: Any) -> Any:
    for name in _WRAPPED:
        if module._modules.get(name) is not None:
            return _innermost(module._modules[name])
    return module


def _has_bias(layer: nn.Module) -> bool:
    return getattr(_innermost(layer), "bias", None) is not None


def _hold_same_values(result: Tensor, prediction: Tensor) -> bool:
    if result.numel() != prediction.numel():
        return False
    return torch.equal(result.flatten().to(prediction), prediction.flatten())
