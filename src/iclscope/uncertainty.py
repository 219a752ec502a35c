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
    """A classifier's prediction, averaged over samples of its weights, and its entropy in nats.

    Attributes:
        total: The entropy of the mean prediction.
        aleatoric: The mean entropy of the samples' own predictions.
        epistemic: The difference of the two, which is the mutual information between the answer
            and the weights.
        log_probs: The mean prediction, as the log-probability of each class.

    Example:
        >>> import torch
        >>> coin_flips = torch.zeros(8, 2)  # Eight samples, which agree that it is a toss-up.
        >>> uncertainty = iclscope.decompose(coin_flips)
        >>> print(f"{uncertainty.aleatoric:.3f} {uncertainty.epistemic:.3f}")
        0.693 0.000
        >>> uncertainty.log_probs.exp()
        tensor([0.5000, 0.5000])
    """

    total: Float[Tensor, "*batch"]
    aleatoric: Float[Tensor, "*batch"]
    epistemic: Float[Tensor, "*batch"]
    log_probs: Float[Tensor, "*batch classes"]


@dataclass(frozen=True)
class Variance:
    """A regressor's prediction, averaged over samples of its weights, and its variance.

    Attributes:
        total: The sum of the two parts.
        aleatoric: The mean of the samples' variances.
        epistemic: The variance of the samples' means.
        mean: The mean prediction.
    """

    total: Float[Tensor, "*batch"]
    aleatoric: Float[Tensor, "*batch"]
    epistemic: Float[Tensor, "*batch"]
    mean: Float[Tensor, "*batch"]


OneKind = TypeVar("OneKind", Uncertainty, Variance)


def decompose(
    logits: Float[Tensor, "samples *batch classes"] | Iterable[Float[Tensor, "*batch classes"]],
) -> Uncertainty:
    """Split the entropy of sampled predictions into its aleatoric and epistemic parts.

    No label is needed. The sums are in float64, so an epistemic part of 1e-6 survives beside an
    aleatoric part of 2.

    Args:
        logits: One tensor with the samples first and the classes last, or any iterable of one
            tensor for each sample. From a generator, memory does not grow with the number of
            samples. A logit of -inf masks its class.

    Returns:
        An `Uncertainty` in nats, with a value for each prediction. It is in float64 if the logits
        are, and otherwise in float32, and it carries no gradient.

    Example:
        >>> import torch
        >>> logits = torch.tensor([[20.0, 0.0], [0.0, 20.0]])  # Two sure samples, which disagree.
        >>> uncertainty = iclscope.decompose(logits)
        >>> print(f"{uncertainty.aleatoric:.3f} {uncertainty.epistemic:.3f}")
        0.000 0.693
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
    """Do as `decompose` does, for samples that arrive a few at a time."""
    count = 0
    for block in blocks:
        if len(block) == 0:
            continue
        device = block.device
        dtype = torch.promote_types(block.dtype, torch.float32)
        log_p = float64(block).log_softmax(-1)
        log_block = log_p[0] if len(log_p) == 1 else log_p.logsumexp(0)
        if count == 0:
            log_sum = log_block
            entropy_sum = entropy(log_p).sum(0)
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
    total = entropy(log_mean)
    aleatoric = entropy_sum / count
    epistemic = (total - aleatoric).clamp(0, math.log(count))
    return Uncertainty(
        *(part.to(dtype).to(device) for part in (total, aleatoric, epistemic, log_mean))
    )


@torch.no_grad()
def decompose_variance(samples: Iterable[tuple[Tensor, Tensor | float]]) -> Variance:
    """Split the variance of the equal mixture of the samples, each a mean and a variance.

    Welford's update keeps a small spread exact beside a large mean, in constant memory.
    """
    count = 0
    for count, (sample, variance) in enumerate(samples, 1):
        if count == 1:
            device = sample.device
            dtype = torch.promote_types(sample.dtype, torch.float32)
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
    return Variance(*(part.to(dtype).to(device) for part in parts))


def concatenate(parts: Iterable[OneKind]) -> OneKind:
    """Join the decompositions of several batches into one, on the CPU."""
    pieces = list(parts)
    columns = zip(*(vars(piece).values() for piece in pieces), strict=True)
    return type(pieces[0])(*(torch.cat(column).cpu() for column in columns))


def entropy(log_probs: Float[Tensor, "*batch classes"]) -> Float[Tensor, "*batch"]:
    """The entropy −Σ p log p in nats, with 0·log 0 = 0."""
    surprisal = log_probs.clamp(min=torch.finfo(log_probs.dtype).min).neg_()
    return surprisal.mul_(log_probs.exp()).sum(-1)


def float64(tensor: Tensor) -> Tensor:
    """A tensor in float64. Apple's GPUs have no such type, so their tensors move to the CPU."""
    return (tensor.cpu() if tensor.device.type == "mps" else tensor).double()


def _unlike(first: torch.Size, other: torch.Size) -> ValueError:
    return ValueError(
        f"Samples of shapes {tuple(first)} and {tuple(other)} cannot be averaged. Predict on the "
        "same inputs with every weight sample."
    )
