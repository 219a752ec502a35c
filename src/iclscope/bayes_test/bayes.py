"""`bayes` and `task_uncertainty`, which read a user's arguments and call the rest."""

import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from iclscope.bayes_test import page, sweep
from iclscope.bayes_test.diagnosis import diagnose
from iclscope.bayes_test.records import LearnerSummary, RunVerdicts, SweepSummary
from iclscope.bayes_test.subject import SampleSizes, Subject
from iclscope.cache import Cache
from iclscope.errors import UserError
from iclscope.evaluation.rollouts import resample
from iclscope.likelihoods import Decomposition
from iclscope.llm.spec import ModelSpec, open_model
from iclscope.llm.wording import TEMPLATES, Wording
from iclscope.outputs import check_folder
from iclscope.progress import Say
from iclscope.prompts import Prompts, Tokens
from iclscope.runs.folder import RunFolder
from iclscope.sweeps.records import RECORD as SWEEP_RECORD
from iclscope.sweeps.records import read_sweep
from iclscope.tasks import task_for_learner
from iclscope.tasks.base import Task
from iclscope.tasks.dirichlet import UrnTask
from iclscope.threads import sharing_cores
from iclscope.training.run import PathLike, Run, load_run
from iclscope.training.stored import stored_keys
from iclscope.user_code import KEYS, Code, is_custom

_NEEDS_LOG_PROBS = (
    "The test compares probabilities far more finely than sampled replies can show them. Check the "
    "model's name and that the URL ends in /v1, or use a server that gives log-probabilities."
)


@dataclass(frozen=True)
class Diagnosis:
    """What `bayes` found. Printed, it gives the finding and the evidence for each claim.

    Attributes:
        summary: The dictionary that `iclscope bayes --json` prints. For one learner it has
            `claims`, and for a sweep `runs` and a `table` over seeds.

    Example:
        >>> task = iclscope.make_task("urn", length=8, tasks=None)
        >>> diagnosis = iclscope.bayes(task.exact["generalising"], task, prompts=16, rollouts=0)
        >>> diagnosis.summary["bayesian"]["verdict"]
        'holds'
        >>> print(diagnosis)
        The exact generalising predictor is Bayesian under the task's Dirichlet prior. ...
        exchangeable: holds. ...
    """

    summary: LearnerSummary | SweepSummary

    def __str__(self) -> str:
        summary = self.summary
        lines = [summary["finding"]]
        if "runs" in summary:
            lines += [run["headline"] for run in summary["runs"]]
        else:
            for claim in summary["claims"]:
                lines.append(f"{claim['name']}: {claim['verdict']}. {claim['evidence']}")
            if remedy := summary["bayesian"]["remedy"]:
                lines.append(f"To settle it: {remedy}")
        return "\n".join([*lines, *summary["notes"]])


