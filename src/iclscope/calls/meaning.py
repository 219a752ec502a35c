"""What the numbers from a model or a function mean. Nothing else in the package decides this.

**Their scale.** Scores for classes are, by the first line that fits:

1. yes-or-no probabilities, if they lie in [0, 1] and a sigmoid was seen to make them;
2. probabilities of rival classes, if none is negative and each row sums to 1;
3. log-probabilities, if the exponentials of each row sum to 1. They serve as logits;
4. logits.

A row that is all zeros, or is not finite, is no prediction and has no say. A model's rows must sum
to 1 as nearly as their type allows, and a function's, which may be rounded by hand, to within 1%.
A second tensor beside a mean is a variance, never a logarithm, so a negative one is refused.

**Their likelihood.** The user's word counts first, and is refused if the model cannot fit it.
Otherwise the first of these clues decides:

1. a final softmax or sigmoid;
2. the `problem_type` of a `transformers` model;
3. the targets: zeros and ones, a distribution over the classes, or other numbers;
4. the shape: several outputs are rival classes, and one with a variance is a number.

One bare output could be a number or a logit. A posterior's `predict` takes it for a logit, since it
has `predict_variance` for numbers. A `Monitor` asks.
"""

from dataclasses import dataclass
from typing import Any, Literal

import torch
from jaxtyping import Bool, Float
from torch import Tensor, nn

from iclscope.calls.isolation import unwrapped
from iclscope.calls.labels import IGNORED
from iclscope.errors import UserError
from iclscope.likelihoods import BERNOULLI, CATEGORICAL, GAUSSIAN, Likelihood, likelihood_named
from iclscope.uncertainty import float64

Ending = Literal["logits", "log_softmax", "softmax", "sigmoid"]  # The last step of a classifier.
Noise = Float[Tensor, "*outputs"]  # One variance, or one for each output, in float64.

_HAND_ROUNDING = 1e-2
_LEAST_ROUNDING = 1e-4
_HALF_PRECISIONS = (torch.bfloat16, torch.float16)
_PROBLEM_TYPES = {"regression": GAUSSIAN, "multi_label_classification": BERNOULLI}
_ENDINGS = {"softmax": CATEGORICAL, "log_softmax": CATEGORICAL, "sigmoid": BERNOULLI}


def predicted_rows(values: Float[Tensor, "*rows classes"]) -> Bool[Tensor, "*rows"]:
    """Which rows of probabilities hold a prediction: those that are finite and not all zero."""
    return values.isfinite().all(-1) & (values != 0).any(-1)


def improper_rows(
    values: Float[Tensor, "*rows classes"], rounding: float = _HAND_ROUNDING
) -> Bool[Tensor, "*rows"]:
    """Which rows hold a prediction, and yet have a negative entry or do not sum to 1."""
    misses_one = (values.sum(-1) - 1).abs() > rounding
    return predicted_rows(values) & ((values < 0).any(-1) | misses_one)


def are_probabilities(
    values: Float[Tensor, "*rows classes"], rounding: float = _HAND_ROUNDING
) -> bool:
    """Whether there is a prediction, and every prediction is a distribution over the classes."""
    if (values < 0).any() or not predicted_rows(values).any():
        return False
    return not improper_rows(values, rounding).any()


def as_logits(values: Float[Tensor, "*rows classes"]) -> Float[Tensor, "*rows classes"]:
    """A function's scores for rival classes as logits, whichever scale it gave them on."""
    return values.log() if are_probabilities(values) else values


def ending_of(values: Float[Tensor, "*rows classes"], *, after_sigmoid: bool = False) -> Ending:
    """The scale of a model's scores. `after_sigmoid` says that a sigmoid was seen to make them."""
    if after_sigmoid and are_bounded(values):
        return "sigmoid"
    if values.ndim == 0 or values.shape[-1] == 1:
        return "logits"
    if are_bounded(values):
        return "softmax" if are_probabilities(values, _rounding(values)) else "logits"
    is_normalised = (values.logsumexp(-1).abs() < _LEAST_ROUNDING).all()
    return "log_softmax" if is_normalised else "logits"


def undo_ending(values: Tensor, ending: Ending) -> Tensor:
    """The logits behind scores of that ending, in float32 at least if they must be computed."""
    if ending in ("logits", "log_softmax"):
        return values
    wide = values.to(torch.promote_types(values.dtype, torch.float32))
    return wide.logit() if ending == "sigmoid" else wide.log()


def are_bounded(values: Tensor) -> bool:
    """Whether all the values lie between 0 and 1."""
    return bool(((values >= 0) & (values <= 1)).all())


def half_precision_of(values: Tensor) -> torch.dtype | None:
    """A 16-bit type that holds all the values exactly. A cast to a wider type does not hide it."""
    for dtype in _HALF_PRECISIONS:
        if values.to(dtype).to(values.dtype).equal(values):
            return dtype
    return None


def require_variance(variance: Tensor, subject: str = "The model") -> None:
    """Refuse a variance that is negative anywhere, as a log-variance would be."""
    if (variance < 0).any():
        raise UserError(
            f"{subject} gave a negative variance beside its mean. If that is a log-variance, "
            "return its exp()."
        )


@dataclass(frozen=True)
class OutputClues:
    """All that shows which likelihood a model has.

    Attributes:
        outputs: How many values the model gives for one answer.
        ending: The last step that made them.
        declared: The likelihood that the model's own config names.
        has_variance: Whether it returns a second tensor, which could be their variance.
        targets: What it is trained to give, if the batch has a target for each output.
    """

    outputs: int
    ending: Ending = "logits"
    declared: Likelihood | None = None
    has_variance: bool = False
    targets: Float[Tensor, "*rows outputs"] | None = None


