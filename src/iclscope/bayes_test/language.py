"""A language model as a learner: the draws as text, and the probabilities of the classes' names.

Models like some names better than others, so a prediction is the mean over a few assignments of
names to classes. Each assignment shifts the names along by one. A mean of Bayesians need not be
Bayesian, so whole prompts are read with the names as they are given.
"""

import copy
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from iclscope.bayes_test.forecasts import Forecast, Probabilities
from iclscope.bayes_test.records import Naming
from iclscope.calls.isolation import isolated_eval
from iclscope.llm.interface import LanguageModel, Scores
from iclscope.llm.local import LocalModel
from iclscope.llm.served import ServedModel
from iclscope.llm.wording import TEMPLATES as TEMPLATES
from iclscope.llm.wording import Wording as Wording
from iclscope.prompts import Tokens

Draws = Int[Tensor, "batch n"]

_ASSIGNMENTS = 4
_TOKENS = 512  # In one pass that keeps every position's logits.


class LanguageLearner:
    """Asks for each prompt as a request, which any model can answer.

    With `repeat`, a server is asked again for what it has already answered.
    """

    rows = 128

    def __init__(self, model: LanguageModel, wording: Wording, repeat: bool = False) -> None:
        self.model, self.wording, self._classes = model, wording, len(wording.names)
        self._repeat = repeat
        self.shifts = range(min(_ASSIGNMENTS, self._classes))
        self.asked = self.bounded = 0  # Requests, and those for which a server left out a name.
        # A server does not say what it computes in, and as a rule that is half precision.
        self.half = not isinstance(model, LocalModel) or model.scorer.model.dtype.itemsize < 4

    def __call__(self, tokens: Tokens) -> Float[Tensor, "batch 1 classes"]:
        return _averaged(self._by_class(tokens[:, 1:, 0]))[:, None]

    def forecasts_along(self, draws: Draws, steps: int) -> Iterator[Forecast]:
        """Forecast the next draw after each of the `steps` longest beginnings of `draws`."""
        length = draws.shape[1]
        ends = range(length + 1 - steps, length + 1)
        scores = self._scores([row[:end] for row in draws.tolist() for end in ends])
        log_probs = scores.log_probs.double().unflatten(0, (-1, steps))
        listed = scores.exact.unflatten(0, (-1, steps))
        return map(self._forecast, log_probs.unbind(1), listed.unbind(1))

    def naming(self, tokens: Tokens) -> Naming:
        """The probability that the names have between them, how far two assignments' predictions
        lie apart in total variation, and the model's liking for each name before any draw."""
        scores = self._by_class(tokens[:, 1:, 0])
        each, names = scores.softmax(-1), self.wording.names
        gaps = (each[:, None] - each).abs().sum(-1).mean(-1) / 2
        liking = self._by_class(tokens[:1, :0, 0])[0, 0].softmax(-1).tolist()
        return {
            "assignments": len(each),
            "mass": scores.logsumexp(-1).exp().mean().item(),
            "spread": gaps.sum().item() / (len(each) * (len(each) - 1)),
            "liking": dict(zip(names, liking, strict=True)),
            "bounded": self.bounded / max(1, self.asked),
        }

    def _by_class(self, draws: Draws) -> Float[Tensor, "assignments batch classes"]:
        each = []
        for shift in self.shifts:
            scores = self._scores(((draws + shift) % self._classes).tolist())
            each.append(scores.log_probs.double().roll(-shift, -1))
        return torch.stack(each)

    def _scores(self, named: Sequence[Sequence[int]]) -> Scores:
        requests = (self.wording.request(row, self.model.chat) for row in named)
        if self._repeat and isinstance(self.model, ServedModel):
            return self.model.score(requests, draw=1).complete()
        scores = self.model.score(requests).complete()
        self.asked += len(named)
        self.bounded += int((~scores.exact).any(-1).sum())
        return scores

    def _forecast(self, scores: Tensor, listed: Tensor | None = None) -> Forecast:
        defined = torch.ones(len(scores), dtype=torch.bool)
        return Probabilities(scores.log_softmax(-1), defined, self.half, listed)


