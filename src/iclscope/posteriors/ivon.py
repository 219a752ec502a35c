"""IVON: a diagonal Gaussian over all weights, learned in training (Shen et al. 2024)."""

import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import ParamsT

from iclscope.posteriors.calls import Forward, call, evaluating, logits_of, moments_of
from iclscope.posteriors.processes import in_group
from iclscope.seeds import stream
from iclscope.uncertainty import Uncertainty, Variance, decompose, decompose_variance

FORMAT_VERSION = 1

Group = dict[str, Any]


class UnlearnedCurvatureWarning(UserWarning):
    """The posterior's width still comes from `hess_init`, so EU says little about the data."""


@dataclass
class _Pending:
    """What the sampling blocks since the last step have left for the next one."""

    blocks: int = 0
    # (θ − m)/σ² of the latest draw: its product with the gradient estimates the curvature.
    scores: dict[Tensor, Tensor] = field(default_factory=dict)
    # With several draws a step: the sums of their gradients and of their curvature estimates.
    sums: dict[Tensor, tuple[Tensor, Tensor]] = field(default_factory=dict)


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

    Args:
        lr: The learning rate.
        ess: λ, usually the number of training examples. A larger one means less noise.
        hess_init: h₀, the curvature at the start.
        beta1: β₁, the gradient's momentum.
        beta2: β₂. The curvature forgets h₀ over about 1/(1 − β₂) steps.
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
        self._mc_samples, self._sync = mc_samples, sync
        self._seed = torch.initial_seed() if seed is None else seed
        self._seed_agreed = seed is not None
        self._steps = self._test_draws = 0
        self._sampling = False
        self._pending = _Pending()

    def add_param_group(self, param_group: Group) -> None:
        _check({**self.defaults, **param_group})
        super().add_param_group(param_group)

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
        with self._perturbed(self._seed, "train", self._steps, draw, rank) as scores:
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
            for group, weight in self._trainable():
                if weight.grad is not None and weight in self._pending.scores:
                    self._update(group, weight, *self._estimates(group, weight, weight.grad))
        self._steps += 1
        self._pending = _Pending()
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
    ) -> Uncertainty:
        """`decompose` over `samples` draws. The same `seed` gives the same noise."""
        self._warn_if_unlearned()

        def predictions() -> Iterator[Tensor]:
            for draw in range(samples):
                with self._perturbed(seed, "predict", draw):
                    logits = logits_of((forward or call)(model, x))
                yield logits

        with evaluating(model):
            return decompose(predictions())

    def predict_variance(
        self,
        model: nn.Module,
        x: Any,
        samples: int = 64,
        *,
        noise_variance: float | None = None,
        seed: int = 0,
        forward: Forward | None = None,
    ) -> Variance:
        """`predict` for real-valued outputs.

        With `noise_variance` the model gives the mean. Without it, the model gives a pair: the
        mean and its own variance.
        """
        self._warn_if_unlearned()

        def predictions() -> Iterator[tuple[Tensor, Tensor | float]]:
            for draw in range(samples):
                with self._perturbed(seed, "predict", draw):
                    output = (forward or call)(model, x)
                yield moments_of(output, noise_variance)

        with evaluating(model):
            return decompose_variance(predictions())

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
        return {**super().state_dict(), "ivon": {"format_version": FORMAT_VERSION, **counters}}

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
                    self.state[weight][name] = value.to(weight.device, _wide(weight), copy=True)
        self._seed, self._steps, self._test_draws = own["seed"], own["steps"], own["test_draws"]
        self._pending = _Pending()

    def __getstate__(self) -> dict[str, Any]:
        """The base class keeps only its own attributes in a deep copy."""
        own = ["_mc_samples", "_sync", "_seed", "_seed_agreed"]
        own += ["_steps", "_test_draws", "_sampling", "_pending"]
        return {**super().__getstate__(), **{name: getattr(self, name) for name in own}}

    @property
    def _distributed(self) -> bool:
        return self._sync and in_group()

    def _agree_on_seed(self) -> None:
        """DDP averages ĝ but not ĥ, so processes with different noise would drift apart."""
        device = self.param_groups[0]["params"][0].device
        digits = torch.tensor(list(self._seed.to_bytes(8, "little")), device=device)
        torch.distributed.broadcast(digits, 0)
        self._seed, self._seed_agreed = int.from_bytes(digits.tolist(), "little"), True

    def _trainable(self) -> list[tuple[Group, Tensor]]:
        return [(g, w) for g in self.param_groups for w in g["params"] if w.requires_grad]

    def _state_of(self, group: Group, weight: Tensor) -> dict[str, Any]:
        state = self.state[weight]
        if not state:
            state["step"] = 0
            state["momentum"] = torch.zeros_like(weight, dtype=_wide(weight))
            state["hess"] = torch.full_like(state["momentum"], group["hess_init"])
        return state

    @contextmanager
    def _perturbed(self, seed: int, *name: str | int) -> Iterator[dict[Tensor, Tensor]]:
        """Add σ·noise from the named stream to the weights, and yield noise/σ for each."""
        if self._sampling:
            raise RuntimeError("The weights already hold a sample. Leave the outer block first.")
        trainable = self._trainable()
        means = [weight.detach().clone() for _, weight in trainable]
        self._sampling = True
        try:
            scores = {}
            noises = _standard_normal([weight for _, weight in trainable], seed, name)
            with torch.no_grad():
                for (group, weight), noise in zip(trainable, noises, strict=True):
                    hess = self._state_of(group, weight)["hess"]
                    inverse_std = (hess + group["weight_decay"]).mul_(group["ess"]).sqrt_()
                    weight.addcdiv_(noise, inverse_std)
                    scores[weight] = noise.mul_(inverse_std)
            yield scores
        finally:
            with torch.no_grad():
                for (_, weight), mean in zip(trainable, means, strict=True):
                    weight.copy_(mean)
            self._sampling = False

    def _curvature(self, group: Group, weight: Tensor, grad: Tensor) -> Tensor:
        if group["hess_approx"] == "gradsq":
            return grad.square().mul_(group["ess"])
        return grad * self._pending.scores[weight]

    @torch.no_grad()
    def _bank(self) -> None:
        """Add this draw to the step's sums, and leave their mean gradient in `.grad`."""
        pending = self._pending
        for group, weight in self._trainable():
            if weight.grad is not None:
                grad = weight.grad.to_dense().to(_wide(weight))
                grads, curvatures = pending.sums.get(weight, (0, 0))
                pending.sums[weight] = (
                    grads + grad,
                    curvatures + self._curvature(group, weight, grad),
                )
            if weight in pending.sums:
                weight.grad = (pending.sums[weight][0] / pending.blocks).to(weight.dtype)

    def _estimates(self, group: Group, weight: Tensor, grad: Tensor) -> tuple[Tensor, Tensor]:
        """ĝ and ĥ for one parameter."""
        grad = grad.to_dense().to(_wide(weight))
        if weight in self._pending.sums:
            # Whatever has scaled `.grad` since the last block scales the curvature too.
            grads, curvatures = self._pending.sums[weight]
            blocks = self._pending.blocks
            scale = (blocks * grad.norm() / grads.norm()).nan_to_num(1.0, 1.0)
            curvature = (
                curvatures * scale ** (2 if group["hess_approx"] == "gradsq" else 1) / blocks
            )
        else:
            curvature = self._curvature(group, weight, grad)
        if self._distributed:
            both = torch.stack([grad, curvature])
            torch.distributed.all_reduce(both)
            own, (grad, curvature) = grad, both / torch.distributed.get_world_size()
            if (
                self._steps == 0
                and own.numel() > 1
                and own.all()
                and torch.allclose(own, grad, atol=0)
            ):
                warnings.warn(
                    "The processes' gradients were averaged before IVON(sync=True) saw them, so "
                    "the curvature comes out too small. Under DDP leave sync out, or call "
                    "backward() inside `with model.no_sync():`.",
                    stacklevel=2,
                )
        return grad, curvature

    def _update(self, group: Group, weight: Tensor, grad: Tensor, curvature: Tensor) -> None:
        state = self._state_of(group, weight)
        state["step"] += 1
        momentum, hess, decay = state["momentum"], state["hess"], group["weight_decay"]
        momentum.lerp_(grad, 1 - group["beta1"])
        change = curvature.sub_(hess).mul_(1 - group["beta2"])
        hess.addcdiv_(change.square(), hess + decay, value=0.5).add_(change)
        debias = 1 - group["beta1"] ** state["step"] if group["debias"] else 1
        newton = (momentum / debias).add_(weight, alpha=decay).div_(hess + decay)
        newton.clamp_(-group["clip_radius"], group["clip_radius"])
        rate = group["lr"] * (group["hess_init"] + decay if group["rescale_lr"] else 1)
        weight.sub_(newton, alpha=rate)

    def _warn_if_unlearned(self) -> None:
        if self.initial_share() > 0.5:
            warnings.warn(
                "IVON's curvature has hardly moved from hess_init, so epistemic uncertainty "
                "reflects the chosen noise more than the data. Train for longer, or lower beta2 "
                "until 1/(1 - beta2) is well below the number of steps.",
                UnlearnedCurvatureWarning,
                stacklevel=3,
            )


def _wide(weight: Tensor) -> torch.dtype:
    return torch.promote_types(weight.dtype, torch.float32)


def _standard_normal(weights: list[Tensor], seed: int, name: tuple[str | int, ...]) -> list[Tensor]:
    """Noise in the shape of each weight, from one flat draw."""
    if not weights:
        return []
    sizes = [weight.numel() for weight in weights]
    device = weights[0].device
    generator = stream(seed, *name, device=device)
    flat = torch.randn(sum(sizes), generator=generator, device=device, dtype=_wide(weights[0]))
    return [
        noise.view(weight.shape).to(weight.device, _wide(weight))
        for noise, weight in zip(flat.split(sizes), weights, strict=True)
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