def infer_likelihood(clues: OutputClues, asked: Likelihood | None = None) -> Likelihood | None:
    """`asked` if the model can fit it, or else what the clues show. None if they show nothing."""
    likelihood = (
        asked
        or _ENDINGS.get(clues.ending)
        or clues.declared
        or _likelihood_of_targets(clues.targets)
        or _likelihood_of_shape(clues)
    )
    if likelihood:
        require_fit(likelihood, clues)
    return likelihood


def posterior_likelihood(clues: OutputClues, asked: Likelihood | None = None) -> Likelihood:
    """`infer_likelihood` for a posterior, which takes a model for a classifier unless it is told.

    Targets can only refuse that, since a prediction must mean the same with and without them.
    """
    if asked:
        require_fit(asked, clues)
        return asked
    if GAUSSIAN in (clues.declared, _likelihood_of_shape(clues)):
        raise UserError(
            "The model seems to give real numbers. Pass noise_variance, or likelihood='gaussian' "
            "if it returns a (mean, variance) pair. For a logit, pass likelihood='bernoulli'."
        )
    if clues.ending == "logits" and clues.declared is None:
        _require_class_targets(clues)
    return infer_likelihood(clues) or BERNOULLI


def require_fit(likelihood: Likelihood, clues: OutputClues) -> None:
    """Refuse a likelihood that cannot be the model's."""
    by_ending = _ENDINGS.get(clues.ending, likelihood)
    if clues.outputs == 1 and not likelihood.independent:
        fact = "has one output"
    elif by_ending is not likelihood:
        fact = "ends in a sigmoid" if clues.ending == "sigmoid" else "ends in a softmax"
    else:
        return
    raise UserError(
        f"likelihood={likelihood.name!r} does not fit a model that {fact}. Pass 'bernoulli' for "
        "yes-or-no logits, 'categorical' for rival classes, or 'gaussian' for a linear output."
    )


def declared_likelihood(model: nn.Module) -> Likelihood | None:
    """The likelihood that the `problem_type` of a `transformers` classifier names."""
    config = getattr(unwrapped(model), "config", None)
    return _PROBLEM_TYPES.get(str(getattr(config, "problem_type", None)))


def asked_likelihood(name: str | None, noise_variance: Any = None) -> Likelihood | None:
    """The likelihood that a user's arguments `likelihood` and `noise_variance` ask for."""
    asked = None if name is None else likelihood_named(name)
    if noise_variance is None:
        return asked
    if asked and not asked.real:
        raise UserError(f"likelihood={name!r} has no noise_variance. Pass one of the two.")
    return GAUSSIAN


def asked_noise(noise_variance: Any, *, allow_zero: bool = False) -> Noise | None:
    """A user's argument `noise_variance`, checked, as a tensor on the CPU."""
    if noise_variance is None:
        return None
    try:
        if isinstance(noise_variance, Tensor):
            noise = float64(noise_variance)
        else:
            noise = torch.tensor(noise_variance, dtype=torch.float64)
    except (TypeError, ValueError, RuntimeError):
        noise = torch.tensor(torch.nan)
    noise = noise.detach().cpu().squeeze()
    in_range = noise >= 0 if allow_zero else noise > 0
    if noise.ndim > 1 or not (noise.isfinite() & in_range).all():
        raise UserError(
            f"noise_variance={noise_variance} is not positive and finite. Pass the variance of the "
            "targets around the model's predictions: one number, or one for each output."
        )
    return noise


def require_noise_fits(noise: Noise, outputs: int) -> None:
    """Refuse a list of variances that does not have one for each of the model's outputs."""
    if noise.ndim and len(noise) != outputs:
        raise UserError(
            f"noise_variance has {len(noise)} values, and the model {outputs} outputs. Pass one "
            "number, or one for each output."
        )


def _rounding(values: Tensor) -> float:
    """How far from 1 the sum of a model's probabilities may be."""
    dtype = half_precision_of(values) or values.dtype
    return _LEAST_ROUNDING + 4 * torch.finfo(dtype).eps


def _known_rows(targets: Tensor | None) -> Float[Tensor, "rows outputs"]:
    """The targets as a matrix, without the rows that are missing or marked to be ignored."""
    if targets is None:
        return torch.empty(0, 1)
    rows = targets.detach().cpu().double().reshape(-1, targets.shape[-1])
    return rows[(rows.isfinite() & (rows != IGNORED)).all(1)]


def _likelihood_of_targets(targets: Tensor | None) -> Likelihood | None:
    rows = _known_rows(targets)
    if len(rows) == 0:
        return None
    has_rivals = rows.shape[1] > 1
    if has_rivals and not improper_rows(rows).any():
        return CATEGORICAL
    return BERNOULLI if ((rows == 0) | (rows == 1)).all() else GAUSSIAN


def _likelihood_of_shape(clues: OutputClues) -> Likelihood | None:
    if clues.outputs > 1:
        return CATEGORICAL
    return GAUSSIAN if clues.has_variance else None


def _require_class_targets(clues: OutputClues) -> None:
    by_targets = _likelihood_of_targets(clues.targets)
    if by_targets is GAUSSIAN:
        rows = _known_rows(clues.targets)
        raise UserError(
            f"The targets are real numbers, from {rows.min():.3g} to {rows.max():.3g}, and not "
            "classes. For regression, pass noise_variance, the variance of the targets around the "
            "model's predictions. If the outputs are logits, pass likelihood='bernoulli' or "
            "'categorical'."
        )
    if by_targets is BERNOULLI and clues.outputs > 1:
        raise UserError(
            "Some targets mark several classes at once, so the outputs are not the logits of rival "
            "classes. Pass likelihood='bernoulli', or for regression noise_variance."
        )
