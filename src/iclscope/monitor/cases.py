"""A user's seen and held-out prompts, as the features at fixed positions that a reading scores."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn

from iclscope.calls import meaning
from iclscope.calls.batches import LABEL_KEYS, Forward, Mask, size, take, tensors_in
from iclscope.calls.heads import HeadPass, Readout, find_head
from iclscope.calls.isolation import isolated_eval, unwrapped
from iclscope.calls.labels import IGNORED, classes_of, has_class_labels, targets_of
from iclscope.errors import NonFiniteError, UserError
from iclscope.evaluation.skill import Means, means_of
from iclscope.likelihoods import Likelihood
from iclscope.monitor.collecting import KEPT_PROMPTS, collect, with_labels
from iclscope.seeds import stream

SplitName = Literal["seen", "held_out"]

FEWEST = 4  # Positions in each of the three sets: fitted, seen and held out.
_MOST: dict[SplitName, int] = {"seen": 2 * 4096, "held_out": 4096}  # Half of `seen` is fitted.
_FEW_CLASSES = 1024  # With more, only a reading's first pass goes on from the head to the output.


@dataclass(frozen=True)
class Positions:
    """Some supervised positions of a split.

    Attributes:
        features: The head's input.
        prompts: The prompt that each position belongs to.
        noise: A regressor's own variance, or its squared error, or else NaN.
        answers: The labels, or NaN where there is none.
    """

    features: Float[Tensor, "n d"]
    prompts: Int[Tensor, " n"]
    noise: Float[Tensor, " n"]
    answers: Float[Tensor, "n questions"]

    @staticmethod
    def joined(parts: Sequence["Positions"]) -> "Positions":
        """The positions of all the parts, in their order."""
        columns = zip(*(vars(part).values() for part in parts), strict=True)
        return Positions(*(torch.cat(column) for column in columns))

    def __len__(self) -> int:
        return len(self.prompts)

    def __getitem__(self, rows: Any) -> "Positions":
        return Positions(*(column[rows] for column in vars(self).values()))

    def halves(self) -> tuple["Positions", "Positions"]:
        """Two sets of whole prompts, by a draw that no order of the data can line up with."""
        distinct, index = self.prompts.unique(return_inverse=True)
        order = torch.randperm(len(distinct), generator=stream(0, "halves"))
        is_first = (order % 2 == 0)[index]
        return self[is_first], self[~is_first]


def fitted_and_scored(
    seen: Positions, held_out: Positions
) -> tuple[Positions, Positions, Positions]:
    """The seen positions that fit the posterior, and equally many of each split to score.

    Scoring the fitted prompts themselves would give them less EU than held-out ones, even in an
    untrained model.
    """
    fitted, scored = seen.halves()
    count = min(len(scored), len(held_out))
    if min(count, len(fitted)) < FEWEST:
        raise UserError(
            f"There are {len(seen)} unmasked positions in seen and {len(held_out)} in held_out, "
            f"and a reading needs {2 * FEWEST} and {FEWEST}. Pass more prompts, or a mask that "
            "keeps more."
        )
    return fitted, scored[:count], held_out[:count]


class Cases:
    """A model with the prompts that it is evaluated on. The arguments are those of `Monitor`.

    Making one tries the model on the prompts, so that a mistake shows before training begins.

    Attributes:
        model: The model, without any wrapper.
        head: The layer that makes its prediction.
        likelihood: What its outputs mean.
        noise: The `noise_variance` that was given, if any.
        gives_variance: Whether the model gives a variance of its own, to use in place of one.
        is_sample: Whether `seen` may have had more prompts than are kept.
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
        asked = meaning.asked_likelihood(likelihood, noise_variance)
        self.noise = meaning.asked_noise(noise_variance)
        self.model = unwrapped(model)
        self._mask = mask
        self._reads_held_out_labels = labels is not None and labels is not False
        _require_weights(self.model)
        with isolated_eval(self.model):
            held_out = with_labels(held_out, labels)
            self._batches: dict[SplitName, list[Any]] = {
                "seen": collect(seen, self.model, "seen", limit),
                "held_out": collect(held_out, self.model, "held_out", limit),
            }
            with self._trying("seen") as batch:
                self.head = find_head(self.model, batch, forward, head)
                self.head.fit_to_mask(batch, self.head.run(batch), mask)
                self.gives_variance = self.noise is None and self.head.gives_variance(batch)
            with self._trying("held_out") as batch:
                self.head.run(batch)
            self.likelihood = self._choose_likelihood(asked)
            self.readout()
            self._check_training_labels(is_unpacked_by_us=forward is None)
            self.gives_variance &= self.likelihood.real
            if self._reads_held_out_labels:
                self._require_labels()
        self.is_sample = sum(map(size, self._batches["seen"])) >= (limit or KEPT_PROMPTS)

    def readout(self) -> Readout:
        """The map from features to the model's present outputs, checked by a plain forward pass."""
        with isolated_eval(self.model):
            self.head.check(self._small_batch("seen"))
            return self.head.readout()

    def both(self) -> tuple[Positions, Positions]:
        """All the seen positions and all the held-out ones. They are the same at every reading."""
        with isolated_eval(self.model):
            return self._gather("seen"), self._gather("held_out")

    def to_score(self, split: SplitName) -> Positions:
        """The positions of one split that do not fit the posterior, at the present weights."""
        positions = self._gather(split)
        return positions.halves()[1] if split == "seen" else positions

    def means(self, readout: Readout, positions: Positions) -> Means:
        """What the model expects the answers to be."""
        outputs = readout.to(positions.features.device)(positions.features).cpu()
        point = outputs if self.likelihood.real else self.likelihood.draw(outputs)
        return means_of(self.likelihood, point)

    def one_answer_each(self) -> bool:
        """Whether these are the rows of a labelled table, and no sequences or bare inputs."""
        batch = self._small_batch("seen")
        with isolated_eval(self.model):
            _, keep = self._run(batch)
        return keep.numel() == size(batch) and self._has_answers(batch, keep)

    def inputs(self, split: SplitName, most: int) -> Float[Tensor, "prompts values"] | None:
        """Each prompt's own numbers, if they are one tensor of at most `most` values a prompt."""
        rows = []
        for batch in self._batches[split]:
            if isinstance(batch, Mapping):
                batch = {key: value for key, value in batch.items() if key not in LABEL_KEYS}
            first = next(tensors_in(batch), None)
            if first is None or not first.is_floating_point() or first[0].numel() > most:
                return None
            rows.append(first.reshape(len(first), -1).float().cpu())
        return torch.cat(rows) if len({row.shape[1] for row in rows}) == 1 else None

    def _small_batch(self, split: SplitName) -> Any:
        first = self._batches[split][0]
        return take(first, torch.arange(min(2, size(first))))

    @contextmanager
    def _trying(self, split: SplitName) -> Iterator[Any]:
        """Give a small batch, and blame that split for any failure of the first passes on it."""
        batch = self._small_batch(split)
        try:
            yield batch
        except UserError:
            raise
        except NonFiniteError as error:
            raise NonFiniteError(
                f"The model's outputs on {split} hold NaN or inf. Pass finite inputs with no "
                "wholly masked prompt, and a model that has not diverged."
            ) from error
        except Exception as error:
            held = ", ".join(f"{tuple(t.shape)} {t.dtype}" for t in tensors_in(batch))
            raise UserError(
                f"The model cannot run on {split}, whose batches are a {type(batch).__name__} of "
                f"{held or 'no tensors'} ({type(error).__name__}: {error}). Pass batches as the "
                "model takes them, with prompts along the first dimension, or pass "
                "forward=lambda model, batch: ... to unpack them."
            ) from error

    def _choose_likelihood(self, asked: Likelihood | None) -> Likelihood:
        batch = self._batches["seen"][0]
        _, keep = self._run(batch)
        targets = self._targets(batch, keep)
        clues = self.head.clues(has_variance=self.gives_variance, targets=targets)
        likelihood = meaning.infer_likelihood(clues, asked)
        if likelihood is None:
            raise UserError(
                "The head has one output, which could be a number or a logit. For regression, pass "
                "seen=(x, y) or noise_variance. For a logit, pass likelihood='bernoulli'."
            )
        if self.noise is not None:
            meaning.require_noise_fits(self.noise, clues.outputs)
        elif likelihood.real and not self.gives_variance and targets is None:
            raise UserError(
                "A regressor's noise is not known. Pass its training targets as seen=(x, y), or "
                "noise_variance, or return a (mean, variance) pair from forward."
            )
        return likelihood

    def _check_training_labels(self, is_unpacked_by_us: bool) -> None:
        """Refuse labels that are unclear, or that would be passed over as if there were none."""
        batch = self._batches["seen"][0]
        _, keep = self._run(batch)
        if self._has_answers(batch, keep):
            return
        is_classifier = keep.ndim == 1 and not self.likelihood.independent
        if is_classifier and is_unpacked_by_us and has_class_labels(self.model, batch):
            raise UserError(
                "The labels in seen do not fit the model. Give each prompt one class, from 0 to "
                f"{self.head.link.outputs - 1}, or -100 for none."
            )

    def _require_labels(self) -> None:
        for split, batches in self._batches.items():
            _, keep = self._run(batches[0])
            if not self._has_answers(batches[0], keep):
                raise UserError(
                    f"labels is set, but {split} has none that fit the model's outputs. Pass "
                    f"{split}=(x, y), or dicts with labels, with a class or a number for each "
                    "prediction."
                )

    def _run(self, batch: Any) -> tuple[HeadPass, Bool[Tensor, "..."]]:
        """One pass, and which of its positions count."""
        copied = take(batch, torch.arange(size(batch)))  # In case the model writes to its input.
        to_output = self.gives_variance or self.head.shape[0] <= _FEW_CLASSES
        head_pass = self.head.run(copied, to_output=to_output)
        head_pass = head_pass._replace(features=torch.atleast_2d(head_pass.features))
        return head_pass, self.head.marked(batch, head_pass, self._mask, broadcast=True)

    def _targets(
        self, batch: Any, keep: Bool[Tensor, "*batch"]
    ) -> Float[Tensor, "*batch outputs"] | None:
        return targets_of(batch, keep.shape, self.head.link.outputs, broadcast=True)

    def _answers(self, batch: Any, keep: Bool[Tensor, "*batch"]) -> Float[Tensor, "*batch q"]:
        """The batch's labels at every position, with NaN where it has none."""
        outputs = self.head.link.outputs
        if self.likelihood.independent:
            shape = (*keep.shape, outputs)
            answers = self._targets(batch, keep)
        else:
            shape = (*keep.shape, 1)
            answers = classes_of(self.model, batch, keep.shape, outputs)
        if answers is None:
            return torch.full(shape, math.nan, dtype=torch.float64)
        answers = answers.reshape(shape).cpu().double()
        if self.likelihood.real:
            return answers
        return answers.round().masked_fill(answers == IGNORED, math.nan)

    def _has_answers(self, batch: Any, keep: Bool[Tensor, "*batch"]) -> bool:
        return not self._answers(batch, keep).isnan().all()

    def _gather(self, split: SplitName) -> Positions:
        """An even sample of a split's positions at the present weights, in a fixed random order."""
        batches = self._batches[split]
        generator = stream(0, "positions")
        prompts = sum(map(size, batches))
        reads_labels = split == "seen" or self._reads_held_out_labels
        parts = []
        prompts_before = 0
        for batch in batches:
            head_pass, keep = self._run(batch)
            marked = keep.nonzero().cpu()
            order = torch.randperm(len(marked), generator=generator)
            quota = math.ceil(_MOST[split] * size(batch) / prompts)
            places = tuple(marked[order[:quota]].T)
            part = Positions(
                features=_wide(head_pass.features[places]),
                prompts=places[0] + prompts_before,
                noise=self._noise_at(places, split, batch, head_pass, keep).cpu().double(),
                answers=self._answers(batch if reads_labels else None, keep)[places],
            )
            parts.append(part)
            prompts_before += len(head_pass.features)
        positions = Positions.joined(parts)
        if not positions.features.isfinite().all():
            raise NonFiniteError(
                f"The model's outputs on {split} hold NaN or inf. Check that it has not diverged, "
                "and that no input is NaN."
            )
        return positions[torch.randperm(len(positions), generator=generator)]

    def _noise_at(
        self,
        places: tuple[Tensor, ...],
        split: SplitName,
        batch: Any,
        head_pass: HeadPass,
        keep: Bool[Tensor, "*batch"],
    ) -> Float[Tensor, " n"]:
        if self.gives_variance:
            return self.head.variance(batch, head_pass).reshape(*keep.shape, -1)[places].mean(-1)
        needs_errors = self.likelihood.real and self.noise is None and split == "seen"
        targets = self._targets(batch, keep) if needs_errors else None
        if targets is None:
            return torch.full((len(places[0]),), math.nan)
        mean = self.head.readout(check=False)(head_pass.features[places])
        return (mean - targets.to(mean.device)[places]).square().mean(-1)


def _require_weights(model: nn.Module) -> None:
    is_offloaded = any(hasattr(module, "_hf_hook") for module in model.modules())
    for weight in model.parameters():
        if nn.parameter.is_lazy(weight) or (weight.is_meta and not is_offloaded):
            raise UserError("The model's weights are not made yet. Run it once, and then pass it.")


def _wide(tensor: Tensor) -> Tensor:
    """A tensor in float32 at least, and off Apple's GPUs, which have no float64."""
    tensor = tensor.cpu() if tensor.device.type == "mps" else tensor
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))
