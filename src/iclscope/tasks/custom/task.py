"""A user's class as the `Task` that the training loop takes."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import asdict
from functools import cache, cached_property, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from iclscope.errors import UserError
from iclscope.prompts import Condition, Prompts, Tokens
from iclscope.seeds import derive, seeded_globals, stream
from iclscope.tasks.base import (
    Beliefs,
    Description,
    Episodes,
    Mask,
    OpaquePromptsError,
    Probe,
    Task,
    without_inputs,
)
from iclscope.tasks.custom import contract
from iclscope.uncertainty import Variance
from iclscope.user_code import UserClass, arguments_of, config_class, key_field, source_of

_SPLITS = {"train": "seen tasks", "held_out": "new tasks"}
_PREDICTORS = {
    "memorising": "Bayesian over the seen tasks",
    "generalising": "Bayesian over all tasks",
}
_CONTEXTS = (0, *(2**power for power in range(16)))
_FEW = 3  # The number of prompts on which the class is tried.


@cache
def custom_config(source: UserClass) -> type:
    """Make the dataclass of a user's `task.*` keys, which are the arguments of the constructor."""
    return config_class(source, [key_field(source, argument) for argument in arguments_of(source)])


class CustomTask(Task):
    """A task that a user's class defines.

    The user's code runs on the CPU with the global generators seeded, so it needs to know of
    neither devices nor streams. All that it returns is checked.
    """

    proven = False

    def __init__(self, config: Any, seed: int) -> None:
        source = source_of(config)
        assert source is not None
        self._source = source
        self._config = config
        self._name = source.kind.__name__
        self.seed = seed
        keys = {key: value for key, value in asdict(config).items() if key != "family"}
        self._own = self._call(derive(seed, "tasks"), source.kind, **keys)
        if not self._has_method("draw"):
            raise UserError(
                f"{self._name} cannot draw prompts. Give it a method draw(split, size)."
            )
        with source.blamed():
            self.layout = contract.layout(self._name, getattr(self._own, "layout", None))
            splits = contract.splits(self._name, getattr(self._own, "splits", _SPLITS))
            declared = getattr(self._own, "exchangeable", None)
            self.exchangeable = contract.exchangeable(self._name, declared, self.walks, self.layout)
            self._swept = contract.probes(self._name, getattr(self._own, "probes", {}))
        self._predictors = {
            name: getattr(self._own, name) for name in _PREDICTORS if getattr(self._own, name, None)
        }
        self.description = self._describe(splits)
        self.probes = self._probes()

    def batch(self, size: int, generator: torch.Generator) -> Prompts:
        tokens, targets = self._draw(self.description.seen, size, generator, {})
        return Prompts(torch.atleast_3d(tokens).to(generator.device), targets.to(generator.device))

    def condition(
        self, split: str, size: int, generator: torch.Generator, **probed: float
    ) -> Condition:
        """`context` cuts the prompts short, unless the class has a probe of that name. A predictor
        that does not take a probe's keyword is not exact under it, and is left out."""
        layout = self.layout
        own_probes = {kind: value for kind, value in probed.items() if kind in self._swept}
        tokens, targets = self._draw(split, size, generator, own_probes)
        if "context" in probed and "context" not in own_probes:
            count = int(probed["context"])
            tokens = tokens[:, : layout.first_answer + count * layout.answer_stride + 1]
            targets = targets[:, : count + 1]
        is_flat = tokens.ndim == 2
        references: dict[str, Callable[[Tensor], Any]] = {
            name: partial(self._predict, name, is_flat, own_probes)
            for name, predictor in self._predictors.items()
            if _takes(predictor, own_probes)
        }
        scored = targets.shape[1] if layout.real and "context" not in probed else 1
        prompts = Prompts(torch.atleast_3d(tokens), targets, scored=scored)
        return Condition(prompts, references, compare_early=not layout.real)

    def episodes(self, split: str, size: int, generator: torch.Generator) -> Episodes:
        who = f"{self._name}.draw"
        drawn = self._call(generator.initial_seed(), self._own.draw, split, size)
        tokens, targets = contract.prompts(who, drawn, size, self.layout)
        return Episodes(torch.atleast_3d(tokens), targets, contract.tasks(who, drawn, size))

    def posterior(self, tokens: Tokens) -> Beliefs:
        if not self._has_method("posterior"):
            return {}
        given = self._call(self.seed, self._own.posterior, self._as_drawn(tokens))
        return contract.beliefs(f"{self._name}.posterior", given, *tokens.shape[:2])

    def evidence(self, tokens: Tokens) -> Mask | None:
        if not self._has_method("evidence"):
            return None
        given = self._call(self.seed, self._own.evidence, self._as_drawn(tokens))
        return contract.evidence(f"{self._name}.evidence", given, *tokens.shape[:2])

    def check(self) -> None:
        """Try all that a run will ask of the class, so that a mistake in it costs no training."""
        generator = stream(self.seed, "rehearsal")
        settings: list[tuple[str, Mapping[str, float]]] = [(split, {}) for split in self.splits]
        for kind, probe in self.probes.items():
            settings += [(self.description.held_out, cell) for cell in probe.settings(kind)]
        for split, setting in settings:
            condition = self.condition(split, _FEW, generator, **setting)
            for predictor in condition.references.values():
                predictor(condition.prompts.tokens)
        ours = self.batch(_FEW, generator)
        theirs = CustomTask(self._config, self.seed).batch(_FEW, generator)
        if not (ours.tokens.equal(theirs.tokens) and ours.targets.equal(theirs.targets)):
            raise UserError(
                f"{self._name} draws different prompts from the same seed, so its runs could not "
                "be resumed or repeated. Draw from the global generators of torch, numpy or "
                "random, and change no attribute in `draw`."
            )

    @property
    def walks(self) -> bool:  # type: ignore[override]
        layout = self.layout
        return (layout.fields, layout.first_answer, layout.answer_stride) == (1, 0, 1)

    @property
    def fewest(self) -> int:  # type: ignore[override]
        return 1 if self.walks else 0

    @cached_property
    def answers_every_example(self) -> bool:  # type: ignore[override]
        prompts = self.batch(_FEW, stream(self.seed, "apart"))
        _, shown = self.examples(prompts.tokens)
        return prompts.targets.shape[1] + self.fewest == shown.shape[1] + 1

    def shortened(self, inputs: Tensor, answers: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """A sequence keeps its beginning, since nothing says that it could begin elsewhere."""
        if self.walks:
            return inputs[:, : count + 1], answers[:, :count]
        return super().shortened(inputs, answers, count)

    def examples(self, tokens: Tokens) -> tuple[Tensor, Tensor]:
        if not self._can_be_taken_apart:
            raise OpaquePromptsError(
                f"{self._name}'s prompts cannot be taken apart into examples. Write each answer in "
                "the last field of the token after its question, and give the class "
                "encode(inputs, answers, query) and its inverse, decode(tokens)."
            )
        return self._take_apart(tokens)

    def write(self, inputs: Tensor, answers: Tensor) -> Tokens:
        if self.walks:
            return answers[..., None]
        if self._has_method("decode"):
            return self._encode(inputs, answers)
        whole = F.pad(inputs, (0, 0, 0, 1))
        whole[:, :-1, -1, -1] = answers
        return whole.flatten(1, 2)[:, :-1]

    def _describe(self, splits: dict[str, str]) -> Description:
        first_paragraph, _, _ = (self._source.kind.__doc__ or "").strip().partition("\n\n")
        return Description(
            summary=" ".join(first_paragraph.split()),
            splits=splits,
            seen=next(iter(splits)),
            held_out=next(reversed(splits)),
            subsets={},
            citation="",
            paper={},
            references={name: _PREDICTORS[name] for name in self._predictors},
        )

    def _probes(self) -> dict[str, Probe]:
        questions = range(self.layout.length)[self.layout.answers]
        context = Probe.of_context("Answers before the query", _CONTEXTS, len(questions) - 1)
        probes = {"context": context}
        for kind, values in self._swept.items():
            is_whole = all(isinstance(value, int) for value in values)
            probes[kind] = Probe(kind.capitalize(), values, max(values), is_whole)
        return probes

    def _take_apart(self, tokens: Tokens) -> tuple[Tensor, Tensor]:
        """Without a `decode`, an example is `answer_stride` tokens, and the last is its answer."""
        if self.walks:
            return without_inputs(tokens[..., 0])
        if self._has_method("decode"):
            given = tokens if self.layout.fields > 1 else tokens[..., 0]
            parts = self._call(self.seed, self._own.decode, given)
            inputs, answers, query = map(torch.as_tensor, parts)
            return torch.cat([inputs, query[:, None]], 1), answers
        padded = F.pad(tokens, (0, 0, 0, 1))
        rows = padded.unflatten(1, (-1, self.layout.answer_stride))
        return rows[:, :, :-1], rows[:, :-1, -1, -1]

    @cached_property
    def _can_be_taken_apart(self) -> bool:
        """Rollouts write each answer into the last field of the token after its question."""
        layout = self.layout
        first_written = layout.first_answer + 1
        ends_each_example = first_written + 1 == layout.answer_stride
        if not (self.walks or self._has_method("decode") or ends_each_example):
            return False
        prompts = self.batch(4 * _FEW, stream(self.seed, "apart"))
        written = prompts.tokens[:, first_written :: layout.answer_stride, -1]
        if not torch.equal(written, prompts.targets[:, :-1].to(written)):
            return False
        return torch.equal(self.write(*self._take_apart(prompts.tokens)), prompts.tokens)

    def _encode(self, inputs: Tensor, answers: Tensor) -> Tokens:
        if not self._has_method("encode"):
            raise UserError(
                f"{self._name} does not say how examples become tokens. Give it a method "
                "encode(inputs, answers, query)."
            )
        tokens = self._call(self.seed, self._own.encode, inputs[:, :-1], answers, inputs[:, -1])
        return torch.atleast_3d(torch.as_tensor(tokens))

    def _draw(
        self, split: str, size: int, generator: torch.Generator, own_probes: Mapping[str, float]
    ) -> tuple[Tensor, Tensor]:
        drawn = self._call(generator.initial_seed(), self._own.draw, split, size, **own_probes)
        return contract.prompts(f"{self._name}.draw", drawn, size, self.layout)

    def _predict(
        self, name: str, is_flat: bool, own_probes: Mapping[str, float], tokens: Tokens
    ) -> Tensor | Variance:
        given = tokens[..., 0] if is_flat else tokens
        seed = derive(self.seed, name)
        answer = self._call(seed, self._predictors[name], given.clone(), **own_probes)
        shape = (len(tokens), len(range(tokens.shape[1])[self.layout.answers]))
        if self.layout.real:
            return contract.moments(f"{self._name}.{name}", answer, shape)
        return contract.log_probs(f"{self._name}.{name}", answer, (*shape, self.layout.classes))

    def _as_drawn(self, tokens: Tokens) -> Tensor:
        """Return a copy of the tokens, with an axis of fields only if `draw` gives them one."""
        drawn, _ = self._draw(self.description.seen, 1, stream(self.seed, "apart"), {})
        return (tokens[..., 0] if drawn.ndim == 2 else tokens).clone()

    def _has_method(self, name: str) -> bool:
        return callable(getattr(self._own, name, None))

    def _call(self, seed: int, function: Callable[..., Any], /, *args: Any, **keys: Any) -> Any:
        with seeded_globals(seed), self._source.blamed():
            return function(*args, **keys)


def _takes(function: Callable[..., Any], keywords: Mapping[str, float]) -> bool:
    """Say whether the function accepts these keywords."""
    try:
        inspect.signature(function).bind_partial(**keywords)
    except TypeError:
        return False
    return True
