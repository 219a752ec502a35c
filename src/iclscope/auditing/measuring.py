"""Fitting an audit's prompts to the model's window, and scoring every item under each."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from jaxtyping import Float
from torch import Tensor

from iclscope.auditing.data import Dataset, Item, shuffled
from iclscope.auditing.design import Design, Prompt
from iclscope.auditing.jobs import Job, Progress
from iclscope.auditing.risk import laplace_epistemic
from iclscope.errors import UserError
from iclscope.llm.scorer import Scorer
from iclscope.llm.templates import Prompter

EMPTY_INPUTS = ("N/A", "", "[MASK]")  # Zhao et al.'s content-free inputs.

_FEWEST_KNOWN, _MOST_KNOWN = 10, 100  # Inputs that the Laplace posterior is fitted to.


@dataclass(frozen=True)
class Measurements:
    """Log-probabilities of the labels as the model gives them, in the shape of the `Design`."""

    grid: Float[Tensor, "sets orders items labels"]
    empty: Float[Tensor, "sets orders inputs labels"]
    fewer: dict[int, Float[Tensor, "_sets items labels"]]
    corrupted: dict[float, Float[Tensor, "sets items labels"]]
    laplace: Float[Tensor, " items"]
    laplace_inputs: int  # Spare examples that it was fitted to. 0 if it took the items instead.


def fit_to_window(
    draw: Callable[[int], Design], shots: int, data: Dataset, prompter: Prompter, window: int
) -> tuple[Design, str | None]:
    """The design with the most examples that fit, up to `shots`, and why if that is fewer."""
    bare = prompter.queries([], (item.fields for item in data.items))
    length, longest = max(zip((q.length for q in bare), range(len(data.items)), strict=True))
    item = data.items[longest]
    if length > window:
        raise UserError(
            f"{data.source}, row {item.row} makes a prompt of {length:,} tokens with no example, "
            f"and the model's window is {window:,}. Shorten the text or the instruction, or use a "
            "model with a longer window."
        )
    inputs = [item.fields, *_empty_inputs(item)]

    def overflows(count: int) -> bool:
        queries = (q for prompt in draw(count).prompts() for q in prompter.queries(prompt, inputs))
        return any(query.length > window for query in queries)

    if not overflows(shots):
        return draw(shots), None
    fitting = max(0, bisect_left(range(shots), True, key=overflows) - 1)
    return draw(fitting), (
        f"With {shots:,} examples, the prompt for the longest item (row {item.row}) passes the "
        f"model's window of {window:,} tokens, which holds {fitting:,}."
    )


def measure(
    design: Design,
    data: Dataset,
    prompter: Prompter,
    scorer: Scorer,
    seed: int,
    folder: Path | None,
    progress: Progress,
) -> Measurements:
    items, empties = [item.fields for item in data.items], _empty_inputs(data.items[0])
    first = design.grid[0][0]
    spare = [e.fields for e in data.examples or () if (e.fields, e.label) not in first]
    known = list(prompter.queries(first, shuffled(spare, seed, "known")[:_MOST_KNOWN]))
    known = [query for query in known if query.length <= scorer.window]
    known = known if len(known) >= _FEWEST_KNOWN else []
    total = len(items) * sum(1 for _ in design.prompts()) + len(known)
    job = Job(scorer, total + len(empties) * sum(map(len, design.grid)), folder, progress)

    queries = list(prompter.queries(first, items))
    scores = job.score(queries, features=True)
    fitted = (known, job.score(known, features=True)) if known else (queries, scores)
    laplace = laplace_epistemic(scorer.head, queries, scores, *fitted, seed)

    def under(prompt: Prompt) -> Tensor:
        return job.score(prompter.queries(prompt, items)).log_probs

    def with_empties(prompt: Prompt) -> Tensor:
        answers = scores.log_probs if prompt is first else under(prompt)
        return torch.cat([answers, job.score(prompter.queries(prompt, empties)).log_probs])

    def each(prompts: Sequence[Prompt], score: Callable[[Prompt], Tensor] = under) -> Tensor:
        return torch.stack([score(prompt) for prompt in prompts])

    grid = torch.stack([each(orders, with_empties) for orders in design.grid])
    return Measurements(
        grid[:, :, : len(items)],
        grid[:, :, len(items) :],
        {size: each(prompts) for size, prompts in design.fewer.items()},
        {wrong: each(prompts) for wrong, prompts in design.corrupted.items()},
        laplace,
        len(known),
    )


def _empty_inputs(item: Item) -> list[dict[str, str]]:
    return [dict.fromkeys(item.fields, text) for text in EMPTY_INPUTS]
