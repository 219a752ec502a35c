"""Small trainings of the sorts that people monitor. `kinds.py` lists those that the study runs."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from iclscope.calls.batches import call, size, take
from iclscope.files.extras import require
from iclscope.likelihoods import likelihood_of
from iclscope.llm.models import load_classifier
from iclscope.prompts import Prompts
from iclscope.seeds import stream
from iclscope.studies.monitors import data
from iclscope.training.config import build_task
from iclscope.training.member import Member
from iclscope.training.recipes import load_config
from iclscope.training.trainer import hardware_for

Batch = dict[str, Tensor]  # Inputs, and answers under `labels` in the shape of the predictions.

IGNORED = -100  # A label that is not scored.
_MAX_TOKENS = {"sst2": 24, "trec": 14}
_CHARACTER_WINDOW = 32


class ScenarioInputs(NamedTuple):
    """What the user chooses of a scenario's run.

    Attributes:
        seed: The seed of its data and its training.
        texts: The folder that holds SST-2 and TREC.
        overrides: `KEY=VALUE` settings, for the scenarios that are our own recipes.
    """

    seed: int
    texts: Path
    overrides: Sequence[str] = ()


@dataclass
class TrainingSetup:
    """A model that is ready to take its first step, with the data to monitor it on.

    Attributes:
        model: The model.
        step: Takes the training step of a given number.
        seen: Training data. Only its labels are ever corrupted.
        held_out: Data that training does not see.
        forward: How to call the model on a batch, if a `Monitor` cannot work that out.
        limit: The most prompts that the `Monitor` evaluates, if not its default.
    """

    model: nn.Module
    step: Callable[[int], object]
    seen: Batch
    held_out: Batch
    forward: Callable[[nn.Module, Batch], Any] | None = None
    limit: int | None = None

    def predict(self, batch: Batch) -> Tensor:
        """The model's logits, or its means."""
        output = (self.forward or call)(self.model, batch)
        return output[0] if isinstance(output, tuple) else getattr(output, "logits", output)


@dataclass(frozen=True)
class Scenario(ABC):
    """A kind of run.

    Attributes:
        data: The name of what it trains on, which related kinds share.
        steps: How long it trains.
        every: The steps between evaluations.
    """

    data: str
    steps: int
    every: int

    @property
    def has_noisy_labels(self) -> bool:
        """Whether some training labels are corrupted."""
        return False

    @abstractmethod
    def set_up(self, inputs: ScenarioInputs) -> TrainingSetup:
        """Build the data and the model. The weights come from PyTorch's global generator."""


@dataclass(frozen=True)
class OnTable(Scenario):
    """An MLP with two hidden layers, or a convolutional net, on one of `data.table`'s tables.

    Attributes:
        rows: The number of training rows.
        noise: The share of the training labels that is drawn afresh.
        to_next_class: The share of the training labels that is moved up by one class.
        width: The width of the hidden layers.
        decay: AdamW's weight decay.
        smoothing: The label smoothing.
        convolutional: Whether the rows are square images, for a convolutional net.
        weighted: Whether the loss gives every class the same total weight.
    """

    rows: int
    noise: float = 0.0
    to_next_class: float = 0.0
    width: int = 128
    decay: float = 0.0
    smoothing: float = 0.0
    convolutional: bool = False
    weighted: bool = False

    @property
    def has_noisy_labels(self) -> bool:
        return self.noise > 0 or self.to_next_class > 0

    def set_up(self, inputs: ScenarioInputs) -> TrainingSetup:
        x, y = data.table(self.data, inputs.seed)
        outputs = 1 if y.is_floating_point() else int(y.max()) + 1
        model = nn.Sequential(*self._body(x.shape[1]), nn.ReLU(), nn.Linear(self.width, outputs))
        optimizer = torch.optim.AdamW(model.parameters(), 0.002, weight_decay=self.decay)
        seen, held_out = _split({"x": x, "labels": y}, self.rows, inputs.seed, self.noise)
        if self.to_next_class:
            draws = torch.rand(self.rows, generator=stream(inputs.seed, "next class"))
            next_class = (seen["labels"] + 1) % outputs
            seen["labels"] = torch.where(draws < self.to_next_class, next_class, seen["labels"])
        class_weights = 1 / seen["labels"].bincount() if self.weighted else None
        return _supervised(model, optimizer, 64, seen, held_out, self.smoothing, class_weights)

    def _body(self, columns: int) -> list[nn.Module]:
        if not self.convolutional:
            return [nn.Linear(columns, self.width), nn.ReLU(), nn.Linear(self.width, self.width)]
        side = math.isqrt(columns)
        return [
            nn.Unflatten(1, (1, side, side)),
            nn.Conv2d(1, 16, 3, padding=1),
            nn.ReLU(),
            nn.Conv2d(16, 32, 3, stride=2, padding=1),
            nn.ReLU(),
            nn.Flatten(),
            nn.Linear(8 * side**2, self.width),
        ]


@dataclass(frozen=True)
class FineTuning(Scenario):
    """A pretrained encoder under a new head, on texts that are cut short.

    Its word embeddings are frozen, and its learning `rate` falls linearly to zero. A share `noise`
    of its `rows` training labels is drawn afresh.
    """

    encoder: str
    rows: int
    rate: float
    noise: float = 0.0

    @property
    def has_noisy_labels(self) -> bool:
        return self.noise > 0

    def set_up(self, inputs: ScenarioInputs) -> TrainingSetup:
        texts, labels = data.sentences(inputs.texts, self.data)
        model, tokenizer = load_classifier(self.encoder, int(labels.max()) + 1)
        model.get_input_embeddings().requires_grad_(False)
        tokens = tokenizer(
            texts,
            return_tensors="pt",
            padding=True,
            truncation=True,
            max_length=_MAX_TOKENS[self.data],
            return_token_type_ids=False,
        )
        optimizer = torch.optim.AdamW(model.parameters(), self.rate, fused=True)
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, self.steps)
        optimizer.register_step_post_hook(lambda *_: schedule.step())
        whole = {**tokens, "labels": labels}
        seen, held_out = _split(whole, self.rows, inputs.seed, self.noise, max_held_out=350)
        training = _supervised(model.train(), optimizer, 16, seen, held_out)
        training.limit = 500
        return training


