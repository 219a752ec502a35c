"""IVON: a diagonal Gaussian over all weights, learned in training (Shen et al. 2024)."""

import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import ParamsT

from iclscope.calls.batches import Forward, batches_to_predict, call
from iclscope.calls.isolation import isolated_eval
from iclscope.calls.outputs import OutputForm, checked_options, output_form
from iclscope.errors import UserError
from iclscope.likelihoods import GAUSSIAN, Decomposition, Likelihood
from iclscope.posteriors.divergence import DivergenceWatch, require_finite
from iclscope.posteriors.draws import joined, split_draws
from iclscope.posteriors.packs import Flat, Pack, alike, wide
from iclscope.posteriors.processes import in_group
from iclscope.seeds import stream
from iclscope.uncertainty import Variance

FORMAT_VERSION = 1

Group = dict[str, Any]

_UNUSED = (
    "Either the weights that IVON holds take no part in the forward pass, as when an adapter is "
    "disabled or merged, or their noise is lost in rounding. Then lower ess, or use float32."
)


class UnlearnedCurvatureWarning(UserWarning):
    """The posterior's width still comes from `hess_init`, so EU says little about the data."""


@dataclass(eq=False)
class _Part:
    """Weights of one group with their state. `states`, the optimiser's own entries for them, hold
    views of `momentum` and `hess`."""

    group: Group
    pack: Pack
    states: list[dict[str, Any]]
    momentum: Flat
    hess: Flat

    def inverse_std(self) -> Flat:
        return (self.hess + self.group["weight_decay"]).mul_(self.group["ess"]).sqrt_()

    def singly(self, *flats: Flat) -> Iterator[tuple["_Part", list[Flat]]]:
        """A part for each weight, with its stretch of each of `flats`."""
        columns = (self.pack.split(flat) for flat in (self.momentum, self.hess, *flats))
        for weight, state, *views in zip(self.pack.weights, self.states, *columns, strict=True):
            momentum, hess, *rest = (view.flatten() for view in views)
            yield _Part(self.group, Pack([weight]), [state], momentum, hess), rest


@dataclass
class _Pending:
    """What the sampling blocks since the last step have left for the next one."""

    blocks: int = 0
    # (θ − m)/σ² of the latest draw: its product with the gradient estimates the curvature.
    scores: dict[_Part, Flat] = field(default_factory=dict)
    # With several draws a step: each weight's sums of gradients and of curvature estimates.
    sums: dict[Tensor, tuple[Flat, Flat]] = field(default_factory=dict)