@sharing_cores()
def bayes(
    learner: Any,
    task: Task | Code | None = None,
    *,
    step: int | None = None,
    split: str | None = None,
    prompts: int | None = None,
    rollouts: int | None = None,
    horizon: int | None = None,
    seed: int = 0,
    out: PathLike | None = None,
    template: str | None = None,
    names: Sequence[str] | None = None,
    separator: str = " ",
    chat: bool | None = None,
    tokenizer: Any = None,
    server: str | None = None,
    device: str = "auto",
    dtype: str = "auto",
    trust_remote_code: bool = False,
    concurrency: int = 8,
    timeout: float = 120,
    say: Say | None = None,
    **keys: Any,
) -> Diagnosis:
    """Test whether a learner follows Bayes' rule, and whether its prior suits the task.

    The arguments are the flags of `iclscope bayes`, which `docs/bayes.md` describes, and these:

    Args:
        learner: A run, or the folder of a run or a sweep; a function, or "file.py:name"; an exact
            predictor; a scikit-learn estimator; or a language model, by its name or loaded.
        task: A task family, whose `task.*` keys follow as keywords, or a task. A run has its own.
        split: The only split to test, or "seen" or "new". By default, both kinds of task are.
        out: A folder for the page, from which the same call resumes. With None, nothing is written.
        tokenizer: Needed with a loaded language model.
        say: Called with a line at each stage.

    Returns:
        A `Diagnosis`. Its two verdicts are `summary["bayesian"]["verdict"]` and
        `summary["suited"]["verdict"]`: each "holds", "does not hold" or "inconclusive".

    Raises:
        ValueError: For a mistake in the arguments or in what the learner returns.

    Example:
        >>> import torch.nn.functional as F
        >>> def counter(draws):
        ...     counts = F.one_hot(draws, 2).sum(1) + 1
        ...     return counts / counts.sum(1, keepdim=True)
        >>> def forgetful(draws):
        ...     return counter(draws[:, -3:])
        >>> for learner in (counter, forgetful):
        ...     found = iclscope.bayes(learner, "urn", length=8, prompts=16, rollouts=0)
        ...     print(found.summary["bayesian"]["verdict"])
        holds
        does not hold
    """
    given = {"prompts": prompts, "rollouts": rollouts, "horizon": horizon}
    call = _Call(
        sizes={name: size for name, size in given.items() if size is not None},
        seed=seed,
        split=split,
        folder=None if out is None else Path(out).expanduser(),
        say=say or _unsaid,
    )
    call.check()
    if task is None and keys:
        raise UserError(f"A run has a task of its own, so leave task.{min(keys)} out.")
    if not (task is None or isinstance(task, Task)):
        task = task_for_learner(task, keys, seed)
    if task and _is_language_model(learner):
        wording = _wording(task, template, names, separator)
        spec = ModelSpec(
            model=learner,
            tokenizer=tokenizer,
            server=server,
            device=device,
            dtype=dtype,
            trust_remote_code=trust_remote_code,
            concurrency=concurrency,
            timeout=timeout,
        )
        return Diagnosis(call.test_language_model(spec, chat, wording, task))
    if template or names or server or tokenizer:
        raise UserError("A template, names and a server are for a language model. Leave them out.")
    if task is None and _is_sweep(learner):
        return Diagnosis(call.test_sweep(_as_run(learner), step))
    subject = _subject(learner, task, step)
    with page.cache_in(call.folder) as cache:
        return Diagnosis(call.test(subject, cache))


@sharing_cores()
def task_uncertainty(
    learner: Any,
    contexts: Any,
    *,
    task: Task | str | None = None,
    horizon: int = 32,
    rollouts: int = 64,
    seed: int = 0,
    step: int | None = None,
) -> Decomposition:
    """Measure how far more examples could change each prompt's answer, by predictive resampling.

    The learner adds examples whose answers it draws itself, and is then asked the query again. The
    result is sound only as far as the learner is a martingale, which `bayes` tests.

    Args:
        learner: A run, a model, an exact predictor, a function or an estimator, as for `bayes`.
        contexts: Tokens, as from `task.sample` or `task.encode`. Or draws, batch × n. Or the
            tuple (inputs, answers, queries).
        task: A run has its own. Otherwise draws are taken to be an urn's, unless this is "markov",
            and a tuple to be regression with inputs from N(0, I).
        horizon: The examples to add. Past a model's window it is shortened, with a warning.
        rollouts: How many times that is done for each prompt.
        seed: Fixes the draws.
        step: For a run, a step whose weights are kept.

    Returns:
        What `decompose` does, or for real answers a `Variance`, with a value for each prompt. Its
        `epistemic` is the task uncertainty. That falls short of the true value by a share of about
        1/`rollouts`, and by more the shorter the horizon is.

    Example:
        >>> import torch
        >>> import torch.nn.functional as F
        >>> def counter(draws):
        ...     counts = F.one_hot(draws, 2).sum(1) + 1
        ...     return counts / counts.sum(1, keepdim=True)
        >>> few = iclscope.task_uncertainty(counter, torch.tensor([[1, 0]]))
        >>> many = iclscope.task_uncertainty(counter, torch.tensor([[1, 0] * 20]))
        >>> bool(few.epistemic > 5 * many.epistemic)
        True
    """
    if SampleSizes(horizon=horizon, rollouts=rollouts).rollouts == 0:
        raise UserError("The uncertainty about the task needs rollouts. Ask for at least 2.")
    if not (isinstance(learner, Run | str | os.PathLike) or isinstance(task, Task)):
        task = _inferred_task(learner, contexts, task)
    subject = _subject(learner, task if isinstance(task, Task) else None, step)
    tokens = _tokens(subject.task, contexts)
    fitting = subject.horizon(tokens, horizon)
    if fitting < 1:
        raise UserError(
            f"These prompts leave no room for another example in the model's window of "
            f"{subject.window} tokens. Give shorter ones."
        )
    if fitting < horizon:
        message = f"The horizon of {horizon} was shortened to {fitting}, to fit the model's window."
        warnings.warn(message, stacklevel=2)
    return resample(subject.learner, subject.task, tokens, fitting, rollouts, seed)


