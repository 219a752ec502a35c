"""All that `iclscope bayes` finds out about one learner, a stage at a time."""

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, TypeVar, cast

import numpy as np
import torch

from iclscope.bayes_test import claims, headline, measures, priors, verdicts
from iclscope.bayes_test.forecasts import LEAST
from iclscope.bayes_test.language import LanguageLearner
from iclscope.bayes_test.learners import Function
from iclscope.bayes_test.measures import Terms
from iclscope.bayes_test.positions import weights_by_position
from iclscope.bayes_test.records import (
    ImpliedPrior,
    Position,
    Row,
    SplitResult,
    Summary,
    TaskUncertainty,
)
from iclscope.bayes_test.subject import SampleSizes, Subject
from iclscope.bayes_test.symmetry import Structure, make_trial, structure_of
from iclscope.bayes_test.tolerance import PRECISIONS, mean_of
from iclscope.bayes_test.trial import ExampleTrial, QueryTrial, Trial
from iclscope.bayes_test.whole_prompts import read_whole_prompts
from iclscope.errors import UserError, suggestion
from iclscope.evaluation import rollouts
from iclscope.identity import fingerprint
from iclscope.likelihoods import likelihood_of
from iclscope.llm.store import Store
from iclscope.seeds import derive, seeded_globals
from iclscope.tasks.base import Task
from iclscope.version import __version__

Result = TypeVar("Result")
Say = Callable[[str], None]


@dataclass(frozen=True)
class _Stages:
    """Runs each stage from a random state of its own, or finds its result in the store."""

    store: Store
    causes: str | None
    seed: int
    say: Say

    def run(self, words: str, work: Callable[[], Result], *more: object) -> Result:
        question = [self.causes, words, more]
        if self.causes and (found := self.store.get(question)) is not None:
            return cast(Result, found)
        self.say(f"{words}.")
        with seeded_globals(derive(self.seed, "stage", words)):
            result = work()
        if self.causes:
            self.store.put([(question, result)])
        return result


@dataclass(frozen=True)
class _Measured:
    """The learner's terms and the exact predictor's, by the number of examples."""

    trial: Trial
    untestable: Mapping[str, str]
    own: Mapping[int, Terms]
    exact: Mapping[int, Terms] | None


def diagnose(
    subject: Subject,
    asked: Mapping[str, int],
    seed: int,
    store: Store,
    split: str | None = None,
    say: Say = lambda _: None,
) -> Summary:
    """Find what `--json` prints, less the paths.

    Args:
        subject: The learner and its task.
        asked: Sample sizes in place of the subject's own.
        seed: It fixes the prompts, the orders and the rollouts.
        store: It keeps each finished stage of a subject that has a fingerprint.
        split: The only split to test. By default, seen and new tasks are both tested.
        say: Called with a line at each stage.
    """
    task, learner = subject.task, subject.learner
    sizes = replace(subject.sizes, **asked)
    if isinstance(learner, Function):
        learner.may_be_undefined = True
    stages = _Stages(store, _causes(subject, sizes, seed), seed, say)
    structure = structure_of(task, seed)
    every = [_measure(subject, structure, name, sizes, stages) for name in _splits(task, split)]
    main = every[0]
    prior = priors.implied_prior(main.trial, main.own)
    results = [_judge(subject, structure, one, prior, one is main, stages) for one in every]
    positions = _positions(subject, main, sizes, stages)
    names = None
    if isinstance(learner, LanguageLearner):
        tokens = main.trial.tokens(claims.early_size(main.trial.sizes))
        names = stages.run("Comparing names", partial(learner.naming, tokens))
    uncertainty, rollout_notes = _roll_out(subject, main.trial, sizes, set(asked), prior, stages)
    bayesian = verdicts.over_all_splits(results)
    title = headline.headline(subject.name, bayesian, results)
    return {
        "learner": subject.name,
        "headline": title,
        "finding": f"{title} {headline.support(bayesian)}",
        "bayesian": bayesian,
        "suited": results[0]["suited"],
        "split": main.trial.split,
        "claims": results[0]["claims"],
        "left_out": results[0]["left_out"],
        "splits": results,
        "rows": [_row(main, n) for n in main.own],
        "positions": positions,
        "place": priors.place(main.trial, main.own),
        "prior": prior,
        "names": names,
        "task_uncertainty": uncertainty,
        "notes": [*headline.notes(results[0], bool(uncertainty["rows"]), names), *rollout_notes],
        "task": task.description.summary.partition(" Training saw")[0],
        "likelihood": likelihood_of(task.layout).name,
        "titles": dict(task.description.titles),
        "prompts": sizes.prompts,
        "seed": seed,
        "version": __version__,
    }


