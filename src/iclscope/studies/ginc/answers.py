"""A finished model's answers, without its posterior, for claims that need very many prompts."""

from collections.abc import Callable
from dataclasses import replace

import torch
from jaxtyping import Float, Int
from torch import Tensor

from iclscope.tasks.hmm.prompting import FewShot
from iclscope.training.trainer import Trainer

Answerer = Callable[[Int[Tensor, "batch length"]], Float[Tensor, "batch classes"]]


def answerer(trainer: Trainer) -> Answerer:
    model, size = trainer.model.eval(), 8 * trainer.config.train.pass_size

    @torch.no_grad()
    def answer(text: Tensor) -> Tensor:
        parts = text[..., None].to(trainer.hardware.device).split(size)
        return torch.cat([model(part, query_only=True)[:, 0] for part in parts]).cpu()

    return answer


def accuracy(answer: Answerer, prompts: FewShot, delimiter: int) -> float:
    return (answer(prompts.text(delimiter)).argmax(-1) == prompts.labels).double().mean().item()


def gain_from_examples(answer: Answerer, prompts: FewShot, delimiter: int) -> float:
    """The accuracy, less that on the same test inputs alone."""
    alone = replace(prompts, examples=prompts.examples[:, :0])
    return accuracy(answer, prompts, delimiter) - accuracy(answer, alone, delimiter)
