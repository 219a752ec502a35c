"""A user's seen and held-out prompts, as the features at fixed positions that a reading scores."""

import copy
import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset

from iclscope.calls.batches import (
    LABELS,
    Forward,
    Mask,
    batches_in,
    classes_of,
    has_class_labels,
    is_one_batch,
    size,
    take,
    targets_of,
    tensors_in,
)
from iclscope.calls.heads import Pass, Readout, find_head, gives_variance
from iclscope.calls.isolation import isolated_eval, unwrapped
from iclscope.calls.outputs import checked_options, declared, noise_for
from iclscope.errors import NonFiniteError, UserError
from iclscope.evaluation.skill import Means, means_of
from iclscope.likelihoods import BERNOULLI, CATEGORICAL, GAUSSIAN, Likelihood
from iclscope.seeds import stream

FEWEST = 4  # Positions in each of the three sets.
_POSITIONS = 4096  # The most in each.
_PROMPTS, _TOKENS = 1024, 2**16  # The default limit is whichever comes first.
_PASS_PROMPTS, _PASS_TOKENS = 256, 2**13
_FEW_CLASSES = 1024  # With more, only a reading's first pass goes on from the head to the output.


@dataclass(frozen=True)
class Positions:
    """The head's features at some supervised positions, and the prompt that each belongs to."""

    features: Float[Tensor, "n d"]
    prompts: Int[Tensor, " n"]
    noise: Float[Tensor, " n"]  # The model's variance, or its squared error, or else NaN.
    answers: Float[Tensor, "n questions"]  # NaN where there is no label.

    def __len__(self) -> int:
        return len(self.prompts)

    def __getitem__(self, rows: Any) -> "Positions":
        return Positions(*(column[rows] for column in vars(self).values()))


