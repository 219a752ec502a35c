"""What a Gaussian on a head's weights predicts from the head's features."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor, nn

from iclscope.calls.heads import Head
from iclscope.calls.links import Link
from iclscope.errors import UserError
from iclscope.posteriors import kronecker
from iclscope.posteriors.laplace_state import LaplaceFit
from iclscope.seeds import stream
from iclscope.uncertainty import Uncertainty, Variance, decompose_blocks, float64

LOGITS_AT_ONCE = 2**20

_PIECE = 2**22  # A prediction with more logits than this is made a few positions at a time.
_MAX_COVARIANCE = 2**31  # Entries.


@dataclass(frozen=True)
class LastLayer:
    """A head's present weights in float64, with any bias as the last column of `weight`."""

    weight: Float[Tensor, "classes d"]
    has_bias: bool
    link: Link
    result_dtype: torch.dtype

    @staticmethod
    def of(head: Head) -> "LastLayer":
        """The weights of a head that has just run."""
        linear = head.readout().linear
        has_bias = linear.bias is not None
        weight = torch.cat([linear.weight, linear.bias[:, None]], 1) if has_bias else linear.weight
        return LastLayer(float64(weight), has_bias, head.link, weight.dtype)

    def design(self, features: Float[Tensor, "*batch inputs"]) -> Float[Tensor, "*batch d"]:
        """The features in float64, with a constant 1 for the bias."""
        wide = float64(features).to(self.weight.device)
        return nn.functional.pad(wide, (0, 1), value=1) if self.has_bias else wide

    def logits(self, design: Float[Tensor, "*batch d"]) -> Float[Tensor, "*batch classes"]:
        """The model's own logits, in the type of its results."""
        weight = self.weight.to(self.result_dtype)
        return self.link(design.to(weight) @ weight.T)


@dataclass(frozen=True)
class Predictive:
    """The distribution of a model's outputs, given the `design` of its last layer."""

    fit: LaplaceFit
    layer: LastLayer

    def __post_init__(self) -> None:
        if self.layer.weight.shape != self.fit.factors.shape:
            raise UserError("The model's outputs are not those that were fitted. Call fit again.")
        if self.fit.ignores_link and self.layer.link.changes:
            raise UserError(
                "This posterior was fitted to the head's raw result, which the model goes on to "
                "change. Fit and save it again."
            )

    def covariance(
        self, design: Float[Tensor, "*batch d"]
    ) -> Float[Tensor, "*batch classes classes"]:
        """The covariance of the logits at each position."""
        variances = self._variances(design)
        slopes = self.layer.link.slopes(design @ self.layer.weight.T)
        basis = self.fit.factors.class_basis
        if basis is not None:
            basis = basis.to(variances.device) * slopes[..., None]
            return ((basis * variances[..., None, :]) @ basis.mT).to(self.layer.result_dtype)
        classes = variances.shape[-1]
        if variances.numel() * classes > _MAX_COVARIANCE:
            raise UserError(
                f"The covariance of {classes:,} logits would have {variances.numel() * classes:,} "
                "entries. Call predict, or make a head of the rows for your label tokens."
            )
        return (variances * slopes.square()).to(self.layer.result_dtype).diag_embed()

    def variance(self, design: Float[Tensor, "*batch d"], own_variance: Tensor | None) -> Variance:
        """A regressor's prediction, in the shape of the model's `own_variance` if it gives one."""
        z = design @ self.layer.weight.T
        epistemic = self._variances(design) * self.layer.link.slopes(z) ** 2
        if own_variance is None:
            assert self.fit.noise is not None
            aleatoric = self.fit.noise.to(epistemic).expand_as(epistemic).clone()
        else:
            aleatoric = float64(own_variance).to(epistemic)
        epistemic = epistemic.reshape(aleatoric.shape)
        mean = self.layer.link(z).reshape(aleatoric.shape)
        parts = aleatoric + epistemic, aleatoric, epistemic, mean
        return Variance(*(part.to(self.layer.result_dtype) for part in parts))

    def uncertainty(
        self, design: Float[Tensor, "*batch d"], samples: int, seed: int
    ) -> Uncertainty:
        """A classifier's prediction, from so many draws of its logits."""
        generator = stream(seed, "laplace", device=design.device)
        rows = design.reshape(-1, design.shape[-1])
        at_once = max(1, _PIECE // len(self.layer.weight))
        if len(rows) <= at_once:
            return self._sample(design, samples, generator)
        # The pieces go straight into their places, since joining them would double the memory.
        columns: list[Tensor] = []
        for start in range(0, len(rows), at_once):
            parts = vars(self._sample(rows[start : start + at_once], samples, generator)).values()
            if not columns:
                columns = [part.new_empty(len(rows), *part.shape[1:]) for part in parts]
            for column, part in zip(columns, parts, strict=True):
                column[start : start + at_once] = part
        shape = design.shape[:-1]
        return Uncertainty(*(column.view(*shape, *column.shape[1:]) for column in columns))

    def _variances(self, design: Float[Tensor, "*batch d"]) -> Float[Tensor, "*batch classes"]:
        return kronecker.logit_variances(self.fit.factors, self.fit.prior_precision, design)

    def _sample(
        self, design: Float[Tensor, "*batch d"], samples: int, generator: torch.Generator
    ) -> Uncertainty:
        link = self.layer.link
        dtype = self.layer.result_dtype
        mean = (design @ self.layer.weight.T).to(dtype)
        std = self._variances(design).sqrt().to(dtype)
        basis = self.fit.factors.class_basis
        if basis is not None:
            # Shifting all logits alike changes nothing, and G leaves that direction to the prior.
            # Under a weak prior the shift would be large enough to round the logits away.
            basis = (basis - basis.mean(0) if link.keeps_shifts else basis).to(mean)
        at_once = max(1, LOGITS_AT_ONCE // max(1, mean.numel()))

        def draws() -> Iterator[Tensor]:
            for start in range(0, samples, at_once):
                shape = (min(at_once, samples - start), *mean.shape)
                noise = torch.randn(shape, generator=generator, device=mean.device, dtype=dtype)
                noise *= std
                z = noise if basis is None else noise @ basis.T
                yield self.fit.likelihood.draw(link(z.add_(mean)))

        return decompose_blocks(draws())