@dataclass(frozen=True)
class _Call:
    """What one call of `bayes` asks of each learner.

    Attributes:
        sizes: The fields of `SampleSizes` that the user has set.
    """

    sizes: Mapping[str, int]
    seed: int
    split: str | None
    folder: Path | None
    say: Say

    def check(self) -> None:
        """Refuse somebody else's folder, and sizes out of range, before any model is loaded."""
        if self.folder:
            check_folder(self.folder, page.FOLDER)
        SampleSizes(**self.sizes)

    def test(self, subject: Subject, cache: Cache) -> LearnerSummary:
        """Diagnose one learner, and write its page."""
        cache.open()
        summary = diagnose(subject, self.sizes, self.seed, cache, self.split, self.say)
        if self.folder:
            page.write_learner(summary, self.folder)
        return summary

    def test_language_model(
        self, spec: ModelSpec, chat: bool | None, wording: Wording, task: Task
    ) -> LearnerSummary:
        """A local model gets texts unless chats are asked for, and only its stages are kept."""
        with page.cache_in(self.folder) as cache:
            if spec.server:
                opened = open_model(spec, cache, chat=chat, needs_log_probs=_NEEDS_LOG_PROBS)
            else:
                opened = open_model(spec, chat=bool(chat))
            with opened as model:
                subject = Subject.of_language_model(model, wording, task)
                if spec.server:
                    count = subject.most_requests(replace(subject.sizes, **self.sizes))
                    self.say(f"Sending at most about {count:,} requests to {spec.server}.")
                return self.test(subject, cache)

    def test_sweep(self, whole: Run, step: int | None) -> SweepSummary:
        """Give each run a page of its own. `whole` is the sweep's folder, with any user's code."""
        listed = read_sweep(whole.path)["runs"]
        finished = [entry for entry in listed if entry["status"] == "finished"]
        if not finished:
            raise UserError(
                f"{whole.path} has no finished run. Run the sweep again to finish some."
            )
        runs: list[RunVerdicts] = []
        with page.cache_in(self.folder) as cache:
            for number, entry in enumerate(finished, 1):
                run = _run_of_sweep(whole, whole.path / entry["dir"])
                name = run.path.resolve().name
                self.say(f"[{number}/{len(finished)}] {name}")
                own = replace(self, folder=self.folder and self.folder / name, say=_unsaid)
                found = own.test(_subject(run, None, step), cache)
                runs.append(
                    {
                        "run": name,
                        "settings": entry["settings"],
                        "headline": found["headline"],
                        "bayesian": found["bayesian"],
                        "suited": found["suited"],
                    }
                )
            summary = sweep.summarise(whole.path.resolve().name, runs, len(listed) - len(finished))
            if self.folder:
                page.write_sweep(summary, self.folder)
        return summary


def _unsaid(line: str) -> None:
    """The `Say` of a caller who shows nothing."""


