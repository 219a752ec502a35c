"""What a last-layer Laplace fit has found, and the tensors that it is stored as."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NotRequired, TypedDict, cast

import torch
from torch import Tensor

from iclscope.calls.meaning import Noise
from iclscope.errors import UserError
from iclscope.likelihoods import BERNOULLI, CATEGORICAL, GAUSSIAN, Likelihood
from iclscope.posteriors.kronecker import Factors

FORMAT_VERSION = 1

_LIKELIHOODS = (CATEGORICAL, BERNOULLI, GAUSSIAN)  # A state holds a place in this list.


class LaplaceState(TypedDict):
    """A `LaplaceFit` as tensors alone, which is all that a safetensors file can hold."""

    format_version: Tensor
    class_values: Tensor
    class_basis: NotRequired[Tensor]
    feature_values: Tensor
    feature_basis: Tensor
    prior_precision: Tensor
    positions: Tensor
    likelihood: Tensor
    noise_variance: NotRequired[Tensor]
    own_variance: Tensor
    every_position: Tensor
    head_shape: Tensor
    ignores_link: NotRequired[Tensor]


@dataclass(frozen=True)
class LaplaceFit:
    """A Gaussian on a head's weights, but for its mean, which is the weights themselves.

    Attributes:
        factors: The curvature.
        prior_precision: δ.
        positions: The number of positions that the curvature stands for.
        likelihood: What the model's outputs mean.
        noise: A regressor's σ².
        own_variance: Whether the model predicts its own aleatoric variance.
        every_position: Whether it is for all the head's positions, or for those that are returned.
        head_shape: The shape of the head's weights, with its bias as one more column.
        ignores_link: Whether it was fitted to the head's raw result, whatever the model then does.
    """

    factors: Factors
    prior_precision: float
    positions: int
    likelihood: Likelihood
    noise: Noise | None
    own_variance: bool
    every_position: bool
    head_shape: tuple[int, ...]
    ignores_link: bool = False

    def state(self) -> LaplaceState:
        """The tensors from which `from_state` makes this fit again."""
        state: LaplaceState = {
            "format_version": torch.tensor(FORMAT_VERSION),
            "class_values": self.factors.class_values.contiguous(),
            "feature_values": self.factors.feature_values.contiguous(),
            "feature_basis": self.factors.feature_basis.contiguous(),
            "prior_precision": torch.tensor(self.prior_precision, dtype=torch.float64),
            "positions": torch.tensor(self.positions),
            "likelihood": torch.tensor(_LIKELIHOODS.index(self.likelihood)),
            "own_variance": torch.tensor(self.own_variance),
            "every_position": torch.tensor(self.every_position),
            "head_shape": torch.tensor(self.head_shape),
        }
        if self.factors.class_basis is not None:
            state["class_basis"] = self.factors.class_basis.contiguous()
        if self.noise is not None:
            state["noise_variance"] = self.noise
        if self.ignores_link:
            state["ignores_link"] = torch.tensor(True)
        return state

    @staticmethod
    def from_state(stored: object, name: str) -> "LaplaceFit":
        """The fit in a state of any release. `name` is what messages call the state."""
        state = _checked(stored, name)
        factors = Factors(
            state["class_values"],
            state.get("class_basis"),
            state["feature_values"],
            state["feature_basis"],
        )
        return LaplaceFit(
            factors,
            prior_precision=float(state["prior_precision"]),
            positions=int(state["positions"]),
            likelihood=_LIKELIHOODS[int(state["likelihood"])],
            noise=state["noise_variance"].cpu() if "noise_variance" in state else None,
            own_variance=bool(state["own_variance"]),
            every_position=bool(state["every_position"]),
            head_shape=tuple(state["head_shape"].tolist()),
            ignores_link=bool(state.get("ignores_link", False)),
        )


def _checked(stored: object, name: str) -> LaplaceState:
    damaged = UserError(f"{name} is damaged, or is not a Laplace posterior. Fit and save it again.")
    if not (isinstance(stored, Mapping) and all(isinstance(v, Tensor) for v in stored.values())):
        raise damaged
    version = int(stored.get("format_version", FORMAT_VERSION))
    if version > FORMAT_VERSION:
        raise UserError(
            f"{name} has format {version}, and this release reads up to {FORMAT_VERSION}. "
            "Upgrade iclscope."
        )
    state = _migrated(stored)
    if not state.keys() >= LaplaceState.__required_keys__:
        raise damaged
    return cast(LaplaceState, state)


def _migrated(stored: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
    """Fill in a state that names no likelihood. It was fitted to the head's raw result."""
    if "likelihood" in stored:
        return stored
    likelihood = GAUSSIAN if "noise_variance" in stored else CATEGORICAL
    shape = [len(stored.get(key, ())) for key in ("class_values", "feature_values")]
    return {
        "likelihood": torch.tensor(_LIKELIHOODS.index(likelihood)),
        "own_variance": torch.tensor(False),
        "every_position": torch.tensor(True),
        "head_shape": torch.tensor(shape),
        "ignores_link": torch.tensor(True),
        **stored,
    }
