"""A Kronecker-factored Laplace posterior on the output layer of a trained model."""

import math
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import safetensors.torch
import torch
from jaxtyping import Bool, Float
from safetensors import SafetensorError
from torch import Tensor, nn

from iclscope.errors import NonFiniteError
from iclscope.files.atomic import write_atomically
from iclscope.likelihoods import Split
from iclscope.posteriors import kronecker
from iclscope.posteriors.base import PosteriorConfig, Training
from iclscope.posteriors.calls import Forward, call, evaluating, logits_of, moments_of, supervised
from iclscope.seeds import stream
from iclscope.settings import bounded
from iclscope.uncertainty import Uncertainty, Variance, decompose_blocks

FORMAT_VERSION = 1

_DENSE_CLASSES = 4096
_BLOCK = 2**20  # Logits held at once.
_PIECE = 2**22  # A prediction with more logits than this is made a few positions at a time.
_MAX_COVARIANCE = 2**31
_SATURATED = 0.9


class SaturatedWarning(UserWarning):
    """The samples all but never agree, so EU says nothing."""


class LastLayerLaplace:
    """A Gaussian on the weights W (C × d) and the bias of `head`, with the rest of `model` fixed.

    Over N supervised positions with features φ and predictions p, the precision is G ⊗ F + δI,
    with F = Σφφᵀ and G = (1/N)Σ(diag p − ppᵀ). A bias is the weight of a constant feature.

    The features are whatever `head` receives, in any shape … × d. No weight is ever changed, so
    an input embedding that is tied to the head stays as it is. The algebra is in float64.

    Args:
        model: Any module that calls `head` once in a forward pass.
        head: The `nn.Linear` whose output is the logits.
        prior_precision: δ. With None, each `fit` chooses it by the marginal likelihood.
        noise_variance: σ², for a head that gives real numbers in place of logits. Then G = I/σ²,
            and a prediction is a `Variance`.
        diagonal: Keep only the diagonal of G. With None, that is done above 4,096 classes.
        forward: `forward(model, batch)` runs the model, for batches that need more than passing
            on a tensor, the first item of a tuple, or the entries of a dict.
        likelihood: "gaussian" for a model that gives a (mean, variance) pair. Its variance is then
            the aleatoric part, and σ² is the mean of that over the fitted positions.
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
        noise_variance: float | None = None,
        diagonal: bool | None = None,
        forward: Forward | None = None,
        likelihood: str | None = None,
        total: float | None = None,
    ) -> None:
        self._total = total
        self._own_variance = likelihood == "gaussian" and noise_variance is None
        if not isinstance(head, nn.Linear) or not any(part is head for part in model.modules()):
            layers = [name for name, part in model.named_modules() if isinstance(part, nn.Linear)]
            example = f", such as model.get_submodule({layers[-1]!r})" if layers else ""
            raise ValueError(
                "head is not an nn.Linear of this model. "
                f"Pass the one that gives the logits{example}."
            )
        if head.out_features < 2 and noise_variance is None and not self._own_variance:
            raise ValueError(
                "head has one output, and a softmax over one class has no uncertainty. "
                "Use a head with a logit for each class, or pass noise_variance for regression."
            )
        if prior_precision is not None and not 0 < prior_precision < math.inf:
            raise ValueError(
                f"prior_precision={prior_precision} is not positive and finite. "
                "Pass such a number, or None to choose it by the marginal likelihood."
            )
        if noise_variance is not None and not 0 < noise_variance < math.inf:
            raise ValueError(
                f"noise_variance={noise_variance} is not positive and finite. Pass the variance of "
                "the targets around the model's predictions."
            )
        self._noise = None if noise_variance is None else float(noise_variance)
        self.prior_precision = None if prior_precision is None else float(prior_precision)
        self.positions = 0
        self._model, self._head, self._forward = model, head, forward or call
        self._tune_prior = prior_precision is None
        self._diagonal = head.out_features > _DENSE_CLASSES if diagonal is None else diagonal
        self._factors: kronecker.Factors | None = None

    def fit(
        self,
        batches: Iterable[Any],
        mask: Callable[[Any], Bool[Tensor, "..."]] | None = None,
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
        weight = self._weight()
        real, variances = self._own_variance or self._noise is not None, []
        diagonal = self._diagonal or real
        curvature = kronecker.Curvature(weight.shape[0], weight.shape[1], diagonal)
        for batch in [batches] if isinstance(batches, Tensor | Mapping) else batches:
            features, output = self._features(batch)
            shape = features.shape[:-1]
            keep = mask(batch) if mask else supervised(self._model, batch, shape)
            if keep is not None and keep.shape != shape:
                raise ValueError(
                    f"The mask has shape {tuple(keep.shape)}, but the head predicts at "
                    f"{tuple(shape)} positions. Return one value for each of those."
                )
            rows = features if keep is None else features[keep.to(features.device, torch.bool)]
            if self._own_variance:
                variance = _float64(moments_of(output, None)[1]).reshape(*shape, -1)
                variances.append(
                    (
                        variance if keep is None else variance[keep.to(variance.device, torch.bool)]
                    ).flatten()
                )
            for block in rows.reshape(-1, weight.shape[1]).split(max(64, _BLOCK // len(weight))):
                if real:
                    curvature.add_gaussian(block, 1)
                else:
                    curvature.add(block, (block @ weight.T).softmax(-1))
        if curvature.positions == 0:
            raise ValueError(
                "fit found no supervised position. Pass at least one batch that is not wholly "
                "masked, and note that a generator is empty after one use."
            )
        if self._own_variance:
            self._noise = torch.cat(variances).mean().item()
            if not 0 < self._noise < math.inf:
                raise NonFiniteError(f"The model predicts a variance of {self._noise}.")
        curvature.classes /= self._noise or 1
        if not all(
            part.isfinite().all() for part in (curvature.classes, curvature.features, weight)
        ):
            raise NonFiniteError(
                "The logits hold NaN or inf. Check that the model has not diverged."
            )
        self.positions = int(total or curvature.positions)
        curvature.features *= self.positions / curvature.positions
        self._factors = curvature.factors()
        if self._tune_prior:
            squared_norm = weight.square().sum().item()
            self.prior_precision = kronecker.best_prior_precision(self._factors, squared_norm)
        return self

    def predict(self, x: Any, samples: int = 64, *, seed: int = 0) -> Split:
        """`decompose` over `samples` draws, at every position that the head sees.

        The logits are Gaussian, so one forward pass serves all draws. Each position gets noise of
        its own, and the Monte Carlo error of a mean over positions averages out.
        """
        split = self.predict_with_point(x, samples, seed=seed)[1]
        if (
            not self._noise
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
    ) -> tuple[Tensor, Split]:
        """The model's own logits or mean, and `predict`, from one forward pass."""
        self._fitted()
        features, output = self._features(x)
        if self._noise:
            split = self._variance(features, output)
            return split.mean, split
        return logits_of(output), self._uncertainty(features, samples, seed)

    def predict_variance(self, x: Any) -> Variance:
        """For each real-valued output. It is linear in the weights, so no sampling is needed."""
        if not (self._noise or self._own_variance):
            raise ValueError(
                "This posterior is for classes. Call predict, or make it with a noise_variance."
            )
        return self._variance(*self._features(x))

    def logit_covariance(self, x: Any) -> Float[Tensor, "*batch classes classes"]:
        """U·diag(Σ_j (u_jᵀφ)²/(g_i·f_j + δ))·Uᵀ, with U and u_j the eigenvectors of G and F."""
        factors, prior = self._fitted()
        variances = kronecker.logit_variances(factors, prior, self._features(x)[0])
        if factors.class_basis is None:
            if (entries := variances.numel() * variances.shape[-1]) > _MAX_COVARIANCE:
                raise ValueError(
                    f"The covariance of {variances.shape[-1]:,} logits would have {entries:,} "
                    "entries. Call predict, or make a head of the rows for your label tokens."
                )
            return variances.to(self._result_dtype).diag_embed()
        basis = factors.class_basis.to(variances.device)
        return ((basis * variances[..., None, :]) @ basis.T).to(self._result_dtype)

    def diagnostics(self) -> dict[str, float]:
        return {"prior_precision": self._fitted()[1], "positions": self.positions}

    def state_dict(self) -> dict[str, Tensor]:
        """The posterior, without the model's weights."""
        factors, prior = self._fitted()
        tensors = {k: v.contiguous() for k, v in vars(factors).items() if v is not None}
        tensors["prior_precision"] = torch.tensor(prior, dtype=torch.float64)
        if self._noise:
            tensors["noise_variance"] = torch.tensor(self._noise, dtype=torch.float64)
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
        if shape != (expected := tuple(self._weight().shape)):
            raise ValueError(
                f"{name} is for a head of shape {shape}, bias included, and this one has "
                f"{expected}. Load it with the model that it was fitted to."
            )
        self._factors, self.prior_precision, self.positions = factors, prior, positions
        self._noise = float(stored["noise_variance"]) if "noise_variance" in stored else None

    @property
    def _result_dtype(self) -> torch.dtype:
        return torch.promote_types(self._head.weight.dtype, torch.float32)

    def _fitted(self) -> tuple[kronecker.Factors, float]:
        if self._factors is None or self.prior_precision is None:
            raise RuntimeError("The posterior is not fitted yet. Call fit(batches) or load(path).")
        return self._factors, self.prior_precision

    def _variance(self, features: Float[Tensor, "*batch d"], output: Any) -> Variance:
        spread = kronecker.logit_variances(*self._fitted(), features)
        noise, mean = torch.full_like(spread, self._noise or 0), features @ self._weight().T
        if self._own_variance:
            noise = _float64(moments_of(output, None)[1])
            spread, mean = spread.view_as(noise), mean.view_as(noise)
        return Variance(*(t.to(self._result_dtype) for t in (noise + spread, noise, spread, mean)))

    def _uncertainty(
        self, features: Float[Tensor, "*batch d"], samples: int, seed: int
    ) -> Uncertainty:
        weight = self._weight()
        generator = stream(seed, "laplace", device=features.device)
        shape, rows = features.shape[:-1], features.reshape(-1, features.shape[-1])
        if len(rows) * len(weight) <= _PIECE:
            return self._sample(features, weight, samples, generator)
        sizes = (len(rows),), (len(rows),), (len(rows),), (len(rows), len(weight))
        whole = [rows.new_empty(size, dtype=self._result_dtype) for size in sizes]
        at_once = max(1, _PIECE // len(weight))
        for start in range(0, len(rows), at_once):
            piece = self._sample(rows[start : start + at_once], weight, samples, generator)
            for target, part in zip(whole, vars(piece).values(), strict=True):
                target[start : start + at_once] = part
        return Uncertainty(*(part.view(*shape, *part.shape[1:]) for part in whole))

    def _sample(
        self,
        features: Float[Tensor, "*batch d"],
        weight: Float[Tensor, "classes d"],
        samples: int,
        generator: torch.Generator,
    ) -> Uncertainty:
        (factors, prior), dtype = self._fitted(), self._result_dtype
        mean = (features @ weight.T).to(dtype)
        std = kronecker.logit_variances(factors, prior, features).sqrt().to(dtype)
        basis = factors.class_basis
        if basis is not None:
            # Shifting all logits alike changes nothing, and G leaves that direction to the prior.
            # Under a weak prior the shift would be large enough to round the logits away.
            basis = (basis - basis.mean(0)).to(mean)
        at_once = max(1, _BLOCK // max(1, mean.numel()))

        def draws() -> Iterator[Tensor]:
            for start in range(0, samples, at_once):
                shape = (min(at_once, samples - start), *mean.shape)
                noise = torch.randn(shape, generator=generator, device=mean.device, dtype=dtype)
                yield mean + (noise * std if basis is None else (noise * std) @ basis.T)

        return decompose_blocks(draws())

    def _weight(self) -> Float[Tensor, "classes d"]:
        weight, bias = self._head.weight, self._head.bias
        return _float64(weight if bias is None else torch.cat([weight, bias[:, None]], 1))

    def _features(self, batch: Any) -> tuple[Float[Tensor, "*batch d"], Any]:
        """What the head receives, and the model's output."""
        seen: list[Tensor] = []
        hook = self._head.register_forward_pre_hook(
            lambda _, args, kwargs: seen.append(args[0] if args else kwargs["input"]),
            with_kwargs=True,
        )
        with hook, evaluating(self._model):
            output = self._forward(self._model, batch)
        if len(seen) != 1:
            raise ValueError(
                f"The model called head {len(seen)} times in one forward pass. Pass the layer "
                "that it calls once, to produce the logits."
            )
        features = _float64(seen[0])
        if self._head.bias is not None:
            features = nn.functional.pad(features, (0, 1), value=1)
        return features, output


@dataclass(frozen=True)
class LaplaceConfig(PosteriorConfig):
    """It is refitted at each reading on the same training prompts, which holds N fixed."""

    phrase = "a Laplace approximation on the last layer"

    prompts: int = bounded(96, at_least=1, at_most=65_536)
    prior_precision: float | None = bounded(None, above=0)
    samples: int = bounded(64, at_least=2, at_most=4096)

    def build(self, training: Training) -> LastLayerLaplace:
        model, name = training.models[0], training.likelihood.name
        head = model.get_submodule("head")
        return LastLayerLaplace(
            model, head, self.prior_precision, forward=training.forward, likelihood=name
        )


def _float64(tensor: Tensor) -> Tensor:
    """Apple's GPUs have no float64, so their tensors move to the CPU."""
    return (tensor.cpu() if tensor.device.type == "mps" else tensor).detach().double()
