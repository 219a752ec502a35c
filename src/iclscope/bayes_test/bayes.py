"""`bayes` and `task_uncertainty`: from whatever a user calls a learner to a `Subject`."""

import os
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from iclscope.bayes_test import page, sweep
from iclscope.bayes_test.diagnosis import Say, diagnose
from iclscope.bayes_test.language import TEMPLATES, Wording
from iclscope.bayes_test.learners import Blame, Function, is_estimator, refitted
from iclscope.bayes_test.records import Summary
from iclscope.bayes_test.subject import REFITTED, SampleSizes, Subject
from iclscope.errors import UserError
from iclscope.evaluation.rollouts import resample
from iclscope.likelihoods import Decomposition
from iclscope.llm.interface import LanguageModel
from iclscope.llm.spec import ModelSpec
from iclscope.llm.store import Store
from iclscope.outputs import check_folder, claim_folder
from iclscope.prompts import Layout, Prompts, Tokens
from iclscope.runs.folder import RunFolder
from iclscope.runs.formats import read_record
from iclscope.sweeps.sweep import RECORD as SWEEP_RECORD
from iclscope.tasks import task_from_keys
from iclscope.tasks.base import Exact, Task
from iclscope.tasks.dirichlet import UrnTask
from iclscope.threads import sharing_cores
from iclscope.training.resuming import stored_keys
from iclscope.training.run import PathLike, Run, load_run
from iclscope.user_code import KEYS, Code, find_learner, is_custom

_POOLED = ("urn", "markov", "regression")  # Their pool of seen tasks means something only to a run.


@dataclass(frozen=True)
class Diagnosis:
    """What `bayes` found. Printed, it gives the finding and the evidence for each claim.

    Attributes:
        summary: What `iclscope bayes --json` prints.
    """

    summary: dict[str, Any]

    def __str__(self) -> str:
        summary = self.summary
        lines = [summary["finding"]]
        lines += [
            f"{c['name']}: {c['verdict']}. {c['evidence']}" for c in summary.get("claims", ())
        ]
        lines += [run["headline"] for run in summary.get("runs", ())]
        if remedy := summary["bayesian"].get("remedy"):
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
    say: Callable[[str], None] | None = None,
    **keys: Any,
) -> Diagnosis:
    """Test whether a learner follows Bayes' rule, and whether its prior suits the task.

    The two verdicts are `summary["bayesian"]["verdict"]` and `summary["suited"]["verdict"]`. The
    arguments are the flags of `iclscope bayes`, which `docs/bayes.md` describes, and these:

    Args:
        learner: A run, or the folder of a run or a sweep; a function, or "file.py:name"; an exact
            predictor; a scikit-learn estimator; or a language model, by its name or loaded.
        task: A family, whose `task.*` keys follow as keywords, or a task. A run has its own.
        split: The only split to test, or "seen" or "new". By default, both kinds of task are.
        out: A folder for the page, from which the same call resumes. With None, nothing is written.
        tokenizer: Needed with a loaded language model.
        say: Called with a line at each stage.

    Raises:
        ValueError: For a mistake in the arguments or in what the learner returns.
    """
    say, folder = say or (lambda _: None), None if out is None else Path(out).expanduser()
    if folder:
        check_folder(folder, page.FOLDER)
    given = {"prompts": prompts, "rollouts": rollouts, "horizon": horizon}
    asked = {name: value for name, value in given.items() if value is not None}
    SampleSizes(**asked)  # It refuses what is out of range, before a model is loaded.
    if task is None and keys:
        raise UserError(f"A run has a task of its own, so leave task.{min(keys)} out.")
    own = task if task is None or isinstance(task, Task) else family_task(task, seed, keys)
    is_language_model = own is not None and _is_language_model(learner)
    if not is_language_model and (template or names or server or tokenizer):
        raise UserError("A template, names and a server are for a language model. Leave them out.")
    settings = _Settings(asked, seed, split, say)
    if own is None and _is_sweep(learner):
        return Diagnosis(_test_sweep(learner, step, settings, folder))
    with ExitStack() as held:
        if own and is_language_model:
            wording = _wording(own, template, names, separator)
            access = ModelSpec(
                learner,
                tokenizer,
                server,
                device,
                dtype,
                None,
                trust_remote_code,
                concurrency,
                timeout,
            )
            model: LanguageModel | None = None if server else access.local(bool(chat), None, None)
            store = held.enter_context(_store_in(folder))
            model = model or held.enter_context(access.served(chat, store))
            subject = Subject.of_language_model(model, wording, own)
        else:
            subject = _subject(learner, own, step)
            store = held.enter_context(_store_in(folder))
        if server:
            count = subject.most_requests(replace(subject.sizes, **asked))
            say(f"Sending at most about {count:,} requests to {server}.")
        summary = settings.diagnose(subject, store)
        return Diagnosis({**summary, **(page.write_diagnosis(summary, folder) if folder else {})})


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
    """How far more examples could change each prompt's answer, by the learner's own rollouts.

    It returns what `decompose` does, or for real numbers a `Variance`. `epistemic` is the
    uncertainty about the task. It falls short by about 1/`rollouts`, and by more the shorter the
    horizon is. It is sound only as far as the learner is a martingale, which `bayes` tests.

    Args:
        learner: A run, a model, an exact predictor, a function or an estimator, as for `bayes`.
        contexts: Tokens, as from `task.sample` or `task.encode`. Or draws, batch × n. Or the
            tuple (inputs, answers, queries).
        task: A run has its own. Otherwise draws are taken to be an urn's, unless this is "markov",
            and a tuple to be regression with inputs from N(0, I).
        horizon: The examples to add. Past a model's window it is shortened, with a warning.
        step: For a run, a step whose weights are kept.
    """
    if SampleSizes(horizon=horizon, rollouts=rollouts).rollouts == 0:
        raise UserError("The uncertainty about the task needs rollouts. Ask for at least 2.")
    if not (isinstance(learner, Run | str | os.PathLike) or isinstance(task, Task)):
        task = _inferred(learner, contexts, task)
    subject = _subject(learner, task if isinstance(task, Task) else None, step)
    tokens = _tokens(subject.task, contexts)
    if (fitting := subject.horizon(tokens, horizon)) < 1:
        raise UserError(
            f"These prompts leave no room for another example in the model's window of "
            f"{subject.window} tokens. Give shorter ones."
        )
    if fitting < horizon:
        message = f"The horizon of {horizon} was shortened to {fitting}, to fit the model's window."
        warnings.warn(message, stacklevel=2)
    return resample(subject.learner, subject.task, tokens, fitting, rollouts, seed)