def _causes(subject: Subject, sizes: SampleSizes, seed: int) -> str | None:
    if subject.fingerprint is None:
        return None
    task = subject.task
    settings = [repr(getattr(task, "config", None)), task.seed, seed, sizes.prompts, sizes.longest]
    return fingerprint(subject.fingerprint, settings, _rules())


@cache
def _rules() -> str:
    """This module and all of ours that it imports, so that other code's stages are not reused."""
    return fingerprint(sys.modules[__name__])


def _splits(task: Task, asked: str | None) -> list[str]:
    """The splits to test. The first is the one that is reported."""
    kinds = task.seen_and_new
    if asked is None:
        return list(dict.fromkeys([task.description.held_out, *kinds.values()]))
    name = asked if asked in task.splits else kinds.get(asked)
    if name is None:
        hint = suggestion(asked, [*kinds, *task.splits])
        hint += " For seen tasks, set task.tasks." if asked == "seen" and task.proven else ""
        raise UserError(f"{asked} is not a split. {hint}")
    if name == task.description.seen and name not in kinds.values() and "seen" in kinds:
        raise UserError(f"{name} holds {task.splits[name]}, and no prompts. Use {kinds['seen']}.")
    return [name]


def _tasks_of(task: Task, split: str) -> str:
    """What a split's prompts come from. A user's own task has its own words."""
    kinds = {name: f"{kind} tasks" for kind, name in task.seen_and_new.items()}
    return kinds[split] if task.proven and split in kinds else task.splits[split]


def _measure(
    subject: Subject, structure: Structure, split: str, sizes: SampleSizes, stages: _Stages
) -> _Measured:
    trial = make_trial(
        subject.task,
        structure,
        split,
        sizes.prompts,
        stages.seed,
        longest=sizes.longest,
        fewest=subject.fewest,
        any_length=isinstance(subject.learner, Function),
    )
    untestable = measures.untestable(trial, structure.reason)
    skipped, own = set(untestable), {}
    for n in trial.sizes:
        work = partial(measures.measure, trial, subject.learner, subject.again, n, skipped)
        own[n] = stages.run(f"Testing {_tasks_of(subject.task, split)} at n = {n}", work, split)
    exact = None
    if trial.reference:
        exact = {n: measures.measure_reference(trial, n, skipped) for n in own}
    return _Measured(trial, untestable, own, exact)


def _judge(
    subject: Subject,
    structure: Structure,
    measured: _Measured,
    prior: ImpliedPrior | None,
    is_main: bool,
    stages: _Stages,
) -> SplitResult:
    trial, learner = measured.trial, subject.learner
    tasks, candidates = _tasks_of(subject.task, trial.split), priors.candidates(trial, prior)
    work = partial(read_whole_prompts, trial, learner, subject.again, candidates, is_main)
    joint = stages.run(f"Testing {tasks} in each order", work, trial.split, prior, is_main)
    tested, left_out = claims.judge_claims(measured.own, measured.exact, joint, measured.untestable)
    averaged = isinstance(learner, LanguageLearner)
    precision, from_repeats = PRECISIONS[joint["arithmetic"]], None
    if trial.symmetry == "examples" and not trial.real:
        from_repeats = claims.objection_from_repeats(measured.own, precision)
    bayesian, remedy = verdicts.follows_bayes_rule(
        trial, structure, joint, tested, averaged, from_repeats
    )
    return {
        "split": trial.split,
        "tasks": tasks,
        "bayesian": bayesian,
        "suited": verdicts.suits(tested),
        "remedy": remedy,
        "uses_examples": claims.uses_examples(measured.own, precision),
        "claims": verdicts.with_implied(tested, bayesian, bool(joint["impossible"])),
        "left_out": left_out,
        "joint": joint,
    }


