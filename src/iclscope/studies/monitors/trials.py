"""Small trainings of the sorts that people monitor, each ready to take its first step."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from iclscope.calls.batches import call, size, take
from iclscope.files.extras import require
from iclscope.likelihoods import likelihood_of
from iclscope.llm.models import load_classifier
from iclscope.seeds import stream
from iclscope.studies.monitors import data
from iclscope.training.config import build_task
from iclscope.training.member import Member
from iclscope.training.recipes import load_config
from iclscope.training.trainer import hardware_for

IGNORED = -100
RARE = "5% positives"
_TOKENS = {"sst2": 24, "trec": 14}
_WINDOW = 32  # Characters.


class Setting(NamedTuple):
    """`overrides` are the user's keys, for the runs of our own recipes."""

    seed: int
    texts: Path
    overrides: Sequence[str] = ()


@dataclass
class Trial:
    """`seen` and `held_out` are each one batch, with its answers under `labels`, in the shape of
    the model's predictions. Only the training answers are ever corrupted."""

    model: nn.Module
    step: Callable[[int], object]
    seen: dict[str, Tensor]
    held_out: dict[str, Tensor]
    options: dict[str, Any] = field(default_factory=dict)  # For the `Monitor`.

    def predict(self, batch: dict[str, Tensor]) -> Tensor:
        """Logits, or means."""
        output = self.options.get("forward", call)(self.model, batch)
        return output[0] if isinstance(output, tuple) else getattr(output, "logits", output)


def on_table(
    setting: Setting,
    name: str,
    rows: int,
    noise: float = 0.0,
    width: int = 128,
    rate: float = 0.002,
    decay: float = 0.0,
    smoothing: float = 0.0,
    convolutional: bool = False,
    to_next_class: float = 0.0,
    weighted: bool = False,
) -> Trial:
    """An MLP with two hidden layers, or a convolutional net, on `rows` rows of a table.

    A share `noise` of the training labels is drawn afresh, and a share `to_next_class` is moved up
    by one class. A `weighted` loss gives every class the same total weight.
    """
    x, y = _rare_positives(setting.seed) if name == RARE else data.table(name)
    outputs = 1 if y.is_floating_point() else int(y.max()) + 1
    if convolutional:
        side = math.isqrt(x.shape[1])
        body = [
            *(nn.Unflatten(1, (1, side, side)), nn.Conv2d(1, 16, 3, padding=1), nn.ReLU()),
            *(nn.Conv2d(16, 32, 3, stride=2, padding=1), nn.ReLU(), nn.Flatten()),
            nn.Linear(8 * side**2, width),
        ]
    else:
        body = [nn.Linear(x.shape[1], width), nn.ReLU(), nn.Linear(width, width)]
    model = nn.Sequential(*body, nn.ReLU(), nn.Linear(width, outputs))
    optimizer = torch.optim.AdamW(model.parameters(), rate, weight_decay=decay)
    seen, held_out = _split({"x": x, "labels": y}, rows, noise, setting.seed)
    if to_next_class:
        moved = torch.rand(rows, generator=stream(setting.seed, "next class")) < to_next_class
        seen["labels"] = (seen["labels"] + moved) % outputs
    class_weights = 1 / seen["labels"].bincount() if weighted else None
    return _fitting(model, optimizer, 64, seen, held_out, smoothing, class_weights)


def fine_tuning(
    setting: Setting,
    encoder: str,
    name: str,
    steps: int,
    rows: int,
    rate: float,
    noise: float = 0.0,
) -> Trial:
    """A pretrained encoder but for its word embeddings, under a new head, at a rate that falls
    linearly to zero. Texts are cut short."""
    texts, labels = data.sentences(setting.texts, name)
    model, tokenizer = load_classifier(encoder, int(labels.max()) + 1)
    model.get_input_embeddings().requires_grad_(False)
    cut = {
        "padding": True,
        "truncation": True,
        "max_length": _TOKENS[name],
        "return_token_type_ids": False,
    }
    whole = {**tokenizer(texts, return_tensors="pt", **cut), "labels": labels}
    optimizer = torch.optim.AdamW(model.parameters(), rate, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, steps)
    optimizer.register_step_post_hook(lambda *_: schedule.step())
    trial = _fitting(model.train(), optimizer, 16, *_split(whole, rows, noise, setting.seed, 350))
    trial.options["limit"] = 500
    return trial


