"""IVON: a diagonal Gaussian over all weights, learned in training (Shen et al. 2024)."""

import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import compress
from typing import Any, Literal, cast

import msgspec
import torch
from torch import Tensor, nn
from torch.optim.optimizer import ParamsT, StateDict

from iclscope.calls.arguments import require_model, whole_number
from iclscope.calls.batches import Forward, batches_to_predict, call
from iclscope.calls.isolation import isolated_eval
from iclscope.calls.meaning import asked_likelihood
from iclscope.calls.outputs import OutputForm, output_form
from iclscope.errors import UserError
from iclscope.likelihoods import Decomposition, Likelihood
from iclscope.posteriors.divergence import DivergenceWatch, TrainingStart, require_finite
from iclscope.posteriors.draws import decompose_draws, join_batches
from iclscope.posteriors.ivon_step import PackedWeights, ParamGroup, check_group, standard_normal
from iclscope.posteriors.packs import Flat, packable_runs, state_dtype
from iclscope.posteriors.processes import in_group
from iclscope.uncertainty import Variance

_UNUSED = (
    "Either the weights that IVON holds take no part in the forward pass, as when an adapter is "
    "disabled or merged, or their noise is lost in rounding. Then lower ess, or use float32."
)


class UnlearnedCurvatureWarning(UserWarning):
    """The posterior's width still comes from `hess_init`, so EU says little about the data."""


class IVONState(TrainingStart):
    """The entry "ivon" of the optimiser's state: where its random streams have got to."""

    format_version: Literal[1]
    seed: int
    steps: int
    test_draws: int


@dataclass
class _Pending:
    """What the training blocks since the last step have left for the next one.

    Attributes:
        blocks: How many there were.
        scores: (θ − m)/σ² of the latest draw. Its product with ĝ estimates the curvature.
        sums: With several draws a step, each weight's sums of ĝ and of ĥ.
    """

    blocks: int = 0
    scores: dict[PackedWeights, Flat] = field(default_factory=dict)
    sums: dict[Tensor, tuple[Flat, Flat]] = field(default_factory=dict)


