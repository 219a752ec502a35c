"""Prompts of the modular family, drawn on the device with no loop over prompts."""

from functools import cached_property, partial
from types import MappingProxyType

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from iclscope.errors import UserError
from iclscope.prompts import Condition, Predictor, Prompts, Tokens
from iclscope.tasks.base import Exact, Probe, Task, check_symbols, over_seen_tasks
from iclscope.tasks.modular import curriculum, two_examples
from iclscope.tasks.modular.config import ModularConfig
from iclscope.tasks.modular.description import describe
from iclscope.tasks.modular.exact import ExactPredictor
from iclscope.tasks.modular.layouts import CODECS, Inputs
from iclscope.tasks.modular.splits import split_inputs, split_tasks
from iclscope.uncertainty import entropy


class ModularTask(Task):
    untestable = MappingProxyType({"contracts": "One example settles the answer to its own input."})

    def __init__(self, config: ModularConfig, seed: int) -> None:
        self.config, self.seed, self.lessons = config, seed, config.curriculum
        self.mastery = config.mastery
        self.clean_query = config.noise > 0
        self.tasks = split_tasks(config, seed)
        self.inputs = split_inputs(config, seed)
        self.codec = CODECS[config.layout](config.p)
        self.layout = self.codec.layout(config.examples)
        self.description = describe(config)
        longest = config.examples - 1
        lengths = [n for n in (0, 1, 2, 3, 4, 6, 8, 12, 16, 24, 48, 96, 256) if n < longest]
        self.probes = {
            "context": Probe("Examples before the query", [*lengths, longest], longest, whole=True),
            "noise": Probe("Label noise in the context", [0, 0.1, 0.2, 0.4, 0.6, 0.8, 1], 1),
        }
        self._seen_on: dict[torch.device, tuple[Tensor, Tensor, Tensor]] = {}

    def batch(self, size: int, generator: torch.Generator) -> Prompts:
        """Seen tasks on seen inputs. Label noise reaches the targets as well as the context."""
        device, examples = generator.device, self.config.examples
        task_pool, input_pool, _ = self._seen(device)
        if self.config.balanced:
            # Each input sequence is paired with every task before the next sequence is used.
            tasks = _distinct(task_pool, 1, size, generator)[0]
            sequence = torch.arange(size, device=device) // len(task_pool)
            pairs = _distinct(input_pool, -(-size // len(task_pool)), examples, generator)[sequence]
        else:
            tasks = _independent(task_pool, (size,), generator)
            pairs = _distinct(input_pool, size, examples, generator)
        return self._training_prompts(tasks, pairs, generator)

    def lesson(self, step: int, size: int, generator: torch.Generator) -> Prompts:
        """Seen tasks, on seen inputs that are chosen by their lines through the origin."""
        config = self.config
        task_pool, input_pool, lines = self._seen(generator.device)
        if config.lessons == "pairs":
            examples = (stage := two_examples.stage_at(step, config)).examples
            draw = partial(two_examples.draw_inputs, stage)
        else:
            examples = (spread := curriculum.stage_at(step / self.lessons, config)).examples
            draw = partial(curriculum.draw_inputs, spread)
        size = size * config.examples // examples
        tasks = _independent(task_pool, (size,), generator)
        inputs = draw(input_pool, lines, config.p, size, generator)
        return self._training_prompts(tasks, inputs, generator)

    def marks(self, lesson: Prompts, outputs: Tensor) -> Bool[Tensor, " queries"]:
        """Whether each query is right, of those that the lessons' method can answer."""
        if self.config.lessons == "pairs":
            fair = self.exact["generalising"](lesson.tokens.cpu())[:, -1].amax(-1).exp() > 0.5
        else:
            fair = answerable_by_ratio(self.codec.decode(lesson.tokens)[0], self.config.p)
        return (outputs.argmax(-1) == lesson.targets[:, -1])[fair]

    def condition(
        self, split: str, size: int, generator: torch.Generator, **probed: float
    ) -> Condition:
        """Prompts with clean targets. `context` and `noise` replace the configured values."""
        config = self.config
        length = int(probed.get("context", config.examples - 1))
        noise = probed.get("noise", config.noise)
        task_pool, query_pool = {
            "train": (self.tasks.seen, self.inputs.seen),
            "id_val": (self.tasks.seen, self.inputs.held_out),
            "ood_train": (self.tasks.held_out, self.inputs.seen),
            "ood_val": (self.tasks.held_out, self.inputs.held_out),
        }[split]
        context_pool = self.inputs.seen if config.context == "seen" else query_pool
        tasks = _independent(task_pool, (size,), generator)
        query = _independent(query_pool, (size, 1), generator)
        if config.repeats:
            context = _independent(context_pool, (size, length), generator)
        else:
            avoid = query if context_pool is query_pool else None
            context = _distinct(context_pool, size, length, generator, avoid)
        inputs, answers = self._solve(tasks, torch.cat([context, query], 1))
        tokens = self.codec.encode(inputs, self._corrupt(answers[:, :-1], noise, generator))
        return Condition(
            Prompts(tokens, answers, {"no_ratio": ~answerable_by_ratio(inputs, config.p)}),
            {
                "memorising": ExactPredictor(self.codec, self.tasks.seen, noise),
                "generalising": ExactPredictor(self.codec, torch.arange(config.p**2), noise),
            },
            compare_early=True,
        )

    @cached_property
    def exact(self) -> dict[str, Predictor]:
        found: dict[str, Predictor] = {}
        pools = {"memorising": self.tasks.seen, "generalising": torch.arange(self.config.p**2)}
        for name, pool in pools.items():
            clean = ExactPredictor(self.codec, pool, self.config.noise)
            noisy = Exact(clean.with_label_noise, self.layout) if self.config.noise else None
            found[name] = Exact(clean, self.layout, noisy=noisy)
        return found

    @property
    def priors(self) -> dict[str, str]:
        return super().priors | {"memorising": over_seen_tasks(self.config.tasks)}

    def uncertainty(self, tokens: Tokens) -> Tensor:
        """A task fixes the clean answer, so all of its entropy is about the task."""
        return entropy(self.exact["generalising"](tokens)[:, -1])

    def examples(self, tokens: Tokens) -> tuple[Tensor, Tensor]:
        return self.codec.decode(tokens)

    def _encode(self, inputs: Tensor, answers: Tensor) -> Tokens:
        if inputs.shape[2:] != (2,):
            raise UserError("An input of this task is a pair (x, y). Give two numbers for each.")
        check_symbols(self.config.p, inputs=inputs, answers=answers)
        return self.codec.encode(inputs.long(), answers.long())

    def _seen(self, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
        """The seen tasks, the seen inputs, and each of those inputs' line."""
        if device not in self._seen_on:
            tasks, inputs = self.tasks.seen, self.inputs.seen
            lines = curriculum.lines_of(inputs, self.config.p)
            self._seen_on[device] = tasks.to(device), inputs.to(device), lines.to(device)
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
        p = self.config.p
        x, y = pairs // p, pairs % p
        return torch.stack([x, y], -1), (tasks[:, None] // p * x + tasks[:, None] % p * y) % p

    def _corrupt(
        self, answers: Int[Tensor, "batch n"], noise: float, generator: torch.Generator
    ) -> Int[Tensor, "batch n"]:
        if noise == 0:
            return answers
        shape, device = answers.shape, answers.device
        hit = torch.rand(shape, generator=generator, device=device) < noise
        uniform = torch.randint(self.config.p, shape, generator=generator, device=device)
        return torch.where(hit, uniform, answers)


def answerable_by_ratio(inputs: Inputs, p: int) -> Bool[Tensor, " batch"]:
    """Whether the query is c times one input of its context, so c times that answer is right."""
    context, query = inputs[:, :-1], inputs[:, -1:]
    return torch.stack([(c * context % p == query).all(-1).any(-1) for c in range(p)]).any(0)


def _independent(
    pool: Int[Tensor, " pool"], shape: tuple[int, ...], generator: torch.Generator
) -> Int[Tensor, "..."]:
    return pool[torch.randint(len(pool), shape, generator=generator, device=pool.device)]


def _distinct(
    pool: Int[Tensor, " pool"],
    rows: int,
    length: int,
    generator: torch.Generator,
    avoid: Int[Tensor, "rows 1"] | None = None,
) -> Int[Tensor, "rows length"]:
    """Rows drawn from `pool` without replacement, which start over only when it is used up."""
    keys = torch.rand(rows, len(pool), generator=generator, device=pool.device)
    available = len(pool)
    if avoid is not None:
        keys, available = keys.masked_fill(pool == avoid, -1), available - 1
    order = keys.topk(min(length, available)).indices
    if length > available:
        order = order[:, torch.arange(length, device=pool.device) % available]
    return pool[order]
