"""`Monitor`: readings of somebody's own model, from inside their own loop."""

import copy
import math
import os
import time
import warnings
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, get_args

import torch
from torch import nn

from iclscope.errors import UserError, suggestion
from iclscope.evaluation.history import History
from iclscope.evaluation.phases import SURE_AT_FIRST, Phase
from iclscope.monitor import stored_weights
from iclscope.monitor.heads import Mask
from iclscope.monitor.isolation import undisturbed
from iclscope.monitor.loggers import make_logger
from iclscope.monitor.reader import Reader
from iclscope.monitor.reading import Reading, reading_of
from iclscope.monitor.records import describe_monitored
from iclscope.monitor.rule import name_phase, thresholds_for
from iclscope.posteriors.calls import Forward
from iclscope.posteriors.ivon import IVON
from iclscope.posteriors.processes import in_group, leads
from iclscope.runs.formats import Row
from iclscope.runs.monitored import MonitoredFolder

FORMAT_VERSION = 1

_TIME_SHARE = 0.05  # Of the time between readings, that a reading may take at the default cadence.

PathLike = str | os.PathLike[str]


class FailedReadingWarning(UserWarning):
    """A reading, or writing it down, failed. Training goes on."""


class Monitor:
    """Says whether a model is untrained, learning, memorising or generalising, with no label.

    The arguments are tried here, and a mistake raises `ValueError`. From then on a failed reading
    only warns. Reading leaves training bit for bit as it was. Start before the first step: the
    phase is judged against how unsure the model once was.

    Args:
        model: A classifier, a causal language model or a regressor.
        head: The `nn.Linear` that makes the prediction. With None it is found.
        seen: Prompts that the model is trained on: a batch, a list of batches, a data set or a
            loader. A batch is a tensor, a tuple or a dict, with prompts along the first dimension.
        held_out: Prompts that it is not trained on.
        out: A run folder to write, for `iclscope show`.
        every: Steps between the readings of `tick`. With None they take 5% of the time.
        log: A callable that takes each `Reading`, a TensorBoard writer, or "tensorboard" for one
            in `out`.
        stop_on: A phase, or several, for `should_stop`.
        patience: Readings in a row that must name such a phase.
        mask: `mask(batch)` marks the positions that count. By default, those that the batch does
            not exclude by a mask entry or a label of -100.
        forward: `forward(model, batch)` runs the model, if passing on the batch will not do.
        likelihood: "categorical", "bernoulli" (one logit) or "gaussian". With None it is inferred.
        noise_variance: A regressor's noise. By default, the variance that it returns beside its
            mean, or else its squared error on the targets in `seen`.
        prior_precision: Of the last-layer Laplace posterior. With None, by marginal likelihood.
        total: The positions in all the training data, to which Laplace scales its curvature.
        posterior: The `IVON` that trains the model, to take EU from in place of Laplace.
        samples: Draws from the posterior.
        limit: The most prompts to keep of each kind. By default 1,024, or 65,536 tokens' worth.
    """

    def __init__(
        self,
        model: nn.Module,
        head: nn.Module | None = None,
        *,
        seen: Any,
        held_out: Any,
        out: PathLike | None = None,
        every: int | None = None,
        log: Any = None,
        stop_on: Phase | Iterable[Phase] = (),
        patience: int = 3,
        mask: Mask | None = None,
        forward: Forward | None = None,
        likelihood: str | None = None,
        noise_variance: float | None = None,
        prior_precision: float | None = None,
        total: float | None = None,
        posterior: IVON | None = None,
        samples: int = 16,
        limit: int | None = None,
    ) -> None:
        self._stop_on = {stop_on} if isinstance(stop_on, str) else set(stop_on or ())
        for phase in self._stop_on - set(get_args(Phase)):
            raise UserError(f"stop_on={phase!r} is no phase. {suggestion(phase, get_args(Phase))}")
        _check_above(0, every=every, patience=patience, limit=limit, total=total)
        _check_above(0, noise_variance=noise_variance, prior_precision=prior_precision)
        _check_above(1, samples=samples)
        if not isinstance(model, nn.Module):
            raise UserError(f"model is a {type(model).__name__}. Pass an nn.Module.")
        if not (mask is None or callable(mask)):
            raise UserError("mask is not a function. Pass mask=lambda batch: ...")
        if not isinstance(posterior, IVON | None):
            raise UserError("posterior is not an IVON. Pass that optimiser, or None for Laplace.")
        path = None if out is None else Path(out).expanduser()
        self._folder = MonitoredFolder(path) if path else None
        self._reader = Reader(
            model,
            head,
            seen,
            held_out,
            likelihood=likelihood,
            noise_variance=noise_variance,
            prior_precision=prior_precision,
            total=total,
            posterior=posterior,
            mask=mask,
            forward=forward,
            samples=samples,
            limit=limit,
        )
        with undisturbed(self._reader.model):  # Importing a logger can draw random numbers.
            self._log = make_logger(log, path)
        self._every, self._patience = every, patience
        self._rewind([])
        self._began, self._due = time.monotonic(), -math.inf

    def observe(self, step: int) -> Reading:
        """Read the model now. A step that is not past the last one takes the history back to it."""
        began, step = time.monotonic(), int(step)
        try:
            reading = self._read(step)
        except Exception as error:
            _warn(f"The reading at step {step:,} failed", error)
            last: Phase = self._rows[-1]["phase"] if self._rows else "untrained"
            reading = Reading(step, last, error=str(error) or type(error).__name__)
        else:
            for publish in (self._write, self._send) if leads() else ():
                try:
                    publish(reading)
                except Exception as error:
                    _warn(f"The reading at step {step:,} could not be recorded", error)
        now = time.monotonic()
        self._due = now + (now - began) / _TIME_SHARE
        return reading

    def tick(self, step: int) -> Reading | None:
        """Call after every step. It reads the model if that is due, and on rank 0 only."""
        if self._every and self._due > -math.inf:
            due = step % self._every == 0
        else:
            due = time.monotonic() >= self._due
        restarted = bool(self._rows) and step < self._rows[-1]["step"]
        return self.observe(step) if (due or restarted) and leads() else None

    @property
    def history(self) -> list[Reading]:
        """The readings so far, less any that failed."""
        return list(map(reading_of, self._rows[::2], self._rows[1::2]))

    @property
    def should_stop(self) -> bool:
        """Whether the last `patience` readings all named a phase of `stop_on`.

        In a process group every process must ask, and all get rank 0's answer.
        """
        if not self._stop_on:
            return False
        last = [row["phase"] for row in self._rows[-2 * self._patience :: 2]]
        stop = len(last) == self._patience and set(last) <= self._stop_on
        if in_group():
            answer = torch.tensor(int(stop), device=self._reader.tap.head.weight.device)
            torch.distributed.broadcast(answer, 0)
            return bool(answer)
        return stop

    def replay(
        self,
        checkpoints: PathLike | Mapping[int, PathLike],
        load: Callable[[Any, Path], object] | None = None,
    ) -> list[Reading]:
        """Read each stored checkpoint in turn, and then give the model its own weights back.

        Args:
            checkpoints: A folder of files or subfolders with a step in their names, such as
                `step-100.safetensors` or `checkpoint-100/`, or a dict from step to path.
            load: `load(model, path)` loads one that is not in safetensors.
        """
        if self._reader.posterior is not None:
            raise UserError("Weights alone do not hold IVON's curvature. Leave posterior out.")
        if not isinstance(checkpoints, Mapping):
            folder = Path(checkpoints).expanduser()
            checkpoints = stored_weights.list_checkpoints(folder, any_format=load is not None)
        paths = {step: Path(checkpoints[step]) for step in sorted(checkpoints)}
        for path in () if load else paths.values():
            stored_weights.check_loadable(path)
        model, readings = self._reader.model, []
        own = copy.deepcopy(model.state_dict())
        try:
            for step, path in paths.items():
                (load or stored_weights.load_weights)(model, path)
                readings.append(self.observe(step))
        finally:
            model.load_state_dict(own)
        if self._rows and self._rows[0]["step"] and self._rows[0]["doubt"] < SURE_AT_FIRST:
            warnings.warn(
                "The first checkpoint is already sure of itself, so the phases miss what it had "
                "learned by then. Build the model afresh, and call observe(0) before replay.",
                stacklevel=2,
            )
        return readings

    def state_dict(self) -> dict[str, Any]:
        """The history, in plain JSON values."""
        rows, seconds = copy.deepcopy(self._rows), time.monotonic() - self._began
        return {"format_version": FORMAT_VERSION, "seconds": seconds, "rows": rows}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        if state_dict.get("format_version") != FORMAT_VERSION or "rows" not in state_dict:
            raise UserError(
                f"This is not a Monitor's state of format {FORMAT_VERSION}. Load one from "
                "Monitor.state_dict(), and upgrade iclscope if a newer release wrote it."
            )
        self._rewind(copy.deepcopy(state_dict["rows"]))
        self._began = time.monotonic() - state_dict["seconds"]
        if self._every and self._rows:
            self._due = 0  # Keep to the cadence, with no extra reading at the start.

    @property
    def _rows(self) -> list[Row]:
        return self._history.rows

    def _rewind(self, rows: list[Row]) -> None:
        self._history = History("seen", "held_out", rows)
        self._highest = max((row["doubt"] for row in rows[::2]), default=-math.inf)

    def _read(self, step: int) -> Reading:
        figures = self._reader.read()
        if not all(
            v is not None and math.isfinite(v) for split in figures.values() for v in split.values()
        ):
            raise ValueError("Its figures overflow. Check that the model has not diverged.")
        if self._rows and step <= self._rows[-1]["step"]:
            self._rewind([row for row in self._rows if row["step"] < step])
        seen, held_out = figures["seen"], figures["held_out"]
        highest = self._highest = max(self._highest, seen["doubt"])
        bounds = thresholds_for(self._reader.likelihood, self._reader.tap.varies)
        phase = name_phase(seen["doubt"], held_out["doubt"], highest, held_out["shift"], bounds)
        unlabelled = {"phase": phase, "accuracy": None, "loss": None}
        rows = [{"step": step, "split": name, **unlabelled, **own} for name, own in figures.items()]
        self._history.add(rows)
        return reading_of(*rows)

    def _write(self, _: Reading) -> None:
        if self._folder:
            config, setup = describe_monitored(self._reader, self._every)
            summary = self._history.summary(time.monotonic() - self._began)
            self._folder.write(config, setup, self._rows, summary)

    def _send(self, reading: Reading) -> None:
        if self._log:
            with undisturbed(self._reader.model):
                self._log(reading)


def _check_above(floor: int, **values: float | None) -> None:
    for name, value in values.items():
        if value is not None and not floor < value < math.inf:
            raise UserError(f"{name}={value} is out of range. It must be above {floor}.")


def _warn(what: str, error: Exception) -> None:
    message = f"{what}, and training goes on. {type(error).__name__}: {error}"
    warnings.warn(message, FailedReadingWarning, stacklevel=3)
