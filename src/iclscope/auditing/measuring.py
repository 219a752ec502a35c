"""Scoring an audit's items under its prompts."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, combinations, compress, product, starmap
from typing import TypedDict

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from iclscope.auditing.data import shuffled
from iclscope.auditing.design import EMPTY_INPUTS, Prompt, PromptDesign, empty_inputs
from iclscope.auditing.estimates import share
from iclscope.auditing.risk import laplace_epistemic
from iclscope.auditing.split import Split
from iclscope.errors import UserError
from iclscope.intervals import StoredEstimate
from iclscope.llm.interface import MISSES, LanguageModel, Request, Scores, drift
from iclscope.llm.local import LocalModel
from iclscope.llm.templates import Fields, Prompter
from iclscope.llm.tokens import TokenQuery
from iclscope.progress import Tally

_FEWEST_KNOWN = 10  # Spare examples that the Laplace posterior is fitted to.
_MOST_KNOWN = 100
_REPEATED = 20  # Items that a server is asked about again.
_REPEATS = 2
_MOST_UNDECIDED = 0.5
_OTHER_PROMPT = (
    "Try another --template or --instruction, other --label-names, or --chat for a model that is "
    "tuned to chat."
)


class ReplySummary(TypedDict):
    """What a server's sampled replies were like.

    Attributes:
        count: How many were drawn for each prompt.
        misses: The share of them that gave no single label, by the way in which they did not.
        varied: Whether the replies to any one prompt differed.
    """

    count: int
    misses: dict[str, float]
    varied: bool


class ServerSummary(TypedDict):
    """How much a server's replies vary, and what they lack.

    Attributes:
        noise: Nats by which two replies to one request differ. A quick audit sends none twice.
        changed_by_repeat: The share of answers in which they differ.
        bounded: The share of replies that left some label's score open.
        undecided: The share in which that could have changed the answer.
        empty_exact: Whether the scores for empty inputs show each prompt's bias.
        replies: Null unless the model was scored by sampled replies.
    """

    url: str
    noise: float | None
    changed_by_repeat: StoredEstimate | None
    bounded: float
    undecided: float
    empty_exact: bool
    replies: ReplySummary | None


@dataclass(frozen=True)
class ScoredPrompt:
    """A prompt's scores on some items, and on the empty inputs."""

    prompt: Prompt
    items: Scores
    empty: Scores

    @property
    def shows_bias(self) -> bool:
        """Whether the empty inputs' scores are known well enough to divide by."""
        return bool(self.empty.exact.all()) and self.empty.counts is None


@dataclass(frozen=True)
class Measurements:
    """Log-probabilities of the labels as the model gives them, in the shape of a `PromptDesign`.

    Attributes:
        laplace_inputs: The spare examples that it was fitted to, or 0 if it took the items.
        offered: The prompts with the right labels, from the first on.
        unscored: The items that some prompt could not score, each with a reason.
    """

    grid: Float[Tensor, "sets orders items labels"]
    empty: Float[Tensor, "sets orders inputs labels"]
    fewer: dict[int, Float[Tensor, "_sets items labels"]]
    corrupted: dict[float, Float[Tensor, "sets items labels"]]
    laplace: Float[Tensor, " items"] | None
    laplace_inputs: int
    offered: Sequence[ScoredPrompt] = ()
    unscored: Mapping[int, str] = field(default_factory=dict)
    server: ServerSummary | None = None


@dataclass(frozen=True)
class Experiment:
    """A model, the prompts to try on it, and the rows to try them on."""

    model: LanguageModel
    prompter: Prompter
    design: PromptDesign
    split: Split
    seed: int

    @property
    def items(self) -> list[Fields]:
        return [item.fields for item in self.split.items]

    @property
    def choosing(self) -> list[Fields]:
        return [self.split.items[index].fields for index in self.split.choosing]

    @property
    def empties(self) -> Sequence[Fields]:
        return empty_inputs(self.prompter.template.fields)

    def requests(self, prompts: Iterable[Prompt], inputs: Iterable[Fields]) -> Iterator[Request]:
        """Return each prompt's request for each input."""
        return starmap(self.prompter.request, product(prompts, inputs))

    def score(self, prompt: Prompt, inputs: Iterable[Fields], tally: Tally) -> Scores:
        return self.model.score(list(self.requests([prompt], inputs)), tally)

    def written(self, prompt: Prompt) -> str:
        """Return a prompt for a person to read, with the template's fields in the item's place."""
        slots = {name: f"{{{name}}}" for name in self.prompter.template.fields}
        return self.model.text(self.prompter.request(prompt, slots))


