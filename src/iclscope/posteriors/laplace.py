"""A Kronecker-factored Laplace posterior on the output layer of a trained model."""

import math
import os
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import safetensors.torch
import torch
from jaxtyping import Float
from safetensors import SafetensorError
from torch import Tensor, nn

from iclscope.calls.batches import Forward, Mask, batches_in, batches_to_predict
from iclscope.calls.heads import Head, Pass
from iclscope.calls.isolation import isolated_eval
from iclscope.calls.links import Link
from iclscope.calls.outputs import checked_options, declared, noise_for, require_fit
from iclscope.errors import NonFiniteError
from iclscope.files.atomic import write_atomically
from iclscope.likelihoods import CATEGORICAL, GAUSSIAN, LIKELIHOODS, Decomposition, Likelihood
from iclscope.posteriors import kronecker
from iclscope.posteriors.base import PosteriorConfig, Training
from iclscope.posteriors.draws import joined
from iclscope.posteriors.targets import require_class_targets
from iclscope.seeds import derive, stream
from iclscope.settings import bounded
from iclscope.uncertainty import Uncertainty, Variance, decompose_blocks, float64

FORMAT_VERSION = 1

_DENSE_CLASSES = 4096
_BLOCK = 2**20  # Logits held at once.
_PIECE = 2**22  # A prediction with more logits than this is made a few positions at a time.
_MAX_COVARIANCE = 2**31
_SATURATED = 0.9


class SaturatedWarning(UserWarning):
    """The samples all but never agree, so EU says nothing."""


@dataclass(frozen=True)
class _Layer:
    """The head in float64, with its bias as the last column of `weight`."""

    weight: Float[Tensor, "classes d"]
    biased: bool
    link: Link
    dtype: torch.dtype  # Of results.

    @staticmethod
    def of(head: Head) -> "_Layer":
        linear = head.readout().linear
        weight, biased = linear.weight, linear.bias is not None
        whole = torch.cat([weight, linear.bias[:, None]], 1) if biased else weight
        return _Layer(float64(whole), biased, head.link, weight.dtype)

    def design(self, features: Float[Tensor, "*batch inputs"]) -> Float[Tensor, "*batch d"]:
        wide = float64(features).to(self.weight.device)
        return nn.functional.pad(wide, (0, 1), value=1) if self.biased else wide


