"""What a model returns, as a draw of a likelihood: logits, probabilities, or real numbers."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from iclscope.calls.batches import Forward, size, tensors_in
from iclscope.calls.isolation import uncompiled, unwrapped
from iclscope.errors import UserError
from iclscope.likelihoods import BERNOULLI, CATEGORICAL, GAUSSIAN, Likelihood, likelihood_named
from iclscope.uncertainty import float64

Noise = Float[Tensor, "*outputs"]  # One variance, or one for each output, in float64.

_PROBLEMS = {"regression": GAUSSIAN, "multi_label_classification": BERNOULLI}
_PRODUCTS = ("linear", "matmul", "__matmul__", "addmm", "mm", "einsum")
_CONVOLUTIONS = ("conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d")


class AmbiguousOutputWarning(UserWarning):
    """An output could be read under either of two likelihoods."""


@dataclass(frozen=True)
class OutputForm:
    """How one model writes its predictions. Called on an output, it gives the draw."""

    likelihood: Likelihood
    noise: Noise | None = None
    probabilities: bool = False
    class_axis: int = -1

    def __call__(self, output: Any) -> Any:
        if self.likelihood.real:
            return moments_of(output, self.noise)
        values = logits_of(output).movedim(self.class_axis, -1)
        if self.probabilities:
            values = values.to(torch.promote_types(values.dtype, torch.float32))
            values = values.logit() if self.likelihood.independent else values.log()
        return self.likelihood.draw(values)


def output_form(
    model: nn.Module, forward: Forward, batch: Any, asked: Likelihood | None
) -> OutputForm:
    """Watch one forward pass, to see whether the model gives one logit or several, and whether it
    has turned them into probabilities. Numbers need no pass."""
    if asked and asked.real:
        return OutputForm(asked)
    with uncompiled(), _Watch() as watch:
        output = forward(model, batch)
    values, axis = logits_of(output), -1
    whole = values.numel() == watch.count
    if whole and values.ndim > 2 and watch.width == values.shape[1]:
        axis = 1 if watch.convolved or watch.width != values.shape[-1] else -1
    bounded = bool(((values >= 0) & (values <= 1)).all())
    rounding = 1e-4 + 4 * torch.finfo(values.dtype).eps
    width = values.shape[axis] if values.ndim else 1
    sigmoid = bounded and watch.sigmoid
    softmax = bounded and width > 1 and bool(((values.sum(axis) - 1).abs() < rounding).all())
    softmax &= not sigmoid
    # One value a prompt. Only an input with no batch axis gives the classes of one prompt.
    squeezed = values.ndim == 1 and (watch.width == 1 or len(values) == size(batch) != watch.width)
    single = width == 1 or (squeezed and not softmax)
    likelihood = asked or implied(model, output, single, sigmoid)
    if not asked and not likelihood.independent and whole and watch.width == 1 and not softmax:
        warnings.warn(
            f"The model's last layer has one output, and the {width} values along the last axis "
            "are taken for the logits of rival classes. Pass likelihood='bernoulli' if each is a "
            "logit of its own, or likelihood='categorical' to confirm.",
            AmbiguousOutputWarning,
            stacklevel=4,
        )
    require_fit(likelihood, 1 if single else width, softmax, sigmoid)
    if bounded and likelihood.independent and not (sigmoid or watch.count):
        raise UserError(
            "The model's outputs lie between 0 and 1, and its layers cannot be seen, so they could "
            "be logits or probabilities. Pass the nn.Module that it was exported from."
        )
    return OutputForm(likelihood, None, sigmoid or softmax, axis)


def implied(model: nn.Module, output: Any, single: bool, sigmoid: bool) -> Likelihood:
    """The likelihood of a classifier that names none. `single` says that it gives one logit."""
    if (known := declared(model)) is GAUSSIAN or (single and is_pair(output)):
        raise UserError(
            "The model seems to give real numbers. Pass noise_variance, or likelihood='gaussian' "
            "if it returns a (mean, variance) pair. For a logit, pass likelihood='bernoulli'."
        )
    return known or (BERNOULLI if single or sigmoid else CATEGORICAL)


def declared(model: nn.Module) -> Likelihood | None:
    """By the `problem_type` of a `transformers` classifier."""
    config = getattr(unwrapped(model), "config", None)
    return _PROBLEMS.get(str(getattr(config, "problem_type", None)))


def require_fit(likelihood: Likelihood, outputs: int, softmax: bool, sigmoid: bool) -> None:
    """Refuse a likelihood that cannot be the model's."""
    if outputs == 1 and not likelihood.independent:
        fact = "has one output"
    elif softmax and likelihood.independent:
        fact = "ends in a softmax"
    elif sigmoid and likelihood is not BERNOULLI:
        fact = "ends in a sigmoid"
    else:
        return
    raise UserError(
        f"likelihood={likelihood.name!r} does not fit a model that {fact}. Pass 'bernoulli' for "
        "yes-or-no logits, 'categorical' for rival classes, or 'gaussian' for a linear output."
    )


