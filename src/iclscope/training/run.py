"""Starting a run, and all that a stored one gives. Nothing here runs code that a folder names."""

import errno
import html
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryFile
from typing import TYPE_CHECKING

from iclscope.errors import UserError
from iclscope.evaluation.records import ProbeRecord, ReadingRow
from iclscope.files.extras import require
from iclscope.outputs import BusyError
from iclscope.progress import ProgressDisplay
from iclscope.runs.folder import RunFolder, distinct_names
from iclscope.runs.records import Origin, RunSummary
from iclscope.terminal import say

if TYPE_CHECKING:  # Showing a run needs no PyTorch, so whatever does is imported on use.
    import pandas
    from matplotlib.figure import Figure
    from torch import Tensor

    from iclscope.models.base import SequenceModel
    from iclscope.posteriors.base import Posterior
    from iclscope.tasks.base import Task
    from iclscope.training.config import RunConfig
    from iclscope.training.distributed import ProcessGroup
    from iclscope.training.loop import Callback
    from iclscope.training.trainer import Trainer

PathLike = str | os.PathLike[str]
Code = str | type

_READ_ONLY = (errno.EACCES, errno.EPERM, errno.EROFS)


def run(
    recipe: PathLike,
    settings: Mapping[str, object] | Sequence[str] = (),
    *,
    model: Code | None = None,
    task: Code | None = None,
    out: PathLike | None = None,
    progress: bool = True,
) -> "Run":
    """Train, measure and report. The same call again resumes, or opens the finished run.

    Args:
        recipe: A name such as "grok", or a YAML file.
        settings: Keys in place of the recipe's, as a dict or as `KEY=VALUE` strings.
        model: A model of your own, as a class or as "file.py:Class".
        task: A task of your own, as a class or as "file.py:Class".
        out: The run folder. By default, one under `runs/` that is named after the arguments.
        progress: Whether to report progress on standard error.

    Returns:
        The finished `Run`.

    Example:
        >>> quick = {"train.steps": 2, "task.length": 8, "readings.prompts": 8}
        >>> run = iclscope.run("urn", quick, out="runs/quick", progress=False)
        >>> run.steps
        [0, 2]
    """
    from iclscope.training.distributed import process_group, take_own_gpu
    from iclscope.training.loop import follow
    from iclscope.training.preparing import check_runnable
    from iclscope.training.progress import LiveProgress
    from iclscope.training.recipes import RunRequest, default_folder, parse_overrides
    from iclscope.training.resuming import OWN_SETTINGS, check_same_run, config_for

    classes = {role: code for role, code in (("model", model), ("task", task)) if code}
    typed = parse_overrides(settings) | parse_overrides(classes)
    request = RunRequest(os.fspath(recipe), typed)
    folder = RunFolder(Path(out or default_folder(request.source, typed)).expanduser())
    result = Run(folder.path, model=typed.get("model.kind"), task=typed.get("task.family"))

    config = config_for(request, folder)
    take_own_gpu(config)
    check_runnable(config, folder)
    with process_group(config) as group:
        if group.rank:
            follow(config, folder, group)
            return result
        if config != request.config:
            check_same_run(config, folder, may_extend=True)
            say(OWN_SETTINGS.format(path=folder.path))
        with folder.lock(), ProgressDisplay() as display:
            callback = LiveProgress(folder.path, display) if progress else None
            train_and_report(config, folder, callback, group=group, origin=request.origin)
    return result


def train_and_report(
    config: "RunConfig",
    folder: RunFolder,
    callback: "Callback | None" = None,
    *,
    group: "ProcessGroup | None" = None,
    origin: Origin | None = None,
) -> None:
    """Finish a run as `train` does, and write its report. The caller holds the folder's lock."""
    from iclscope.hardware import threaded
    from iclscope.report.second_core import figures_drawn_meanwhile
    from iclscope.training.distributed import SINGLE
    from iclscope.training.loop import measure_for_report, train

    trainer = train(config, folder, callback, group=group or SINGLE, origin=origin)
    with ExitStack() as helpers:
        drawn = {}
        if trainer:
            threads = trainer.hardware.threads
            if threads > 1:  # The process that draws takes one of the cores.
                drawn = helpers.enter_context(figures_drawn_meanwhile(folder.config_file.parent))
                threads -= 1
            with trainer.in_use(), threaded(threads):
                measure_for_report(trainer, folder)
        from iclscope.report.page import write_report

        write_report(folder.read(), folder, drawn)


def load_run(folder: PathLike, *, model: Code | None = None, task: Code | None = None) -> "Run":
    """Open a run folder, finished or not.

    Args:
        folder: What `iclscope run` or a `Monitor` wrote.
        model: For a run of a model of your own, that class again. A folder may not run code.
        task: For a run of a task of your own, that class again.

    Returns:
        The `Run`, which reads nothing more until it is asked.

    Example:
        >>> iclscope.load_run("runs/grok").summary["steps"] > 0
        True
    """
    opened = Run(folder, model=model, task=task)
    opened.folder.read_config()
    return opened