class Cases:
    """Half of the seen prompts fit the posterior, and the other half are scored.

    Scoring the fitted prompts themselves would give them less EU than held-out ones, even in an
    untrained model. The positions are the same at every reading. The arguments are `Monitor`'s.

    Attributes:
        noise: The `noise_variance` that was given, if any.
        varies: Whether the model gives a variance of its own, to use in place of one.
        sampled: Whether `seen` may have had more prompts than are kept.
    """

    def __init__(
        self,
        model: nn.Module,
        head: Any,
        seen: Any,
        held_out: Any,
        *,
        likelihood: str | None = None,
        noise_variance: Any = None,
        mask: Mask | None = None,
        forward: Forward | None = None,
        limit: int | None = None,
        labels: Any = None,
    ) -> None:
        asked, self.noise = checked_options(likelihood, noise_variance)
        self.model, self._mask = (model := unwrapped(model)), mask
        offloaded = any(hasattr(module, "_hf_hook") for module in model.modules())
        if any(nn.parameter.is_lazy(w) or w.is_meta > offloaded for w in model.parameters()):
            raise UserError("The model's weights are not made yet. Run it once, and then pass it.")
        with isolated_eval(model):
            self._labelled = {"seen": True, "held_out": labels is not None and labels is not False}
            sources = {"seen": seen, "held_out": _with_labels(held_out, labels)}
            self._batches = {k: collect(source, model, k, limit) for k, source in sources.items()}
            with _trying(trial := self._trial("seen"), "seen"):
                self.head = find_head(model, trial, forward, head)
                self.head.suit(trial, self.head.run(trial), mask)
                self.varies = self.noise is None and gives_variance(self.head, trial)
            with _trying(trial := self._trial("held_out"), "held_out"):
                self.head.run(trial)
            self.likelihood = self._choose_likelihood(asked)
            self.readout()
            self._check_training_labels(unpacked_by_us=forward is None)
        self.varies &= self.likelihood.real
        self.sampled = sum(map(size, self._batches["seen"])) >= (limit or _PROMPTS)
        if self._labelled["held_out"]:
            self._require_labels()

    def readout(self) -> Readout:
        """From features to the model's present outputs, checked against a plain forward pass."""
        with isolated_eval(self.model):
            self.head.check(self._trial("seen"))
            return self.head.readout()

    def both(self) -> tuple[Positions, Positions]:
        """All the seen positions and all the held-out ones, in a random order."""
        with isolated_eval(self.model):
            return self._gather("seen", 2 * _POSITIONS), self._gather("held_out", _POSITIONS)

    def positions(
        self, both: tuple[Positions, Positions] | None = None
    ) -> tuple[Positions, Positions, Positions]:
        """Those to fit, and equally many seen and held-out ones to score."""
        whole, held_out = both or self.both()
        fitted, seen = _halves(whole)
        count = min(len(seen), len(held_out))
        if min(count, len(fitted)) < FEWEST:
            raise UserError(
                f"There are {len(fitted) + len(seen)} unmasked positions in seen and "
                f"{len(held_out)} in held_out, and a reading needs {2 * FEWEST} and {FEWEST}. "
                "Pass more prompts, or a mask that keeps more."
            )
        return fitted, seen[:count], held_out[:count]

    def means(self, readout: Readout, positions: Positions) -> Means:
        """What the model expects the answers to be."""
        outputs = readout.to(positions.features.device)(positions.features).cpu()
        point = outputs if self.likelihood.real else self.likelihood.draw(outputs)
        return means_of(self.likelihood, point)

    def to_score(self, name: str) -> Positions:
        """Of one split, before `positions` makes the two equally many."""
        if name == "seen":
            return _halves(self._gather(name, 2 * _POSITIONS))[1]
        return self._gather(name, _POSITIONS)

    def one_answer_each(self) -> bool:
        """Whether these are the rows of a labelled table, and no sequences or bare inputs."""
        with isolated_eval(self.model):
            _, keep = self._run(trial := self._trial("seen"))
        return keep.numel() == size(trial) and not self._answers(trial, keep).isnan().all()

    def inputs(self, name: str, most: int) -> Float[Tensor, "prompts values"] | None:
        """Each prompt's own numbers, if they are one tensor of at most `most` values a prompt."""
        rows = []
        for batch in self._batches[name]:
            if isinstance(batch, Mapping):
                batch = {key: value for key, value in batch.items() if key not in LABELS}
            first = next(tensors_in(batch), None)
            if first is None or not first.is_floating_point() or first[0].numel() > most:
                return None
            rows.append(first.reshape(len(first), -1).float().cpu())
        return torch.cat(rows) if len({row.shape[1] for row in rows}) == 1 else None

    def _check_training_labels(self, unpacked_by_us: bool) -> None:
        """Refuse labels that are unclear, or that would be passed over as if there were none."""
        first = self._batches["seen"][0]
        _, keep = self._run(first)
        unused = bool(self._answers(first, keep).isnan().all())
        is_classifier = keep.ndim == 1 and not self.likelihood.independent
        if unused and is_classifier and unpacked_by_us and has_class_labels(self.model, first):
            raise UserError(
                "The labels in seen do not fit the model. Give each prompt one class, from 0 to "
                f"{len(self.head.link.scale) - 1}, or -100 for none."
            )

    def _require_labels(self) -> None:
        for name in self._batches:
            with isolated_eval(self.model):
                _, keep = self._run(batch := self._batches[name][0])
            if self._answers(batch, keep).isnan().all():
                raise UserError(
                    f"labels is set, but {name} has none that fit the model's outputs. Pass "
                    f"{name}=(x, y), or dicts with labels, with a class or a number for each "
                    "prediction."
                )

    def _answers(self, batch: Any, keep: Bool[Tensor, "*batch"]) -> Float[Tensor, "*batch q"]:
        outputs = len(self.head.link.scale)
        if self.likelihood.independent:
            found = _aligned_targets(batch, keep, outputs)
        else:
            found, outputs = classes_of(self.model, batch, keep.shape, outputs), 1
        shape = (*keep.shape, outputs)
        found = torch.full(shape, math.nan) if found is None else found.reshape(shape)
        found = found.cpu().double()
        return found if self.likelihood.real else found.round()

    def _trial(self, name: str) -> Any:
        first = self._batches[name][0]
        return take(first, torch.arange(min(2, size(first))))

    def _choose_likelihood(self, asked: Likelihood | None) -> Likelihood:
        """Check `asked`, or infer it from the model and from the training targets."""
        batch, outputs = self._batches["seen"][0], len(self.head.link.scale)
        seen, keep = self._run(batch)
        targets = _aligned_targets(batch, keep, outputs)
        by_ending = {"sigmoid": BERNOULLI, "softmax": CATEGORICAL, "log_softmax": CATEGORICAL}
        asked = asked or by_ending.get(self.head.link.ending) or declared(self.model)
        likelihood = self.head.likelihood(asked or _infer(outputs, targets, self.varies), seen)
        if self.noise is not None:
            noise_for(self.noise, outputs)
        elif likelihood.real and not self.varies and targets is None:
            raise UserError(
                "A regressor's noise is not known. Pass its training targets as seen=(x, y), or "
                "noise_variance, or return a (mean, variance) pair from forward."
            )
        return likelihood

    def _run(self, batch: Any) -> tuple[Pass, Bool[Tensor, "..."]]:
        copied = take(batch, torch.arange(size(batch)))  # In case the model writes to its input.
        seen = self.head.run(copied, to_output=self.varies or self.head.shape[0] <= _FEW_CLASSES)
        seen = seen._replace(features=torch.atleast_2d(seen.features))
        return seen, self.head.marked(batch, seen, self._mask, broadcast=True)

    def _gather(self, name: str, most: int) -> Positions:
        batches, generator = self._batches[name], stream(0, "positions")
        total, parts, before = sum(map(size, batches)), [], 0
        for batch in batches:
            seen, keep = self._run(batch)
            marked = keep.nonzero().cpu()
            order = torch.randperm(len(marked), generator=generator)
            places = tuple(marked[order[: math.ceil(most * size(batch) / total)]].T)
            noise = torch.full((len(places[0]),), math.nan)
            if self.varies:
                noise = self.head.variance(batch, seen).reshape(*keep.shape, -1)[places].mean(-1)
            elif self.likelihood.real and self.noise is None and name == "seen":
                targets = _aligned_targets(batch, keep, len(self.head.link.scale))
                if targets is not None:
                    mean = self.head.readout(check=False)(seen.features[places])
                    noise = (mean - targets.to(mean.device)[places]).square().mean(-1)
            answers = self._answers(batch if self._labelled[name] else None, keep)[places]
            features, prompts = _wide(seen.features[places]), places[0] + before
            parts.append((features, prompts, noise.cpu().double(), answers))
            before += len(seen.features)
        whole = Positions(*(torch.cat(column) for column in zip(*parts, strict=True)))
        if not whole.features.isfinite().all():
            raise NonFiniteError(
                f"The model's outputs on {name} hold NaN or inf. Check that it has not diverged, "
                "and that no input is NaN."
            )
        return whole[torch.randperm(len(whole), generator=generator)]