@dataclass(frozen=True)
class CharacterModel(Scenario):
    """A GPT-2 of 2 × 64, on `rows` windows of the characters of some texts."""

    rows: int

    def set_up(self, inputs: ScenarioInputs) -> TrainingSetup:
        transformers = require("transformers", "llm")
        texts, _ = data.sentences(inputs.texts, self.data)
        characters = torch.tensor(list(" ".join(texts).encode("ascii", "ignore")))
        alphabet, tokens = characters.unique(return_inverse=True)
        windows = tokens.unfold(0, _CHARACTER_WINDOW + 1, _CHARACTER_WINDOW + 1)
        config = transformers.GPT2Config(
            vocab_size=len(alphabet),
            n_positions=_CHARACTER_WINDOW,
            n_embd=64,
            n_layer=2,
            n_head=2,
            resid_pdrop=0.0,
            embd_pdrop=0.0,
            attn_pdrop=0.0,
            bos_token_id=None,
            eos_token_id=None,
        )
        model = _NextTokenLogits(transformers.GPT2LMHeadModel(config))
        optimizer = torch.optim.AdamW(model.parameters(), 0.003, fused=True)
        whole = {"x": windows[:, :-1], "labels": windows[:, 1:]}
        seen, held_out = _split(whole, self.rows, inputs.seed, max_held_out=178)
        return _supervised(model, optimizer, 16, seen, held_out)


@dataclass(frozen=True)
class ModularAddition(Scenario):
    """An MLP on 60% of the addition table modulo 31. It groks if its weight `decay` is strong."""

    decay: float

    def set_up(self, inputs: ScenarioInputs) -> TrainingSetup:
        pairs = torch.cartesian_prod(torch.arange(31), torch.arange(31))
        model = nn.Sequential(
            nn.Embedding(31, 64), nn.Flatten(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 31)
        )
        optimizer = torch.optim.AdamW(
            model.parameters(), 0.01, (0.9, 0.98), weight_decay=self.decay
        )
        rows = 576
        seen, held_out = _split({"x": pairs, "labels": pairs.sum(1) % 31}, rows, inputs.seed)
        return _supervised(model, optimizer, rows, seen, held_out)


@dataclass(frozen=True)
class InContext(Scenario):
    """One of our recipes. Its held-out prompts are of new tasks, or for HMMs of new documents.

    Attributes:
        recipe: The recipe's name.
        settings: `KEY=VALUE` settings for it, with spaces between them.
        scored_from: The first answer of a prompt that counts.
    """

    recipe: str
    settings: str
    scored_from: int = 0

    @property
    def has_noisy_labels(self) -> bool:
        return "task.noise=" in self.settings

    def set_up(self, inputs: ScenarioInputs) -> TrainingSetup:
        keys = [*self.settings.split(), *inputs.overrides, f"seed={inputs.seed}"]
        config = load_config(self.recipe, keys)
        task = build_task(config)
        member = Member(config, task, hardware_for(config), inputs.seed)
        generator = stream(inputs.seed, "monitors")
        seen = task.batch(512, generator)
        if config.task.family == "hmm":  # A document counts as four prompts.
            held_out = task.condition("train", 1024, generator).prompts
        else:
            held_out = task.condition(task.description.held_out, 512, generator).prompts

        def forward(model: nn.Module, batch: Batch) -> Any:
            return likelihood_of(task.layout).draw(call(model, batch["x"]))

        return TrainingSetup(
            member.model, member.step, self._batch(seen), self._batch(held_out), forward
        )

    def _batch(self, prompts: Prompts) -> Batch:
        labels = prompts.targets.clone()
        labels[:, : self.scored_from] = IGNORED
        return {"x": prompts.tokens, "labels": labels}


class _NextTokenLogits(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> Tensor:
        return self.model(x, use_cache=False).logits


def _split(
    whole: Batch, rows: int, seed: int, noise: float = 0.0, max_held_out: int = 1000
) -> tuple[Batch, Batch]:
    """Random `rows` to train on, with a share `noise` of their labels redrawn, and others."""
    generator = stream(seed, "split")
    order = torch.randperm(size(whole), generator=generator)
    seen = take(whole, order[:rows])
    if noise:
        seen["labels"] = data.corrupted(seen["labels"], noise, generator)
    return seen, take(whole, order[rows : rows + max_held_out])


def _supervised(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    batch_size: int,
    seen: Batch,
    held_out: Batch,
    smoothing: float = 0.0,
    class_weights: Tensor | None = None,
) -> TrainingSetup:
    """Training on random batches of `seen`, by squared error or by cross-entropy."""

    def step(_: int) -> None:
        batch = take(seen, torch.randperm(size(seen))[:batch_size])
        outputs = training.predict(batch)
        labels = batch["labels"]
        if labels.is_floating_point():
            loss = F.mse_loss(outputs, labels)
        else:
            logits = outputs.flatten(0, -2)
            loss = F.cross_entropy(
                logits, labels.flatten(), class_weights, label_smoothing=smoothing
            )
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    training = TrainingSetup(model, step, seen, held_out)
    return training