class IVON(torch.optim.Optimizer):
    """The improved variational online Newton optimiser, which learns a posterior as it trains.

    The parameters hold the posterior mean m. With curvature h, `weight_decay` δ and effective
    sample size `ess` λ, step t is

        σ² = 1/(λ(h + δ))      θ = m + σ·noise      ĝ = ∇loss(θ)      ĥ = ĝ(θ − m)/σ²
        g ← β₁g + (1 − β₁)ĝ
        h ← β₂h + (1 − β₂)ĥ + ½(1 − β₂)²(h − ĥ)²/(h + δ)
        m ← m − lr·(h₀ + δ)·clip((g/(1 − β₁ᵗ) + δm)/(h + δ), ±clip_radius)

    `step` reads `.grad` as any optimiser does, so clipping and loss scaling take effect. All the
    blocks of one step share one draw, so accumulating over micro-batches equals one large batch.
    It raises a `ValueError` once training has diverged.

    Args:
        params: The parameters to train, or dicts that define groups of them.
        lr: The learning rate.
        ess: λ, usually the number of training examples. A larger one means less noise.
        hess_init: h₀, the curvature at the start.
        beta1: β₁, the gradient's momentum. `OneCycleLR` and `CyclicLR` can cycle it.
        beta2: β₂. The curvature forgets h₀ over about 1/(1 − β₂) steps. As it falls the noise
            grows, so a lower β₂ can make training diverge.
        weight_decay: δ. The prior's precision is λδ.
        mc_samples: The number of draws in a step. Above 1, each block is a draw of its own, and
            they are averaged.
        hess_approx: "price" for ĥ as above, or "gradsq" for ĥ = λĝ².
        clip_radius: The bound on each weight's Newton step.
        sync: Give each distributed process its own draw, and average ĝ and ĥ over processes.
            Without it they share one draw, and averaging the gradient is left to DDP.
        debias: Whether to divide g by 1 − β₁ᵗ.
        rescale_lr: Whether to multiply the learning rate by h₀ + δ.
        seed: Fixes the noise. The default follows `torch.manual_seed`, and draws nothing from it.
            In a process group the default is rank 0's, which the first training block sends round.

    Example:
        >>> import torch
        >>> x = torch.randn(200, 2)
        >>> y = (x[:, 0] > 0).long()
        >>> model = torch.nn.Linear(2, 2)
        >>> optimizer = iclscope.IVON(model.parameters(), lr=0.5, ess=len(x), beta2=0.97)
        >>> for _ in range(200):
        ...     optimizer.zero_grad()
        ...     with optimizer.sampled_params(train=True):
        ...         torch.nn.functional.cross_entropy(model(x), y).backward()
        ...     optimizer.step()
        >>> inside, on_the_boundary = optimizer.predict(model, torch.eye(2) * 3).epistemic
        >>> bool(inside < on_the_boundary)
        True
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float,
        ess: float,
        hess_init: float = 1.0,
        beta1: float = 0.9,
        beta2: float = 0.99999,
        weight_decay: float = 1e-4,
        mc_samples: int = 1,
        hess_approx: str = "price",
        clip_radius: float = math.inf,
        sync: bool = False,
        debias: bool = True,
        rescale_lr: bool = True,
        *,
        seed: int | None = None,
    ) -> None:
        if mc_samples < 1:
            raise ValueError(f"mc_samples={mc_samples} is out of range. It must be at least 1.")
        defaults = {
            "lr": lr,
            "ess": ess,
            "hess_init": hess_init,
            "beta1": beta1,
            "beta2": beta2,
            "weight_decay": weight_decay,
            "hess_approx": hess_approx,
            "clip_radius": clip_radius,
            "debias": debias,
            "rescale_lr": rescale_lr,
        }
        super().__init__(params, defaults)
        # Schedulers look here for a momentum, and then set it in each group under this name.
        self.defaults["momentum"] = beta1
        self._mc_samples = mc_samples
        self._sync = sync
        self._seed = torch.initial_seed() if seed is None else seed
        self._seed_agreed = seed is not None
        self._steps = 0
        self._test_draws = 0
        self._sampling = False
        self._pending = _Pending()
        self._watch = DivergenceWatch()
        self._packed: list[PackedWeights] = []
        self._packed_layout: list[object] = []

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add parameters to train, under the key "params", with any settings of their own."""
        check_group(cast(ParamGroup, self.defaults | param_group))
        super().add_param_group(param_group)
        self.param_groups[-1].pop("momentum", None)

    @contextmanager
    def sampled_params(self, train: bool = False) -> Iterator[None]:
        """Hold a draw from the posterior in the parameters, for the length of a `with` block.

        With `train=True` the block's gradients go to the next `step`. Other blocks take their
        noise from a separate stream, so predicting never changes the course of training.

        Returns:
            A context manager, which puts the mean back however the block ends.
        """
        if not train:
            self._warn_if_unlearned()
            self._test_draws += 1
            with self._perturbed(self._seed, "test", self._test_draws):
                yield
            return
        if self._mc_samples > 1:
            super().zero_grad()
            if self._pending.blocks == self._mc_samples:  # A loss scaler skipped that step.
                self._pending = _Pending()
        if not self._seed_agreed and in_group():
            self._agree_on_seed()
        draw = self._pending.blocks if self._mc_samples > 1 else 0
        rank = torch.distributed.get_rank() if self._averages_processes else 0
        self._watch.before_draw(self._gaussians)
        perturbed = self._perturbed(self._seed, "train", self._steps, draw, rank)
        with perturbed as scores, self._watch.seeing_losses(self._steps):
            yield
        self._pending.scores = scores
        self._pending.blocks += 1
        if self._mc_samples > 1:
            self._accumulate_draw()

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the mean and the curvature. A `closure` is run once at each draw.

        Returns:
            The mean of the closure's losses, or None if there is no closure.
        """
        loss = None if closure is None else self._run_closure(closure)
        if self._sampling or not self._pending.blocks:
            raise RuntimeError(
                "IVON needs a gradient at sampled weights. Call backward() inside "
                "`with optimizer.sampled_params(train=True):`, and step() after that block."
            )
        with torch.no_grad():
            for packed, score in self._with_gradients():
                packed.update(*self._estimates(packed, score))
        self._steps += 1
        self._pending = _Pending()
        self._watch.after_step(self._steps, self._gaussians)
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Reset the gradients, with a warning if that throws away a draw that no step has used."""
        if self._pending.blocks and self._mc_samples == 1:
            grads = [weight.grad for _, weight in self._trainable() if weight.grad is not None]
            if grads and all(grad.to_dense().isfinite().all() for grad in grads):
                warnings.warn(
                    "zero_grad() discards a gradient that no step has used. To average several "
                    "draws in one step, pass their number to IVON as mc_samples.",
                    stacklevel=2,
                )
        super().zero_grad(set_to_none)

    def predict(
        self,
        model: nn.Module,
        x: Any,
        samples: int = 64,
        *,
        seed: int = 0,
        forward: Forward | None = None,
        likelihood: str | None = None,
    ) -> Decomposition:
        """Average the model's predictions over draws of its weights.

        Args:
            model: The model whose parameters IVON trains. It may end in a softmax or a sigmoid.
            x: A batch, or several.
            samples: The number of draws. Each costs a forward pass.
            seed: The same seed gives the same draws.
            forward: `forward(model, batch)` runs the model, if passing on the batch will not do.
            likelihood: "categorical", "bernoulli" for yes-or-no logits, or "gaussian" for a (mean,
                variance) pair. With None, one logit or a final sigmoid means "bernoulli".

        Returns:
            An `Uncertainty`, or under the "gaussian" likelihood a `Variance`.
        """
        form_of = partial(output_form, model, forward or call, asked=asked_likelihood(likelihood))
        return self._predict(model, x, forward or call, form_of, samples, seed)

    def predict_variance(
        self,
        model: nn.Module,
        x: Any,
        samples: int = 64,
        *,
        noise_variance: Any = None,
        seed: int = 0,
        forward: Forward | None = None,
    ) -> Variance:
        """Average the predictions of a model that gives real numbers, as `predict` does.

        With `noise_variance`, one number or one for each output, the model gives a mean. Without
        it, the model gives a (mean, variance) pair.

        Returns:
            The `mean`, with its `total`, `aleatoric` and `epistemic` variance.
        """
        form = OutputForm.of_regressor(noise_variance)
        variance = self._predict(model, x, forward or call, lambda _: form, samples, seed)
        assert isinstance(variance, Variance)
        return variance

    def initial_share(self) -> float:
        """Measure how much of the curvature is still `hess_init`, and so was not learned.

        Returns:
            The median of β₂ᵗh₀/h over the weights, from 0 to 1.
        """
        shares = []
        for group, weight in self._trainable():
            state = self.state.get(weight)
            if state and state["step"]:
                left = group["beta2"] ** state["step"] * group["hess_init"]
                shares.append((left / state["hess"].abs()).nan_to_num(0).flatten().cpu())
        return min(1.0, torch.cat(shares).median().item()) if shares else 1.0

    def state_dict(self) -> StateDict:
        """Collect all that it takes to resume bit for bit, but for the model's own weights.

        Returns:
            PyTorch's "state" and "param_groups", and under "ivon" a dict of JSON values.
        """
        state_dict = super().state_dict()
        # Formats such as safetensors refuse tensors that share their memory.
        state_dict["state"] = {
            index: {name: _unshared(value) for name, value in state.items()}
            for index, state in state_dict["state"].items()
        }
        own: IVONState = {
            "format_version": 1,
            "seed": self._seed,
            "steps": self._steps,
            "test_draws": self._test_draws,
            **self._watch.start(),
        }
        return state_dict | {"ivon": own}

    def load_state_dict(self, state_dict: StateDict) -> None:
        """Resume from what `state_dict` gave, on the devices that the parameters are on."""
        try:
            own = msgspec.convert(state_dict.get("ivon"), IVONState)
        except msgspec.ValidationError as error:
            raise UserError(
                "This is not an IVON state of format 1. Load one from iclscope.IVON.state_dict(), "
                "and upgrade iclscope if a newer release wrote it."
            ) from error
        super().load_state_dict(state_dict)
        # The base class rounds the state to each parameter's type, and may share its memory.
        indices = (index for group in state_dict["param_groups"] for index in group["params"])
        weights = (weight for group in self.param_groups for weight in group["params"])
        for index, weight in zip(indices, weights, strict=True):
            for name, value in state_dict["state"].get(index, {}).items():
                if isinstance(value, Tensor):
                    dtype = state_dtype(weight)
                    self.state[weight][name] = value.to(weight.device, dtype, copy=True)
        self._seed = own["seed"]
        self._steps = own["steps"]
        self._test_draws = own["test_draws"]
        self._watch = DivergenceWatch(own)
        self._pending = _Pending()

    def __getstate__(self) -> StateDict:
        """The attributes to copy or pickle. The base class would keep only its own."""
        names = ["_mc_samples", "_sync", "_seed", "_seed_agreed", "_steps", "_test_draws"]
        names += ["_sampling", "_pending", "_watch"]
        own = {name: getattr(self, name) for name in names}
        return super().__getstate__() | own | {"_packed": [], "_packed_layout": []}

    @property
    def _averages_processes(self) -> bool:
        return self._sync and in_group()

    def _run_closure(self, closure: Callable[[], Any]) -> Any:
        if self._sampling:  # A trainer's callback holds the draw, and ends it within the closure.
            with torch.enable_grad():
                return closure()
        losses = []
        for _ in range(self._mc_samples):
            with torch.enable_grad(), self.sampled_params(train=True):
                losses.append(closure())
        return None if losses[0] is None else sum(losses) / len(losses)

    def _predict(
        self,
        model: nn.Module,
        x: Any,
        forward: Forward,
        form_of: Callable[[Any], OutputForm],
        samples: int,
        seed: int,
    ) -> Decomposition:
        """Predict on each batch of `x`, at the same draws of the weights."""
        require_model(model, forward)
        samples = whole_number("samples", samples)
        require_held(self, model)
        require_finite(self._gaussians())
        self._warn_if_unlearned()

        def draw(form: OutputForm, batch: Any) -> Any:
            return form(forward(model, batch))

        form = None
        parts = []
        with isolated_eval(model):
            for batch in batches_to_predict(x, model, forward):
                form = form or form_of(batch)
                run = partial(draw, form, batch)
                parts.append(predictive(self, form.likelihood, run, samples, seed))
        return join_batches(parts)[1]

    def _agree_on_seed(self) -> None:
        """Take rank 0's seed. DDP averages ĝ but not ĥ, so different noise would drift apart."""
        device = self.param_groups[0]["params"][0].device
        digits = torch.tensor(list(self._seed.to_bytes(8, "little")), device=device)
        torch.distributed.broadcast(digits, 0)
        self._seed = int.from_bytes(digits.tolist(), "little")
        self._seed_agreed = True

    def _trainable(self) -> list[tuple[ParamGroup, Tensor]]:
        groups = cast(list[ParamGroup], self.param_groups)
        return [(group, w) for group in groups for w in group["params"] if w.requires_grad]

    def _packs(self) -> list[PackedWeights]:
        """The trainable weights, packed anew if one was frozen, moved or added, or its state was
        replaced."""
        if self._packed_layout != self._layout():
            self._packed = []
            for group in cast(list[ParamGroup], self.param_groups):
                trainable = [weight for weight in group["params"] if weight.requires_grad]
                for weights in packable_runs(trainable):
                    states = [self.state[weight] for weight in weights]
                    self._packed.append(PackedWeights.of(group, weights, states))
            self._packed_layout = self._layout()
        return self._packed

    def _layout(self) -> list[object]:
        """All that must stay the same for the packs to remain valid."""
        layout: list[object] = []
        for group, weight in self._trainable():
            state = self.state.get(weight, {})
            buffers = id(state.get("momentum")), id(state.get("hess"))
            layout.append((id(group), id(weight), weight.dtype, weight.device, buffers))
        return layout

    @torch.no_grad()
    def _gaussians(self) -> list[tuple[Flat, Flat]]:
        """The means and the standard deviations of each pack's weights."""
        return [
            (packed.pack.gather(packed.pack.weights), packed.inverse_std().reciprocal_())
            for packed in self._packs()
        ]

    @contextmanager
    def _perturbed(self, seed: int, *name: str | int) -> Iterator[dict[PackedWeights, Flat]]:
        """Add σ·noise from the named stream to the weights, and yield noise/σ for each pack."""
        if self._sampling:
            raise RuntimeError("The weights already hold a sample. Leave the outer block first.")
        packs = self._packs()
        means = {}
        scores = {}
        self._sampling = True
        try:
            noises = standard_normal([packed.pack for packed in packs], seed, name)
            with torch.no_grad():
                for packed, noise in zip(packs, noises, strict=True):
                    inverse_std = packed.inverse_std()
                    with packed.pack.editing() as weights:
                        means[packed.pack] = weights.clone()
                        weights.addcdiv_(noise, inverse_std)
                    scores[packed] = noise.mul_(inverse_std)
            torch.clear_autocast_cache()  # Its casts are of the weights as they were.
            yield scores
        finally:
            torch.clear_autocast_cache()
            with torch.no_grad():
                for pack, mean in means.items():
                    pack.assign(mean)
            self._sampling = False

    def _with_gradients(self) -> Iterator[tuple[PackedWeights, Flat]]:
        """The latest draw's packs that have a gradient, with their scores.

        A pack comes apart where its weights differ in having a gradient or in their number of
        updates, and where each has sums over several draws.
        """
        for packed, score in self._pending.scores.items():
            have_gradients = [w.requires_grad and w.grad is not None for w in packed.pack.weights]
            are_in_step = len({state["step"] for state in packed.states}) == 1
            if all(have_gradients) and are_in_step and self._mc_samples == 1:
                yield packed, score
            else:
                yield from compress(packed.singly(score), have_gradients)

    @torch.no_grad()
    def _accumulate_draw(self) -> None:
        """Add this draw to the step's sums, and leave their mean gradient in `.grad`."""
        sums = self._pending.sums
        for packed, score in self._with_gradients():
            (weight,) = packed.pack.weights
            gradient = packed.gradient()
            gradients, curvatures = sums.get(weight, (0, 0))
            sums[weight] = gradients + gradient, curvatures + packed.curvature(gradient, score)
        for weight, (gradients, _) in sums.items():
            mean = gradients / self._pending.blocks
            weight.grad = torch.empty_like(weight).copy_(mean.view(weight.shape))

    def _estimates(self, packed: PackedWeights, score: Flat) -> tuple[Flat, Flat]:
        """ĝ and ĥ of one pack, averaged over this step's draws and processes."""
        gradient = packed.gradient()
        if sums := self._pending.sums.get(packed.pack.weights[0]):
            # Whatever has scaled `.grad` since the last block scales the curvature too.
            gradients, curvatures = sums
            blocks = self._pending.blocks
            scale = (blocks * gradient.norm() / gradients.norm()).nan_to_num(1.0, 1.0)
            power = 2 if packed.group["hess_approx"] == "gradsq" else 1
            curvature = curvatures * scale**power / blocks
        else:
            curvature = packed.curvature(gradient, score)
        if self._averages_processes:
            return self._mean_over_processes(gradient, curvature)
        return gradient, curvature

    def _mean_over_processes(self, gradient: Flat, curvature: Flat) -> tuple[Flat, Flat]:
        both = torch.stack([gradient, curvature])
        torch.distributed.all_reduce(both)
        mean_gradient, mean_curvature = both / torch.distributed.get_world_size()
        can_compare = self._steps == 0 and gradient.count_nonzero() > 1
        if can_compare and torch.allclose(gradient, mean_gradient, atol=0):
            warnings.warn(
                "The processes' gradients were averaged before IVON(sync=True) saw them, so "
                "the curvature comes out too small. Under DDP leave sync out, or call "
                "backward() inside `with model.no_sync():`.",
                stacklevel=3,
            )
        return mean_gradient, mean_curvature

    def _warn_if_unlearned(self) -> None:
        if self.initial_share() > 0.5:
            warnings.warn(
                "IVON's curvature has hardly moved from hess_init, so epistemic uncertainty "
                "reflects the chosen noise more than the data. Compare it only at equal ess and "
                "hess_init. For a width that is measured on the data, fit LastLayerLaplace.",
                UnlearnedCurvatureWarning,
                stacklevel=3,
            )


