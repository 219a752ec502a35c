"""Starting a run, and all that a stored one gives. Nothing here runs code that a folder names."""

import errno
import html
import os
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from iclscope.errors import UserError
from iclscope.files.extras import require
from iclscope.outputs import BusyError
from iclscope.progress import ProgressDisplay
from iclscope.runs.folder import RunFolder, as_written, distinct_names
from iclscope.terminal import say

if TYPE_CHECKING:  # Showing a run needs no PyTorch, so whatever does is imported on use.
    import pandas
    from matplotlib.figure import Figure

    from iclscope.models.base import SequenceModel
    from iclscope.posteriors.base import Posterior
    from iclscope.tasks.base import Task
    from iclscope.training.trainer import Trainer

PathLike = str | os.PathLike[str]
Code = str | type


def run(
    recipe: PathLike,
    settings: Mapping[str, Any] | Sequence[str] = (),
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
        model: A backbone of your own, as a class or as "file.py:Class".
        task: A task of your own, likewise.
        out: The run folder. By default, one under `runs/` that is named after the arguments.
        progress: Whether to report progress on standard error.
    """
    from iclscope.training.distributed import process_group, take_own_gpu
    from iclscope.training.loop import check_runnable, follow, train
    from iclscope.training.progress import LiveProgress
    from iclscope.training.recipes import Request, default_folder, parse_overrides
    from iclscope.training.resuming import OWN_SETTINGS, check_same_run, config_for

    typed = parse_overrides(settings) | parse_overrides(
        {role: code for role, code in (("model", model), ("task", task)) if code}
    )
    request = Request(os.fspath(recipe), typed)
    folder = RunFolder(Path(out or default_folder(request.source, typed)).expanduser())
    config = config_for(request, folder)
    take_own_gpu(config)
    check_runnable(config, folder)
    result = Run(folder.path, model=typed.get("model.kind"), task=typed.get("task.family"))
    with process_group(config) as group:
        if group.rank:
            follow(config, folder, group)
            return result
        if config != request.config:
            check_same_run(config, folder, may_extend=True)
            say(OWN_SETTINGS.format(path=folder.path))
        with folder.lock(), ProgressDisplay() as display:
            callback = LiveProgress(folder.path, display) if progress else None
            train(config, folder, callback, group, request.origin, reported=True)
            result._draw()
    return result


def load_run(folder: PathLike, *, model: Code | None = None, task: Code | None = None) -> "Run":
    """A run folder, finished or not. If it was trained with a class of your own, pass that class
    again to open its weights or its task: a folder may not run code."""
    opened = Run(folder, model=model, task=task)
    opened._folder.read_config()
    return opened


class Run:
    """A run folder. It reads the files afresh each time, so it follows a run that is training.

    Attributes:
        path: The folder.
    """

    def __init__(
        self, folder: PathLike, *, model: Code | None = None, task: Code | None = None
    ) -> None:
        self.path = Path(folder).expanduser()
        self._folder, self._model, self._task = RunFolder(self.path), model, task

    @property
    def summary(self) -> dict[str, Any]:
        """What `iclscope run --json` prints."""
        from iclscope.report.findings import finding

        results, report = self._folder.read(), self._folder.report
        with as_written([self._folder]):
            found = finding(results)
        return {
            **results.summary,
            "task_uncertainty": results.task_uncertainty,
            "finding": str(found),
            "caveats": found.caveats,
            "dir": str(self.path),
            "report": str(self.path / report.name) if report.exists() else None,
        }

    @property
    def readings(self) -> list[dict[str, Any]]:
        """A row for each step and split, with every metric."""
        return self._folder.read().rows

    @property
    def steps(self) -> list[int]:
        """The steps whose weights are kept."""
        from iclscope.runs.weights import kept_steps

        return kept_steps(self._folder)

    @cached_property
    def task(self) -> "Task":
        """The task with the run's own seen tasks, and the prompts of its readings."""
        from iclscope import settings
        from iclscope.tasks import build_task, task_config
        from iclscope.training.resuming import check_same_files, stand_in, stored_keys

        keys, kind = (
            stored_keys(self._folder),
            task_config(stand_in(self._folder, "task", self._task)),
        )
        own = {k: v for k, v in keys.items() if k.startswith("task.") and k != "task.family"}
        task = build_task(settings.build(kind, own, {}, "task."), int(keys.get("seed", 0)))
        check_same_files(task, self._folder)
        task.reading_size = int(keys.get("readings.prompts", task.reading_size))
        return task

    def model(self, step: int | None = None) -> "SequenceModel":
        """The model at a kept step, by default the last, on the CPU and in evaluation mode.

        It maps tokens, batch × length × fields, to the logits at each answer, or for real-valued
        answers to a mean and a log-variance. Its read-out is `head`, and a backbone of your own is
        `blocks`. Under IVON it has the mean weights, and of an ensemble it is the first member.
        """
        from iclscope import settings
        from iclscope.models import build_model, model_config
        from iclscope.prompts import Layout
        from iclscope.runs.weights import stored_weights
        from iclscope.seeds import stream
        from iclscope.training.member import load_into
        from iclscope.training.resuming import stand_in, stored_keys

        keys, kind = stored_keys(self._folder), stand_in(self._folder, "model", self._model)
        own = {k: v for k, v in keys.items() if k.startswith("model.")}
        config: Any = settings.build(model_config(kind), own, {}, "model.")
        stored, shape = stored_weights(self._folder, step), self._folder.read_setup().get("layout")
        # Only runs of our own families were ever stored without their layout.
        layout = Layout(**shape) if shape else self.task.layout
        model = build_model(config, layout, stream(int(keys.get("seed", 0)), "weights"))
        load_into(model, stored.state["model"])
        return model.eval()

    def posterior(self, step: int | None = None) -> "Posterior":
        """The run's posterior at a kept step, on the CPU. Its `predict(tokens)` splits the
        uncertainty at each answer."""
        trainer, _ = self._trainer(step, "cpu")
        return trainer.fit()

    def probe(
        self,
        kind: str,
        values: Sequence[float] | None = None,
        *,
        split: str | None = None,
        step: int | None = None,
    ) -> dict[str, Any]:
        """Sweep one property of the prompt at a kept step. Nothing in the folder changes."""
        trainer, step = self._trainer(step)
        with trainer.in_use():
            return {
                **trainer.probe(kind, None if values is None else [*values], split),
                "step": step,
            }

    @property
    def figures(self) -> list[str]:
        """The names that `figure` takes."""
        from iclscope.report.figures import figures_of

        return list(figures_of(self._folder.read()))

    def figure(self, name: str) -> "Figure":
        """One of the report's figures, drawn afresh."""
        from iclscope.report.page import draw_figure

        return draw_figure(self._folder.read(), name)

    def write_report(self) -> None:
        """Draw `report.html` and the figures again, unless the folder cannot be written now."""
        try:
            with self._folder.lock():
                self._draw()
        except BusyError:
            say("The run is still being written, so its report was not redrawn.")
        except OSError as error:
            if error.errno not in (errno.EACCES, errno.EPERM, errno.EROFS):
                raise
            say("The folder is read-only, so its report was not redrawn.")

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"

    def _repr_html_(self) -> str:
        """A notebook shows the report, in a frame that keeps its styles to itself."""
        from iclscope.report.page import render_report

        page = html.escape(render_report(self._folder.read()))
        return (
            f'<iframe srcdoc="{page}" sandbox width="100%" height="720" style="border:0"></iframe>'
        )

    def _draw(self) -> None:
        from iclscope.report.page import write_report

        with as_written([self._folder]):
            write_report(self._folder.read(), self._folder)

    def _trainer(self, step: int | None, device: str | None = None) -> "tuple[Trainer, int]":
        from iclscope.training.resuming import reopen

        return reopen(self._folder, step, self._task, self._model, device)


def load_model(folder: PathLike) -> "SequenceModel":
    """Short for `load_run(folder).model()`."""
    return load_run(folder).model()


def load_readings(*folders: PathLike) -> "pandas.DataFrame":
    """A row for each `run`, `step` and `split` of some run folders, with every metric."""
    if not folders:
        raise UserError(
            "No run folder was given. Pass one or more, like load_readings('runs/grok')."
        )
    frame = require("pandas", "pandas").DataFrame
    paths = [Path(folder).expanduser() for folder in folders]
    named = zip(distinct_names(paths), paths, strict=True)
    return frame([{"run": n, **row} for n, path in named for row in RunFolder(path).read().rows])