class CachedLearner(LanguageLearner):
    """For a local model and names of one token: reads on from the model's key-value cache."""

    def __init__(self, model: LocalModel, wording: Wording) -> None:
        super().__init__(model, wording)
        self._network, self._device = model.scorer.model, model.scorer.device
        self._cache_name = model.scorer.cache_name
        empty, one = (model.encoder.query(wording.request(named, False)) for named in ([], [0]))
        self._opening, self._names = torch.tensor(empty.context), torch.tensor(empty.answers)[:, 0]
        gap = torch.tensor(one.context[len(empty.context) + 1 :], dtype=torch.long)
        self._spelled = torch.cat([self._names[:, None], gap.expand(self._classes, -1)], 1)

    def forecasts_along(self, draws: Draws, steps: int) -> Iterator[Forecast]:
        """One pass over each prompt gives them all. Equal prompts are read once."""
        distinct, rows = draws.unique(dim=0, return_inverse=True)
        opening = self._opening.expand(len(distinct), -1)
        ids = torch.cat([opening, self._spelled[distinct].flatten(1)], 1)
        stride = self._spelled.shape[1]
        kept, scores = (steps - 1) * stride + 1, []
        for block in ids.split(max(1, _TOKENS // ids.shape[1])):
            with isolated_eval(self._network):
                output = self._network(
                    input_ids=block.to(self._device), use_cache=False, logits_to_keep=kept
                )
            scores.append(output.logits[:, -kept::stride, self._names].cpu().double())
        return map(self._forecast, torch.cat(scores)[rows].unbind(1))

    def decode_step(self, tokens: Tokens, state: list[Any] | None) -> tuple[Tensor, list[Any]]:
        """The state has a cache for each assignment. Equal beginnings are read once."""
        rows, scores, caches = torch.arange(len(tokens)), [], []
        if state is None:
            tokens, rows = tokens.unique(dim=0, return_inverse=True)
        for shift in self.shifts:
            named = (tokens[:, int(state is None) :, 0] + shift) % self._classes
            ids = self._spelled[named].flatten(1)
            ids = ids if state else torch.cat([self._opening.expand(len(ids), -1), ids], 1)
            with isolated_eval(self._network):
                output = self._network(
                    input_ids=ids.to(self._device),
                    **{self._cache_name: state[shift].cache if state else None},
                    use_cache=True,
                    logits_to_keep=1,
                )
            scores.append(output.logits[:, -1, self._names].cpu().double()[rows].roll(-shift, -1))
            cache = _Cache(getattr(output, self._cache_name), self._device)
            caches.append(cache if state else cache[rows])
        return _averaged(torch.stack(scores)), caches


@dataclass(frozen=True)
class _Cache:
    cache: Any
    device: torch.device

    def __getitem__(self, rows: Tensor) -> "_Cache":
        (chosen := copy.deepcopy(self.cache)).batch_select_indices(rows.to(self.device))
        return _Cache(chosen, self.device)


def takes_one_token_a_draw(model: LanguageModel, wording: Wording) -> bool:
    """Whether the model is local, and continues a text in which each name is one token."""
    if not isinstance(model, LocalModel) or model.chat:
        return False
    names = model.encoder.query(wording.request([], False)).answers
    return all(len(tokens) == 1 for tokens in names)


def language_learner(model: LanguageModel, wording: Wording) -> LanguageLearner:
    """The cached learner where it gives what whole requests do, and otherwise the plain one."""
    plain = LanguageLearner(model, wording)
    if not (isinstance(model, LocalModel) and takes_one_token_a_draw(model, wording)):
        return plain
    if not model.scorer.shares or model.scorer.rescales_at < model.scorer.window:
        return plain
    try:
        cached = CachedLearner(model, wording)
        if _agree(cached, plain):
            return cached
        cause = "it gives other numbers than whole prompts do"
    except Exception as error:  # Each tokenizer and architecture departs in a way of its own.
        cause = f"{type(error).__name__}: {error}"
    warnings.warn(
        f"The key-value cache of {model.name} cannot be used ({cause}). Each prompt is read "
        "whole, which gives the same results more slowly.",
        stacklevel=2,
    )
    return plain


def _agree(cached: CachedLearner, plain: LanguageLearner) -> bool:
    classes = len(plain.wording.names)
    draws = torch.arange(2 * classes + 2).roll(1) % classes
    trial = torch.nn.functional.pad(torch.stack([draws, draws.flip(0)]), (1, 0), value=classes)
    rows = torch.tensor([1, 0])
    state = cached.decode_step(trial[:, :-2, None], None)[1]
    found = cached.decode_step(trial[rows, -2:, None], [cache[rows] for cache in state])[0]
    pairs = [(found, plain(trial[rows, :, None])[:, 0])]
    along = (learner.forecasts_along(draws[None], 3) for learner in (cached, plain))
    for one, other in zip(*along, strict=True):
        pairs.append((one.outputs, other.outputs))
    # Some models' logits are near 1,000, where float32 itself is off by over 0.001.
    rounding = 5e-2 if plain.half else 1e-2
    return all(torch.allclose(one, other, atol=rounding, rtol=0) for one, other in pairs)


def _averaged(scores: Float[Tensor, "assignments batch classes"]) -> Float[Tensor, "batch classes"]:
    return scores.softmax(-1).mean(0).log()
