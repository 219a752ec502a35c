"""Predictive entropy or variance, split into its aleatoric and epistemic parts."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TypeVar

import torch
from jaxtyping import Float
from torch import Tensor

from iclscope.errors import NonFiniteError

_BLOCK = 2**20  # Logits handled at once. It bounds the float64 working memory.


@dataclass(frozen=True)
class Uncertainty:
    """A prediction averaged over weight samples, and its entropy in nats.

    `total` is the entropy of the mean prediction, `aleatoric` the mean entropy of the samples'
    predictions, and `epistemic` the difference: the mutual information between the answer and
    the weights. `log_probs` is the mean prediction itself.
    """

    total: Float[Tensor, "*batch"]
    aleatoric: Float[Tensor, "*batch"]
    epistemic: Float[Tensor, "*batch"]
    log_probs: Float[Tensor, "*batch classes"]


@dataclass(frozen=True)
class Variance:
    """A real-valued prediction averaged over weight samples, and its variance.

    `aleatoric` is the mean of the samples' variances, `epistemic` the variance of their means, and
    `total` the sum of the two.
    """

    total: Float[Tensor, "*batch"]
    aleatoric: Float[Tensor, "*batch"]
    epistemic: Float[Tensor, "*batch"]
    mean: Float[Tensor, "*batch"]


Split = TypeVar("Split", Uncertainty, Variance)


def decompose(
    logits: Float[Tensor, "samples *batch classes"] | Iterable[Float[Tensor, "*batch classes"]],
) -> Uncertainty:
    """Split the entropy of the predictions of S weight samples. No label is needed.

    `logits` is one tensor with the samples first, or any iterable of one tensor per sample; from
    a generator, memory does not grow with S. A logit of -inf masks its class.

    The sums are in float64, so an epistemic part of 1e-6 survives beside an aleatoric part of 2.
    The result is float64 if the logits are, and float32 otherwise. It carries no gradient.
    """
    if isinstance(logits, Tensor):
        if logits.ndim < 2:
            raise ValueError(
                f"decompose needs samples × … × classes, but got shape {tuple(logits.shape)}. "
                "Stack one prediction per weight sample along the first dimension."
            )
        per_sample = max(1, math.prod(logits.shape[1:]))
        return decompose_blocks(logits.split(max(1, _BLOCK // per_sample)))
    return decompose_blocks(sample[None] for sample in logits)


@torch.no_grad()
def decompose_blocks(blocks: Iterable[Float[Tensor, "_samples *batch classes"]]) -> Uncertainty:
    """`decompose` for samples that arrive a few at a time."""
    count = 0
    for block in blocks:
        if len(block) == 0:
            continue
        home, dtype = block.device, torch.promote_types(block.dtype, torch.float32)
        log_p = float64(block).log_softmax(-1)
        log_block = log_p[0] if len(log_p) == 1 else log_p.logsumexp(0)
        if count == 0:
            log_sum, entropy_sum = log_block, entropy(log_p).sum(0)
        elif log_p.shape[1:] != log_sum.shape:
            raise _unlike(log_sum.shape, log_p.shape[1:])
        else:
            log_sum = torch.logaddexp(log_sum, log_block)
            entropy_sum += entropy(log_p).sum(0)
        count += len(block)
    if count == 0:
        raise ValueError("decompose got no samples. Pass the logits of at least one.")
    if log_sum.isnan().any():
        raise NonFiniteError(
            "The logits hold NaN or +inf, or mask every class of a prediction with -inf. "
            "Check that the model has not diverged, and leave fully masked positions out."
        )
    log_mean = log_sum - math.log(count)
    total, aleatoric = entropy(log_mean), entropy_sum / count
    epistemic = (total - aleatoric).clamp(0, math.log(count))
    return Uncertainty(
        *(part.to(dtype).to(home) for part in (total, aleatoric, epistemic, log_mean))
    )


@torch.no_grad()
def decompose_variance(samples: Iterable[tuple[Tensor, Tensor | float]]) -> Variance:
    """Split the variance of the equal mixture of the samples, each a mean and a variance.

    Welford's update keeps a small spread exact beside a large mean, in constant memory.
    """
    count = 0
    for count, (sample, variance) in enumerate(samples, 1):
        if count == 1:
            home, dtype = sample.device, torch.promote_types(sample.dtype, torch.float32)
            mean, squares, noise = float64(sample).new_zeros(3, *sample.shape)
        elif sample.shape != mean.shape:
            raise _unlike(mean.shape, sample.shape)
        gap = float64(sample) - mean
        mean += gap / count
        squares += gap**2 * (1 - 1 / count)
        noise += float64(variance).to(noise.device) if isinstance(variance, Tensor) else variance
    if count == 0:
        raise ValueError("There are no samples to average. Ask for at least one.")
    if not (squares + noise).isfinite().all():
        raise NonFiniteError(
            "The predictions hold NaN or inf. Check that the model has not diverged."
        )
    parts = (noise + squares) / count, noise / count, squares / count, mean
    return Variance(*(part.to(dtype).to(home) for part in parts))


def concatenate(parts: Iterable[Split]) -> Split:
    """The pieces of one batch, joined on the CPU."""
    pieces = list(parts)
    columns = zip(*(vars(piece).values() for piece in pieces), strict=True)
    return type(pieces[0])(*(torch.cat(column).cpu() for column in columns))


def entropy(log_probs: Float[Tensor, "*batch classes"]) -> Float[Tensor, "*batch"]:
    """-Σ p log p in nats, with 0·log 0 = 0."""
    return (log_probs.exp() * -log_probs.clamp(min=torch.finfo(log_probs.dtype).min)).sum(-1)


def float64(tensor: Tensor) -> Tensor:
    """Apple's GPUs have no float64, so their tensors move to the CPU."""
    return (tensor.cpu() if tensor.device.type == "mps" else tensor).double()


def _unlike(first: torch.Size, other: torch.Size) -> ValueError:
    return ValueError(
        f"Samples of shapes {tuple(first)} and {tuple(other)} cannot be averaged. Predict on the "
        "same inputs with every weight sample."
    )
