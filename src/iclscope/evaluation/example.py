"""One held-out prompt in words, with what a model and the exact predictors answer."""

from typing import Any

import torch
from torch import Tensor

from iclscope.evaluation.rollouts import Cursor
from iclscope.likelihoods import likelihood_of
from iclscope.tasks.base import OpaquePromptsError, Task

_SHOWN = 8  # Examples. Of a longer prompt, the last so many.


def worked_example(task: Task, model: Any) -> dict[str, Any]:
    """The first prompt that the task's seed draws, so it is not picked for being answered well.

    A prompt that cannot be taken apart into examples is given as its `tokens`.
    """
    prompts = task.sample(task.description.held_out, 2, seed=task.seed)
    tokens, answers = prompts.tokens[:1], {"model": Cursor(model).read(prompts.tokens[:1])[0]}
    answers |= {name: exact(tokens)[0, -1] for name, exact in task.exact.items()}
    record: dict[str, Any] = {
        "truth": task.spell(prompts.targets[0, -1]),
        "answers": {name: _answer(task, outputs) for name, outputs in answers.items()},
    }
    try:
        inputs, shown = (part[0] for part in task.examples(tokens))
    except OpaquePromptsError:
        return record | {"tokens": " ".join(map(task.spell, tokens[0]))}
    pairs = [[task.spell(x), task.spell(y)] for x, y in zip(inputs, shown, strict=False)]
    if not inputs.numel():
        return record | {"tokens": " ".join(answer for _, answer in pairs)}
    hidden = max(0, len(pairs) - _SHOWN)
    return record | {"hidden": hidden, "examples": pairs[hidden:], "query": task.spell(inputs[-1])}


def _answer(task: Task, outputs: Tensor) -> str:
    likelihood = likelihood_of(task.layout)
    draw = likelihood.draw(outputs)
    if not likelihood.defined(likelihood.point(draw)):
        return "None: nothing that it knows fits this prompt"
    if likelihood.real:
        return f"{task.spell(draw[0])}, with a standard deviation of {draw[1].sqrt():.2f}"
    chance, best = torch.softmax(outputs, -1).max(-1)
    return f"{task.spell(best)}, with a probability of {chance:.2f}"
