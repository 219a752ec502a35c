"""A Kronecker-factored Laplace posterior on the output layer of a trained model."""

import math
import os
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any, Self, cast

import safetensors.torch
import torch
from jaxtyping import Float
from safetensors import SafetensorError
from torch import Tensor, nn

from iclscope.calls import arguments, meaning
from iclscope.calls.batches import Forward, Mask, batches_in, batches_to_predict
from iclscope.calls.heads import Head, HeadPass
from iclscope.calls.isolation import isolated_eval
from iclscope.calls.labels import is_all_input, targets_of
from iclscope.calls.outputs import is_pair, predictions_in
from iclscope.errors import NonFiniteError, UserError
from iclscope.files.atomic import write_atomically
from iclscope.likelihoods import GAUSSIAN, Decomposition, Likelihood
from iclscope.posteriors import kronecker
from iclscope.posteriors.draws import join_batches
from iclscope.posteriors.laplace_predictive import LOGITS_AT_ONCE, LastLayer, Predictive
from iclscope.posteriors.laplace_state import LaplaceFit, LaplaceState
from iclscope.seeds import derive
from iclscope.uncertainty import Uncertainty, Variance, float64

_DENSE_CLASSES = 4096
_SATURATED = 0.9  # The share of its ceiling from which EU is said to be near it.


class SaturatedWarning(UserWarning):
    """The samples all but never agree, so EU says nothing."""