class FullScoring:
    """Scores every item under every prompt."""

    def __init__(self, experiment: Experiment) -> None:
        self._experiment = experiment
        self._first = experiment.design.grid[0][0]
        self._known = self._known_requests()

    @property
    def total(self) -> int:
        """The number of requests that `measure` tallies."""
        design = self._experiment.design
        on_items = len(self._experiment.split.items) * len(list(design.prompts()))
        return on_items + len(EMPTY_INPUTS) * len(list(design.offered())) + len(self._known)

    def requests(self) -> Iterator[Request]:
        """Yield all that is asked of any model."""
        experiment = self._experiment
        yield from experiment.requests(experiment.design.prompts(), experiment.items)
        yield from experiment.requests(experiment.design.offered(), experiment.empties)

    def measure(self, tally: Tally) -> Measurements:
        experiment = self._experiment
        design = experiment.design
        items = experiment.items
        first_scores, laplace = self._score_first(tally)
        # A first prompt that gets nowhere stops the audit, before the others are paid for.
        _check_decided(first_scores, experiment.model.name)
        _check_scored(_unscored([first_scores]), experiment)

        def scored(prompt: Prompt) -> ScoredPrompt:
            is_first = prompt is self._first
            found = first_scores if is_first else experiment.score(prompt, items, tally)
            return ScoredPrompt(prompt, found, experiment.score(prompt, experiment.empties, tally))

        grid = [list(map(scored, orders)) for orders in design.grid]
        fewer = {size: list(map(scored, prompts)) for size, prompts in design.fewer.items()}
        corrupted = {}
        for wrong, prompts in design.corrupted.items():
            corrupted[wrong] = [experiment.score(prompt, items, tally) for prompt in prompts]
        offered = list(chain(*grid, *fewer.values()))
        on_items = [*(one.items for one in offered), *chain(*corrupted.values())]
        unscored = _unscored(on_items)
        _check_scored(unscored, experiment)
        server = server_summary(experiment.model, on_items, list(chain(*grid)))
        if server:
            server["noise"], server["changed_by_repeat"] = self._noise(unscored)
        return Measurements(
            grid=torch.stack([_stacked(one.items for one in orders) for orders in grid]),
            empty=torch.stack([_stacked(one.empty for one in orders) for orders in grid]),
            fewer={size: _stacked(one.items for one in group) for size, group in fewer.items()},
            corrupted={wrong: _stacked(group) for wrong, group in corrupted.items()},
            laplace=laplace,
            laplace_inputs=len(self._known),
            offered=offered,
            unscored=unscored,
            server=server,
        )

    def _known_requests(self) -> list[Request]:
        """The spare examples that a local model's Laplace posterior is fitted to, if enough."""
        experiment = self._experiment
        if not isinstance(experiment.model, LocalModel):
            return []
        examples = experiment.split.examples
        spare = [one.fields for one in examples if (one.fields, one.label) not in self._first]
        drawn = shuffled(spare, experiment.seed, "known")[:_MOST_KNOWN]
        requests = experiment.requests([self._first], drawn)
        fitting = [request for request in requests if not experiment.model.overflow(request)]
        return fitting if len(fitting) >= _FEWEST_KNOWN else []

    def _score_first(self, tally: Tally) -> tuple[Scores, Float[Tensor, " items"] | None]:
        """The first prompt's scores, and each item's Laplace EU if the model can give it."""
        experiment = self._experiment
        model = experiment.model
        if not isinstance(model, LocalModel):
            return experiment.score(self._first, experiment.items, tally), None

        def with_features(requests: list[Request]) -> tuple[list[TokenQuery], Scores]:
            scores = model.score(requests, tally, features=True)
            scored = compress(requests, scores.scored.tolist())
            return list(map(model.encoder.query, scored)), scores

        queries, scores = with_features(list(experiment.requests([self._first], experiment.items)))
        known = with_features(self._known) if self._known else (queries, scores)
        if not (queries and known[0]):
            return scores, None
        try:
            readout = model.scorer.readout(queries[0])
        except UserError:  # The scores are right all the same, and a note says what is missing.
            return scores, None
        found = laplace_epistemic(readout, queries, scores, *known, experiment.seed)
        epistemic = torch.zeros(len(scores.log_probs), dtype=torch.float64)
        epistemic[scores.scored] = found
        return scores, epistemic

    def _noise(self, unscored: Mapping[int, str]) -> tuple[float, StoredEstimate]:
        """How the replies to one request differ: in nats, and in the answer that they give."""
        experiment = self._experiment
        items = [item for index, item in enumerate(experiment.items) if index not in unscored]
        repeated = shuffled(items, experiment.seed, "repeats")[:_REPEATED]
        requests = list(experiment.requests([self._first], repeated))
        draws = [experiment.model.score(requests, draw=n).log_probs for n in range(1 + _REPEATS)]
        pairs = list(combinations(draws, 2))
        changed = torch.stack([one.argmax(-1) != other.argmax(-1) for one, other in pairs])
        nats = sum(starmap(drift, pairs)) / len(pairs)
        return nats, share(changed.double().mean(0).numpy()).record()


