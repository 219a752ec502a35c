"""Any model's seen and held-out prompts as cases for the evaluator, and its doubt on them."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from iclscope.errors import NonFiniteError, UserError
from iclscope.evaluation.evaluator import Case, Evaluator
from iclscope.evaluation.metrics import Metrics
from iclscope.likelihoods import CATEGORICAL, GAUSSIAN, Likelihood
from iclscope.monitor import signals
from iclscope.monitor.batches import collect, size, take
from iclscope.monitor.heads import Mask, Tap, Tapped, find_tap
from iclscope.monitor.isolation import undisturbed, unwrapped
from iclscope.monitor.likelihoods import aligned_targets, choose_likelihood
from iclscope.posteriors.base import Posterior
from iclscope.posteriors.calls import Forward, call, evaluating
from iclscope.posteriors.ivon import IVON
from iclscope.posteriors.ivon_posterior import IVONPosterior
from iclscope.posteriors.laplace import LastLayerLaplace
from iclscope.seeds import stream

FEWEST = 4  # Positions in each of the three sets.
_POSITIONS = 4096  # The most in each.
# With many classes fewer are scored: as many as have so many logits, but no fewer than so many.
_FOR_DOUBT, _FOR_SAMPLING = (2**22, 1024), (2**17, 64)


@dataclass(frozen=True)
class Positions:
    """The head's features at some supervised positions, and the prompt that each belongs to."""

    features: Float[Tensor, "n d"]
    prompts: Int[Tensor, " n"]
    noise: Float[Tensor, " n"]  # The model's variance, or its squared error, or else NaN.


def _select(positions: Positions, rows: Any) -> Positions:
    return Positions(*(column[rows] for column in vars(positions).values()))