class IVON(torch.optim.Optimizer):
    """The improved variational online Newton optimiser.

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
        lr: The learning rate.
        ess: λ, usually the number of training examples. A larger one means less noise.
        hess_init: h₀, the curvature at the start.
        beta1: β₁, the gradient's momentum. `OneCycleLR` and `CyclicLR` can cycle it.
        beta2: β₂. The curvature forgets h₀ over about 1/(1 − β₂) steps. As it falls the noise
            grows, so a lower β₂ can make training diverge.
        weight_decay: δ. The prior's precision is λδ.
        mc_samples: Draws a step. Above 1, each block is a draw of its own and they are averaged.
        hess_approx: "price" for ĥ as above, or "gradsq" for ĥ = λĝ².
        clip_radius: The bound on each weight's Newton step.
        sync: Give each distributed process its own draw, and average ĝ and ĥ over processes.
            Without it they share one draw, and averaging the gradient is left to DDP.
        debias: Whether to divide g by 1 − β₁ᵗ.
        rescale_lr: Whether to multiply the learning rate by h₀ + δ.
        seed: Fixes the noise. The default follows `torch.manual_seed`, and draws nothing from it.
            In a process group the default is rank 0's, which the first training block sends round.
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
        self._mc_samples, self._sync = mc_samples, sync
        self._seed = torch.initial_seed() if seed is None else seed
        self._seed_agreed = seed is not None
        self._steps = self._test_draws = 0
        self._sampling = False
        self._pending = _Pending()
        self._watch = DivergenceWatch()
        self._packed: tuple[list[object], list[_Part]] = [], []

    def add_param_group(self, param_group: Group) -> None:
        _check({**self.defaults, **param_group})
        super().add_param_group(param_group)
        self.param_groups[-1].pop("momentum", None)

    @contextmanager
    def sampled_params(self, train: bool = False) -> Iterator[None]:
        """Hold a draw from the posterior in the parameters, and restore the mean however it ends.

        With `train=True` the block's gradients go to the next `step`. Other blocks take their
        noise from a separate stream, so predicting never changes the course of training.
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
        rank = torch.distributed.get_rank() if self._distributed else 0
        self._watch.before_draw(self._gaussians)
        perturbed = self._perturbed(self._seed, "train", self._steps, draw, rank)
        with perturbed as scores, self._watch.seeing_losses(self._steps):
            yield
        self._pending.scores = scores
        self._pending.blocks += 1
        if self._mc_samples > 1:
            self._bank()

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the mean and the curvature. A closure is run once for each draw."""
        loss = None
        if closure is not None and self._sampling:
            with torch.enable_grad():  # A trainer's callback holds the draw, and ends it in here.
                loss = closure()
        elif closure is not None:
            losses = []
            for _ in range(self._mc_samples):
                with torch.enable_grad(), self.sampled_params(train=True):
                    losses.append(closure())
            loss = None if losses[0] is None else sum(losses) / len(losses)
        if self._sampling or not self._pending.blocks:
            raise RuntimeError(
                "IVON needs a gradient at sampled weights. Call backward() inside "
                "`with optimizer.sampled_params(train=True):`, and step() after that block."
            )
        with torch.no_grad():
            for part, score in self._with_gradients():
                _update(part, *self._estimates(part, score))
        self._steps += 1
        self._pending = _Pending()
        self._watch.after_step(self._steps, self._gaussians)
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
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
        """`decompose` over `samples` draws. The same `seed` gives the same noise.

        The model may end in a softmax or a sigmoid. `likelihood` is as for `Ensemble`.
        """
        asked, run = checked_options(likelihood, None)[0], forward or call
        return self._predict(
            model, x, run, lambda batch: output_form(model, run, batch, asked), samples, seed
        )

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
        """`predict` for real-valued outputs.

        With `noise_variance`, one number or one for each output, the model gives the mean. Without
        it, the model gives a pair: the mean and its own variance.
        """
        form = OutputForm(GAUSSIAN, checked_options(None, noise_variance, zero=True)[1])
        split = self._predict(model, x, forward or call, lambda _: form, samples, seed)
        assert isinstance(split, Variance)
        return split

    def initial_share(self) -> float:
        """The share of the curvature that is still `hess_init`: the median of β₂ᵗh₀/h."""
        shares = []
        for group, weight in self._trainable():
            if (state := self.state.get(weight)) and state["step"]:
                left = group["beta2"] ** state["step"] * group["hess_init"]
                shares.append((left / state["hess"].abs()).nan_to_num(0).flatten().cpu())
        return min(1.0, torch.cat(shares).median().item()) if shares else 1.0

    def state_dict(self) -> dict[str, Any]:
        counters = {"seed": self._seed, "steps": self._steps, "test_draws": self._test_draws}
        counters |= self._watch.state()
        own = super().state_dict()
        # Formats such as safetensors refuse tensors that share their memory.
        own["state"] = {
            index: {name: _unshared(value) for name, value in state.items()}
            for index, state in own["state"].items()
        }
        return {**own, "ivon": {"format_version": FORMAT_VERSION, **counters}}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        own = state_dict.get("ivon", {})
        if own.get("format_version") != FORMAT_VERSION:
            raise ValueError(
                f"This is not an IVON state of format {FORMAT_VERSION}. Load one from "
                "iclscope.IVON.state_dict(), and upgrade iclscope if a newer release wrote it."
            )
        super().load_state_dict(state_dict)
        # The base class rounds the state to each parameter's type, and may share its memory.
        indices = (index for group in state_dict["param_groups"] for index in group["params"])
        weights = (weight for group in self.param_groups for weight in group["params"])
        for index, weight in zip(indices, weights, strict=True):
            for name, value in state_dict["state"].get(index, {}).items():
                if isinstance(value, Tensor):
                    self.state[weight][name] = value.to(weight.device, wide(weight), copy=True)
        self._seed, self._steps, self._test_draws = own["seed"], own["steps"], own["test_draws"]
        self._watch = DivergenceWatch(own)
        self._pending = _Pending()

    def __getstate__(self) -> dict[str, Any]:
        """The base class keeps only its own attributes in a deep copy."""
        own = ["_mc_samples", "_sync", "_seed", "_seed_agreed"]
        own += ["_steps", "_test_draws", "_sampling", "_pending", "_watch"]
        kept = {name: getattr(self, name) for name in own}
        return {**super().__getstate__(), **kept, "_packed": ([], [])}

    @property
    def _distributed(self) -> bool:
        return self._sync and in_group()

    def _predict(
        self,
        model: nn.Module,
        x: Any,
        forward: Forward,
        form_of: Callable[[Any], OutputForm],
        samples: int,
        seed: int,
    ) -> Decomposition:
        """Every batch meets the same draws of the weights."""
        require_held(self, model)
        require_finite(self._gaussians())
        self._warn_if_unlearned()
        form, parts = None, []
        with isolated_eval(model):
            for batch in batches_to_predict(x, model, forward):
                form = form or form_of(batch)
                run = partial(_drawn, form, forward, model, batch)
                parts.append(predictive(self, form.likelihood, run, samples, seed))
        return joined(parts)[1]

    def _agree_on_seed(self) -> None:
        """DDP averages ĝ but not ĥ, so processes with different noise would drift apart."""
        device = self.param_groups[0]["params"][0].device
        digits = torch.tensor(list(self._seed.to_bytes(8, "little")), device=device)
        torch.distributed.broadcast(digits, 0)
        self._seed, self._seed_agreed = int.from_bytes(digits.tolist(), "little"), True

    def _trainable(self) -> list[tuple[Group, Tensor]]:
        return [(g, w) for g in self.param_groups for w in g["params"] if w.requires_grad]

    def _parts(self) -> list[_Part]:
        """Packed anew whenever a weight is frozen, moved or added, or its state is replaced."""
        if self._packed[0] != self._fingerprint():
            parts = [
                self._pack(group, weights)
                for group in self.param_groups
                for weights in alike([w for w in group["params"] if w.requires_grad])
            ]
            self._packed = self._fingerprint(), parts
        return self._packed[1]

    @torch.no_grad()
    def _gaussians(self) -> list[tuple[Flat, Flat]]:
        """The means and the standard deviations of each part's weights."""
        return [
            (part.pack.gather(part.pack.weights), part.inverse_std().reciprocal_())
            for part in self._parts()
        ]

    def _fingerprint(self) -> list[object]:
        return [
            (id(group), id(w), w.dtype, w.device, *map(id, _buffers(self.state.get(w, {}))))
            for group, w in self._trainable()
        ]

    @torch.inference_mode(False)  # The first draw may be a prediction.
    @torch.no_grad()
    def _pack(self, group: Group, weights: list[Tensor]) -> _Part:
        pack, states, flats = Pack(weights), [self.state[weight] for weight in weights], []
        for name, start in (("momentum", 0.0), ("hess", group["hess_init"])):
            flats.append(torch.full([pack.size], start, device=pack.device, dtype=pack.dtype))
            for state, view in zip(states, pack.split(flats[-1]), strict=True):
                state.setdefault("step", 0)
                state[name] = view.copy_(state[name]) if name in state else view
        return _Part(group, pack, states, *flats)

    @contextmanager
    def _perturbed(self, seed: int, *name: str | int) -> Iterator[dict[_Part, Flat]]:
        """Add σ·noise from the named stream to the weights, and yield noise/σ for each part."""
        if self._sampling:
            raise RuntimeError("The weights already hold a sample. Leave the outer block first.")
        parts, means, scores = self._parts(), {}, {}
        self._sampling = True
        try:
            noises = _standard_normal([part.pack for part in parts], seed, name)
            with torch.no_grad():
                for part, noise in zip(parts, noises, strict=True):
                    pack, inverse_std = part.pack, part.inverse_std()
                    with pack.editing() as weights:
                        means[pack] = weights.clone()
                        weights.addcdiv_(noise, inverse_std)
                    scores[part] = noise.mul_(inverse_std)
            torch.clear_autocast_cache()  # Its casts are of the weights as they were.
            yield scores
        finally:
            torch.clear_autocast_cache()
            with torch.no_grad():
                for pack, mean in means.items():
                    pack.assign(mean)
            self._sampling = False

    def _with_gradients(self) -> Iterator[tuple[_Part, Flat]]:
        """The latest draw's parts and scores. A part comes apart where its weights differ in
        having a gradient or in their age, and where each has sums of its own."""
        for part, score in self._pending.scores.items():
            ready = [w.requires_grad and w.grad is not None for w in part.pack.weights]
            if all(ready) and self._mc_samples == len({s["step"] for s in part.states}) == 1:
                yield part, score
            else:
                singles = zip(part.singly(score), ready, strict=True)
                yield from ((one, own) for (one, (own,)), due in singles if due)

    @torch.no_grad()
    def _bank(self) -> None:
        """Add this draw to the step's sums, and leave their mean gradient in `.grad`."""
        pending = self._pending
        for part, score in self._with_gradients():
            (weight,), grad = part.pack.weights, _gradient(part)
            grads, curvatures = pending.sums.get(weight, (0, 0))
            pending.sums[weight] = grads + grad, curvatures + _curvature(part, grad, score)
        for weight, (grads, _) in pending.sums.items():
            weight.grad = torch.empty_like(weight).copy_(
                (grads / pending.blocks).view(weight.shape)
            )

    def _estimates(self, part: _Part, score: Flat) -> tuple[Flat, Flat]:
        """ĝ and ĥ."""
        grad = _gradient(part)
        if sums := self._pending.sums.get(part.pack.weights[0]):
            # Whatever has scaled `.grad` since the last block scales the curvature too.
            (grads, curvatures), blocks = sums, self._pending.blocks
            scale = (blocks * grad.norm() / grads.norm()).nan_to_num(1.0, 1.0)
            power = 2 if part.group["hess_approx"] == "gradsq" else 1
            curvature = curvatures * scale**power / blocks
        else:
            curvature = _curvature(part, grad, score)
        if self._distributed:
            both = torch.stack([grad, curvature])
            torch.distributed.all_reduce(both)
            own, (grad, curvature) = grad, both / torch.distributed.get_world_size()
            if self._steps == 0 and own.count_nonzero() > 1 and torch.allclose(own, grad, atol=0):
                warnings.warn(
                    "The processes' gradients were averaged before IVON(sync=True) saw them, so "
                    "the curvature comes out too small. Under DDP leave sync out, or call "
                    "backward() inside `with model.no_sync():`.",
                    stacklevel=2,
                )
        return grad, curvature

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
    """`split_draws` of `run()` under each of so many draws of the weights."""

    def draws() -> Iterator[Any]:
        for index in range(samples):
            with optimizer._perturbed(seed, "predict", index):
                draw = run()
            yield draw

    return split_draws(likelihood, draws(), _UNUSED)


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