class QuickScoring:
    """Scores the choosing rows under every prompt, and the other items under the best alone."""

    def __init__(self, experiment: Experiment) -> None:
        self._experiment = experiment
        self._prompts = list(experiment.design.offered())
        self._inputs = experiment.choosing
        if not self._inputs:  # The first prompt is then the only candidate.
            self._prompts = self._prompts[:1]
            self._inputs = experiment.items

    @property
    def total(self) -> int:
        """The number of requests that the two steps tally."""
        on_candidates = len(self._prompts) * (len(self._inputs) + len(EMPTY_INPUTS))
        return on_candidates + len(self._experiment.split.items) - self._asked_again

    def requests(self) -> Iterator[Request]:
        """Yield all that is asked of the model, with the first prompt in the place of the best."""
        experiment = self._experiment
        yield from experiment.requests(self._prompts[:1], experiment.items)
        yield from experiment.requests(self._prompts[1:], self._inputs)
        yield from experiment.requests(self._prompts, experiment.empties)

    def score_candidates(self, tally: Tally) -> list[ScoredPrompt]:
        """Return each prompt's scores on the choosing rows, or with none on all the items."""
        experiment = self._experiment
        scored: list[ScoredPrompt] = []
        for prompt in self._prompts:
            scores = experiment.score(prompt, self._inputs, tally)
            if not scored:
                _check_decided(scores, experiment.model.name)
            empty = experiment.score(prompt, experiment.empties, tally)
            scored.append(ScoredPrompt(prompt, scores, empty))
        return scored

    def score_best(self, prompt: Prompt, tally: Tally) -> Scores:
        """Return a prompt's scores on all the items. A server is asked only about the new ones."""
        experiment = self._experiment
        uncounted = self._asked_again

        def advance(count: int, stored: bool) -> None:
            nonlocal uncounted
            repeats = min(count, uncounted) if stored else 0
            uncounted -= repeats
            tally(count - repeats, stored)

        scores = experiment.model.score(experiment.requests([prompt], experiment.items), advance)
        _check_scored(_unscored([scores]), experiment)
        return scores

    @property
    def _asked_again(self) -> int:
        """The requests of the second step that a server's stored replies answer."""
        return len(self._inputs) if self._experiment.model.describe()["server"] else 0


def server_summary(
    model: LanguageModel, scorings: Sequence[Scores], prompts: Sequence[ScoredPrompt]
) -> ServerSummary | None:
    """Return what a server's scores lack, with its noise left unmeasured, or None with no server.

    Args:
        prompts: Those whose bias is asked about.
    """
    described = model.describe()
    if described["server"] is None:
        return None
    joined = Scores.join(scorings)
    replies: ReplySummary | None = None
    if joined.counts is not None:
        replies = {
            "count": described["sampling"]["replies"],
            "misses": joined.miss_shares,
            "varied": bool((joined.counts.amax(-1) < joined.counts.sum(-1)).any()),
        }
    return {
        "url": described["server"],
        "noise": None,
        "changed_by_repeat": None,
        "bounded": _share_of((~joined.exact[joined.scored]).any(-1)),
        "undecided": _share_of(_undecided(joined)),
        "empty_exact": all(prompt.shows_bias for prompt in prompts),
        "replies": replies,
    }


def _stacked(parts: Iterable[Scores]) -> Tensor:
    return torch.stack([part.log_probs for part in parts])


def _share_of(marks: Bool[Tensor, " requests"]) -> float:
    return marks.sum().item() / max(1, len(marks))


def _unscored(scorings: Iterable[Scores]) -> dict[int, str]:
    """The items that some prompt could not score, each with a reason.

    Sampled replies that give no label are the prompt's own result, and are not among them.
    """
    unscored = {}
    for scores in scorings:
        for index, reason in enumerate(scores.unscored):
            if reason and reason not in MISSES:
                unscored[index] = reason
    return unscored


def _undecided(scores: Scores) -> Bool[Tensor, " requests"]:
    """For each scored request, whether a label that the server did not list could be the answer."""
    best = scores.log_probs.argmax(-1, keepdim=True)
    return ~scores.exact.gather(1, best)[scores.scored, 0]


def _check_decided(scores: Scores, name: str) -> None:
    """Refuse a server whose replies to most items give no answer."""
    undecided = _share_of(_undecided(scores))
    if undecided > _MOST_UNDECIDED:
        raise UserError(
            f"For {undecided:.0%} of the items, the server's replies do not settle the answer, "
            f"as when {name} would rather write other words. {_OTHER_PROMPT}"
        )
    missed = [reason for reason in scores.unscored if reason in MISSES]
    if len(missed) > _MOST_UNDECIDED * len(scores.unscored):
        raise UserError(
            f"For {len(missed) / len(scores.unscored):.0%} of the items, no reply of {name} gives "
            f"one label (mostly “{max(MISSES, key=missed.count)}”). {_OTHER_PROMPT}"
        )


def _check_scored(unscored: Mapping[int, str], experiment: Experiment) -> None:
    split = experiment.split
    if all(index in unscored for index in split.distinct):
        index, reason = min(unscored.items())
        raise UserError(
            f"{experiment.model.name} could score none of the rows. Row {split.items[index].row} "
            f"was {reason}. Check --text-column and the template, or use another model."
        )