class Reader:
    """Half of the seen prompts fit the posterior, and the other half are scored.

    Scoring the fitted prompts themselves would give them less EU than held-out ones, even in an
    untrained model. The positions and the noise are the same at every reading.
    """

    def __init__(
        self,
        model: nn.Module,
        head: Any,
        seen: Any,
        held_out: Any,
        *,
        likelihood: str | None = None,
        noise_variance: float | None = None,
        prior_precision: float | None = None,
        total: float | None = None,
        posterior: IVON | None = None,
        mask: Mask | None = None,
        forward: Forward | None = None,
        samples: int = 16,
        limit: int | None = None,
    ) -> None:
        self.model = model = unwrapped(model)
        self.posterior, self.samples = posterior, samples
        self._noise, self._prior, self._total = noise_variance, prior_precision, total
        if any(w.is_meta or nn.parameter.is_lazy(w) for w in model.parameters()):
            raise UserError("The model's weights are not made yet. Run it once, and then pass it.")
        with undisturbed(model):
            sources = {"seen": seen, "held_out": held_out}
            self.batches = {name: collect(source, name, limit) for name, source in sources.items()}
            for name, (first, *_) in self.batches.items():
                trial = take(first, torch.arange(min(2, size(first))))
                self.tap: Tap = find_tap(model, head, forward or call, mask, trial, name)
                head = self.tap.head
            self.likelihood = choose_likelihood(
                likelihood, self.tap, self.batches["seen"][0], noise_variance is not None
            )
        if self.likelihood != "gaussian" or noise_variance is not None:
            self.tap = replace(self.tap, varies=False)

    def read(self) -> dict[str, dict[str, Any]]:
        """The figures of each split, at the model's present weights."""
        with undisturbed(self.model):
            fitted, seen, held_out = self.positions()
            head, noise = self._head_copy(), self._noise_of(fitted)
            sets = {"seen": seen, "held_out": held_out}
            broad, scored = (
                {
                    name: _select(own, slice(max(fewest, logits // head.out_features)))
                    for name, own in sets.items()
                }
                for logits, fewest in (_FOR_DOUBT, _FOR_SAMPLING)
            )
            likelihood = CATEGORICAL if noise is None else GAUSSIAN
            evaluator = Evaluator(
                likelihood, None, self._posterior(likelihood, head, noise), self.samples
            )
            cases = {name: Case([(name, own)], own.prompts) for name, own in scored.items()}
            shift = signals.feature_shift(fitted.features, seen.features, held_out.features)
            return {
                name: metrics | self._signals(broad[name], metrics, head) | {"shift": shift}
                for name, metrics in evaluator.read(cases, [("fitted", fitted)]).items()
            }

    def positions(self) -> tuple[Positions, Positions, Positions]:
        """Those to fit, and equally many seen and held-out ones to score, in a random order."""
        with evaluating(self.model):
            (fitted, seen), held_out = self._halves(), self._gather("held_out", _POSITIONS)
        count = min(len(seen.prompts), len(held_out.prompts))
        if min(count, len(fitted.prompts)) < FEWEST:
            raise UserError(
                f"There are {len(fitted.prompts) + len(seen.prompts)} unmasked positions in seen "
                f"and {len(held_out.prompts)} in held_out, and a reading needs {2 * FEWEST} and "
                f"{FEWEST}. Pass more prompts, or a mask that keeps more."
            )
        return fitted, _select(seen, slice(count)), _select(held_out, slice(count))

    def _halves(self) -> tuple[Positions, Positions]:
        """Whole prompts go to one side, by a draw that no order of the data can line up with."""
        both = self._gather("seen", 2 * _POSITIONS)
        distinct, index = both.prompts.unique(return_inverse=True)
        first = (torch.randperm(len(distinct), generator=stream(0, "halves")) % 2 == 0)[index]
        return _select(both, first), _select(both, ~first)

    def _gather(self, name: str, most: int) -> Positions:
        batches, generator = self.batches[name], stream(0, "positions")
        total, parts, before = sum(map(size, batches)), [], 0
        for batch in batches:
            # A copy, in case the model writes to its input.
            tapped = self.tap(take(batch, torch.arange(size(batch))))
            marked = tapped.keep.nonzero().cpu()
            order = torch.randperm(len(marked), generator=generator)
            places = tuple(marked[order[: math.ceil(most * size(batch) / total)]].T)
            noise = self._noise_at(batch if name == "seen" else None, tapped, places)
            parts.append((_wide(tapped.features[places]), places[0] + before, noise.cpu().double()))
            before += len(tapped.features)
        whole = Positions(*(torch.cat(column) for column in zip(*parts, strict=True)))
        if not whole.features.isfinite().all():
            raise NonFiniteError(
                f"The model's outputs on {name} hold NaN or inf. Check that it has not diverged, "
                "and that no input is NaN."
            )
        return _select(whole, torch.randperm(len(whole.prompts), generator=generator))

    def _noise_at(self, batch: Any, tapped: Tapped, places: tuple[Tensor, ...]) -> Tensor:
        head = self.tap.head
        if tapped.variance is not None:
            return tapped.variance[places].mean(-1)
        if self.likelihood == "gaussian" and batch is not None:
            targets = aligned_targets(batch, tapped.keep, head.out_features)
            if targets is not None:
                mean = head(tapped.features[places].to(head.weight.dtype))
                return (mean - targets.to(mean.device)[places]).square().mean(-1)
        return torch.full((len(places[0]),), math.nan)

    def _noise_of(self, fitted: Positions) -> float | None:
        if self.likelihood != "gaussian":
            return None
        noise = self._noise or fitted.noise.mean().item()
        if not 0 <= noise < math.inf:
            raise NonFiniteError(
                f"The model's variance or squared error is {noise}. Check that it has not "
                "diverged, and that no target is NaN."
            )
        return max(noise, 1e-12)

    def _head_copy(self) -> nn.Linear:
        """The head as it is now, with none of its hooks. One logit z becomes (−z/2, z/2)."""
        head = self.tap.head
        copy = nn.Linear(head.in_features, head.out_features, head.bias is not None, "meta")
        for name in ("weight", "bias"):
            if (value := getattr(head, name)) is not None:
                value = _wide(value.detach())
                value = torch.cat([-value, value]) / 2 if self.likelihood == "bernoulli" else value
                setattr(copy, name, nn.Parameter(value, requires_grad=False))
        copy.out_features = len(copy.weight)
        return copy

    def _posterior(self, likelihood: Likelihood, head: nn.Linear, noise: float | None) -> Posterior:
        """Of batches that are the name of a set, and some of its positions."""

        def draw(outputs: Tensor, positions: Positions) -> Any:
            if noise is None:
                return outputs
            variance = (
                positions.noise.to(outputs)[:, None]
                if self.tap.varies
                else outputs.new_tensor(noise)
            )
            return outputs, variance.expand_as(outputs)

        def from_features(head: nn.Module, batch: tuple[str, Positions]) -> Any:
            return draw(head(batch[1].features), batch[1])

        def from_inputs(_: nn.Module, batch: tuple[str, Positions]) -> Any:
            """Under IVON every draw has features of its own."""
            name, scored = batch
            again = self._halves()[1] if name == "seen" else self._gather(name, _POSITIONS)
            return draw(self._head_copy()(again.features[: len(scored.prompts)]), scored)

        if self.posterior is not None:
            return IVONPosterior(self.posterior, self.model, from_inputs, likelihood)
        return LastLayerLaplace(
            head,
            head,
            self._prior,
            forward=from_features,
            likelihood=likelihood.name,
            total=self._total,
        )

    def _signals(self, positions: Positions, metrics: Metrics, head: nn.Linear) -> Metrics:
        outputs, plain = head(positions.features), metrics["aleatoric"] or 0
        if self.likelihood == "gaussian":
            doubt = signals.real_doubt(outputs, plain)
        else:
            doubt, plain = signals.class_doubt(outputs)
        return {"prompts": len(positions.prompts.unique()), "plain": plain, "doubt": doubt}


def _wide(tensor: Tensor) -> Tensor:
    """In float32 at least, and off Apple's GPUs, which have no float64."""
    tensor = tensor.cpu() if tensor.device.type == "mps" else tensor
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))
