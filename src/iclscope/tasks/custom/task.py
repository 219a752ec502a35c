"""A user's class as the `Task` that the training loop takes."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import asdict
from functools import cache, cached_property, partial
from typing import Any

import torch
from torch import Tensor

from iclscope.errors import UserError
from iclscope.prompts import Condition, Prompts, Tokens
from iclscope.seeds import derive, seeded_globals, stream
from iclscope.tasks.base import Description, OpaquePromptsError, Probe, Task, without_inputs
from iclscope.tasks.custom import contract
from iclscope.uncertainty import Variance
from iclscope.user_code import Source, arguments_of, config_class, key_field, source_of

_SPLITS = {"train": "seen tasks", "held_out": "new tasks"}
_PREDICTORS = {
    "memorising": "Bayesian over the seen tasks",
    "generalising": "Bayesian over all tasks",
}
_FEW = 3  # Prompts of a trial.


@cache
def custom_config(source: Source) -> type:
    """The `task.*` keys of a user's class, which are the arguments of its constructor."""
    return config_class(source, [key_field(source, argument) for argument in arguments_of(source)])


class CustomTask(Task):
    """The user's code runs on the CPU with the global generators seeded, so it needs to know of
    neither devices nor streams. All that it returns is checked."""

    proven = False

    def __init__(self, config: Any, seed: int) -> None:
        source = source_of(config)
        assert source is not None
        self._source, self._config, self.seed = source, config, seed
        self._name = name = source.kind.__name__
        keys = {key: value for key, value in asdict(config).items() if key != "family"}
        self._own = own = self._call(derive(seed, "tasks"), source.kind, **keys)
        if not callable(getattr(own, "draw", None)):
            raise UserError(f"{name} cannot draw prompts. Give it a method draw(split, size).")
        with source.blamed():
            self.layout = contract.layout(name, getattr(own, "layout", None))
            splits = contract.splits(name, getattr(own, "splits", _SPLITS))
            declared = getattr(own, "exchangeable", None)
            self.exchangeable = contract.exchangeable(name, declared, self.walks, self.layout)
            self._swept = contract.probes(name, getattr(own, "probes", {}))
        self._predictors = {n: getattr(own, n) for n in _PREDICTORS if getattr(own, n, None)}
        self.description = Description(
            summary=" ".join((source.kind.__doc__ or "").strip().partition("\n\n")[0].split()),
            splits=splits,
            seen=next(iter(splits)),
            held_out=next(reversed(splits)),
            subsets={},
            citation="",
            paper={},
            references={n: _PREDICTORS[n] for n in self._predictors},
        )
        longest = len(range(self.layout.length)[self.layout.answers]) - 1
        lengths = [n for n in (0, *(2**i for i in range(16))) if n < longest]
        context = Probe("Answers before the query", [*lengths, longest], longest, whole=True)
        self.probes = {"context": context} | {
            kind: Probe(
                kind.capitalize(), values, max(values), all(isinstance(v, int) for v in values)
            )
            for kind, values in self._swept.items()
        }

    def batch(self, size: int, generator: torch.Generator) -> Prompts:
        tokens, targets = self._draw(self.description.seen, size, generator, {})
        return Prompts(torch.atleast_3d(tokens).to(generator.device), targets.to(generator.device))

    def condition(
        self, split: str, size: int, generator: torch.Generator, **probed: float
    ) -> Condition:
        """`context` cuts the prompts short, unless the class has a probe of that name. A predictor
        that does not take a probe's keyword is not exact under it, and is left out."""
        told = {kind: value for kind, value in probed.items() if kind in self._swept}
        tokens, targets = self._draw(split, size, generator, told)
        if "context" in probed.keys() - told.keys():
            before, layout = int(probed["context"]), self.layout
            tokens = tokens[:, : layout.first_answer + before * layout.answer_stride + 1]
            targets = targets[:, : before + 1]
        references: dict[str, Any] = {
            name: partial(self._predict, name, tokens.ndim == 2, told)
            for name, predictor in self._predictors.items()
            if _takes(predictor, told)
        }
        scored = targets.shape[1] if self.layout.real and "context" not in probed else 1
        prompts = Prompts(torch.atleast_3d(tokens), targets, scored=scored)
        return Condition(prompts, references, compare_early=not self.layout.real)

    def check(self) -> None:
        """Try all that a run will ask of the class, so that a mistake in it costs no training."""
        description, generator = self.description, stream(self.seed, "rehearsal")
        settings: list[tuple[str, Mapping[str, Any]]] = [(s, {}) for s in description.splits]
        for kind, probe in self.probes.items():
            settings += [(description.held_out, cell) for cell in probe.settings(kind)]
        for split, setting in settings:
            condition = self.condition(split, _FEW, generator, **setting)
            for predictor in condition.references.values():
                predictor(condition.prompts.tokens)
        twin = CustomTask(self._config, self.seed)
        ours, theirs = (task.batch(_FEW, generator) for task in (self, twin))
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
        return int(self.walks)

    @cached_property
    def answers_every_example(self) -> bool:  # type: ignore[override]
        prompts = self.batch(_FEW, stream(self.seed, "apart"))
        shown = self.examples(prompts.tokens)[1].shape[1]
        return prompts.targets.shape[1] + self.fewest == shown + 1

    def shortened(self, inputs: Tensor, answers: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """A sequence keeps its beginning, since nothing says that it could begin elsewhere."""
        if self.walks:
            return inputs[:, : count + 1], answers[:, :count]
        return super().shortened(inputs, answers, count)

    def examples(self, tokens: Tokens) -> tuple[Tensor, Tensor]:
        self._check_taken_apart  # noqa: B018
        return self._apart(tokens)

    def write(self, inputs: Tensor, answers: Tensor) -> Tokens:
        if self.walks:
            return answers[..., None]
        if hasattr(self._own, "decode"):
            return self._encode(inputs, answers)
        whole = torch.nn.functional.pad(inputs, (0, 0, 0, 1))
        whole[:, :-1, -1, -1] = answers
        return whole.flatten(1, 2)[:, :-1]

    def _apart(self, tokens: Tokens) -> tuple[Tensor, Tensor]:
        """Without a `decode`, an example is `answer_stride` tokens, and the last is its answer."""
        if self.walks:
            return without_inputs(tokens[..., 0])
        if decode := getattr(self._own, "decode", None):
            given = tokens if self.layout.fields > 1 else tokens[..., 0]
            inputs, answers, query = map(torch.as_tensor, self._call(self.seed, decode, given))
            return torch.cat([inputs, query[:, None]], 1), answers
        padded = torch.nn.functional.pad(tokens, (0, 0, 0, 1))
        rows = padded.unflatten(1, (-1, self.layout.answer_stride))
        return rows[:, :, :-1], rows[:, :-1, -1, -1]

    @cached_property
    def _check_taken_apart(self) -> None:
        """Rollouts write each answer into the last field of the token after its question."""
        prompts, layout = self.batch(4 * _FEW, stream(self.seed, "apart")), self.layout
        tokens, start = prompts.tokens, layout.first_answer + 1
        written = tokens[:, start :: layout.answer_stride, -1]
        known = self.walks or hasattr(self._own, "decode") or start + 1 == layout.answer_stride
        if not (known and torch.equal(written, prompts.targets[:, :-1].to(written))) or (
            not torch.equal(self.write(*self._apart(tokens)), tokens)
        ):
            raise OpaquePromptsError(
                f"{self._name}'s prompts cannot be taken apart into examples. Write each answer in "
                "the last field of the token after its question, and give the class "
                "encode(inputs, answers, query) and its inverse, decode(tokens)."
            )

    def _encode(self, inputs: Tensor, answers: Tensor) -> Tokens:
        if not callable(encode := getattr(self._own, "encode", None)):
            raise UserError(
                f"{self._name} does not say how examples become tokens. Give it a method "
                "encode(inputs, answers, query)."
            )
        tokens = self._call(self.seed, encode, inputs[:, :-1], answers, inputs[:, -1])
        return torch.atleast_3d(torch.as_tensor(tokens))

    def _draw(
        self, split: str, size: int, generator: torch.Generator, told: Mapping[str, float]
    ) -> tuple[Tensor, Tensor]:
        drawn = self._call(generator.initial_seed(), self._own.draw, split, size, **told)
        return contract.prompts(f"{self._name}.draw", drawn, size, self.layout)

    def _predict(
        self, name: str, flat: bool, told: Mapping[str, float], tokens: Tokens
    ) -> Tensor | Variance:
        given, seed = tokens[..., 0] if flat else tokens, derive(self.seed, name)
        answer = self._call(seed, self._predictors[name], given.clone(), **told)
        shape = (len(tokens), len(range(tokens.shape[1])[self.layout.answers]))
        if self.layout.real:
            return contract.moments(f"{self._name}.{name}", answer, shape)
        return contract.log_probs(f"{self._name}.{name}", answer, (*shape, self.layout.classes))

    def _call(self, seed: int, function: Callable[..., Any], /, *args: Any, **keys: Any) -> Any:
        with seeded_globals(seed), self._source.blamed():
            return function(*args, **keys)


def _takes(function: Callable[..., Any], keywords: Mapping[str, float]) -> bool:
    try:
        inspect.signature(function).bind_partial(**keywords)
    except TypeError:
        return False
    return True
