"""All that `iclscope bayes` finds out about one learner, a stage at a time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from iclscope.diagnostics import claims, priors
from iclscope.diagnostics.language import (
    LanguageLearner,
    Wording,
    language_learner,
    takes_one_token_a_draw,
)
from iclscope.errors import UserError
from iclscope.evaluation import rollouts
from iclscope.identity import fingerprint
from iclscope.likelihoods import likelihood_of
from iclscope.llm.access import check_range
from iclscope.llm.interface import LanguageModel
from iclscope.llm.local import LocalModel
from iclscope.llm.store import Store
from iclscope.posteriors.base import Posterior
from iclscope.report.bayes import finding
from iclscope.tasks.base import Task
from iclscope.tasks.dirichlet import UrnTask
from iclscope.training.trainer import Trainer
from iclscope.version import __version__


@dataclass(frozen=True)
class Effort:
    """`prompts` are behind the claims, and the first `rolled` of them get `rollouts` each."""

    prompts: int = 256
    rolled: int = 96
    rollouts: int = 64
    horizon: int = 32

    def __post_init__(self) -> None:
        check_range("prompts", self.prompts, 8, 10_000)
        check_range("rollouts", self.rollouts or 2, 2, 4096)
        check_range("horizon", self.horizon, 1, 4096)


# By what a prediction costs.
REFITTED, LOCAL, REQUESTED = Effort(64, 16, 16, 8), Effort(48, 12, 8, 12), Effort(32, 4, 4, 4)


@dataclass(frozen=True)
class Subject:
    """A learner on a task.

    `window` is the most tokens that it reads, and `fewest` the examples that it needs. With a
    `fingerprint`, which must change if the learner does, finished stages are kept and reused.
    """

    learner: Any
    task: Task
    name: str
    effort: Effort = Effort()
    window: int | None = None
    fewest: int = 0
    posterior: Posterior | None = None
    fingerprint: Any = None

    @staticmethod
    def of_run(trainer: Trainer, name: str) -> "Subject":
        task = trainer.task
        causes = fingerprint(trainer.model, repr(trainer.config))
        return Subject(
            trainer.model, task, name, Effort(), task.layout.length, 0, trainer.fit(), causes
        )

    @staticmethod
    def of_language_model(model: LanguageModel, wording: Wording, task: Task) -> "Subject":
        """A server's replies are kept one by one, so it needs no fingerprint."""
        learner = language_learner(model, wording)
        effort = LOCAL if takes_one_token_a_draw(model, wording) else REQUESTED
        if not isinstance(model, LocalModel):
            return Subject(learner, task, model.name, effort)
        classes = range(task.layout.classes)
        none = model.size(wording.request([], model.chat))
        each = max(model.size(wording.request([c] * 8, model.chat)) - none for c in classes) / 8
        window = 1 + int((model.scorer.window - none) / each)
        if window < task.layout.length:
            raise UserError(
                f"task.length={task.layout.length} draws pass the window of {model.name}, which "
                f"holds {window:,}. Lower task.length."
            )
        causes = fingerprint(model.fingerprint, wording, model.chat)
        return Subject(learner, task, model.name, effort, window, fingerprint=causes)

    def horizon(self, tokens: torch.Tensor, wanted: int) -> int:
        """As much of it as fits after these prompts."""
        return wanted if self.window is None else min(wanted, self.task.room(tokens, self.window))