def language_model(setting: Setting, rows: int) -> Trial:
    """A GPT-2 of 2 × 64 on `rows` windows of the characters of SST-2."""
    transformers = require("transformers", "llm")
    text = " ".join(data.sentences(setting.texts, "sst2")[0]).encode("ascii", "ignore")
    letters, ids = torch.tensor(list(text)).unique(return_inverse=True)
    windows = ids.unfold(0, _WINDOW + 1, _WINDOW + 1)
    shape = {"n_positions": _WINDOW, "n_embd": 64, "n_layer": 2, "n_head": 2}
    plain: dict[str, Any] = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    plain |= dict.fromkeys(("bos_token_id", "eos_token_id"))
    config = transformers.GPT2Config(vocab_size=len(letters), **shape, **plain)
    model = _NextToken(transformers.GPT2LMHeadModel(config))
    whole = {"x": windows[:, :-1], "labels": windows[:, 1:]}
    optimizer = torch.optim.AdamW(model.parameters(), 0.003, fused=True)
    return _fitting(model, optimizer, 16, *_split(whole, rows, 0, setting.seed, 178))


def grokking(setting: Setting, decay: float) -> Trial:
    """An MLP on 60% of the addition table modulo 31."""
    pairs = torch.cartesian_prod(torch.arange(31), torch.arange(31))
    model = nn.Sequential(
        nn.Embedding(31, 64), nn.Flatten(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 31)
    )
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, (0.9, 0.98), weight_decay=decay)
    whole = {"x": pairs, "labels": pairs.sum(1) % 31}
    return _fitting(model, optimizer, 576, *_split(whole, 576, 0, setting.seed))


def in_context(setting: Setting, recipe: str, keys: str, scored_from: int = 0) -> Trial:
    """One of our recipes. Held-out prompts are of new tasks, or for HMMs of new documents."""
    config = load_config(recipe, [*keys.split(), *setting.overrides, f"seed={setting.seed}"])
    task, generator = build_task(config), stream(setting.seed, "monitors")
    member = Member(config, task, hardware_for(config), setting.seed)
    # A document counts as four prompts.
    split, count = (
        ("train", 1024) if config.task.family == "hmm" else (task.description.held_out, 512)
    )
    both = task.batch(512, generator), task.condition(split, count, generator).prompts
    batches = [{"x": p.tokens, "labels": p.targets.clone()} for p in both]
    for batch in batches if scored_from else ():
        batch["labels"][:, :scored_from] = IGNORED

    def forward(model: nn.Module, batch: dict[str, Tensor]) -> Any:
        return likelihood_of(task.layout).draw(call(model, batch["x"]))

    return Trial(member.model, member.step, batches[0], batches[1], {"forward": forward})


class _NextToken(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> Tensor:
        return self.model(x, use_cache=False).logits


def _rare_positives(seed: int) -> tuple[Tensor, Tensor]:
    """Two overlapping classes in 20 columns, of which 6 are informative."""
    make = require("sklearn.datasets", "studies").make_classification
    x, y = make(2000, 20, n_informative=6, weights=[0.95], class_sep=0.8, random_state=seed)
    return torch.tensor(x).float(), torch.tensor(y)


def _split(
    whole: dict[str, Tensor], rows: int, noise: float, seed: int, most: int = 1000
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    generator = stream(seed, "split")
    order = torch.randperm(size(whole), generator=generator)
    seen = take(whole, order[:rows])
    seen["labels"] = data.corrupted(seen["labels"], noise, generator) if noise else seen["labels"]
    return seen, take(whole, order[rows : rows + most])


def _fitting(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    batch_size: int,
    seen: dict[str, Tensor],
    held_out: dict[str, Tensor],
    smoothing: float = 0.0,
    class_weights: Tensor | None = None,
) -> Trial:
    def step(_: int) -> None:
        batch = take(seen, torch.randperm(size(seen))[:batch_size])
        outputs, answers = trial.predict(batch), batch["labels"]
        if answers.is_floating_point():
            F.mse_loss(outputs, answers).backward()
        else:
            logits, classes = outputs.flatten(0, -2), answers.flatten()
            F.cross_entropy(logits, classes, class_weights, label_smoothing=smoothing).backward()
        optimizer.step()
        optimizer.zero_grad()

    trial = Trial(model, step, seen, held_out)
    return trial
