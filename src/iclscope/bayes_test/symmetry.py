"""Which orders of a task's prompts are equivalent, and so what kind of trial it supports.

Our own families know. A user's class says so by its `exchangeable`, or by an exact predictor that
passes the test itself. What the class declares is checked against that predictor.
"""

from dataclasses import dataclass

import torch

from iclscope.bayes_test import claims, joint
from iclscope.bayes_test.measures import measure
from iclscope.bayes_test.tolerance import PRECISIONS, all_of
from iclscope.bayes_test.trial import ExampleTrial, QueryTrial, Trial
from iclscope.errors import UserError
from iclscope.intervals import Verdict
from iclscope.tasks.base import OpaquePromptsError, Symmetry, Task

_PROMPTS, _LONGEST = 64, 64  # Behind the check of an exact predictor.

_DECLARE = '    exchangeable = "examples"  # Given the task, examples are independent and alike.'
_DECLARE_WALK = (
    '    exchangeable = "transitions"  # A Markov chain. For independent draws, "examples".'
)
_TAKE_APART = f"""\
    def encode(self, inputs, answers, query):  # batch × n × …, batch × n, and batch × …
        return tokens

    def decode(self, tokens):
        return inputs, answers, query

{_DECLARE}"""


@dataclass(frozen=True)
class Structure:
    """What is known of a task's prompts. Without a `symmetry`, `reason` and `remedy` say why."""

    has_examples: bool
    symmetry: Symmetry | None
    reason: str = ""
    remedy: str | None = None


def structure_of(task: Task, seed: int) -> Structure:
    if task.proven:
        return Structure(True, task.exchangeable, task.untestable.get("exchangeable", ""))
    if not _has_examples(task, seed):
        reason = "The task does not say how its prompts are made of examples."
        return Structure(False, None, reason, f"Add these to its class:\n\n{_TAKE_APART}")
    if declared := task.exchangeable:
        if task.bayesian and _exact_predictor_keeps(task, declared, seed) == "does not hold":
            reason = (
                f"The task has exchangeable = {declared!r}, but its own {task.bayesian} predictor "
                "depends on those orders."
            )
            return Structure(True, None, reason, "Correct one of the two.")
        return Structure(True, declared)
    for symmetry in _possible(task) if task.bayesian else ():
        if _exact_predictor_keeps(task, symmetry, seed) == "holds":
            return Structure(True, symmetry)
    reason = "The task does not say which orders of a prompt are equivalent."
    line = _DECLARE_WALK if task.walks and not task.layout.real else _DECLARE
    return Structure(True, None, reason, f"If this is true of it, add it to its class:\n\n{line}")


def make_trial(
    task: Task,
    structure: Structure,
    split: str,
    prompts: int,
    seed: int,
    *,
    longest: int,
    fewest: int = 0,
    any_length: bool = False,
) -> Trial:
    """The fullest trial that the task supports.

    A learner with `any_length` is a function, which is not bound to the task's own answers.
    """
    if not structure.has_examples:
        return Trial(task, split, prompts, seed)
    settings = task, split, prompts, seed, structure.symmetry, max(fewest, task.fewest), longest
    if task.answers_every_example:
        return ExampleTrial(*settings)
    if not (any_length and _writes_shorter_prompts(task, seed)):
        return QueryTrial(*settings)
    trial = ExampleTrial(*settings)
    trial.references = {}  # They answer only at full length.
    return trial


def _has_examples(task: Task, seed: int) -> bool:
    try:
        answers = task.examples(task.sample(task.description.held_out, 2, seed=seed).tokens)[1]
    except OpaquePromptsError:
        return False
    return answers.shape[1] > 0


def _writes_shorter_prompts(task: Task, seed: int) -> bool:
    whole = task.examples(task.sample(task.description.held_out, 2, seed=seed).tokens)
    for count in (0, 1):
        shorter = task.shortened(*whole, count)
        try:
            again = task.examples(task.write(*shorter))
        except (UserError, RuntimeError):  # Its encode or decode is for full prompts alone.
            return False
        if not all(map(torch.equal, shorter, again)):
            return False
    return True


def _possible(task: Task) -> tuple[Symmetry, ...]:
    """The symmetries to try, strongest first."""
    if task.walks:
        return ("examples",) if task.layout.real else ("examples", "transitions")
    return ("examples", "context") if task.answers_every_example else ("context",)


def _exact_predictor_keeps(task: Task, symmetry: Symmetry, seed: int) -> Verdict:
    """A mean and a variance can pass the joint test, but fail only by depending on order."""
    splits = task.seen_and_new
    split = splits["new" if task.bayesian == "generalising" else "seen"]
    trial = make_trial(task, Structure(True, symmetry), split, _PROMPTS, seed, longest=_LONGEST)
    precision = PRECISIONS["unknown"]
    exact, n = trial.reference, trial.sizes[-1]
    terms = measure(trial, exact, None, n, {"martingale", "contracts"})
    claim = claims.exchangeable({n: terms}, precision)
    at_query = claim["verdict"] if claim else "inconclusive"
    if at_query == "does not hold" or not (
        isinstance(trial, ExampleTrial) and joint.is_testable(trial)
    ):
        return at_query
    drawn, verdicts = trial.read(exact), []
    for order, prompts in joint.reorderings(trial, drawn).items():
        other = trial.read(exact, prompts.examples)
        if gap := joint.order_gap(order, prompts, drawn, other, 0.0, precision):
            verdicts.append(gap["verdict"])
    verdict = all_of(verdicts)
    return "inconclusive" if trial.real and verdict == "does not hold" else verdict
