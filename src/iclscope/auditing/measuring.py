"""Scoring every item of an audit under each of its prompts."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, combinations, compress
from typing import Any

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from iclscope.auditing.choice import ScoredPrompt
from iclscope.auditing.data import Item, shuffled
from iclscope.auditing.design import Design, Prompt
from iclscope.auditing.estimates import share
from iclscope.auditing.risk import laplace_epistemic
from iclscope.auditing.split import Split
from iclscope.errors import UserError
from iclscope.llm.interface import Advance, LanguageModel, Request, Scores, drift
from iclscope.llm.local import LocalModel
from iclscope.llm.served import ServedModel
from iclscope.llm.templates import Fields, Prompter
from iclscope.llm.tokens import Query
from iclscope.progress import Progress, Tally

EMPTY_INPUTS = ("N/A", "", "[MASK]")  # Zhao et al.'s content-free inputs.

_FEWEST_KNOWN, _MOST_KNOWN = 10, 100  # Inputs that the Laplace posterior is fitted to.
_REPEATED, _REPEATS = 20, 2  # Items that a server is asked about again, and how often.
_MOST_UNDECIDED = 0.5


@dataclass(frozen=True)
class Measurements:
    """Log-probabilities of the labels as the model gives them, in the shape of the `Design`."""

    grid: Float[Tensor, "sets orders items labels"]
    empty: Float[Tensor, "sets orders inputs labels"]
    fewer: dict[int, Float[Tensor, "_sets items labels"]]
    corrupted: dict[float, Float[Tensor, "sets items labels"]]
    laplace: Float[Tensor, " items"] | None
    laplace_inputs: int  # Spare examples that it was fitted to. 0 if it took the items instead.
    offered: Sequence[ScoredPrompt] = ()  # The prompts with right labels, from the first on.
    unscored: Mapping[int, str] = field(default_factory=dict)  # Items that some prompt could not.
    served: dict[str, Any] | None = None  # How much a server's replies vary, and what they lack.


def requests_of(design: Design, items: Sequence[Item], prompter: Prompter) -> Iterator[Request]:
    """All that an audit asks of any model."""
    texts = [item.fields for item in items]
    for prompts, inputs in ((design.prompts(), texts), (design.offered(), empty_inputs(texts[0]))):
        yield from (prompter.request(prompt, fields) for prompt in prompts for fields in inputs)


def measure(
    design: Design,
    split: Split,
    prompter: Prompter,
    model: LanguageModel,
    seed: int,
    progress: Progress | None,
) -> Measurements:
    items = [item.fields for item in split.items]
    first, offered, empties = design.grid[0][0], list(design.offered()), empty_inputs(items[0])
    total = len(items) * sum(1 for _ in design.prompts()) + len(empties) * len(offered)

    def asked(prompt: Prompt, inputs: Iterable[Fields] = items) -> list[Request]:
        return [prompter.request(prompt, fields) for fields in inputs]

    laplace, known = None, []
    if isinstance(model, LocalModel):
        spare = [e.fields for e in split.examples if (e.fields, e.label) not in first]
        known = asked(first, shuffled(spare, seed, "known")[:_MOST_KNOWN])
        known = [request for request in known if not model.overflow(request)]
        known = known if len(known) >= _FEWEST_KNOWN else []
        tally = Tally(total + len(known), progress)
        scores, laplace = _with_laplace(model, asked(first), known, seed, tally)
    else:
        scores = model.score(asked(first), tally := Tally(total, progress))
        _check_listed(scores, model.name)
    _check_scored(_unscored([scores]), split, model.name)

    def tried(prompt: Prompt) -> ScoredPrompt:
        answers = scores if prompt is first else model.score(asked(prompt), tally)
        return ScoredPrompt(prompt, answers, model.score(asked(prompt, empties), tally))

    def stacked(parts: Iterable[Scores]) -> Tensor:
        return torch.stack([part.log_probs for part in parts])

    grid = [[tried(prompt) for prompt in orders] for orders in design.grid]
    fewer = {size: [tried(prompt) for prompt in group] for size, group in design.fewer.items()}
    corrupted = {
        wrong: [model.score(asked(prompt), tally) for prompt in group]
        for wrong, group in design.corrupted.items()
    }
    every = [one for group in (*grid, *fewer.values()) for one in group]
    on_items = [*(one.items for one in every), *chain(*corrupted.values())]
    _check_scored(unscored := _unscored(on_items), split, model.name)
    served = None
    if isinstance(model, ServedModel):
        joined = Scores.join(on_items)
        repeatable = [request for n, request in enumerate(asked(first)) if n not in unscored]
        served = _noise(model, shuffled(repeatable, seed, "repeats")[:_REPEATED]) | {
            "bounded": (~joined.exact[joined.scored]).any(-1).double().mean().item(),
            "undecided": _undecided(joined).double().mean().item(),
            "empty_exact": all(one.empty.exact.all() for orders in grid for one in orders),
        }
    return Measurements(
        torch.stack([stacked(one.items for one in orders) for orders in grid]),
        torch.stack([stacked(one.empty for one in orders) for orders in grid]),
        {size: stacked(one.items for one in group) for size, group in fewer.items()},
        {wrong: stacked(group) for wrong, group in corrupted.items()},
        laplace,
        len(known),
        every,
        unscored,
        served,
    )


def empty_inputs(fields: Iterable[str]) -> list[dict[str, str]]:
    return [dict.fromkeys(fields, text) for text in EMPTY_INPUTS]


def _with_laplace(
    model: LocalModel, items: list[Request], known: list[Request], seed: int, advance: Advance
) -> tuple[Scores, Float[Tensor, " items"] | None]:
    def scored(requests: list[Request]) -> tuple[list[Query], Scores]:
        scores = model.score(requests, advance, features=True)
        return list(map(model.encoder.query, compress(requests, scores.scored.tolist()))), scores

    queries, scores = scored(items)
    fitted = scored(known) if known else (queries, scores)
    if not (queries and fitted[0]):
        return scores, None
    try:
        readout = model.scorer.readout(queries[0])
    except UserError:  # The scores are the model's own all the same, and the audit says what lacks.
        return scores, None
    epistemic = torch.zeros(len(items), dtype=torch.float64)
    epistemic[scores.scored] = laplace_epistemic(readout, queries, scores, *fitted, seed)
    return scores, epistemic


def _unscored(scorings: Iterable[Scores]) -> dict[int, str]:
    """The items that some prompt could not score, each with a reason."""
    return {n: why for scores in scorings for n, why in enumerate(scores.unscored) if why}


def _check_scored(unscored: Mapping[int, str], split: Split, name: str) -> None:
    if all(index in unscored for index in split.distinct):
        index, why = min(unscored.items())
        raise UserError(
            f"{name} could score none of the rows. Row {split.items[index].row} was {why}. "
            "Check --text-column and the template, or use another model."
        )


def _undecided(scores: Scores) -> Bool[Tensor, " queries"]:
    """For each scored request, whether a label that the server did not list could be the answer."""
    best = scores.log_probs.argmax(-1, keepdim=True)
    return ~scores.exact.gather(1, best)[scores.scored, 0]


def _check_listed(scores: Scores, name: str) -> None:
    """Asked after one prompt, before the others are paid for."""
    if (undecided := _undecided(scores).double().mean().item()) > _MOST_UNDECIDED:
        raise UserError(
            f"For {undecided:.0%} of the items, the server's replies do not settle the answer, "
            f"as when {name} would rather write other words. Try another --template or "
            "--instruction, other --label-names, or --chat for a model that is tuned to chat."
        )


def _noise(model: ServedModel, requests: Sequence[Request]) -> dict[str, Any]:
    """How the replies to one request differ: in nats, and in the answer that they give."""
    draws = [model.score(requests, draw=draw).log_probs for draw in range(1 + _REPEATS)]
    pairs = list(combinations(draws, 2))
    changed = torch.stack([a.argmax(-1) != b.argmax(-1) for a, b in pairs]).double().mean(0)
    return {
        "noise": sum(drift(a, b) for a, b in pairs) / len(pairs),
        "changed_by_repeat": share(changed.numpy()).record(),
    }
