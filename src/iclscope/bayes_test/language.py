"""A language model as a learner: the draws as text, and the probabilities of the classes' names.

Models like some names better than others, so a prediction is the mean over a few assignments of
names to classes. Each assignment shifts the names along by one. A mean of Bayesians need not be
Bayesian, so whole prompts are read with the names as they are given.
"""

import warnings
from collections.abc import Iterator, Sequence

import torch
from jaxtyping import Float, Int
from torch import Tensor

from iclscope.bayes_test.forecasts import Forecast, Probabilities
from iclscope.bayes_test.records import Naming
from iclscope.llm.interface import LanguageModel, Scores
from iclscope.llm.local import LocalModel
from iclscope.llm.prefix import Prefix
from iclscope.llm.wording import DrawTokens, Wording
from iclscope.prompts import Tokens

Draws = Int[Tensor, "batch n"]

_ASSIGNMENTS = 4
_TOKENS = 512  # In one pass that keeps every position's logits.


class LanguageLearner:
    """Asks for each prompt as a request, which any model can answer.

    Args:
        draw: With 1, a server is asked again for what it has already answered.
    """

    rows = 128  # Prompts that it is given at once.

    def __init__(self, model: LanguageModel, wording: Wording, draw: int = 0) -> None:
        self.model = model
        self.wording = wording
        self.shifts = range(min(_ASSIGNMENTS, len(wording.names)))
        # A server does not say what it computes in, and as a rule that is half precision.
        self.half = not isinstance(model, LocalModel) or model.network.dtype.itemsize < 4
        self._classes = len(wording.names)
        self._draw = draw
        self._asked = 0
        self._bounded = 0  # Requests for which a server left out a name.

    def __call__(self, tokens: Tokens) -> Float[Tensor, "batch 1 classes"]:
        return _averaged(self._by_class(_draws_in(tokens)))[:, None]

    def forecasts_along(self, draws: Draws, steps: int) -> Iterator[Forecast]:
        """Forecast the next draw after each of the `steps` longest beginnings of `draws`."""
        length = draws.shape[1]
        ends = range(length + 1 - steps, length + 1)
        scores = self._scores([row[:end] for row in draws.tolist() for end in ends])
        log_probs = scores.log_probs.double().unflatten(0, (-1, steps))
        listed = scores.exact.unflatten(0, (-1, steps))
        return map(self._forecast, log_probs.unbind(1), listed.unbind(1))

    def naming(self, tokens: Tokens) -> Naming:
        """Measure what the model makes of the names, on these prompts."""
        draws = _draws_in(tokens)
        scores = self._by_class(draws)
        each = scores.softmax(-1)
        gaps = (each[:, None] - each).abs().sum(-1).mean(-1) / 2
        liking = self._by_class(draws[:1, :0])[0, 0].softmax(-1).tolist()
        return {
            "assignments": len(each),
            "mass": scores.logsumexp(-1).exp().mean().item(),
            "spread": gaps.sum().item() / (len(each) * (len(each) - 1)),
            "liking": dict(zip(self.wording.names, liking, strict=True)),
            "bounded": self._bounded / max(1, self._asked),
        }

    def _by_class(self, draws: Draws) -> Float[Tensor, "assignments batch classes"]:
        each = []
        for shift in self.shifts:
            scores = self._scores(((draws + shift) % self._classes).tolist())
            each.append(scores.log_probs.double().roll(-shift, -1))
        return torch.stack(each)

    def _scores(self, named: Sequence[Sequence[int]]) -> Scores:
        requests = (self.wording.request(row, self.model.chat) for row in named)
        scores = self.model.score(requests, draw=self._draw).complete()
        self._asked += len(named)
        self._bounded += int((~scores.exact).any(-1).sum())
        return scores

    def _forecast(self, scores: Tensor, listed: Tensor | None = None) -> Forecast:
        defined = torch.ones(len(scores), dtype=torch.bool)
        return Probabilities(scores.log_softmax(-1), defined, self.half, listed)