def _halves(both: Positions) -> tuple[Positions, Positions]:
    """Whole prompts go to one side, by a draw that no order of the data can line up with."""
    distinct, index = both.prompts.unique(return_inverse=True)
    first = (torch.randperm(len(distinct), generator=stream(0, "halves")) % 2 == 0)[index]
    return both[first], both[~first]


def _with_labels(held_out: Any, labels: Any) -> Any:
    if labels is None or isinstance(labels, bool):
        return held_out
    whole = isinstance(held_out, Tensor | np.ndarray | Mapping)
    if whole and isinstance(labels, Tensor | np.ndarray | list):
        labels = torch.as_tensor(labels)
        inputs = held_out if isinstance(held_out, Mapping) else torch.as_tensor(held_out)
        if labels.shape[:1] == (size(inputs),):
            return {**inputs, "labels": labels} if isinstance(inputs, Mapping) else (inputs, labels)
    raise UserError(
        "labels does not go with held_out. Pass a tensor with a row for each prompt of one tensor "
        "or dict, or labels=True if the batches of held_out carry their own."
    )


def collect(source: Any, model: nn.Module, name: str, limit: int | None) -> list[Any]:
    """Copies of up to `limit` prompts: a loader's first, or a fixed random choice of the rest.

    The first dimension of a tensor counts prompts. Iterating can draw on the global generators.
    """
    batches, count = [], 0
    with ExitStack() as stack:
        for batch in _batches(source, model, name, limit, stack):
            if size(batch) == 0:
                continue
            if isinstance(batch, Mapping) and getattr(batch.get("input_ids"), "ndim", 2) < 2:
                raise UserError(
                    f"{name} gives single examples, not batches. Pass a DataLoader over it."
                )
            most = limit or _fitting(batch, _PROMPTS, _TOKENS)
            batches.append(take(batch, torch.arange(max(1, min(size(batch), most - count)))))
            if (count := count + size(batch)) >= most:
                break
    if not batches:
        raise UserError(
            f"{name} is empty. Pass a tensor, a tuple, a dict or a loader with prompts in it. A "
            "generator is empty after one use, and drop_last=True can leave a small loader empty."
        )
    return batches


