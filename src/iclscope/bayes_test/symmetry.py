"""Which orders of a task's prompts are equivalent.

Our own families know. A user's class says so by its `exchangeable`, or by an exact predictor that
passes the test itself. What the class declares is checked against that predictor.
"""

from iclscope.bayes_test import claims, joint
from iclscope.bayes_test.measures import measure
from iclscope.bayes_test.tolerance import PRECISIONS
from iclscope.bayes_test.trial import Structure, make_trial
from iclscope.intervals import Verdict, all_of
from iclscope.tasks.base import OpaquePromptsError, Symmetry, Task

_PROMPTS = 64  # Behind the check of an exact predictor.
_LONGEST = 64  # The most examples in each of them.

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


def structure_of(task: Task, seed: int) -> Structure:
    """Find what is known of a task's prompts, and check what a user's class declares."""
    if task.proven:
        return Structure(True, task.exchangeable, task.untestable.get("exchangeable", ""))
    if not _has_examples(task, seed):
        reason = "The task does not say how its prompts are made of examples."
        return Structure(False, None, reason, f"Add these to its class:\n\n{_TAKE_APART}")
    declared = task.exchangeable
    if declared:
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


def _has_examples(task: Task, seed: int) -> bool:
    try:
        answers = task.examples(task.sample(task.description.held_out, 2, seed=seed).tokens)[1]
    except OpaquePromptsError:
        return False
    return answers.shape[1] > 0


def _possible(task: Task) -> tuple[Symmetry, ...]:
    """Return the symmetries to try, strongest first."""
    if task.walks:
        return ("examples",) if task.layout.real else ("examples", "transitions")
    return ("examples", "context") if task.answers_every_example else ("context",)


def _exact_predictor_keeps(task: Task, symmetry: Symmetry, seed: int) -> Verdict:
    """A mean and a variance can pass the joint test, but fail only by depending on order."""
    splits = task.seen_and_new
    split = splits["new" if task.bayesian == "generalising" else "seen"]
    trial = make_trial(task, Structure(True, symmetry), split, _PROMPTS, seed, longest=_LONGEST)
    precision = PRECISIONS["unknown"]
    exact = trial.reference
    n = trial.sizes[-1]
    claim = claims.exchangeable(
        {n: measure(trial, exact, None, n, skipped={"martingale", "contracts"})}, precision
    )
    at_query = claim["verdict"] if claim else "inconclusive"
    if at_query == "does not hold" or not joint.is_testable(trial):
        return at_query
    drawn = trial.read(exact)
    verdicts = []
    for order, prompts in joint.reorderings(trial, drawn).items():
        other = trial.read(exact, prompts.examples)
        gap = joint.order_gap(order, prompts, drawn, other, 0.0, precision)
        if gap:
            verdicts.append(gap["verdict"])
    verdict = all_of(verdicts)
    return "inconclusive" if trial.real and verdict == "does not hold" else verdict
