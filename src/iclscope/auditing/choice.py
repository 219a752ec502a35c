"""Choosing what to ship: a prompt, a trained rival or their blend. No test row has a say."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np
from jaxtyping import Float
from scipy.special import log_softmax, logsumexp

from iclscope.auditing.answers import Answers, Rows, label_mass, refusal_mass
from iclscope.auditing.data import Item, shuffled
from iclscope.auditing.features import SentenceEncoder, text_of
from iclscope.auditing.measuring import ScoredPrompt
from iclscope.auditing.rivals import (
    BlendRecord,
    Labels,
    Rival,
    RivalTraining,
    blended,
    fit_blend,
    folds,
    row_weights,
)
from iclscope.auditing.split import FEWEST_TO_CHOOSE, Split
from iclscope.llm.interface import Scores

Kind = Literal["prompt", "rival", "blend"]

_MOST_TRAINING_ROWS = 20_000
_CLEAR_LEAD = 1.645  # Standard errors by which a blend must lead, since it costs the most to run.
_SLIGHT_LEAD = 1.0
_ROUNDING = 1e-9


@dataclass(frozen=True)
class PromptCandidate:
    """A prompt as it could be shipped.

    Attributes:
        calibrated: Whether `bias` is its prediction for empty inputs, or else nothing.
        least_mass: The model has refused a row if its labels together have less than this.
        choosing: Its answers to the choosing rows.
    """

    scored: ScoredPrompt
    calibrated: bool
    bias: Float[np.ndarray, " labels"]
    least_mass: float
    choosing: Answers

    def answers(self, scores: Scores) -> Answers:
        return Answers.from_scores(scores, self.bias, self.least_mass)


@dataclass(frozen=True)
class Contender:
    """A predictor that could be shipped.

    Attributes:
        answers: To every item, as `predict` would give them.
        held_out: Its answers to the choosing rows, each from a version that had not seen the row.
        rival: The rival that it is, or that it blends.
    """

    kind: Kind
    name: str
    answers: Answers
    held_out: Answers
    rival: Rival | None = None
    blend: BlendRecord | None = None


def prompt_candidates(prompts: Sequence[ScoredPrompt], rows: Rows) -> Iterator[PromptCandidate]:
    """Yield each prompt as it is, and with its prediction for empty inputs divided out.

    Args:
        rows: The places of the choosing rows among those that the prompts scored.
    """
    for scored in prompts:
        items = scored.items
        ordinary = rows if len(rows) else np.arange(len(items.log_probs))
        least_mass = refusal_mass(label_mass(items)[ordinary][items.scored.numpy()[ordinary]])
        biases = {False: np.zeros(items.log_probs.shape[1])}
        if scored.shows_bias:
            each = log_softmax(scored.empty.log_probs.double().numpy(), axis=-1)
            biases[True] = log_softmax(logsumexp(each, axis=0))
        for calibrated, bias in biases.items():
            choosing = Answers.from_scores(items, bias, least_mass).subset(rows)
            yield PromptCandidate(scored, calibrated, bias, least_mass, choosing)


def best_prompt(
    candidates: Sequence[PromptCandidate], truth: Labels, rows: Rows | slice = slice(None)
) -> PromptCandidate:
    """Return the best candidate on some of the choosing rows, or with none the first.

    Args:
        truth: The labels of all the choosing rows.
    """
    if not len(truth):
        return candidates[0]
    return max(candidates, key=lambda candidate: _merit(candidate, truth, rows))


class TrainingRows:
    """The rows that rivals learn from, in a random order: the choosing rows and the examples.

    Attributes:
        choosing: The place among them of each choosing row.
        trainings: One for each kind of rival. There are none with too few rows or labels.
    """

    def __init__(
        self, split: Split, labels: int, encoder: SentenceEncoder | None, seed: int
    ) -> None:
        choosing = [split.items[index] for index in split.choosing]
        examples = shuffled(split.examples, seed, "training examples")
        kept = [*choosing, *examples][:_MOST_TRAINING_ROWS]
        order = shuffled(range(len(kept)), seed, "training")
        self.items: list[Item] = [kept[place] for place in order]
        self.choosing = np.argsort(order)[: len(choosing)]

        texts = [text_of(item.fields) for item in self.items]
        truth = np.array([item.label for item in self.items], int)
        self.trainings: list[RivalTraining] = []
        if len(texts) >= FEWEST_TO_CHOOSE and len(set(truth)) > 1:
            self.trainings.append(RivalTraining(texts, truth, labels, None))
            if encoder:
                self.trainings.append(RivalTraining(texts, truth, labels, encoder))


class Contest:
    """The best prompt, each rival and their blend, and the winner on the choosing rows.

    Args:
        candidates: Every prompt that was tried.
        scores: Those of the best of them, on every item.
        rows: What the rivals are trained on.
        ship: The kind that must win, or None for the best. With a prompt, no rival is trained.
    """

    def __init__(
        self,
        split: Split,
        candidates: Sequence[PromptCandidate],
        scores: Scores,
        rows: TrainingRows,
        ship: Kind | None,
    ) -> None:
        self.split = split
        self.candidates = candidates
        self.scores = scores
        self.rows = rows
        self.trainings = [] if ship == "prompt" else rows.trainings
        self._truth = split.truth[split.choosing]
        self._ship = ship

    @cached_property
    def best_prompt(self) -> PromptCandidate:
        return best_prompt(self.candidates, self._truth)

    @cached_property
    def prompt(self) -> Contender:
        """The best prompt. Each held-out answer is that of the best on other rows, since the best
        of many looks better than it is on the rows that chose it."""
        held_out = self.best_prompt.choosing
        for _, held, candidate in self._prompt_folds:
            held_out = held_out.replaced(held, candidate.choosing.subset(held))
        return Contender("prompt", "prompt", self.best_prompt.answers(self.scores), held_out)

    @cached_property
    def rivals(self) -> list[Contender]:
        """A rival for each training, in the same order."""
        texts = [text_of(item.fields) for item in self.split.items]
        return [
            Contender(
                "rival",
                training.rival.name,
                training.rival.answers(texts),
                training.held_out.subset(self.rows.choosing),
                training.rival,
            )
            for training in self.trainings
        ]

    @cached_property
    def best_rival(self) -> Contender | None:
        """The rival on an encoder, unless that on n-grams has a clearly lower held-out log-loss.

        The encoder is the better as a rule, and a few dozen rows often say otherwise by chance.
        """
        if len(self.rivals) < 2:
            return self.rivals[0] if self.rivals else None
        truth = self.trainings[0].truth
        by_ngrams, by_encoder = (
            training.held_out.log_probs[np.arange(len(truth)), truth] for training in self.trainings
        )
        prefers_ngrams = _is_clear(row_weights(truth) * (by_ngrams - by_encoder), _SLIGHT_LEAD)
        return self.rivals[0 if prefers_ngrams else 1]

    @cached_property
    def blend(self) -> Contender | None:
        """The blend of the best rival and the best prompt, if there are rows to fit it on."""
        rival = self.best_rival
        if rival is None or not len(self._truth):
            return None
        blend = fit_blend(rival.held_out, self.best_prompt.choosing, self._truth)
        held_out = self._held_out_blend(rival, lambda candidate: candidate.choosing)
        answers = blended(blend, rival.answers, self.prompt.answers)
        return Contender("blend", "blend", answers, held_out, rival.rival, blend)

    @cached_property
    def prompt_adds(self) -> bool:
        """Whether the blend clearly beats one whose prompt says nothing.

        A blend also refits the rival's lean to each label, and that needs no language model.
        """
        if self.best_rival is None or self.blend is None:
            return False
        silent = Answers.from_logits(np.zeros_like(self.blend.held_out.log_probs))
        refitted = self._held_out_blend(self.best_rival, lambda _: silent)
        return _is_clear(self._gains(self.blend.held_out.guesses, refitted.guesses), _CLEAR_LEAD)

    @cached_property
    def winner(self) -> Contender:
        """What is shipped. Of two that are as accurate, it is the cheaper to run."""
        asked = {"prompt": self.prompt, "rival": self.best_rival, "blend": self.blend}
        if self._ship:
            return asked[self._ship] or self.prompt
        if self.best_rival is None or self.blend is None:
            return self.prompt
        single = self.prompt if self._prompt_beats(self.best_rival) else self.best_rival
        gains = self._gains(self.blend.held_out.guesses, single.held_out.guesses)
        return self.blend if _is_clear(gains, _CLEAR_LEAD) and self.prompt_adds else single

    @cached_property
    def unseen_answers(self) -> Answers:
        """The winner's answers to every item, with held-out ones to the texts that trained it."""
        winner = self.winner
        if winner.rival is None:
            return winner.answers
        items = self.split.items
        places = {items[index].key: place for place, index in enumerate(self.split.choosing)}
        seen = np.flatnonzero([item.key in places for item in items])
        held_out = winner.held_out.subset(np.array([places[items[n].key] for n in seen], int))
        return winner.answers.replaced(seen, held_out)

    @cached_property
    def _prompt_folds(self) -> list[tuple[Rows, Rows, PromptCandidate]]:
        """Each fold of the choosing rows, with the best prompt on those that it fits on."""
        return [
            (fitting, held, best_prompt(self.candidates, self._truth, fitting))
            for fitting, held in folds(len(self._truth))
        ]

    def _held_out_blend(
        self, rival: Contender, prompt_of: Callable[[PromptCandidate], Answers]
    ) -> Answers:
        """The answer to each choosing row of a blend that was fitted to the others."""
        held_out = rival.held_out
        for fitting, held, candidate in self._prompt_folds:
            prompt = prompt_of(candidate)
            truth = self._truth[fitting]
            fitted = fit_blend(rival.held_out.subset(fitting), prompt.subset(fitting), truth)
            held_out = held_out.replaced(held, blended(fitted, rival.held_out, prompt).subset(held))
        return held_out

    def _prompt_beats(self, rival: Contender) -> bool:
        """Whether the prompt is the more accurate, and not by the luck of a model at chance."""
        guesses = self.prompt.held_out.guesses
        lead = self._gains(guesses, rival.held_out.guesses).sum()
        if len(set(rival.held_out.guesses)) == 1:  # A rival that has learnt nothing loses a tie.
            return lead > -_ROUNDING
        commonest = np.full(len(guesses), np.bincount(self._truth).argmax())
        return lead > _ROUNDING and _is_clear(self._gains(guesses, commonest), _SLIGHT_LEAD)

    def _gains(self, first: Labels, second: Labels) -> Float[np.ndarray, " rows"]:
        """What each choosing row adds to the first guesses' lead in plain or balanced accuracy."""
        right = [(guesses == self._truth).astype(float) for guesses in (first, second)]
        return row_weights(self._truth) * (right[0] - right[1])


def _is_clear(gains: Float[np.ndarray, " rows"], errors: float) -> bool:
    """Whether the rows' gains add up to more than so many standard errors."""
    return bool(gains.sum() > errors * np.linalg.norm(gains) + _ROUNDING)


def _merit(
    candidate: PromptCandidate, truth: Labels, rows: Rows | slice
) -> tuple[float, float, float, int]:
    """Balanced or plain accuracy. Among equals: plain accuracy, log-likelihood, and shortness."""
    answers = candidate.choosing
    weights = row_weights(truth)[rows]
    right = (answers.guesses == truth)[rows]
    log_probs = answers.log_probs[np.arange(len(truth)), truth][rows]
    accuracy = round(float(weights @ right), 9)
    likelihood = round(float(weights @ log_probs), 9)
    return accuracy, float(right.mean()), likelihood, -len(candidate.scored.prompt)