def family_task(family: Code, seed: int, keys: dict[str, Any]) -> Task:
    """Make a task of a family from its keys, which may share their names with any argument."""
    pool: dict[str, Any] = {"tasks": None} if str(family).lower() in _POOLED else {}
    return task_from_keys(family, pool | keys, seed)


@dataclass(frozen=True)
class _Settings:
    """What one call asks of each learner that it tests."""

    asked: Mapping[str, int]
    seed: int
    split: str | None
    say: Say

    def diagnose(self, subject: Subject, store: Store) -> Summary:
        return diagnose(subject, self.asked, self.seed, store, self.split, self.say)


@contextmanager
def _store_in(folder: Path | None) -> Iterator[Store]:
    """Hold the folder and open its store. With no folder, the store is a temporary one."""
    claimed = claim_folder(folder, page.FOLDER) if folder else nullcontext()
    with claimed, closing(Store(folder and folder / page.STORE)) as store:
        yield store


def _is_sweep(learner: Any) -> bool:
    is_path = isinstance(learner, str | os.PathLike)
    return is_path and (Path(learner).expanduser() / SWEEP_RECORD).is_file()


def _test_sweep(
    given: Run | PathLike, step: int | None, settings: _Settings, folder: Path | None
) -> dict[str, Any]:
    """Each run gets a page of its own. A `Run` of the sweep's folder carries the user's code."""
    whole = given if isinstance(given, Run) else Run(given)
    listed = read_record(whole.path / SWEEP_RECORD, ("runs",), "Run the sweep again.")["runs"]
    finished = [entry for entry in listed if entry["status"] == "finished"]
    if not finished:
        raise UserError(f"{whole.path} has no finished run. Run the sweep again to finish some.")
    tested, quietly = [], replace(settings, say=lambda _: None)
    with _store_in(folder) as store:
        for number, entry in enumerate(finished, 1):
            run = _run_of_sweep(whole, whole.path / entry["dir"])
            name = run.path.resolve().name
            settings.say(f"[{number}/{len(finished)}] {name}")
            summary = quietly.diagnose(_subject(run, None, step), store)
            if folder:
                (folder / name).mkdir(exist_ok=True)
                page.write_diagnosis(summary, folder / name)
            tested.append(sweep.Tested(name, entry["settings"], summary))
        found = sweep.summarise(whole.path.resolve().name, tested, len(listed) - len(finished))
        return {**found, **(sweep.write_sweep(found, folder) if folder else {})}


def _run_of_sweep(whole: Run, path: Path) -> Run:
    """A sweep may mix our models with a user's, so code goes only to the runs that need it."""
    keys = stored_keys(RunFolder(path))
    model = whole._model if is_custom(keys[KEYS["model"]]) else None
    task = whole._task if is_custom(keys[KEYS["task"]]) else None
    return load_run(path, model=model, task=task)