def diagnose(
    subject: Subject,
    effort: Effort,
    seed: int,
    store: Store,
    say: Callable[[str], None] = lambda _: None,
) -> dict[str, Any]:
    """What `--json` prints, less the paths."""
    learner, task = subject.learner, subject.task
    settings = [__version__, repr(getattr(task, "config", None)), task.seed, seed, effort.prompts]

    def stage(words: str, work: Callable[[], Any], *more: Any) -> Any:
        question = [subject.fingerprint, settings, words, more]
        if subject.fingerprint and (found := store.get(question)) is not None:
            return found
        say(f"{words}.")
        found = work()
        if subject.fingerprint:
            store.put([(question, found)])
        return found

    trial, reference = claims.Trial(task, effort.prompts, seed, subject.fewest), task.bayesian
    own = {n: stage(f"Testing at n = {n}", partial(trial.measure, learner, n)) for n in trial.sizes}
    exact = {n: trial.measure(task.exact[reference], n) for n in own} if reference else None
    tested, left_out = claims.claims(trial, own, exact)
    summary: dict[str, Any] = {
        "learner": subject.name,
        "task": task.description.summary.partition(" Training saw")[0],
        "likelihood": likelihood_of(task.layout).name,
        "titles": dict(task.description.titles),
        "prompts": effort.prompts,
        "seed": seed,
        "claims": tested,
        "left_out": left_out,
        "rows": [_row(task, n, own[n], exact[n] if exact else None) for n in own],
        "place": priors.place(trial, own),
        "prior": None,
        "names": None,
        "notes": [],
        "version": __version__,
    }
    if isinstance(task, UrnTask) and not task.walks:
        summary["prior"] = priors.implied_prior(trial, own)
        length, count = min(task.layout.length - 1, 4 * effort.horizon), 4 * effort.rollouts

        def drawn() -> Any:
            return priors.frequencies(learner, trial, length, count, seed).tolist()

        shares = stage("Drawing from the prior", drawn, length, count) if count else []
        summary["prior"] |= {"draws": length, "frequencies": shares, "alpha": task.config.alpha}
    if isinstance(learner, LanguageLearner):
        summary["names"] = stage(
            "Comparing names", lambda: learner.naming(trial.tokens(trial.early))
        )
    rows, rolled = [], min(effort.rolled, effort.prompts)
    for n in rollouts.sizes_for(task, subject.fewest) if effort.rollouts else ():
        tokens = trial.tokens(n)[:rolled]
        if (horizon := subject.horizon(tokens, effort.horizon)) < 1:
            continue
        asked = learner, task, tokens, horizon, effort.rollouts, seed, subject.posterior
        words, sizes = f"Rolling out from n = {n}", (rolled, horizon, effort.rollouts)
        rows.append({"examples": n, **stage(words, partial(rollouts.compared, *asked), *sizes)})
    summary["task_uncertainty"] = {"prompts": rolled, "rollouts": effort.rollouts, "rows": rows}
    summary["notes"] = _shortened(rows, effort.horizon)
    return summary | finding(summary)


def requests_for(subject: Subject, effort: Effort) -> int:
    """An upper bound for a language model, since equal prompts are sent once."""
    task, classes = subject.task, subject.task.layout.classes
    tested = effort.prompts * (task.layout.length.bit_length() + 1) * (2 + classes)
    rolled = effort.rollouts * effort.horizon * (len(rollouts.SIZES) * effort.rolled + 16)
    return len(subject.learner.shifts) * (tested + rolled)


def _row(task: Task, n: int, own: claims.Terms, exact: claims.Terms | None) -> dict[str, Any]:
    row = {"examples": n, "loss": float(np.mean(own["loss"])), "weight": claims.weight(own)}
    if not exact:
        return row | dict.fromkeys(("exact_loss", "exact_weight", "divergence"))
    likelihood = likelihood_of(task.layout)
    theirs, ours = (
        likelihood.point(likelihood.draw(torch.tensor(terms["outputs"]).double()))
        for terms in (exact, own)
    )
    ours = ours if likelihood.real else ours.log_softmax(-1).clamp(min=claims.LEAST)
    return row | {
        "exact_loss": float(np.mean(exact["loss"])),
        "exact_weight": claims.weight(exact),
        "divergence": likelihood.divergence(theirs, ours).mean().item(),
    }


def _shortened(rows: Sequence[dict[str, Any]], wanted: int) -> list[str]:
    if not (short := sorted({row["horizon"] for row in rows if row["horizon"] < wanted})):
        return []
    span = f"between {short[0]} and {short[-1]}" if len(short) > 1 else short[0]
    return [f"The horizon of {wanted} examples was shortened to {span}, to fit the model's window."]