class Run:
    """A run folder. It reads the files afresh each time, so it follows a run that is training.

    Attributes:
        path: The folder's path.
        folder: The reader and writer of its files.
        model_code: The class of your own that was given as `model`, if any.
        task_code: The class of your own that was given as `task`, if any.

    Example:
        >>> run = iclscope.Run("runs/grok")
        >>> list(run.summary["final"])
        ['train', 'id_val', 'ood_train', 'ood_val']
        >>> untrained = run.model(step=0)
    """

    def __init__(
        self, folder: PathLike, *, model: Code | None = None, task: Code | None = None
    ) -> None:
        self.path = Path(folder).expanduser()
        self.folder = RunFolder(self.path)
        self.model_code = model
        self.task_code = task

    @property
    def summary(self) -> RunSummary:
        """The dict that `iclscope run --json` prints: the phase, the last metrics, the finding."""
        from iclscope.report.findings import finding

        results = self.folder.read()
        found = finding(results)
        report = self.folder.report
        return {
            **results.summary,
            "task_uncertainty": results.task_uncertainty,
            "finding": str(found),
            "caveats": found.caveats,
            "dir": str(self.path),
            "report": str(self.path / report.name) if report.exists() else None,
        }

    @property
    def readings(self) -> list[ReadingRow]:
        """A dict for each step and split that was evaluated, with every metric."""
        return self.folder.read().rows

    @property
    def steps(self) -> list[int]:
        """The steps whose weights are kept, in rising order."""
        from iclscope.runs.weights import kept_steps

        return kept_steps(self.folder)

    @cached_property
    def task(self) -> "Task":
        """The task, with the run's own seen tasks and the prompts that it was evaluated on."""
        from iclscope.training.stored import stored_task

        return stored_task(self.folder, self.task_code)

    def model(self, step: int | None = None) -> "SequenceModel":
        """Load the model at a kept step, by default the last.

        Under IVON it has the mean weights, and of an ensemble it is the first member.

        Returns:
            A new `nn.Module`, on the CPU and in evaluation mode. It maps tokens, batch × length ×
            fields, to the logits at each answer, or for real numbers to a mean and a log-variance.
            Its read-out is `head`, and a backbone of your own is `blocks`.
        """
        from iclscope.training.stored import stored_model

        return stored_model(self.folder, self.model_code, step)

    def untrained_model(self) -> "SequenceModel":
        """Build the model with the random weights of the run's seed, as a control.

        Returns:
            A module as from `model`. It needs no kept weights, and ignores `train.start_from`.
        """
        from iclscope.training.stored import untrained_model

        return untrained_model(self.folder, self.model_code)

    def posterior(self, step: int | None = None) -> "Posterior":
        """Load the run's posterior at a kept step, by default the last.

        Returns:
            The posterior, on the CPU. Its `predict(tokens)` decomposes the uncertainty.
        """
        trainer, _ = self.trainer(step, "cpu")
        return trainer.fit()

    def trainer(self, step: int | None = None, device: str | None = None) -> "tuple[Trainer, int]":
        """Load all that evaluates the run at a kept step, for the tools that build on a run.

        Returns:
            The trainer, whose interface may change between releases, and its step.
        """
        from iclscope.training.stored import reopen

        return reopen(self.folder, step, self.task_code, self.model_code, device)

    def activations(self, tokens: "Tensor", step: int | None = None) -> "dict[str, Tensor]":
        """Read every site of the model on some tokens, at a kept step, by default the last.

        Returns:
            A dict from each site to its value, batch × length × width, in the order they run.

        Example:
            >>> run = iclscope.load_run("runs/grok")
            >>> sites = run.activations(run.task.sample("train", 3).tokens, step=0)
            >>> len(sites["blocks.0.attention"])
            3
        """
        from iclscope.models.sites import activations

        return activations(self.model(step), tokens)

    @contextmanager
    def patched(
        self, edits: "Mapping[str, Callable[[Tensor], Tensor]]", step: int | None = None
    ) -> "Iterator[SequenceModel]":
        """Edit some sites of the model at a kept step. Each edit maps a site's value to a new one.

        Returns:
            A context that gives the model, in which the edits are in force.

        Example:
            >>> run = iclscope.load_run("runs/grok")
            >>> with run.patched({"blocks.0.attention": lambda value: 0 * value}) as model:
            ...     ablated = iclscope.evaluate(model, run.task)
        """
        from iclscope.models.sites import patched

        with patched(self.model(step), edits) as model:
            yield model

    def measure(
        self, name: str, function: "Callable[[SequenceModel, Task], object]"
    ) -> dict[int, float]:
        """Store the number `function(model, task)` at each kept step, and draw it beside EU.

        The same name again replaces the earlier numbers. Only one model is in memory at a time.

        Returns:
            A dict from each kept step to its number.

        Example:
            >>> run = iclscope.load_run("runs/grok")
            >>> norms = run.measure("Read-out norm", lambda model, task: model.head.weight.norm())
            >>> list(norms) == run.steps
            True
        """
        from iclscope.runs.weights import no_weights
        from iclscope.training.measures import check_measure, take_measure, with_measure

        task = self.task
        with self._held_to_measure():
            stored = self.folder.read_measures()
            check_measure(name, function, stored)
            steps = self.steps
            if not steps:
                raise no_weights(self.folder)
            measure = take_measure(name, function, self.model, task, steps)
            self.folder.write_measures(with_measure(stored, measure))
            _draw_report(self.folder)
        return dict(zip(steps, measure["values"], strict=True))

    def probe(
        self,
        kind: str,
        values: Sequence[float] | None = None,
        *,
        split: str | None = None,
        step: int | None = None,
    ) -> ProbeRecord:
        """Sweep one property of the prompt at a kept step. Nothing in the folder changes.

        Returns:
            The dict that `iclscope probe --json` prints. Each of its `rows` has a `value`, the
            model's metrics there, and the exact predictors' under `references`.
        """
        trainer, step = self.trainer(step)
        with trainer.in_use():
            sweep = trainer.probe(kind, None if values is None else list(values), split)
        return {**sweep, "step": step}

    @property
    def figures(self) -> list[str]:
        """The names of the report's figures, which `figure` takes."""
        from iclscope.report.figures import figures_of

        return list(figures_of(self.folder.read()))

    def figure(self, name: str) -> "Figure":
        """Draw one of the report's figures afresh.

        Returns:
            A Matplotlib figure, which a notebook shows.
        """
        from iclscope.report.page import draw_figure

        return draw_figure(self.folder.read(), name)

    def write_report(self) -> None:
        """Draw `report.html` and the figures again, unless the folder cannot be written now."""
        try:
            with self.folder.lock():
                _draw_report(self.folder)
        except BusyError:
            say("The run is still being written, so its report was not redrawn.")
        except OSError as error:
            if error.errno not in _READ_ONLY:
                raise
            say("The folder is read-only, so its report was not redrawn.")

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"

    def _repr_html_(self) -> str:
        """A notebook shows the report, in a frame that keeps its styles to itself."""
        from iclscope.report.page import render_report

        page = html.escape(render_report(self.folder.read()))
        return (
            f'<iframe srcdoc="{page}" sandbox width="100%" height="720" style="border:0"></iframe>'
        )

    @contextmanager
    def _held_to_measure(self) -> Iterator[None]:
        """Hold the folder, and refuse one that could not store a measure before any is taken."""
        with ExitStack() as held:
            try:
                held.enter_context(self.folder.lock())
                TemporaryFile(dir=self.folder.measures_file.parent).close()
            except BusyError as error:
                raise UserError(
                    f"Another process is writing {self.path}, so it cannot store a measure now. "
                    "Wait for it to finish, or measure a copy of the folder."
                ) from error
            except OSError as error:
                if error.errno not in _READ_ONLY:
                    raise
                raise UserError(
                    f"{self.path} is read-only, so it cannot store a measure. Measure a copy of "
                    "the folder, or call the function on run.model(step) for each of run.steps."
                ) from error
            yield


def load_model(folder: PathLike) -> "SequenceModel":
    """Load a run's model at its last step. It is short for `load_run(folder).model()`.

    Returns:
        An `nn.Module` on the CPU, in evaluation mode.

    Example:
        >>> iclscope.load_model("runs/grok").training
        False
    """
    return load_run(folder).model()


def load_readings(*folders: PathLike) -> "pandas.DataFrame":
    """Load every evaluation of some run folders as one table.

    Returns:
        A data frame with a row for each `run`, `step` and `split`, and a column for each metric.

    Example:
        >>> table = iclscope.load_readings("runs/grok")
        >>> list(table.columns[:3])
        ['run', 'step', 'split']
    """
    if not folders:
        raise UserError(
            "No run folder was given. Pass one or more, like load_readings('runs/grok')."
        )
    frame = require("pandas", "pandas").DataFrame
    paths = [Path(folder).expanduser() for folder in folders]
    rows = []
    for name, path in zip(distinct_names(paths), paths, strict=True):
        rows += [{"run": name, **row} for row in RunFolder(path).read().rows]
    return frame(rows)


def _draw_report(folder: RunFolder) -> None:
    from iclscope.report.page import write_report

    write_report(folder.read(), folder)