def predictive(
    optimizer: IVON, likelihood: Likelihood, run: Callable[[], Any], samples: int, seed: int
) -> tuple[Tensor, Decomposition]:
    """`decompose_draws` of what `run()` gives at each of so many draws of the weights."""

    def draws() -> Iterator[Any]:
        for index in range(samples):
            with optimizer._perturbed(seed, "predict", index):
                draw = run()
            yield draw

    return decompose_draws(likelihood, draws(), _UNUSED)


def note_loss(optimizer: IVON, loss: float) -> None:
    """Tell the check for divergence of a loss whose gradient was made without `backward`."""
    optimizer._watch.note_loss(loss, optimizer._steps)


def require_held(optimizer: IVON, model: nn.Module) -> None:
    """Refuse a model that the optimiser's draws would leave as it is."""
    own = set(model.parameters())
    if any(weight in own for _, weight in optimizer._trainable()):
        return
    if any(weight in own for group in optimizer.param_groups for weight in group["params"]):
        raise UserError(
            "The weights that IVON holds are all frozen, and it draws only those that require a "
            "gradient, so EU would be 0. Call requires_grad_() on those that it trained."
        )
    raise UserError(
        "IVON holds none of this model's weights, so EU would be 0. Pass the model whose "
        "parameters it was given. For a copy, make an IVON on it and call load_state_dict."
    )


def _unshared(value: Any) -> Any:
    is_view = isinstance(value, Tensor) and value.untyped_storage().nbytes() > value.nbytes
    return value.clone() if is_view else value