def _is_language_model(learner: Any) -> bool:
    named = isinstance(learner, str) and ".py:" not in learner
    return named or isinstance(learner, Path) or hasattr(learner, "get_output_embeddings")


def _wording(task: Task, template: str | None, names: Any, separator: str) -> Wording:
    if not isinstance(task, UrnTask):
        raise UserError("A language model is tested on draws. Use the family urn or markov.")
    listed = [name.strip() for name in names.split(",")] if isinstance(names, str) else names
    usual = TEMPLATES[task.config.family]
    return Wording.of(template or usual, listed, separator, task.layout.classes)


def _subject(learner: Any, task: Task | None, step: int | None) -> Subject:
    """Of any learner but a language model."""
    if isinstance(learner, Run) or (task is None and isinstance(learner, str | os.PathLike)):
        if task is not None:
            raise UserError("A run has a task of its own. Leave the task out, or pass run.model().")
        run = learner if isinstance(learner, Run) else Run(learner)
        trainer, step = run._trainer(step, "cpu")
        return Subject.of_run(trainer, f"{run.path.resolve().name} at step {step:,}")
    if task is None:
        raise UserError("The learner is not a run, so name its task too, like bayes(f, 'urn').")
    if step is not None:
        raise UserError("A step picks a run's weights, and this learner is no run. Leave it out.")
    name = learner if isinstance(learner, str) else getattr(learner, "__name__", None)
    name, blame = name or type(learner).__name__, nullcontext
    name = "This function" if name in ("<lambda>", "partial") else name
    for known, exact in task.exact.items():
        name = f"The exact {known.replace('_', ' ')} predictor" if learner is exact else name
    if isinstance(learner, str) and is_custom(learner):
        learner, blame = find_learner(learner)  # type: ignore[assignment]
    return _of_object(learner, task, name, blame)


def _of_object(learner: Any, task: Task, name: str, blame: Blame) -> Subject:
    if isinstance(layout := getattr(learner, "layout", None), Layout):
        is_model = isinstance(learner, nn.Module)
        if not layout._covers(task.layout if is_model else replace(task.layout, length=0)):
            raise UserError(f"{name} was made for {layout}, and the task has {task.layout}.")
        if isinstance(learner, Exact):
            learner = (
                Function(learner.density, task) if learner.density else learner.noisy or learner
            )
        return Subject(learner, task, name, window=layout.length if is_model else None)
    if is_estimator(learner) and not isinstance(learner, type):
        if not task.layout.real:
            raise UserError(
                f"An estimator such as {name} is tested on regression. Name that family."
            )
        return Subject(Function(refitted(learner), task, blame), task, name, REFITTED, fewest=1)
    if not callable(learner) or isinstance(learner, type):
        raise UserError(
            f"{name} is not a learner. Pass a run, a function, an estimator that is already built, "
            "or a language model."
        )
    return Subject(Function(learner, task, blame), task, name)


def _inferred(learner: Any, contexts: Any, family: Any) -> Task:
    """The family of a function or an estimator, at the size that its prompts and answers have."""
    if hasattr(learner, "layout"):
        raise UserError("A model does not know its task. Pass task=run.task, or the run itself.")
    if isinstance(contexts, tuple) and len(contexts) == 3:
        *_, examples, dim = torch.atleast_2d(torch.as_tensor(contexts[0])).shape
        return family_task(
            family or "regression", 0, {"dim": dim, "examples": max(2, examples + 1)}
        )
    draws = torch.atleast_2d(torch.as_tensor(contexts))
    if draws.ndim != 2 or not callable(learner):
        raise UserError("Give a function draws, batch × n, or (x, y, query). Or pass task=.")
    shape = getattr(output := learner(draws.long()), "shape", None) or torch.tensor(output).shape
    if len(shape) != 2 or shape[1] < 2:
        raise UserError(
            f"The learner gave the wrong shape, {tuple(shape)}. Return batch × classes."
        )
    return family_task(
        family or "urn", 0, {"classes": shape[1], "length": max(8, draws.shape[1] + 1)}
    )


def _tokens(task: Task, contexts: Any) -> Tokens:
    if isinstance(contexts, tuple) and len(contexts) == 3:
        return task.encode(*contexts)
    given: Tensor = contexts.tokens if isinstance(contexts, Prompts) else torch.as_tensor(contexts)
    if given.ndim < 3 and isinstance(task, UrnTask):
        return task.encode(None, given)
    if (tokens := torch.atleast_3d(given)).shape[2:] != (task.layout.fields,):
        raise UserError(
            f"contexts has shape {tuple(given.shape)}, and tokens are batch × length × "
            f"{task.layout.fields}. Make them with task.sample or task.encode."
        )
    return tokens