def _drawn(form: OutputForm, forward: Forward, model: nn.Module, batch: Any) -> Any:
    return form(forward(model, batch))


def _buffers(state: dict[str, Any]) -> tuple[Tensor | None, Tensor | None]:
    return state.get("momentum"), state.get("hess")


def _unshared(value: Any) -> Any:
    packed = isinstance(value, Tensor) and value.untyped_storage().nbytes() > value.nbytes
    return value.clone() if packed else value


def _gradient(part: _Part) -> Flat:
    grads = (weight.grad for weight in part.pack.weights)
    return part.pack.gather([g.to_dense() if g.is_sparse else g for g in grads if g is not None])


def _curvature(part: _Part, grad: Flat, score: Flat) -> Flat:
    if part.group["hess_approx"] == "gradsq":
        return grad.square().mul_(part.group["ess"])
    return grad * score


def _update(part: _Part, grad: Flat, curvature: Flat) -> None:
    """One step of the class's equations. The two estimates serve as its working memory."""
    group, pack, momentum, hess = part.group, part.pack, part.momentum, part.hess
    decay, step = group["weight_decay"], part.states[0]["step"] + 1
    for state in part.states:
        state["step"] = step
    beta1 = group["momentum" if "momentum" in group else "beta1"]
    momentum.lerp_(grad, 1 - beta1)
    change = curvature.sub_(hess).mul_(1 - group["beta2"])
    hess.addcdiv_(change * change, torch.add(hess, decay, out=grad), value=0.5).add_(change)
    debias = 1 - beta1**step if group["debias"] else 1
    rate = group["lr"] * (group["hess_init"] + decay if group["rescale_lr"] else 1)
    with pack.editing() as mean:
        newton = torch.div(momentum, debias, out=change).add_(mean, alpha=decay)
        newton.div_(torch.add(hess, decay, out=grad))
        if group["clip_radius"] < math.inf:
            newton.clamp_(-group["clip_radius"], group["clip_radius"])
        mean.sub_(newton, alpha=rate)