class TokenLearner(LanguageLearner):
    """For a local model and names of one token: gives it tokens, and reads on from a prefix."""

    def __init__(self, model: LocalModel, wording: Wording, tokens: DrawTokens) -> None:
        super().__init__(model, wording)
        self._scorer = model.scorer
        self._tokens = tokens

    def forecasts_along(self, draws: Draws, steps: int) -> Iterator[Forecast]:
        """One pass over each prompt gives them all. Equal prompts are read once."""
        distinct, rows = draws.unique(dim=0, return_inverse=True)
        ids = self._tokens.encode(distinct)
        stride = self._tokens.stride
        scores = []
        for block in ids.split(max(1, _TOKENS // ids.shape[1])):
            logits = self._scorer.last_logits(block, (steps - 1) * stride + 1)
            scores.append(logits[:, ::stride, self._tokens.names].cpu().double())
        return map(self._forecast, torch.cat(scores)[rows].unbind(1))

    def decode_step(
        self, tokens: Tokens, state: list[Prefix] | None
    ) -> tuple[Float[Tensor, "batch classes"], list[Prefix]]:
        """Read on from `state`, which has a prefix for each assignment, or else from the start."""
        if state:
            return self._read(tokens[..., 0], state)
        distinct, rows = tokens.unique(dim=0, return_inverse=True)
        log_probs, prefixes = self._read(_draws_in(distinct), None)
        return log_probs[rows], [prefix[rows] for prefix in prefixes]

    def _read(self, draws: Draws, state: list[Prefix] | None) -> tuple[Tensor, list[Prefix]]:
        scores = []
        prefixes = []
        for shift in self.shifts:
            named = (draws + shift) % self._classes
            if state:
                ids = self._tokens.spelled[named].flatten(1)
                logits, prefix = self._scorer.read_on(ids, state[shift])
            else:
                logits, prefix = self._scorer.read_on(self._tokens.encode(named))
            scores.append(logits[:, self._tokens.names].cpu().double().roll(-shift, -1))
            prefixes.append(prefix)
        return _averaged(torch.stack(scores)), prefixes


def draw_tokens(model: LanguageModel, wording: Wording) -> DrawTokens | None:
    """Return the wording's tokens, if a local model continues a text of one token for each name."""
    if not isinstance(model, LocalModel) or model.chat:
        return None
    return wording.tokens(model.encoder)


def language_learner(model: LanguageModel, wording: Wording) -> LanguageLearner:
    """Return the quick learner where it gives what whole requests do, and else the plain one."""
    plain = LanguageLearner(model, wording)
    tokens = draw_tokens(model, wording)
    if not (tokens and isinstance(model, LocalModel) and model.scorer.reads_on):
        return plain
    quick = TokenLearner(model, wording, tokens)
    try:
        if _agree(quick, plain):
            return quick
        cause = "it gives other numbers than whole prompts do"
    except Exception as error:  # Each tokenizer and architecture departs in a way of its own.
        cause = f"{type(error).__name__}: {error}"
    warnings.warn(
        f"The key-value cache of {model.name} cannot be used ({cause}). Each prompt is read "
        "whole, which gives the same results more slowly.",
        stacklevel=2,
    )
    return plain


def _agree(quick: TokenLearner, plain: LanguageLearner) -> bool:
    """Whether both give the same for two short prompts, read in two parts and read whole."""
    classes = len(plain.wording.names)
    draws = torch.arange(2 * classes + 2).roll(1) % classes
    prompts = torch.nn.functional.pad(torch.stack([draws, draws.flip(0)]), (1, 0), value=classes)
    swapped = torch.tensor([1, 0])
    _, state = quick.decode_step(prompts[:, :-2, None], None)
    found, _ = quick.decode_step(prompts[swapped, -2:, None], [part[swapped] for part in state])
    pairs = [(found, plain(prompts[swapped, :, None])[:, 0])]
    along = (learner.forecasts_along(draws[None], 3) for learner in (quick, plain))
    pairs += [(one.outputs, other.outputs) for one, other in zip(*along, strict=True)]
    # Some models' logits are near 1,000, where float32 itself is off by over 0.001.
    rounding = 5e-2 if plain.half else 1e-2
    return all(torch.allclose(one, other, atol=rounding, rtol=0) for one, other in pairs)


def _draws_in(tokens: Tokens) -> Draws:
    """Return a task's tokens without the one that starts each prompt."""
    return tokens[:, 1:, 0]


def _averaged(scores: Float[Tensor, "assignments batch classes"]) -> Float[Tensor, "batch classes"]:
    return scores.softmax(-1).mean(0).log()