def _positions(
    subject: Subject, measured: _Measured, sizes: SampleSizes, stages: _Stages
) -> list[Position]:
    trial = measured.trial
    if not isinstance(trial, ExampleTrial) or isinstance(trial, QueryTrial):
        return []
    work = partial(weights_by_position, trial, subject.learner, sizes.rolled)
    return stages.run("Weighing each position", work, trial.split, sizes.rolled)


def _roll_out(
    subject: Subject,
    trial: Trial,
    wanted: SampleSizes,
    fixed: set[str],
    prior: ImpliedPrior | None,
    stages: _Stages,
) -> tuple[TaskUncertainty, list[str]]:
    """Measure the uncertainty about the task, and add the learner's own draws to `prior`."""
    task, learner, seed = subject.task, subject.learner, stages.seed
    if not (isinstance(trial, ExampleTrial) and task.answers_every_example):
        note = "The task does not let a learner add examples, so there are no rollouts."
        return {"prompts": 0, "rollouts": 0, "rows": []}, [note] if wanted.rollouts else []
    sizes = subject.affordable(wanted, fixed)
    rolled, rows = min(sizes.rolled, sizes.prompts), []
    if prior:
        length, count = min(task.layout.length - 1, 4 * wanted.horizon), 4 * sizes.rollouts
        prior["draws"], prior["frequencies"] = length, []
        if count:
            work = partial(priors.frequencies, learner, trial, length, count)
            prior["frequencies"] = stages.run("Drawing from the prior", work, length, count)
    for n in rollouts.sizes_for(task, subject.fewest) if sizes.rollouts else ():
        tokens = rollouts.contexts(task, trial.split, sizes.prompts, n, seed)[:rolled]
        if (horizon := subject.horizon(tokens, sizes.horizon)) < 1:
            continue
        arguments = learner, task, tokens, horizon, sizes.rollouts, seed, subject.posterior
        settings = trial.split, rolled, horizon, sizes.rollouts
        words = f"Rolling out from n = {n}"
        found = stages.run(words, partial(rollouts.compared, *arguments), *settings)
        rows.append({"examples": n, **found})
    notes = _shortened(rows, sizes.horizon)
    if sizes != wanted:
        notes.append(
            "This model reads the whole prompt again for each token that it draws, so it got "
            f"{sizes.rollouts} rollouts for each of {rolled} prompts, at a horizon of "
            f"{sizes.horizon}. Ask for more rollouts or a longer horizon to override that."
        )
    return {"prompts": rolled, "rollouts": sizes.rollouts, "rows": rows}, notes


def _row(measured: _Measured, n: int) -> Row:
    own, exact = measured.own[n], measured.exact[n] if measured.exact else None
    loss, weight = mean_of(own["loss"]), claims.weight(own)
    exact_weight = claims.weight(exact) if exact else None
    return {
        "examples": n,
        "loss": loss["value"],
        "loss_interval": [loss["low"], loss["high"]],
        "weight": weight["value"] if weight else None,
        "weight_interval": [weight["low"], weight["high"]] if weight else None,
        "exact_loss": float(np.mean(exact["loss"])) if exact else None,
        "exact_weight": exact_weight["value"] if exact_weight else None,
        "divergence": _divergence(measured.trial.task, exact, own) if exact else None,
    }


def _divergence(task: Task, exact: Terms, own: Terms) -> float:
    """KL(exact ‖ learner), or for real answers the squared gap of the means."""
    theirs, ours = (torch.tensor(terms["outputs"], dtype=torch.float64) for terms in (exact, own))
    if task.layout.real:
        return (theirs - ours)[:, 0].square().mean().item()
    return likelihood_of(task.layout).divergence(theirs, ours.clamp(min=LEAST)).mean().item()


def _shortened(rows: Sequence[Mapping[str, Any]], wanted: int) -> list[str]:
    if not (short := sorted({row["horizon"] for row in rows if row["horizon"] < wanted})):
        return []
    span = f"between {short[0]} and {short[-1]}" if len(short) > 1 else short[0]
    return [f"The horizon of {wanted} examples was shortened to {span}, to fit the model's window."]
