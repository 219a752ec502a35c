"""A trial's prompts, and the phase that their labels show."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from iclscope.evaluation.phases import Phase
from iclscope.prompts import Prompts
from iclscope.seeds import stream
from iclscope.tasks.base import Task
from iclscope.uncertainty import entropy

BEGUN, LEARNED = 0.2, 0.7
RULE = (
    "Skill is the share of the way from the best constant prediction's loss to the exact "
    f"generalising predictor's. A model is untrained below a skill of {BEGUN} on seen prompts, "
    "else memorising if it has under half of that skill on held-out prompts, else generalising "
    f"from a held-out skill of {LEARNED}, else learning."
)
_LEAST_ROOM = 0.1  # Of the constant prediction's loss, for a task with nothing to learn.


class Labelled:
    """Seen and held-out prompts, of which the answers at `scored` count.

    An HMM run is read on windows of its training documents and on new documents, as a language
    model would be. Modular prompts count from halfway, where the context has fixed the task.
    """

    def __init__(self, task: Task, family: str, seed: int) -> None:
        generator, self._real = stream(seed, "monitors"), task.layout.real
        self.scored = slice(task.layout.length // 2 if family == "modular" else 0, None)
        if family == "hmm":
            self.seen, new = task.batch(128, generator), task.condition("train", 256, generator)
        else:
            self.seen = task.condition(task.description.seen, 512, generator).prompts
            new = task.condition(task.description.held_out, 256, generator)
        self.held_out = new.prompts
        if new.sequence_loss:
            best = new.sequence_loss(len(new.prompts.tokens))
        else:
            exact: Any = new.references["generalising"](new.prompts.tokens)
            best = self._loss(exact.mean[..., None] if self._real else exact, new.prompts)
        constant = self._constant_loss(self.held_out)
        self._room = max(constant - best, _LEAST_ROOM * constant)

    def mask(self, tokens: Tensor) -> Tensor:
        keep = torch.zeros(len(tokens), self.seen.targets.shape[1], dtype=torch.bool)
        keep[:, self.scored] = True
        return keep

    @torch.no_grad()
    def skill(self, model: nn.Module, prompts: Prompts) -> float:
        outputs = model(prompts.tokens.to(next(model.parameters()).device)).cpu()
        return (self._constant_loss(prompts) - self._loss(outputs, prompts)) / self._room

    def _loss(self, outputs: Tensor, prompts: Prompts) -> float:
        outputs, targets = outputs[:, self.scored], prompts.targets[:, self.scored]
        if self._real:
            return (outputs[..., 0] - targets).square().mean().item()
        return F.cross_entropy(outputs.mT, targets).item()

    def _constant_loss(self, prompts: Prompts) -> float:
        targets = prompts.targets[:, self.scored].flatten()
        if self._real:
            return targets.var().item()
        return entropy((targets.bincount() / len(targets)).log()).item()


def true_phase(seen_skill: float, held_out_skill: float) -> Phase:
    if seen_skill < BEGUN:
        return "untrained"
    if held_out_skill < seen_skill / 2:
        return "memorising"
    return "generalising" if held_out_skill >= LEARNED else "learning"