def checked_options(
    likelihood: str | None, noise_variance: Any, *, zero: bool = False
) -> tuple[Likelihood | None, Noise | None]:
    """A user's arguments of these names. `zero` allows a variance of 0."""
    asked = None if likelihood is None else likelihood_named(likelihood)
    if noise_variance is None:
        return asked, None
    if asked and not asked.real:
        raise UserError(f"likelihood={likelihood!r} has no noise_variance. Pass one of the two.")
    try:
        given = isinstance(noise_variance, Tensor)
        noise = float64(noise_variance) if given else torch.tensor(noise_variance, dtype=float)  # type: ignore[arg-type]
    except (TypeError, ValueError, RuntimeError):
        noise = torch.tensor(torch.nan)
    noise = noise.detach().cpu().squeeze()
    if noise.ndim > 1 or not (noise.isfinite() & (noise >= 0 if zero else noise > 0)).all():
        raise UserError(
            f"noise_variance={noise_variance} is not positive and finite. Pass the variance of the "
            "targets around the model's predictions: one number, or one for each output."
        )
    return GAUSSIAN, noise


def noise_for(noise: Noise, outputs: int) -> Noise:
    if noise.ndim and len(noise) != outputs:
        raise UserError(
            f"noise_variance has {len(noise)} values, and the model {outputs} outputs. Pass one "
            "number, or one for each output."
        )
    return noise


def logits_of(output: Any) -> Tensor:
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


def moments_of(output: Any, noise: Noise | None) -> tuple[Tensor, Tensor]:
    """A regressor's mean and variance. Without `noise` the output must be that pair."""
    if noise is not None:
        mean = logits_of(output)
        return mean, noise_for(noise, mean.shape[-1] if mean.ndim else 1)
    if not (isinstance(output, tuple) and len(output) == 2):
        raise TypeError(
            "The model gives no (mean, variance) pair. Pass noise_variance, or return "
            "such a pair from forward=lambda model, batch: ..."
        )
    mean, variance = output
    variance = variance if isinstance(variance, Tensor) else mean.new_tensor(variance)
    if (variance < 0).any():
        raise UserError(
            "The second item of the model's output is negative, so it is no variance. If it is a "
            "log-variance, return its exp() from forward=lambda model, batch: ..."
        )
    alike = variance.numel() == mean.numel()
    return mean, variance.reshape(mean.shape) if alike else variance.expand(mean.shape)


def is_pair(output: Any) -> bool:
    """Whether it has the shape of a mean and a variance."""
    if not (isinstance(output, tuple) and len(output) == 2):
        return False
    return all(isinstance(t, Tensor) for t in output) and output[0].numel() == output[1].numel()


def predictions_in(output: Any) -> list[Tensor]:
    """The tensors of an output that could be its prediction."""
    logits = (
        output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", None)
    )
    found = tensors_in(output if logits is None else logits)
    return [tensor for tensor in found if tensor.ndim and tensor.is_floating_point()]


class _Watch(TorchFunctionMode):
    """The `width` of the last layer that ran, the `count` of its values, and what followed it."""

    width = count = 0
    convolved = sigmoid = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **kwargs or {}), getattr(func, "__name__", "")
        if name in (*_PRODUCTS, *_CONVOLUTIONS) and result.ndim:
            self.convolved, self.sigmoid = name in _CONVOLUTIONS, False
            self.width, self.count = result.shape[1 if self.convolved else -1], result.numel()
        elif name in ("sigmoid", "sigmoid_", "special_expit"):
            self.sigmoid = True
        return result