class LastLayerLaplace:
    """A Gaussian on the weights W (C × d) and the bias of `head`, with the rest of `model` fixed.

    Over N supervised positions with features φ and predictions p, the precision is G ⊗ F + δI,
    with F = Σφφᵀ and G = (1/N)Σ(diag p − ppᵀ). A bias is the weight of a constant feature. For
    yes-or-no logits G = (1/N)Σ diag p(1 − p), and for real numbers G = I/σ².

    The features are whatever `head` receives, in any shape … × d. What the model does after the
    head, such as a logit scale or a soft cap, enters G by the chain rule and is applied to each
    draw. No weight is ever changed, so an input embedding that is tied to the head stays as it is.
    The algebra is in float64.

    Args:
        model: Any module that makes its prediction with `head`.
        head: An `nn.Linear`, or an adapter around one. W is then the merged weight.
        prior_precision: δ. With None, each `fit` chooses it by the marginal likelihood.
        noise_variance: σ², or one for each output, for a head that gives real numbers in place of
            logits. A prediction is then a `Variance`.
        diagonal: Keep only the diagonal of G. With None, that is done above 4,096 classes.
        forward: `forward(model, batch)` runs the model, for batches that need more than passing
            on a tensor, the first item of a tuple, or the entries of a dict.
        likelihood: "categorical", "bernoulli" for yes-or-no logits, or "gaussian" for a (mean,
            variance) pair. That variance is then the aleatoric part, and σ² is its mean over the
            fitted positions. With None, one logit or a final sigmoid means "bernoulli".
            `fit` then refuses batches whose targets are not classes.
        total: The default of `fit`'s argument of that name.

    Attributes:
        prior_precision: The δ in use.
        positions: N. EU falls as N grows, so compare posteriors at the same N.
    """

    def __init__(
        self,
        model: nn.Module,
        head: nn.Module,
        prior_precision: float | None = None,
        *,
        noise_variance: Any = None,
        diagonal: bool | None = None,
        forward: Forward | None = None,
        likelihood: str | None = None,
        total: float | None = None,
    ) -> None:
        self._head, self._total = Head(model, head, forward), total
        self._likelihood, self._noise = checked_options(likelihood, noise_variance)
        self._own_variance = self._likelihood is GAUSSIAN and self._noise is None
        self._guesses_likelihood = self._likelihood is None
        if self._likelihood:
            require_fit(self._likelihood, self._head.shape[0], softmax=False, sigmoid=False)
        if prior_precision is not None and not 0 < prior_precision < math.inf:
            raise ValueError(
                f"prior_precision={prior_precision} is not positive and finite. "
                "Pass such a number, or None to choose it by the marginal likelihood."
            )
        self.prior_precision = None if prior_precision is None else float(prior_precision)
        self.positions = 0
        self._tune_prior = prior_precision is None
        self._diagonal = self._head.shape[0] > _DENSE_CLASSES if diagonal is None else diagonal
        self._factors: kronecker.Factors | None = None
        self._fitted_without_link = False

    def fit(
        self,
        batches: Any,
        mask: Mask | None = None,
        *,
        total: float | None = None,
    ) -> Self:
        """Fit to training inputs at the model's present weights. No label is needed.

        `mask(batch)` marks the supervised positions. Without it, they are those that the batch
        does not exclude by a `loss_mask`, `mask` or `attention_mask` entry, or by a label of -100.

        If the batches are a sample of the training data, `total` is the number of positions in
        all of it, and the curvature is scaled up to that many.
        """
        total = self._total if total is None else total
        if total is not None and not 1 <= total < math.inf:
            raise ValueError(
                f"total={total} is not a number of positions. Pass at least 1, or None."
            )
        with isolated_eval(self._head.model):
            curvature, weight = self._curvature(batches, mask)
        if not all(
            part.isfinite().all() for part in (curvature.classes, curvature.features, weight)
        ):
            raise NonFiniteError(
                "The logits hold NaN or inf. Check that the model has not diverged."
            )
        self.positions = int(total or curvature.positions)
        curvature.features *= self.positions / curvature.positions
        self._factors, self._fitted_without_link = curvature.factors(), False
        if self._tune_prior:
            squared_norm = weight.square().sum().item()
            self.prior_precision = kronecker.best_prior_precision(self._factors, squared_norm)
        return self

    def predict(self, x: Any, samples: int = 64, *, seed: int = 0) -> Decomposition:
        """`decompose` over `samples` draws, at every position that the model predicts at.

        The logits are Gaussian, so one forward pass serves all draws. Each position gets noise of
        its own, and the Monte Carlo error of a mean over positions averages out.
        """
        split = self.predict_with_point(x, samples, seed=seed)[1]
        if (
            isinstance(split, Uncertainty)
            and samples >= 8
            and split.epistemic.mean() > _SATURATED * math.log(samples)
        ):
            warnings.warn(
                "EU is near its ceiling, the log of the number of samples, so it measures the "
                "prior and not the data. If fit saw only a sample of the training data, pass it "
                "total=, the number of training positions. Or else raise prior_precision.",
                SaturatedWarning,
                stacklevel=2,
            )
        return split

    def predict_with_point(
        self, x: Any, samples: int = 64, *, seed: int = 0
    ) -> tuple[Tensor, Decomposition]:
        """The model's own logits or mean, and `predict`, from one forward pass."""
        self._fitted()
        batches = batches_to_predict(x, self._head.model, self._head.forward)
        with isolated_eval(self._head.model):
            return joined(
                self._predict(batch, samples, derive(seed, index) if index else seed)
                for index, batch in enumerate(batches)
            )

    def predict_variance(self, x: Any) -> Variance:
        """For each real-valued output. It is linear in the weights, so no sampling is needed."""
        if self._likelihood is not GAUSSIAN:
            raise ValueError(
                "This posterior is for classes. Call predict, or make it with a noise_variance."
            )
        split = self.predict_with_point(x)[1]
        assert isinstance(split, Variance)
        return split

    def logit_covariance(self, x: Any) -> Float[Tensor, "*batch classes classes"]:
        """U·diag(Σ_j (u_jᵀφ)²/(g_i·f_j + δ))·Uᵀ, with U and u_j the eigenvectors of G and F.

        A scale after the head is applied to it, and a soft cap to first order.
        """
        self._fitted()
        batches = batches_to_predict(x, self._head.model, self._head.forward)
        with isolated_eval(self._head.model):
            return torch.cat([self._covariance(batch) for batch in batches])

    def diagnostics(self) -> dict[str, float]:
        return {"prior_precision": self._fitted()[1], "positions": self.positions}

    def state_dict(self) -> dict[str, Tensor]:
        """The posterior, without the model's weights."""
        factors, prior = self._fitted()
        tensors = {k: v.contiguous() for k, v in vars(factors).items() if v is not None}
        tensors["prior_precision"] = torch.tensor(prior, dtype=torch.float64)
        if self._noise is not None:
            tensors["noise_variance"] = self._noise
        tensors["likelihood"] = torch.tensor([*LIKELIHOODS].index(self._known.name))
        tensors["own_variance"] = torch.tensor(self._own_variance)
        tensors["every_position"] = torch.tensor(self._head.every_position)
        tensors["head_shape"] = torch.tensor(self._head.shape)
        tensors["positions"] = torch.tensor(self.positions)
        tensors["format_version"] = torch.tensor(FORMAT_VERSION)
        return tensors

    def load_state_dict(self, state_dict: Mapping[str, Tensor]) -> None:
        """Take the place of `fit` with what `state_dict` gave, on any device."""
        self._load(state_dict, "This state")

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write `state_dict` as one safetensors file."""
        write_atomically(Path(path), safetensors.torch.save(self.state_dict()))

    def load(self, path: str | os.PathLike[str]) -> Self:
        """Take the place of `fit` with what `save` wrote."""
        try:
            stored = safetensors.torch.load(Path(path).read_bytes())
        except SafetensorError:
            stored = {}
        self._load(stored, str(path))
        return self

    def _load(self, stored: Mapping[str, Tensor], name: str) -> None:
        try:
            if (version := int(stored["format_version"])) > FORMAT_VERSION:
                raise ValueError(
                    f"{name} has format {version}, and this release reads up to "
                    f"{FORMAT_VERSION}. Upgrade iclscope."
                )
            factors = kronecker.Factors(
                stored["class_values"],
                stored.get("class_basis"),
                stored["feature_values"],
                stored["feature_basis"],
            )
            prior, positions = float(stored["prior_precision"]), int(stored["positions"])
        except KeyError as error:
            raise ValueError(
                f"{name} is damaged, or is not a Laplace posterior. Fit and save it again."
            ) from error
        shape = (len(factors.class_values), len(factors.feature_values))
        shape = tuple(stored["head_shape"].tolist()) if "head_shape" in stored else shape
        if shape != self._head.shape:
            raise ValueError(
                f"{name} is for a head of shape {shape}, bias included, and this one has "
                f"{self._head.shape}. Load it with the model that it was fitted to."
            )
        self._factors, self.prior_precision, self.positions = factors, prior, positions
        self._noise = stored["noise_variance"].cpu() if "noise_variance" in stored else None
        self._guesses_likelihood = False
        # A state without these keys was fitted to the head's raw result, at all its positions.
        self._fitted_without_link = "likelihood" not in stored
        self._head.every_position = bool(stored.get("every_position", True))
        self._own_variance = bool(stored.get("own_variance", False))
        if self._fitted_without_link:
            self._likelihood = CATEGORICAL if self._noise is None else GAUSSIAN
        else:
            self._likelihood = [*LIKELIHOODS.values()][int(stored["likelihood"])]

    @property
    def _known(self) -> Likelihood:
        """After the first batch of a `fit`, or a `load`."""
        assert self._likelihood is not None
        return self._likelihood

    def _fitted(self) -> tuple[kronecker.Factors, float]:
        if self._factors is None or self.prior_precision is None:
            raise RuntimeError("The posterior is not fitted yet. Call fit(batches) or load(path).")
        return self._factors, self.prior_precision

    def _curvature(
        self, batches: Any, mask: Mask | None
    ) -> tuple[kronecker.Curvature, Float[Tensor, "classes d"]]:
        head, curvature, variances = self._head, None, []
        head.every_position = False
        for batch in batches_in(batches, head.model, "batches"):
            if curvature is None:
                # A pass that finds the picked positions does not show a change in the link.
                seen = head.check(batch) if head.picks else head.run(batch)
                self._likelihood = head.likelihood(self._likelihood, seen)
                seen, layer = head.suit(batch, seen, mask), _Layer.of(head)
                classes, width = layer.weight.shape
                curvature = kronecker.Curvature(self._known, classes, width, self._diagonal)
            else:
                seen = head.run(batch)
            shows_kind = head.link.ending != "logits" or declared(head.model)
            if self._guesses_likelihood and not shows_kind:
                require_class_targets(head.model, batch, seen.features.shape[:-1].numel(), classes)
            keep = head.marked(batch, seen, mask)
            if self._own_variance:
                variance = head.variance(batch, seen).reshape(*keep.shape, -1)
                variances.append(float64(variance[keep.to(variance.device)]).flatten())
            for block in layer.design(seen.features[keep]).split(max(64, _BLOCK // classes)):
                z = block @ layer.weight.T
                curvature.add(block, head.link(z), head.link.slopes(z))
        if curvature is None or curvature.positions == 0:
            raise ValueError(
                "fit found no supervised position. Pass at least one batch that is not wholly "
                "masked, and note that a generator is empty after one use."
            )
        if self._own_variance:
            self._noise = torch.cat(variances).mean().cpu()
            if not 0 < self._noise < math.inf:
                raise NonFiniteError(f"The model predicts a variance of {self._noise.item()}.")
        if self._noise is not None:
            curvature.classes /= noise_for(self._noise, classes)
        return curvature, layer.weight

    def _run(self, batch: Any) -> tuple[Pass, _Layer]:
        seen = self._head.run(batch)
        layer, (factors, _) = _Layer.of(self._head), self._fitted()
        if layer.weight.shape != (len(factors.class_values), len(factors.feature_values)):
            raise ValueError("The model's outputs are not those that were fitted. Call fit again.")
        if self._fitted_without_link and layer.link.changes:
            raise ValueError(
                "This posterior was fitted to the head's raw result, which the model goes on to "
                "change. Fit and save it again."
            )
        return seen, layer

    def _predict(self, batch: Any, samples: int, seed: int) -> tuple[Tensor, Decomposition]:
        seen, layer = self._run(batch)
        features = layer.design(seen.features)
        if self._known.real:
            own = self._head.variance(batch, seen) if self._own_variance else None
            split = self._variance(features, layer, own)
            return split.mean, split
        logits = seen.logits
        if logits is None:
            weight = layer.weight.to(layer.dtype)
            logits = layer.link(features.to(weight) @ weight.T)
        return self._known.draw(logits), self._uncertainty(features, layer, samples, seed)

    def _covariance(self, batch: Any) -> Float[Tensor, "*batch classes classes"]:
        (seen, layer), (factors, prior) = self._run(batch), self._fitted()
        features = layer.design(seen.features)
        variances = kronecker.logit_variances(factors, prior, features)
        slopes = layer.link.slopes(features @ layer.weight.T)
        if factors.class_basis is None:
            if (entries := variances.numel() * variances.shape[-1]) > _MAX_COVARIANCE:
                raise ValueError(
                    f"The covariance of {variances.shape[-1]:,} logits would have {entries:,} "
                    "entries. Call predict, or make a head of the rows for your label tokens."
                )
            return (variances * slopes.square()).to(layer.dtype).diag_embed()
        basis = factors.class_basis.to(variances.device) * slopes[..., None]
        return ((basis * variances[..., None, :]) @ basis.mT).to(layer.dtype)

    def _variance(
        self, features: Float[Tensor, "*batch d"], layer: _Layer, own: Tensor | None
    ) -> Variance:
        """In the shape of the model's `own` variance, if it gives one."""
        z = features @ layer.weight.T
        spread = kronecker.logit_variances(*self._fitted(), features) * layer.link.slopes(z) ** 2
        if own is None:
            assert self._noise is not None
            noise = self._noise.to(spread).expand_as(spread).clone()
        else:
            noise = float64(own).to(spread)
        spread, mean = spread.reshape(noise.shape), layer.link(z).reshape(noise.shape)
        return Variance(*(t.to(layer.dtype) for t in (noise + spread, noise, spread, mean)))

    def _uncertainty(
        self, features: Float[Tensor, "*batch d"], layer: _Layer, samples: int, seed: int
    ) -> Uncertainty:
        generator = stream(seed, "laplace", device=features.device)
        shape, rows = features.shape[:-1], features.reshape(-1, features.shape[-1])
        at_once = max(1, _PIECE // len(layer.weight))
        if len(rows) <= at_once:
            return self._sample(features, layer, samples, generator)
        whole: list[Tensor] = []
        for start in range(0, len(rows), at_once):
            piece = vars(self._sample(rows[start : start + at_once], layer, samples, generator))
            whole = whole or [part.new_empty(len(rows), *part.shape[1:]) for part in piece.values()]
            for target, part in zip(whole, piece.values(), strict=True):
                target[start : start + at_once] = part
        return Uncertainty(*(part.view(*shape, *part.shape[1:]) for part in whole))

    def _sample(
        self,
        features: Float[Tensor, "*batch d"],
        layer: _Layer,
        samples: int,
        generator: torch.Generator,
    ) -> Uncertainty:
        (factors, prior), dtype = self._fitted(), layer.dtype
        mean = (features @ layer.weight.T).to(dtype)
        std = kronecker.logit_variances(factors, prior, features).sqrt().to(dtype)
        basis = factors.class_basis
        if basis is not None:
            # Shifting all logits alike changes nothing, and G leaves that direction to the prior.
            # Under a weak prior the shift would be large enough to round the logits away.
            basis = (basis - basis.mean(0) if layer.link.keeps_shifts else basis).to(mean)
        at_once = max(1, _BLOCK // max(1, mean.numel()))

        def draws() -> Iterator[Tensor]:
            for start in range(0, samples, at_once):
                shape = (min(at_once, samples - start), *mean.shape)
                noise = torch.randn(shape, generator=generator, device=mean.device, dtype=dtype)
                z = mean + (noise * std if basis is None else (noise * std) @ basis.T)
                yield self._known.draw(layer.link(z))

        return decompose_blocks(draws())


@dataclass(frozen=True)
class LaplaceConfig(PosteriorConfig):
    """The posterior is refitted at each reading, on the same training prompts."""

    phrase = "a Laplace approximation on the last layer"

    prompts: int = bounded(96, at_least=1, at_most=65_536)
    """Training prompts that the posterior is fitted on."""
    prior_precision: float | None = bounded(None, above=0)
    """With null, each reading chooses it by the marginal likelihood."""
    samples: int = bounded(64, at_least=2, at_most=4096)
    """Draws for a prediction."""

    def build(self, training: Training) -> LastLayerLaplace:
        model, name = training.models[0], training.likelihood.name
        head = model.get_submodule("head")
        return LastLayerLaplace(
            model, head, self.prior_precision, forward=training.forward, likelihood=name
        )
