"""Finding the prediction in what a model returns, and turning it into a draw of its likelihood."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from iclscope.calls import meaning
from iclscope.calls.batches import Forward, size, tensors_in
from iclscope.calls.isolation import uncompiled
from iclscope.calls.meaning import Ending, Noise, OutputClues
from iclscope.errors import UserError
from iclscope.likelihoods import GAUSSIAN, Likelihood

_PRODUCTS = ("linear", "matmul", "__matmul__", "addmm", "mm", "einsum")
_CONVOLUTIONS = ("conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d")
_SIGMOIDS = ("sigmoid", "sigmoid_", "special_expit")


class AmbiguousOutputWarning(UserWarning):
    """An output could be read under either of two likelihoods."""


@dataclass(frozen=True)
class OutputForm:
    """How one model writes its predictions. Called on an output, it gives the draw."""

    likelihood: Likelihood
    noise: Noise | None = None
    ending: Ending = "logits"
    class_axis: int = -1

    @staticmethod
    def of_regressor(noise_variance: Any) -> "OutputForm":
        """The form of a model that gives a mean, or with None a mean and a variance."""
        return OutputForm(GAUSSIAN, meaning.asked_noise(noise_variance, allow_zero=True))

    def __call__(self, output: Any) -> Any:
        if self.likelihood.real:
            return moments_of(output, self.noise)
        values = prediction_of(output).movedim(self.class_axis, -1)
        return self.likelihood.draw(meaning.undo_ending(values, self.ending))


def output_form(
    model: nn.Module, forward: Forward, batch: Any, asked: Likelihood | None
) -> OutputForm:
    """The form of any model's output, found by watching one forward pass. Numbers need no pass."""
    if asked and asked.real:
        return OutputForm(asked)
    with uncompiled(), _LastLayer() as last_layer:
        output = forward(model, batch)
    values = prediction_of(output)
    class_axis = last_layer.class_axis(values)
    values = values.movedim(class_axis, -1)
    ending = meaning.ending_of(values, after_sigmoid=last_layer.then_sigmoid)
    outputs = values.shape[-1] if values.ndim else 1
    if ending != "softmax" and last_layer.gives_one_value_a_prompt(values, size(batch)):
        outputs = 1
        ending = "sigmoid" if ending == "sigmoid" else "logits"
    clues = OutputClues(outputs, ending, meaning.declared_likelihood(model), is_pair(output))
    likelihood = meaning.posterior_likelihood(clues, asked)

    from_single_logits = last_layer.width == 1 and last_layer.count == values.numel()
    if not asked and not likelihood.independent and from_single_logits and ending == "logits":
        warnings.warn(
            f"The model's last layer has one output, and the {outputs} values along the last axis "
            "are taken for the logits of rival classes. Pass likelihood='bernoulli' if each is a "
            "logit of its own, or likelihood='categorical' to confirm.",
            AmbiguousOutputWarning,
            stacklevel=4,
        )
    is_opaque = ending == "logits" and not last_layer.count
    if is_opaque and likelihood.independent and meaning.are_bounded(values):
        raise UserError(
            "The model's outputs lie between 0 and 1, and its layers cannot be seen, so they could "
            "be logits or probabilities. Pass the nn.Module that it was exported from."
        )
    return OutputForm(likelihood, None, ending, class_axis)


def prediction_of(output: Any) -> Tensor:
    """The prediction in a model's output: a tensor, its `logits`, or its first item but a loss."""
    if isinstance(output, Mapping):
        output = output.get("logits")
    elif hasattr(output, "logits"):
        output = output.logits
    elif isinstance(output, tuple | list):
        output = next(iter(predictions_in(output)), None)
    if not isinstance(output, Tensor) or not output.is_floating_point():
        raise TypeError(
            "The model's output holds no logits. Pass forward=lambda model, batch: ..., "
            "and return them from it."
        )
    return output


def predictions_in(output: Any) -> list[Tensor]:
    """All the tensors of an output that could be its prediction."""
    if isinstance(output, Mapping):
        logits = output.get("logits")
    else:
        logits = getattr(output, "logits", None)
    tensors = tensors_in(output if logits is None else logits)
    return [tensor for tensor in tensors if tensor.ndim and tensor.is_floating_point()]


def moments_of(output: Any, noise: Noise | None) -> tuple[Tensor, Tensor]:
    """A regressor's mean and variance. Without `noise`, the output must be that pair."""
    if noise is not None:
        mean = prediction_of(output)
        meaning.require_noise_fits(noise, mean.shape[-1] if mean.ndim else 1)
        return mean, noise
    if not (isinstance(output, tuple) and len(output) == 2):
        raise TypeError(
            "The model gives no (mean, variance) pair. Pass noise_variance, or return "
            "such a pair from forward=lambda model, batch: ..."
        )
    mean, variance = output
    if not isinstance(variance, Tensor):
        variance = mean.new_tensor(variance)
    meaning.require_variance(variance)
    if variance.numel() == mean.numel():
        return mean, variance.reshape(mean.shape)
    return mean, variance.expand(mean.shape)


def is_pair(output: Any) -> bool:
    """Whether an output has the shape of a mean and a variance."""
    if not (isinstance(output, tuple) and len(output) == 2):
        return False
    first, second = output
    are_tensors = isinstance(first, Tensor) and isinstance(second, Tensor)
    return are_tensors and first.numel() == second.numel()


class _LastLayer(TorchFunctionMode):
    """Notes the last matrix product or convolution that runs within it.

    Attributes:
        width: The number of its outputs at one position.
        count: The number of its values in all, or 0 if no such layer was seen.
        is_convolution: Whether its outputs lie along the axis of channels.
        then_sigmoid: Whether a sigmoid ran after it.
    """

    width = 0
    count = 0
    is_convolution = False
    then_sigmoid = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        name = getattr(func, "__name__", "")
        if name in (*_PRODUCTS, *_CONVOLUTIONS) and result.ndim:
            self.is_convolution = name in _CONVOLUTIONS
            self.width = result.shape[1 if self.is_convolution else -1]
            self.count = result.numel()
            self.then_sigmoid = False
        elif name in _SIGMOIDS:
            self.then_sigmoid = True
        return result

    def class_axis(self, values: Tensor) -> int:
        """The axis of the model's `values` along which this layer's outputs lie."""
        fits_channels = values.ndim > 2 and values.shape[1] == self.width
        if not fits_channels or values.numel() != self.count:
            return -1
        return 1 if self.is_convolution or values.shape[-1] != self.width else -1

    def gives_one_value_a_prompt(self, values: Tensor, prompts: int) -> bool:
        """Whether a flat output has a value for each prompt, and not one prompt's classes."""
        if values.ndim != 1:
            return False
        return self.width == 1 or (len(values) == prompts and prompts != self.width)
