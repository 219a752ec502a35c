"""Prompts of the modular family, drawn on the device with no loop over prompts."""

import math
from functools import cached_property, partial
from types import MappingProxyType
from typing import NamedTuple

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from iclscope.errors import UserError
from iclscope.prompts import Condition, Predictor, Prompts, Tokens
from iclscope.tasks.base import (
    Beliefs,
    Episodes,
    Exact,
    Mask,
    Probe,
    Task,
    after_each_token,
    check_symbols,
    mask_of_examples,
    over_seen_tasks,
)
from iclscope.tasks.modular import curriculum, two_examples
from iclscope.tasks.modular.config import ModularConfig
from iclscope.tasks.modular.description import describe
from iclscope.tasks.modular.exact import ExactPredictor, one_hot_pairs
from iclscope.tasks.modular.layouts import CODECS, Inputs
from iclscope.tasks.modular.splits import split_inputs, split_tasks
from iclscope.uncertainty import entropy

_CONTEXTS = (0, 1, 2, 3, 4, 6, 8, 12, 16, 24, 48, 96, 256)


class _SeenPools(NamedTuple):
    """What training draws from, on one device. `lines` has each seen input's line."""

    tasks: Tensor
    inputs: Tensor
    lines: Tensor


class ModularTask(Task):
    """Linear functions modulo p, with some of the tasks and some of the inputs held out."""

    untestable = MappingProxyType({"contracts": "One example settles the answer to its own input."})
    phrases = MappingProxyType(
        {
            "task": "the true task (a, b)",
            "posterior": "the posterior over the task (a, b)",
            "evidence": "the query's multiples",
        }
    )

    def __init__(self, config: ModularConfig, seed: int) -> None:
        self.config = config
        self.seed = seed
        self.lessons = config.curriculum
        self.mastery = config.mastery
        self.clean_query = config.noise > 0
        self.tasks = split_tasks(config, seed)
        self.inputs = split_inputs(config, seed)
        self.codec = CODECS[config.layout](config.p)
        self.layout = self.codec.layout(config.examples)
        self.token_note = self.codec.note
        self.description = describe(config)
        self.probes = {
            "context": Probe.of_context(
                "Examples before the query", _CONTEXTS, config.examples - 1
            ),
            "noise": Probe("Label noise in the context", [0, 0.1, 0.2, 0.4, 0.6, 0.8, 1], 1),
        }
        self._seen_on: dict[torch.device, _SeenPools] = {}

    def batch(self, size: int, generator: torch.Generator) -> Prompts:
        """Draw seen tasks on seen inputs. Label noise reaches both the targets and the context."""
        seen = self._seen(generator.device)
        examples = self.config.examples
        if self.config.balanced:
            # Each input sequence is paired with every task before the next sequence is used.
            tasks = _without_replacement(seen.tasks, 1, size, generator)[0]
            sequence_of_prompt = torch.arange(size, device=generator.device) // len(seen.tasks)
            count = math.ceil(size / len(seen.tasks))
            sequences = _without_replacement(seen.inputs, count, examples, generator)
            pairs = sequences[sequence_of_prompt]
        else:
            tasks = _with_replacement(seen.tasks, (size,), generator)
            pairs = _without_replacement(seen.inputs, size, examples, generator)
        return self._training_prompts(tasks, pairs, generator)

    def lesson(self, step: int, size: int, generator: torch.Generator) -> Prompts:
        """Draw seen tasks, on seen inputs that are chosen by their lines through the origin."""
        config = self.config
        seen = self._seen(generator.device)
        stage: curriculum.RatioStage | two_examples.PairStage
        if config.lessons == "ratio":
            stage = curriculum.stage_at(step / self.lessons, config)
        else:
            stage = two_examples.stage_at(step, config)
        if isinstance(stage, two_examples.PairStage):
            draw_inputs = partial(two_examples.draw_inputs, stage)
        else:
            draw_inputs = partial(curriculum.draw_inputs, stage)
        prompts = size * config.examples // stage.examples
        tasks = _with_replacement(seen.tasks, (prompts,), generator)
        pairs = draw_inputs(seen.inputs, seen.lines, config.p, prompts, generator)
        return self._training_prompts(tasks, pairs, generator)

    def accuracy(self, lesson: Prompts, outputs: Tensor) -> Bool[Tensor, " queries"]:
        """Say whether each query is right, of those that the lessons' method can answer."""
        if self.config.lessons == "ratio":
            inputs, _ = self.codec.decode(lesson.tokens)
            is_fair = answerable_by_ratio(inputs, self.config.p)
        else:
            exact = self.exact["generalising"](lesson.tokens.cpu())[:, -1]
            is_fair = exact.amax(-1).exp() > 0.5
        is_right = outputs.argmax(-1) == lesson.targets[:, -1]
        return is_right[is_fair]

    def condition(
        self, split: str, size: int, generator: torch.Generator, **probed: float
    ) -> Condition:
        """Draw prompts with clean targets. `context` and `noise` replace the configured values."""
        count = int(probed.get("context", self.config.examples - 1))
        noise = probed.get("noise", self.config.noise)
        episodes = self._draw(split, size, count, noise, generator)
        inputs, _ = self.codec.decode(episodes.tokens)
        subsets = {"no_ratio": ~answerable_by_ratio(inputs, self.config.p)}
        prompts = Prompts(episodes.tokens, episodes.targets, subsets)
        return Condition(prompts, self._predictors(noise), compare_early=True)

    def episodes(self, split: str, size: int, generator: torch.Generator) -> Episodes:
        return self._draw(split, size, self.config.examples - 1, self.config.noise, generator)

    @cached_property
    def exact(self) -> dict[str, Predictor]:
        found: dict[str, Predictor] = {}
        for name, clean in self._predictors(self.config.noise).items():
            noisy = Exact(clean.with_label_noise, self.layout) if self.config.noise else None
            found[name] = Exact(clean, self.layout, noisy=noisy)
        return found

    @property
    def exact_for(self) -> dict[str, str]:
        """The exact predictors hold for any input, so only a split's tasks decide between them."""
        return {
            "train": "memorising",
            "id_val": "memorising",
            "ood_train": "generalising",
            "ood_val": "generalising",
        }

    @property
    def priors(self) -> dict[str, str]:
        return super().priors | {"memorising": over_seen_tasks(self.config.tasks)}

    def uncertainty(self, tokens: Tokens) -> Tensor:
        """A task fixes the clean answer, so all of its entropy is about the task."""
        return entropy(self.exact["generalising"](tokens)[:, -1])

    def posterior(self, tokens: Tokens) -> Beliefs:
        """The probability of each value of a and of b, under a uniform prior on all tasks."""
        marginals = self._predictors(self.config.noise)["generalising"].marginals(tokens)
        return {"posterior": after_each_token(marginals, self.layout, tokens.shape[1])}

    def evidence(self, tokens: Tokens) -> Mask:
        """The examples that the question is a multiple of. The question (0, 0) needs none."""
        inputs, _ = self.codec.decode(tokens)
        is_multiple = _is_multiple(inputs, inputs, self.config.p)
        is_zero = (inputs == 0).all(-1, keepdim=True)
        return mask_of_examples(is_multiple & ~is_zero, self.layout, tokens.shape[1])

    def symbols(self, tokens: Tokens) -> Int[Tensor, "batch length _"]:
        """A packed token stands for its own input, whichever example it also holds."""
        return tokens[..., :2]

    def examples(self, tokens: Tokens) -> tuple[Tensor, Tensor]:
        return self.codec.decode(tokens)

    def _encode(self, inputs: Tensor, answers: Tensor) -> Tokens:
        if inputs.shape[2:] != (2,):
            raise UserError("An input of this task is a pair (x, y). Give two numbers for each.")
        check_symbols(self.config.p, inputs=inputs, answers=answers)
        return self.codec.encode(inputs.long(), answers.long())

    def _predictors(self, noise: float) -> dict[str, ExactPredictor]:
        return {
            "memorising": ExactPredictor(self.codec, self.tasks.seen, noise),
            "generalising": ExactPredictor(self.codec, torch.arange(self.config.p**2), noise),
        }

    def _draw(
        self, split: str, size: int, count: int, noise: float, generator: torch.Generator
    ) -> Episodes:
        """Draw prompts of `count` examples and a query. The noise does not reach the targets."""
        config = self.config
        task_pool, query_pool = {
            "train": (self.tasks.seen, self.inputs.seen),
            "id_val": (self.tasks.seen, self.inputs.held_out),
            "ood_train": (self.tasks.held_out, self.inputs.seen),
            "ood_val": (self.tasks.held_out, self.inputs.held_out),
        }[split]
        context_pool = self.inputs.seen if config.context == "seen" else query_pool
        tasks = _with_replacement(task_pool, (size,), generator)
        query = _with_replacement(query_pool, (size, 1), generator)
        if config.repeats:
            context = _with_replacement(context_pool, (size, count), generator)
        else:
            avoid = query if context_pool is query_pool else None
            context = _without_replacement(context_pool, size, count, generator, avoid)
        inputs, answers = self._solve(tasks, torch.cat([context, query], 1))
        shown = self._corrupt(answers[:, :-1], noise, generator)
        return Episodes(self.codec.encode(inputs, shown), answers, one_hot_pairs(tasks, config.p))

    def _seen(self, device: torch.device) -> _SeenPools:
        if device not in self._seen_on:
            lines = curriculum.lines_of(self.inputs.seen, self.config.p)
            pools = (self.tasks.seen, self.inputs.seen, lines)
            self._seen_on[device] = _SeenPools(*(pool.to(device) for pool in pools))
        return self._seen_on[device]

    def _training_prompts(
        self,
        tasks: Int[Tensor, " batch"],
        pairs: Int[Tensor, "batch examples"],
        generator: torch.Generator,
    ) -> Prompts:
        inputs, answers = self._solve(tasks, pairs)
        answers = self._corrupt(answers, self.config.noise, generator)
        return Prompts(self.codec.encode(inputs, answers[:, :-1]), answers)

    def _solve(
        self, tasks: Int[Tensor, " batch"], pairs: Int[Tensor, "batch examples"]
    ) -> tuple[Inputs, Int[Tensor, "batch examples"]]:
        """Return the inputs that the numbers of `pairs` stand for, and each task's answers."""
        p = self.config.p
        a, b = tasks[:, None] // p, tasks[:, None] % p
        x, y = pairs // p, pairs % p
        return torch.stack([x, y], -1), (a * x + b * y) % p

    def _corrupt(
        self, answers: Int[Tensor, "batch n"], noise: float, generator: torch.Generator
    ) -> Int[Tensor, "batch n"]:
        """Replace each answer, with the chance `noise`, by a uniformly random one."""
        if noise == 0:
            return answers
        device = answers.device
        is_hit = torch.rand(answers.shape, generator=generator, device=device) < noise
        uniform = torch.randint(self.config.p, answers.shape, generator=generator, device=device)
        return torch.where(is_hit, uniform, answers)