def _standard_normal(packs: list[Pack], seed: int, name: tuple[str | int, ...]) -> list[Flat]:
    """Noise for each pack from one flat draw, so that it does not depend on the packing."""
    if not packs:
        return []
    sizes, device = [pack.size for pack in packs], packs[0].device
    generator = stream(seed, *name, device=device)
    flat = torch.randn(sum(sizes), generator=generator, device=device, dtype=packs[0].dtype)
    return [
        noise.to(pack.device, pack.dtype)
        for noise, pack in zip(flat.split(sizes), packs, strict=True)
    ]


def _check(group: Group) -> None:
    rules = {
        "lr": (group["lr"] >= 0, "at least 0"),
        "ess": (0 < group["ess"] < math.inf, "above 0 and finite"),
        "hess_init": (group["hess_init"] > 0, "above 0"),
        "beta1": (0 <= group["beta1"] < 1, "at least 0 and below 1"),
        "beta2": (0 <= group["beta2"] <= 1, "from 0 to 1"),
        "weight_decay": (group["weight_decay"] >= 0, "at least 0"),
        "hess_approx": (group["hess_approx"] in ("price", "gradsq"), "'price' or 'gradsq'"),
        "clip_radius": (group["clip_radius"] > 0, "above 0"),
    }
    for name, (holds, rule) in rules.items():
        if not holds:
            raise ValueError(f"{name}={group[name]!r} is out of range. It must be {rule}.")
