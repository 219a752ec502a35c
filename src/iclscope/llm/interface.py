"""What every language model answers to, whether its weights are here or behind a server."""

import math
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, NotRequired, Protocol, TypedDict

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from iclscope.errors import UserError

Messages = tuple[tuple[str, str], ...]  # A chat: each turn's role and text.
Advance = Callable[[int, bool], None]  # Told how many requests are done, and if they were stored.

# Why a request was not scored. `REJECTED` is followed by the server's own reason.
TOO_LONG = "too long"
UNREADABLE = "unreadable"
REJECTED = "rejected: "

# What a sampled reply can be, other than one of the answers.
NO_LABEL = "no label"
SEVERAL_LABELS = "several labels"
CUT_OFF = "cut off"
REFUSED = "refused"
MISSES = (NO_LABEL, SEVERAL_LABELS, CUT_OFF, REFUSED)

_PRIOR_COUNT = 0.5  # Jeffreys' prior, so that an answer which no reply names is not impossible.
_CHANCE = 0.05  # The p-value under which one answer's lead over the next is not put down to chance.


class TooLongError(UserError):
    """A request does not fit the model's window."""


@dataclass(frozen=True)
class Request:
    """A text to be continued or a chat to be replied to, and the answers to weigh.

    Attributes:
        after: What would follow an answer. It tells apart an answer that begins another.
        row: The cells in the prompt that the request asks about. If the tokenizer cannot write
            them, the request is unreadable, whatever it makes of the template and the examples.
        any_case: Whether an answer that the model writes in another letter case counts.
    """

    prompt: str | Messages
    answers: tuple[str, ...]
    after: str = ""
    row: tuple[str, ...] = field(default=(), compare=False)
    any_case: bool = False


class Score(NamedTuple):
    """One answer's log-probability, which is an upper bound unless it is `exact`."""

    log_prob: float
    exact: bool