def answerable_by_ratio(inputs: Inputs, p: int) -> Bool[Tensor, " batch"]:
    """Say whether the query is c times an input of its context, so c times that answer is right."""
    return _is_multiple(inputs[:, -1:], inputs[:, :-1], p)[:, 0].any(-1)


def _is_multiple(
    questions: Int[Tensor, "batch questions 2"], examples: Int[Tensor, "batch examples 2"], p: int
) -> Bool[Tensor, "batch questions examples"]:
    """Say whether each question is c times each example's input, for some c from 0 to p − 1."""
    asked = questions[..., 0] * p + questions[..., 1]
    found = asked.new_zeros(*asked.shape, examples.shape[1], dtype=torch.bool)
    for c in range(p):
        multiples = c * examples % p
        found |= asked[..., None] == (multiples[..., 0] * p + multiples[..., 1])[:, None]
    return found


def _with_replacement(
    pool: Int[Tensor, " pool"], shape: tuple[int, ...], generator: torch.Generator
) -> Int[Tensor, "..."]:
    return pool[torch.randint(len(pool), shape, generator=generator, device=pool.device)]


def _without_replacement(
    pool: Int[Tensor, " pool"],
    rows: int,
    length: int,
    generator: torch.Generator,
    avoid: Int[Tensor, "rows 1"] | None = None,
) -> Int[Tensor, "rows length"]:
    """Draw rows from `pool`, each of which starts over only when it has used the pool up."""
    priority = torch.rand(rows, len(pool), generator=generator, device=pool.device)
    available = len(pool)
    if avoid is not None:
        priority = priority.masked_fill(pool == avoid, -1)
        available -= 1
    order = priority.topk(min(length, available)).indices
    if length > available:
        order = order[:, torch.arange(length, device=pool.device) % available]
    return pool[order]