def _as_run(given: Run | PathLike) -> Run:
    return given if isinstance(given, Run) else Run(given)


def _is_sweep(learner: object) -> bool:
    if not isinstance(learner, str | os.PathLike):
        return False
    return (Path(learner).expanduser() / SWEEP_RECORD).is_file()


def _run_of_sweep(whole: Run, path: Path) -> Run:
    """A sweep may mix our models with a user's, so code goes only to the runs that need it."""
    keys = stored_keys(RunFolder(path))
    model = whole.model_code if is_custom(keys[KEYS["model"]]) else None
    task = whole.task_code if is_custom(keys[KEYS["task"]]) else None
    return load_run(path, model=model, task=task)


def _is_language_model(learner: object) -> bool:
    is_name = isinstance(learner, str) and ".py:" not in learner
    return is_name or isinstance(learner, Path) or hasattr(learner, "get_output_embeddings")


def _wording(
    task: Task, template: str | None, names: Sequence[str] | None, separator: str
) -> Wording:
    if not isinstance(task, UrnTask):
        raise UserError("A language model is tested on draws. Use the family urn or markov.")
    if isinstance(names, str):
        names = [name.strip() for name in names.split(",")]
    template = template or TEMPLATES[task.config.family]
    return Wording.of(template, names, separator, task.layout.classes)


def _subject(learner: Any, task: Task | None, step: int | None) -> Subject:
    """Return the subject for any learner but a language model."""
    if isinstance(learner, Run) or (task is None and isinstance(learner, str | os.PathLike)):
        if task is not None:
            raise UserError("A run has a task of its own. Leave the task out, or pass run.model().")
        run = _as_run(learner)
        trainer, step = run.trainer(step, "cpu")
        return Subject.of_run(trainer, f"{run.path.resolve().name} at step {step:,}")
    if task is None:
        raise UserError("The learner is not a run, so name its task too, like bayes(f, 'urn').")
    if step is not None:
        raise UserError("A step picks a run's weights, and this learner is no run. Leave it out.")
    return Subject.of_object(learner, task)


def _inferred_task(learner: Any, contexts: Any, family: str | None) -> Task:
    """Return a task for a function or an estimator, of the size of its prompts and answers."""
    if hasattr(learner, "layout"):
        raise UserError("A model does not know its task. Pass task=run.task, or the run itself.")
    if isinstance(contexts, tuple) and len(contexts) == 3:
        *_, examples, dim = torch.atleast_2d(torch.as_tensor(contexts[0])).shape
        keys = {"dim": dim, "examples": max(2, examples + 1)}
        return task_for_learner(family or "regression", keys, 0)
    draws = torch.atleast_2d(torch.as_tensor(contexts))
    if draws.ndim != 2 or not callable(learner):
        raise UserError("Give a function draws, batch × n, or (x, y, query). Or pass task=.")
    output = learner(draws.long())
    shape = getattr(output, "shape", None) or torch.tensor(output).shape
    if len(shape) != 2 or shape[1] < 2:
        raise UserError(
            f"The learner gave the wrong shape, {tuple(shape)}. Return batch × classes."
        )
    keys = {"classes": shape[1], "length": max(8, draws.shape[1] + 1)}
    return task_for_learner(family or "urn", keys, 0)


def _tokens(task: Task, contexts: Any) -> Tokens:
    if isinstance(contexts, tuple) and len(contexts) == 3:
        return task.encode(*contexts)
    given: Tensor = contexts.tokens if isinstance(contexts, Prompts) else torch.as_tensor(contexts)
    if given.ndim < 3 and isinstance(task, UrnTask):
        return task.encode(None, given)
    tokens = torch.atleast_3d(given)
    if tokens.shape[2:] != (task.layout.fields,):
        raise UserError(
            f"contexts has shape {tuple(given.shape)}, and tokens are batch × length × "
            f"{task.layout.fields}. Make them with task.sample or task.encode."
        )
    return tokens