@dataclass(frozen=True)
class Scores:
    """The log-probability of each answer to each request, not normalised over the answers.

    Attributes:
        exact: Where it is False, `log_probs` is an upper bound. So the likeliest answer is known
            only if the highest score is exact.
        greedy: Whether greedy decoding writes the answer. Of servers, only one that is sampled
            says, and only where its replies differ.
        features: The output layer's input at each fork of each scored request, in that order. A
            server gives none.
        unscored: None for a request that was scored, and otherwise a short reason for a person.
            Such a request has the trivial bound of zero for each answer. By default, all were
            scored.
        openings: The token that each reply is likely to open with, or -1. A server gives none.
        counts: If the scores come from sampled replies, how many gave each answer, and then how
            many were each of `MISSES`.
    """

    log_probs: Float[Tensor, "requests answers"]
    exact: Bool[Tensor, "requests answers"]
    greedy: Bool[Tensor, "requests answers"]
    features: Float[Tensor, "forks d"]
    unscored: tuple[str | None, ...] = ()
    openings: tuple[int, ...] = ()
    counts: Int[Tensor, "requests outcomes"] | None = None

    def __post_init__(self) -> None:
        if not self.unscored:
            object.__setattr__(self, "unscored", (None,) * len(self.log_probs))

    @staticmethod
    def from_outcomes(outcomes: Sequence[Sequence[Score] | str], answers: int) -> "Scores":
        """Return the scores of requests, each given by its answers' scores or why it has none."""
        trivial = [Score(0.0, False)] * answers
        rows = [trivial if isinstance(outcome, str) else outcome for outcome in outcomes]
        log_probs = torch.tensor([[float(log_prob) for log_prob, _ in row] for row in rows])
        exact = torch.tensor([[is_exact for _, is_exact in row] for row in rows])
        # A bound may equal the least listed token, which still comes first.
        best = log_probs.where(exact, -math.inf).amax(-1, keepdim=True)
        return Scores(
            log_probs=log_probs.where(exact | (log_probs != best), log_probs - 1e-5),
            exact=exact,
            greedy=torch.zeros_like(exact),
            features=torch.empty(0, 0),
            unscored=tuple(outcome if isinstance(outcome, str) else None for outcome in outcomes),
        )

    @staticmethod
    def from_counts(
        counts: Int[Tensor, "requests outcomes"],
        unscored: Sequence[str | None] = (),
        greedy: Bool[Tensor, "requests answers"] | None = None,
    ) -> "Scores":
        """Return the scores that follow from sampled replies.

        The answers have between them the share of the replies that gave one. They divide it by
        their counts, with half a reply added to each. A request that got no answer is unscored,
        for the commonest of its `MISSES`.

        Args:
            counts: The replies that gave each answer, and then those that were each of `MISSES`.
            unscored: The reason for each request that could not be sent, or None.
            greedy: The answer that a reply at temperature 0 gave, where one was asked for.
        """
        votes = counts[:, : -len(MISSES)].double()
        smoothed = votes + _PRIOR_COUNT
        mass = votes.sum(-1, keepdim=True) / counts.sum(-1, keepdim=True).clamp(min=1)
        log_probs = (mass * smoothed / smoothed.sum(-1, keepdim=True)).log().float()
        exact = (mass > 0).expand_as(log_probs).clone()
        reasons = list(unscored) or [None] * len(counts)
        commonest = counts[:, -len(MISSES) :].argmax(-1).tolist()
        for index in (~exact[:, 0]).nonzero().flatten().tolist():
            reasons[index] = reasons[index] or MISSES[commonest[index]]
        return Scores(
            log_probs=log_probs.where(exact, 0),
            exact=exact,
            greedy=torch.zeros_like(exact) if greedy is None else greedy,
            features=torch.empty(0, 0),
            unscored=tuple(reasons),
            counts=counts,
        )

    @property
    def scored(self) -> Bool[Tensor, " requests"]:
        """Whether each request has scores."""
        return torch.tensor([reason is None for reason in self.unscored], dtype=torch.bool)

    @property
    def too_close(self) -> Bool[Tensor, " requests"]:
        """Whether each request's leading answer may lead only by the luck of the sampling.

        It is clear if every reply gave it. Otherwise the greedy reply must give it too. If that
        gave no answer, a one-sided sign test against the next answer must pass at 5%, as 7 replies
        to 1 do and 6 to 2 do not. Log-probabilities are never too close.
        """
        from scipy.stats import binom

        if self.counts is None:
            return torch.zeros(len(self.log_probs), dtype=torch.bool)
        top = self.counts[:, : -len(MISSES)].topk(2)
        first, second = top.values.T
        unanimous = first == self.counts.sum(-1)
        confirmed = self.greedy.gather(1, top.indices[:, :1])[:, 0] & (first > second)
        p_values = torch.as_tensor(binom.cdf(second.numpy(), (first + second).numpy(), 0.5))
        is_clear = torch.where(self.greedy.any(-1), confirmed, p_values <= _CHANCE)
        return self.scored & ~unanimous & ~is_clear

    @property
    def miss_shares(self) -> dict[str, float]:
        """The share of all the sampled replies that were each of `MISSES`."""
        if self.counts is None:
            return dict.fromkeys(MISSES, 0.0)
        totals = self.counts.sum(0).double()
        shares = totals[-len(MISSES) :] / totals.sum().clamp(min=1)
        return dict(zip(MISSES, shares.tolist(), strict=True))

    def complete(self) -> "Scores":
        """Return these scores, or raise if any request is unscored."""
        reason = next(filter(None, self.unscored), None)
        if reason == TOO_LONG:
            raise TooLongError(
                "A prompt is longer than the model's window. "
                "Shorten it, or use a model with a longer window."
            )
        if reason:
            raise UserError(
                f"The model cannot score a prompt ({reason}). Reword it, or use another model."
            )
        return self

    @staticmethod
    def join(parts: Sequence["Scores"]) -> "Scores":
        """Return the scores of all the parts' requests, in order."""
        features = [part.features for part in parts if len(part.features)]
        counts = [part.counts for part in parts if part.counts is not None]
        return Scores(
            log_probs=torch.cat([part.log_probs for part in parts]),
            exact=torch.cat([part.exact for part in parts]),
            greedy=torch.cat([part.greedy for part in parts]),
            features=torch.cat(features) if features else parts[0].features,
            unscored=tuple(reason for part in parts for reason in part.unscored),
            openings=tuple(token for part in parts for token in part.openings),
            counts=torch.cat(counts) if counts else None,
        )


class ReplySampling(TypedDict):
    """All that decides which replies a server is asked for, so that it can be asked alike again.

    Attributes:
        replies: How many are drawn for each prompt.
        options: The settings that go with each request, such as the temperature.
        thinks: Whether the model was seen to think before it answers, and so is given room to.
        greedy: Present if a reply at temperature 0 is asked for too, wherever the others differ.
    """

    replies: int
    options: dict[str, float]
    thinks: bool
    greedy: NotRequired[bool]