class LastLayerLaplace:
    """A Gaussian posterior on the last layer of a trained model, whose other layers stay fixed.

    It is over the weights W (C × d) and the bias of `head`. Over N supervised positions with
    features φ and predictions p, the precision is G ⊗ F + δI, with F = Σφφᵀ and
    G = (1/N)Σ(diag p − ppᵀ). A bias is the weight of a constant feature. For yes-or-no logits
    G = (1/N)Σ diag p(1 − p), and for real numbers G = I/σ².

    The features are whatever `head` receives, in any shape … × d. What the model does after the
    head, such as a logit scale or a soft cap, enters G by the chain rule and is applied to each
    draw. No weight is ever changed, so an input embedding that is tied to the head stays as it is.
    The algebra is in float64.

    Args:
        model: Any module that makes its prediction with `head`.
        head: An `nn.Linear`, or an adapter around one. W is then the merged weight.
        prior_precision: δ, the precision of the prior. With None, each `fit` chooses it by the
            marginal likelihood.
        noise_variance: σ², or one for each output, for a head that gives real numbers in place of
            logits. A prediction is then a `Variance`.
        diagonal: Keep only the diagonal of G. With None, that is done above 4,096 classes.
        forward: `forward(model, batch)` runs the model, for batches that need more than passing
            on a tensor, the first item of a tuple, or the entries of a dict.
        likelihood: "categorical", "bernoulli" for yes-or-no logits, or "gaussian" for a (mean,
            variance) pair. That variance is then the aleatoric part, and σ² is its mean over the
            fitted positions. With None, one logit or a final sigmoid means "bernoulli".
            `fit` then refuses batches whose targets are not classes.
        total: The number of positions in all the training data, if `fit` sees only a sample.

    Attributes:
        prior_precision: The δ in use.
        positions: N. EU falls as N grows, so compare posteriors at the same N.

    Example:
        >>> import torch
        >>> from torch import nn
        >>> model = nn.Sequential(nn.Linear(2, 16), nn.ReLU(), nn.Linear(16, 3))  # Yours, trained.
        >>> x = torch.randn(500, 2)
        >>> laplace = iclscope.LastLayerLaplace(model, head=model[2]).fit(x)
        >>> near, far = laplace.predict(x), laplace.predict(20 * x)
        >>> near.epistemic.shape
        torch.Size([500])
        >>> bool(near.epistemic.mean() < far.epistemic.mean())
        True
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
        arguments.require_model(model, forward)
        self._head = Head(model, head, forward)
        self._total = arguments.training_positions(total)
        self._asked = meaning.asked_likelihood(likelihood, noise_variance)
        self._asked_noise = meaning.asked_noise(noise_variance)
        classes = self._head.shape[0]
        if self._asked:
            meaning.require_fit(self._asked, meaning.OutputClues(classes))
        self.prior_precision = arguments.positive_number("prior_precision", prior_precision)
        self.positions = 0
        self._tunes_prior = prior_precision is None
        self._diagonal = classes > _DENSE_CLASSES if diagonal is None else diagonal
        self._fit: LaplaceFit | None = None

    def fit(self, batches: Any, mask: Mask | None = None, *, total: float | None = None) -> Self:
        """Fit the posterior at the model's present weights. No label is needed.

        Args:
            batches: Training inputs: a batch, a list of batches, a data set or a loader.
            mask: `mask(batch)` marks the supervised positions. By default they are those that the
                batch does not exclude by a `loss_mask`, `mask` or `attention_mask` entry, or by a
                label of -100.
            total: The number of positions in all the training data, if the batches are a sample.
                The curvature is scaled up to that many.

        Returns:
            The posterior itself.
        """
        arguments.require_mask(mask)
        total = arguments.training_positions(total) or self._total
        with isolated_eval(self._head.model):
            curvature, layer, noise = self._measure_curvature(batches, mask)
        measured = (curvature.classes, curvature.features, layer.weight)
        if not all(tensor.isfinite().all() for tensor in measured):
            raise NonFiniteError(
                "The logits hold NaN or inf. Check that the model has not diverged."
            )
        self.positions = int(total or curvature.positions)
        curvature.features *= self.positions / curvature.positions
        factors = curvature.factors()
        if self._tunes_prior or self.prior_precision is None:
            squared_norm = layer.weight.square().sum().item()
            self.prior_precision = kronecker.best_prior_precision(factors, squared_norm)
        self._fit = LaplaceFit(
            factors,
            self.prior_precision,
            self.positions,
            curvature.likelihood,
            noise,
            self._uses_own_variance,
            self._head.every_position,
            self._head.shape,
        )
        return self

    def predict(self, x: Any, samples: int = 64, *, seed: int = 0) -> Decomposition:
        """Average the model's predictions on `x` over `samples` draws of the head.

        The logits are Gaussian, so one forward pass serves all draws. Each position gets noise of
        its own, and the Monte Carlo error of a mean over positions averages out. The same `seed`
        gives the same noise.

        Returns:
            An `Uncertainty` at every position that the model predicts at, or for a regressor a
            `Variance`.
        """
        _, decomposition = self.predict_with_point(x, samples, seed=seed)
        if (
            isinstance(decomposition, Uncertainty)
            and samples >= 8
            and decomposition.epistemic.mean() > _SATURATED * math.log(samples)
        ):
            warnings.warn(
                "EU is near its ceiling, the log of the number of samples, so it measures the "
                "prior and not the data. If fit saw only a sample of the training data, pass it "
                "total=, the number of training positions. Or else raise prior_precision.",
                SaturatedWarning,
                stacklevel=2,
            )
        return decomposition

    def predict_with_point(
        self, x: Any, samples: int = 64, *, seed: int = 0
    ) -> tuple[Tensor, Decomposition]:
        """Predict, and keep the model's own prediction from the same forward pass.

        Returns:
            The model's own logits or mean, and the result of `predict`.
        """
        fit = self._fitted()
        samples = arguments.whole_number("samples", samples)
        batches = batches_to_predict(x, self._head.model, self._head.forward)
        with isolated_eval(self._head.model):
            return join_batches(
                self._predict(fit, batch, samples, derive(seed, index) if index else seed)
                for index, batch in enumerate(batches)
            )

    def predict_variance(self, x: Any) -> Variance:
        """Predict a regressor's outputs. They are linear in the weights, so nothing is sampled.

        Returns:
            The `mean` of each output, with its `total`, `aleatoric` and `epistemic` variance.
        """
        if self._asked is not GAUSSIAN:
            raise UserError(
                "This posterior is for classes. Call predict, or make it with a noise_variance."
            )
        _, variance = self.predict_with_point(x)
        assert isinstance(variance, Variance)
        return variance

    def logit_covariance(self, x: Any) -> Float[Tensor, "*batch classes classes"]:
        """Compute the posterior covariance of the logits.

        It is U·diag(Σ_j (u_jᵀφ)²/(g_i·f_j + δ))·Uᵀ, with U and u_j the eigenvectors of G and F. A
        scale after the head is applied to it, and a soft cap to first order.

        Returns:
            A matrix of classes × classes at each position.
        """
        fit = self._fitted()
        covariances = []
        with isolated_eval(self._head.model):
            for batch in batches_to_predict(x, self._head.model, self._head.forward):
                features = self._head.run(batch).features
                layer = LastLayer.of(self._head)
                covariances.append(Predictive(fit, layer).covariance(layer.design(features)))
        return torch.cat(covariances)

    def diagnostics(self) -> dict[str, float]:
        """Describe the fit in figures.

        Returns:
            A dict with the `prior_precision` and the number of `positions`.
        """
        fit = self._fitted()
        return {"prior_precision": fit.prior_precision, "positions": fit.positions}

    def state_dict(self) -> LaplaceState:
        """Collect the fitted posterior, without the model's weights.

        Returns:
            A flat dict of tensors.
        """
        return self._fitted().state()

    def load_state_dict(self, state_dict: LaplaceState) -> None:
        """Take the place of `fit` with what `state_dict` gave, on any device."""
        self._load(state_dict, "This state")

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the fitted posterior, without the model's weights, as one safetensors file."""
        tensors = cast(dict[str, Tensor], self.state_dict())
        write_atomically(Path(path), safetensors.torch.save(tensors))

    def load(self, path: str | os.PathLike[str]) -> Self:
        """Take the place of `fit` with the file that `save` wrote.

        Returns:
            The posterior itself.
        """
        try:
            stored = safetensors.torch.load(Path(path).read_bytes())
        except SafetensorError:
            stored = {}
        self._load(stored, str(path))
        return self

    @property
    def _uses_own_variance(self) -> bool:
        return self._asked is GAUSSIAN and self._asked_noise is None

    def _load(self, stored: object, name: str) -> None:
        fit = LaplaceFit.from_state(stored, name)
        if fit.head_shape != self._head.shape:
            raise UserError(
                f"{name} is for a head of shape {fit.head_shape}, bias included, and this one has "
                f"{self._head.shape}. Load it with the model that it was fitted to."
            )
        self._fit = fit
        self.prior_precision = fit.prior_precision
        self.positions = fit.positions
        self._asked = fit.likelihood
        self._asked_noise = None if fit.own_variance else fit.noise
        self._head.every_position = fit.every_position

    def _fitted(self) -> LaplaceFit:
        """The fit, under the present values of the two attributes that a user may set."""
        if self._fit is None or self.prior_precision is None:
            raise RuntimeError("The posterior is not fitted yet. Call fit(batches) or load(path).")
        return replace(self._fit, prior_precision=self.prior_precision, positions=self.positions)

    def _measure_curvature(
        self, batches: Any, mask: Mask | None
    ) -> tuple[kronecker.Curvature, LastLayer, meaning.Noise | None]:
        """The curvature over all the batches, the layer that it is of, and a regressor's σ²."""
        head = self._head
        head.every_position = False
        curvature = None
        own_variances = []
        for batch in batches_in(batches, head.model, "batches"):
            # A pass that finds the picked positions does not show a change in the link.
            head_pass = head.check(batch) if curvature is None and head.picks else head.run(batch)
            likelihood = self._likelihood(batch, head_pass)
            if curvature is None:
                head_pass = head.fit_to_mask(batch, head_pass, mask)
                layer = LastLayer.of(head)
                classes, width = layer.weight.shape
                curvature = kronecker.Curvature(likelihood, classes, width, self._diagonal)
            keep = head.marked(batch, head_pass, mask)
            if self._uses_own_variance:
                variance = head.variance(batch, head_pass).reshape(*keep.shape, -1)
                own_variances.append(float64(variance[keep.to(variance.device)]).flatten())
            design = layer.design(head_pass.features[keep])
            for block in design.split(max(64, LOGITS_AT_ONCE // classes)):
                z = block @ layer.weight.T
                curvature.add(block, head.link(z), head.link.slopes(z))
        if curvature is None or curvature.positions == 0:
            raise UserError(
                "fit found no supervised position. Pass at least one batch that is not wholly "
                "masked, and note that a generator is empty after one use."
            )
        noise = _mean_variance(own_variances) if own_variances else self._asked_noise
        if noise is not None:
            meaning.require_noise_fits(noise, classes)
            curvature.classes /= noise
        return curvature, layer, noise

    def _likelihood(self, batch: Any, head_pass: HeadPass) -> Likelihood:
        """The likelihood that was asked for, or else the one that this batch bears out."""
        head = self._head
        targets = None
        if not (self._asked or is_all_input(head.model, batch)):
            targets = targets_of(batch, head_pass.features.shape[:-1], head.link.outputs)
        clues = head.clues(has_variance=is_pair(head_pass.output), targets=targets)
        likelihood = meaning.posterior_likelihood(clues, self._asked)
        is_bare_logit = not self._asked and clues.outputs == 1 and clues.ending == "logits"
        returned = predictions_in(head_pass.output)[:1]
        if is_bare_logit and any(part.ndim > 1 and part.shape[-1] > 1 for part in returned):
            raise UserError(
                "head has one output, and the model returns several of its results for a prompt. "
                "If each is a logit of its own, pass likelihood='bernoulli', or for regression "
                "noise_variance. If they are rivals, use IVON or an Ensemble."
            )
        return likelihood

    def _predict(
        self, fit: LaplaceFit, batch: Any, samples: int, seed: int
    ) -> tuple[Tensor, Decomposition]:
        head_pass = self._head.run(batch)
        layer = LastLayer.of(self._head)
        predictive = Predictive(fit, layer)
        design = layer.design(head_pass.features)
        if fit.likelihood.real:
            own_variance = self._head.variance(batch, head_pass) if fit.own_variance else None
            variance = predictive.variance(design, own_variance)
            return variance.mean, variance
        logits = layer.logits(design) if head_pass.logits is None else head_pass.logits
        return fit.likelihood.draw(logits), predictive.uncertainty(design, samples, seed)


def _mean_variance(variances: list[Tensor]) -> meaning.Noise:
    mean = torch.cat(variances).mean().cpu()
    if not 0 < mean < math.inf:
        raise NonFiniteError(f"The model predicts a variance of {mean.item()}.")
    return mean