def _batches(
    source: Any, model: nn.Module, name: str, limit: int | None, stack: ExitStack
) -> Iterable[Any]:
    if isinstance(source, np.ndarray):
        source = torch.as_tensor(source)
    if is_one_batch(source, model):
        order = torch.randperm(size(source), generator=stream(0, "prompts"))
        at_once = _fitting(source, _PASS_PROMPTS, _PASS_TOKENS)
        return (take(source, rows) for rows in order.split(at_once))
    if isinstance(source, tuple | list):
        return source
    if isinstance(source, Dataset) and not isinstance(source, IterableDataset):
        order = torch.randperm(len(source), generator=stream(0, "prompts"))  # type: ignore[arg-type]
        source = Subset(source, order[: limit or _PROMPTS].tolist())
    if isinstance(source, DataLoader):
        # Training may use this loader too, so its generators and its workers must not move on.
        for owner in (source, source.sampler, getattr(source.batch_sampler, "sampler", None)):
            if isinstance(generator := getattr(owner, "generator", None), torch.Generator):
                stack.callback(generator.set_state, generator.get_state())
        source = copy.copy(source)
        source._iterator = None
    return batches_in(source, model, name)


def _fitting(batch: Any, prompts: int, tokens: int) -> int:
    """How many such prompts stay within both bounds. Whole numbers are taken for tokens."""
    first = next(tensors_in(batch), None)
    if first is None or first.is_floating_point() or first.ndim < 2:
        return prompts
    return max(1, min(prompts, tokens // max(1, first.shape[1])))


@contextmanager
def _trying(batch: Any, name: str) -> Iterator[None]:
    """Around the first passes on `batch`, which comes from the argument `name`."""
    try:
        yield
    except UserError:
        raise
    except NonFiniteError as error:
        raise NonFiniteError(
            f"The model's outputs on {name} hold NaN or inf. Pass finite inputs with no wholly "
            "masked prompt, and a model that has not diverged."
        ) from error
    except Exception as error:
        held = ", ".join(f"{tuple(t.shape)} {t.dtype}" for t in tensors_in(batch))
        raise UserError(
            f"The model cannot run on {name}, whose batches are a {type(batch).__name__} of "
            f"{held or 'no tensors'} ({type(error).__name__}: {error}). Pass batches as the "
            "model takes them, with prompts along the first dimension, or pass "
            "forward=lambda model, batch: ... to unpack them."
        ) from error


def _aligned_targets(
    batch: Any, keep: Bool[Tensor, "*batch"], outputs: int
) -> Float[Tensor, "*batch outputs"] | None:
    """A target for each output at each position. One a prompt serves for all its positions."""
    if (targets := targets_of(batch, keep.numel() * outputs)) is not None:
        return targets.float().reshape(*keep.shape, outputs)
    if keep.ndim == 2 and (targets := targets_of(batch, len(keep) * outputs)) is not None:
        return targets.float().reshape(len(keep), 1, outputs).expand(*keep.shape, outputs)
    return None


def _infer(outputs: int, targets: Tensor | None, varies: bool) -> Likelihood:
    if targets is None:
        if outputs == 1 and not varies:
            raise UserError(
                "The head has one output, which could be a number or a logit. For regression, pass "
                "seen=(x, y) or noise_variance. For a logit, pass likelihood='bernoulli'."
            )
        return GAUSSIAN if outputs == 1 else CATEGORICAL
    if ((targets == 0) | (targets == 1)).all() and (outputs == 1 or (targets.sum(-1) > 1).any()):
        return BERNOULLI
    return CATEGORICAL if outputs > 1 and ((targets >= 0) & (targets <= 1)).all() else GAUSSIAN


def _wide(tensor: Tensor) -> Tensor:
    """In float32 at least, and off Apple's GPUs, which have no float64."""
    tensor = tensor.cpu() if tensor.device.type == "mps" else tensor
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))