class ModelRecord(TypedDict):
    """Which model it is and how it was run.

    Attributes:
        server: Its address, or None for a local model.
        route: Which of a server's two routes is asked.
        sampling: Present only if a server is scored by sampled replies.
        weights: A local model's checksum. Only such a model has a `device`, `dtype` and `date`.
        date: The day that its chat template is told, in ISO format.
    """

    name: str
    server: str | None
    route: NotRequired[Literal["chat", "completions"]]
    sampling: NotRequired[ReplySampling]
    weights: NotRequired[str]
    device: NotRequired[str]
    dtype: NotRequired[str]
    date: NotRequired[str]


class Turn(TypedDict):
    """One message of a chat, as servers and chat templates take it."""

    role: str
    content: str


class ExportedRequest(TypedDict):
    """A request as another program would send it. It has either a `prompt` or `messages`.

    Attributes:
        scoring: In words, how to get the answers' scores.
        lead_in: What must stand between the chat template's last token and the answer.
    """

    scoring: str
    prompt: NotRequired[str]
    messages: NotRequired[list[Turn]]
    answers: NotRequired[list[str]]
    answer_tokens: NotRequired[list[list[int]]]
    after: NotRequired[str]
    lead_in: NotRequired[str]
    chat_template_kwargs: NotRequired[dict[str, bool]]
    reasoning_effort: NotRequired[str]
    temperature: NotRequired[float]
    top_p: NotRequired[float]
    top_k: NotRequired[float]
    min_p: NotRequired[float]
    repetition_penalty: NotRequired[float]


def unheeded(count: int, stored: bool) -> None:
    """The `Advance` of a caller who shows no progress."""


class LanguageModel(Protocol):
    """A model that scores the answers to requests. `chat` says if it is sent chats or texts."""

    name: str
    chat: bool

    @property
    def fingerprint(self) -> str:
        """A name for stored results, which changes with anything that changes a score."""

    def literal(self, text: str) -> str:
        """Return `text` as it must stand in a request, so that it is read as its characters."""

    def text(self, request: Request) -> str:
        """Return what the model reads, for a person."""

    def size(self, request: Request) -> int:
        """Count tokens, or characters where those are not known. Past the window, estimate."""

    def overflow(self, request: Request) -> str | None:
        """Return the model's window in words, if the request does not fit it."""

    def cost(self, requests: Iterable[Request]) -> str | None:
        """Say what scoring these would send to a server. A local model sends nothing."""

    def score(
        self, requests: Iterable[Request], advance: Advance = unheeded, *, draw: int | None = 0
    ) -> Scores:
        """Score each request, or say in `Scores.unscored` why not. One never stops the rest.

        Requests that begin alike should come together, since their beginning is cached.

        Args:
            draw: Numbers the repeats of a request to a server, each of which is cached by itself.
                With None, the cache is not used.
        """

    def describe(self) -> ModelRecord:
        """Say which model this is and how it is run."""

    def export(self, request: Request) -> ExportedRequest:
        """Return the prompt and answers as another program would send them, and how it should."""


def texts_of(prompt: str | Messages) -> list[str]:
    """Return the prompt, or the text of each turn of a chat."""
    return [prompt] if isinstance(prompt, str) else [text for _, text in prompt]


def is_unicode(prompt: str | Messages) -> bool:
    """Whether the prompt has no half of a surrogate pair, which no tokenizer or server takes."""
    return not any(re.search(r"[\ud800-\udfff]", text) for text in texts_of(prompt))


def as_turns(messages: Messages) -> list[Turn]:
    return [{"role": role, "content": content} for role, content in messages]


def spaced(prompt: str, answers: Sequence[str]) -> tuple[str, list[str]]:
    """Move the spaces that end a prompt to the answers, whose first tokens they belong to."""
    bare = prompt.rstrip(" ")
    return bare, [prompt[len(bare) :] + answer for answer in answers]


def drift(
    first: Float[Tensor, "requests answers"], second: Float[Tensor, "requests answers"]
) -> float:
    """How far two scorings of the same requests lie apart: the mean of each one's largest gap."""
    return (first - second).abs().amax(-1).mean().item()
