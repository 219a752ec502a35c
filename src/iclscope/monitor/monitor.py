"""`Monitor`: readings of somebody's own model, from inside their own loop."""

import copy
import math
import os
import time
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, get_args

import torch
from torch import nn

from iclscope.calls.batches import Forward, Mask
from iclscope.calls.isolation import isolated_eval
from iclscope.errors import NonFiniteError, UserError, suggestion
from iclscope.evaluation.history import History
from iclscope.evaluation.phases import SURE_AT_FIRST, Phase
from iclscope.hardware import Hardware, cpu_name, versions
from iclscope.monitor import stored_weights
from iclscope.monitor.baseline import fit_baseline
from iclscope.monitor.best import BestStep, is_worse
from iclscope.monitor.cadence import Cadence, StepOrderWarning
from iclscope.monitor.cases import Cases
from iclscope.monitor.kept_weights import KeptWeights
from iclscope.monitor.loggers import make_logger
from iclscope.monitor.reading import Reading, Sampling, measure, reading_of
from iclscope.posteriors.ivon import IVON, require_held
from iclscope.posteriors.processes import in_group, leads
from iclscope.runs.formats import Row
from iclscope.runs.monitored import MonitoredFolder

FORMAT_VERSION = 1

# Figures that are None without labels.
_LABELLED = ("skill", "recalibrated_skill", "accuracy", "loss")

PathLike = str | os.PathLike[str]


class FailedReadingWarning(UserWarning):
    """A reading, or writing it down, failed. Training goes on."""


class NoBestStepWarning(UserWarning):
    """`restore_best` left the model as it was, since no reading is known to be the best."""


class Monitor:
    """Says whether a model is untrained, learning, memorising or generalising, and which of its
    readings is the best, with no held-out label. Where it cannot tell, it says so.

    The arguments are tried here, and a mistake raises `ValueError`. From then on a failed reading
    only warns. Reading leaves training bit for bit as it was. Make it before the first step.

    Args:
        model: A classifier, a causal language model or a regressor.
        head: The `nn.Linear`, or adapter around one, that makes the prediction. With None it is
            found. Each reading checks it against a plain forward pass.
        seen: Prompts that the model is trained on: a batch, a list of batches, a data set or a
            loader. A batch is a tensor, a tuple or a dict, with prompts along the first dimension.
            Their labels are used if they have any, and make the phase surer.
        held_out: Prompts that it is not trained on.
        out: A run folder to write, for `iclscope show`.
        every: Steps between the readings of `tick`. With None it reads every 4th step up to 32,
            every 8th up to 64, and so on: four readings each time that the run doubles in length.
        log: A callable that takes each `Reading`, a TensorBoard writer, or "tensorboard" for one
            in `out`.
        stop_on: A phase, or several, for `should_stop`.
        patience: Readings in a row that must name such a phase.
        mask: `mask(batch)` marks the positions that count. By default, those that the batch does
            not exclude by a mask entry or a label of -100.
        forward: `forward(model, batch)` runs the model, if passing on the batch will not do.
        likelihood: "categorical", "bernoulli" (yes-or-no logits) or "gaussian". With None it is
            inferred.
        noise_variance: A regressor's noise, or one for each output. By default, the variance that
            it returns beside its mean, or else its squared error on the targets in `seen`.
        prior_precision: Of the last-layer Laplace posterior. With None, by marginal likelihood.
        total: The positions in all the training data, to which Laplace scales its curvature.
        posterior: The `IVON` that trains the model, to take EU from in place of Laplace.
        samples: Draws from the posterior.
        limit: The most prompts to keep of each kind. By default 1,024, or 65,536 tokens' worth.
        labels: Those of `held_out`, or True if its batches carry them. The phase and `best_step`
            then come from them. Otherwise no held-out label is read.
        keep_best: Keep the weights that `restore_best` needs, in `out` or a temporary folder.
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
        noise_variance: Any = None,
        prior_precision: float | None = None,
        total: float | None = None,
        posterior: IVON | None = None,
        samples: int = 16,
        limit: int | None = None,
        labels: Any = None,
        keep_best: bool = False,
    ) -> None:
        self._stop_on = {stop_on} if isinstance(stop_on, str) else set(stop_on or ())
        for phase in self._stop_on - set(get_args(Phase)):
            raise UserError(f"stop_on={phase!r} is no phase. {suggestion(phase, get_args(Phase))}")
        _check_above(0, every=every, patience=patience, limit=limit, total=total)
        _check_above(0, prior_precision=prior_precision)
        _check_above(1, samples=samples)
        if not isinstance(model, nn.Module):
            raise UserError(f"model is a {type(model).__name__}. Pass an nn.Module.")
        if not (mask is None or callable(mask)):
            raise UserError("mask is not a function. Pass mask=lambda batch: ...")
        if not isinstance(posterior, IVON | None):
            raise UserError("posterior is not an IVON. Pass that optimiser, or None for Laplace.")
        if posterior:
            require_held(posterior, model)
        self._folder = None if out is None else MonitoredFolder(Path(out).expanduser())
        self._sampling = Sampling(posterior, samples, prior_precision, total)
        self._cases = cases = Cases(
            model,
            head,
            seen,
            held_out,
            likelihood=likelihood,
            noise_variance=noise_variance,
            mask=mask,
            forward=forward,
            limit=limit,
            labels=labels,
        )
        self._baseline = fit_baseline(cases)
        self._kept: KeptWeights | None = None
        if keep_best:
            self._scratch = None if self._folder else TemporaryDirectory()
            place = self._folder.weights if self._folder else Path(self._scratch.name)  # type: ignore[union-attr]
            self._kept = KeptWeights(cases.model, place, self._unlisted_weights)
        with isolated_eval(cases.model):  # Importing a logger can draw random numbers.
            self._log = make_logger(log, self._folder)
        self._cadence, self._patience = Cadence(every and int(every)), patience
        self._rewind([])
        self._replayed = False  # Whether the last reading was of a checkpoint.
        self._began = time.monotonic()  # For the record only. Nothing is decided by it.

    def observe(self, step: int) -> Reading:
        """Read the model now. A step that is not past the last one takes the history back to it."""
        return self._observe(int(step) + self._cadence.ticks["offset"])

    def _observe(self, step: int, replayed: bool = False) -> Reading:
        repeatable = replayed or self._replayed
        self._replayed, self._cadence.last_read = replayed, step
        if not repeatable and self._rows and step < self._rows[-1]["step"]:
            warnings.warn(
                f"Step {step:,} comes after step {self._rows[-1]['step']:,}, so the readings from "
                "there on leave the history. Unless training has gone back, pass a step that "
                "counts on across epochs.",
                StepOrderWarning,
                stacklevel=3,
            )
        try:
            reading = self._read(step)
        except Exception as error:
            _warn(f"The reading at step {step:,} failed", error)
            last: Phase = self._rows[-1]["phase"] if self._rows else "untrained"
            reading = Reading(step, last, error=str(error) or type(error).__name__)
        else:
            for publish in (self._keep, self._write, self._send) if leads() else ():
                try:
                    publish(reading)
                except Exception as error:
                    _warn(f"The reading at step {step:,} could not be recorded", error)
        return reading

    def tick(self, step: int) -> Reading | None:
        """Call after every step. It reads the model if that is due, and on rank 0 only.

        If `step` starts again, as a count within each epoch does, it is counted on from the last.
        """
        step = self._cadence.counted(int(step))
        return self._observe(step) if self._cadence.is_due(step) and leads() else None

    @property
    def history(self) -> list[Reading]:
        """The readings so far, less any that failed."""
        return list(map(reading_of, self._rows[::2], self._rows[1::2]))

    @property
    def best_step(self) -> int | None:
        """The reading to go back to. It is the last, unless the model has since got worse.

        It is None where the evidence cannot tell, and the last reading's `reason` then says how
        many labelled rows would settle it.
        """
        return self._best.step

    def restore_best(self) -> int | None:
        """Give the model its weights of `best_step`, and return that step. It needs `keep_best`.

        Weights that have changed since the last reading are read first, so that nothing better is
        thrown away. Where there is no best step, it warns, changes nothing and returns None.
        """
        if self._kept is None or not self._rows:
            raise UserError("No weights were kept. Pass keep_best=True, and take a reading.")
        if self.best_step is not None:
            self._kept.require(self.best_step)
        last = self._rows[-1]["step"]
        known = {last} if self.best_step is None else {last, self.best_step}
        if not any(map(self._kept.are_in_place, known)):
            self._read_present_weights(max(self._cadence.last_tick, last + 1))
        if self.best_step is None:
            warnings.warn(
                "The Monitor cannot tell which reading is the best, so the model is left as it "
                f"is. {self._rows[-1].get('reason', '')}",
                NoBestStepWarning,
                stacklevel=2,
            )
            return None
        self._kept.restore(self.best_step)
        return self.best_step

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
            answer = torch.tensor(int(stop), device=self._weight.device)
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
                `step-100.safetensors` or `checkpoint-100/`, or a dict from step to path. A folder
                may be what `save_pretrained` wrote, of a model or of a PEFT adapter.
            load: `load(model, path)` loads one that is not in safetensors.
        """
        if self._sampling.ivon:
            raise UserError("Weights alone do not hold IVON's curvature. Leave posterior out.")
        if not isinstance(checkpoints, Mapping):
            folder = Path(checkpoints).expanduser()
            checkpoints = stored_weights.list_checkpoints(folder, any_format=load is not None)
        paths = {step: Path(checkpoints[step]) for step in sorted(checkpoints)}
        for path in () if load else paths.values():
            stored_weights.check_loadable(path)
        model, readings = self._cases.model, []
        own = copy.deepcopy(model.state_dict())
        try:
            for step, path in paths.items():
                (load or stored_weights.load_weights)(model, path)
                readings.append(self._observe(step, replayed=True))
        finally:
            model.load_state_dict(own)
        first = self._rows[0] if self._rows else {"step": 0}
        if first["step"] and first.get("skill") is None and first["doubt"] < SURE_AT_FIRST:
            warnings.warn(
                "The first checkpoint is already sure of itself, so the phases miss what it had "
                "learned by then. Build the model afresh, and call observe(0) before replay.",
                stacklevel=2,
            )
        return readings

    def state_dict(self) -> dict[str, Any]:
        """The history, in plain JSON values."""
        return copy.deepcopy(self._shared_state())

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        if state_dict.get("format_version") != FORMAT_VERSION or "rows" not in state_dict:
            raise UserError(
                f"This is not a Monitor's state of format {FORMAT_VERSION}. Load one from "
                "Monitor.state_dict(), and upgrade iclscope if a newer release wrote it."
            )
        self._rewind(copy.deepcopy(state_dict["rows"]))
        self._began = time.monotonic() - state_dict["seconds"]
        self._cadence.ticks = copy.copy(state_dict.get("ticks", {"offset": 0}))
        self._cadence.last_read = self._rows[-1]["step"] if self._rows else None
        if self._kept:
            self._kept.files = dict(state_dict.get("weights", {}))

    @property
    def _rows(self) -> list[Row]:
        return self._history.rows

    @property
    def _weight(self) -> torch.Tensor:
        """One of the head's, or of the model's if the head has none."""
        return next(chain(self._cases.head.layer.parameters(), self._cases.model.parameters()))

    def _shared_state(self) -> dict[str, Any]:
        """`state_dict` with no copy made, so that its cost does not grow with the history."""
        seconds = time.monotonic() - self._began
        return {
            "format_version": FORMAT_VERSION,
            "seconds": seconds,
            "rows": self._rows,
            "ticks": self._cadence.ticks,
            "weights": self._kept.files if self._kept else {},
        }

    def _rewind(self, rows: list[Row]) -> None:
        self._history = History("seen", "held_out", rows)
        self._highest = max((row["doubt"] for row in rows[::2]), default=-math.inf)
        self._best = BestStep()
        for seen, held_out in zip(rows[::2], rows[1::2], strict=True):
            self._best.add(seen, held_out)

    def _measure(self, step: int) -> tuple[Row, Row]:
        """The seen and the held-out row of the present weights, before any rule judges them."""
        figures, means = measure(self._cases, self._sampling)
        needed = (v for split in figures.values() for k, v in split.items() if k not in _LABELLED)
        if not all(value is not None and math.isfinite(value) for value in needed):
            raise NonFiniteError("Its figures overflow. Check that the model has not diverged.")
        seen, held_out = ({"step": step, "split": name, **own} for name, own in figures.items())
        real = self._cases.likelihood.real
        seen |= {"regressor": real, "bare": real and not self._cases.varies}
        held_out["regressor"] = real
        if self._baseline:
            held_out["baseline_skill"] = self._baseline.skill
            held_out["baseline_pretrained"] = self._baseline.pretrained
            held_out["baseline_distance"] = self._baseline.distance(means)
            held_out["baseline_gap"] = self._baseline.gap(means)
            held_out["baseline_partial"] = self._cases.sampled or bool(self._sampling.total)
        return seen, held_out

    def _judge(self, seen: Row, held_out: Row) -> None:
        """Add to the rows of `_measure` what they say as the next reading of the history."""
        highest = max(self._highest, seen["doubt"])
        seen["surer"] = 1 - seen["doubt"] / highest if highest else 0.0
        held_out |= self._history.judged(seen["step"], seen, held_out)
        seen["phase"] = held_out["phase"]

    def _read(self, step: int) -> Reading:
        seen, held_out = self._measure(step)
        if self._rows and step <= self._rows[-1]["step"]:
            self._rewind([row for row in self._rows if row["step"] < step])
        self._judge(seen, held_out)
        self._highest = max(self._highest, seen["doubt"])
        self._best.add(seen, held_out)
        held_out["best_step"] = self._best.step
        self._history.add([seen, held_out])
        return reading_of(seen, held_out)

    def _read_present_weights(self, step: int) -> None:
        """Weights that are plainly worse than the best, as a new model's are, leave no reading."""
        try:
            seen, held_out = self._measure(step)
        except NonFiniteError:
            return
        self._judge(seen, held_out)
        best = self._held_out_row(self.best_step)
        has_nothing = held_out["phase"] == "untrained" and held_out["skill"] is None
        if best is None or not (has_nothing or is_worse(seen, held_out, best)):
            self._observe(step)

    def _keep(self, reading: Reading) -> None:
        if self._kept:
            self._kept.keep(reading.step, self._best.fallback)

    def _unlisted_weights(self, step: int) -> Path | None:
        """A state of a release that listed no files still leads to the weights that it kept."""
        row = self._held_out_row(step)
        if self._folder is None or row is None or "estimate_backed" in row:
            return None
        return self._folder.weights_named_by_step(row)

    def _held_out_row(self, step: int | None) -> Row | None:
        return next((row for row in self._rows[1::2] if row["step"] == step), None)

    def _write(self, _: Reading) -> None:
        if self._folder:
            summary = self._history.summary(time.monotonic() - self._began)
            summary["best_step"] = self.best_step
            summary["best_weights"] = self._kept and self._kept.files.get(str(self.best_step))
            self._folder.write(*self._described(), self._rows, summary)

    def _described(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """The config and the set-up of the folder."""
        model, weight, likelihood = self._cases.model, self._weight, self._cases.likelihood
        classes = 2 if likelihood.independent else len(self._cases.head.link.scale)
        posterior = "ivon" if self._sampling.ivon else "laplace"
        config = {
            "model": type(model).__name__,
            "head": self._cases.head.name,
            "likelihood": likelihood.name,
            "posterior": posterior,
            "samples": int(self._sampling.samples),
            "every": self._cadence.every,
        }
        name = torch.cuda.get_device_name(weight.device) if weight.is_cuda else cpu_name()
        precision = str(weight.dtype).removeprefix("torch.")
        splits = {"seen": "training prompts", "held_out": "held-out prompts"}
        hardware = Hardware(str(weight.device), precision, torch.get_num_threads(), name)
        return config, {
            "task": {"splits": splits, "seen": "seen", "held_out": "held_out"},
            "posterior": posterior,
            "classes": None if likelihood.real else classes,
            "weights": sum(part.numel() for part in model.parameters()),
            "references": {},
            "departures": [],
            "hardware": asdict(hardware),
            "versions": versions(),
        }

    def _send(self, reading: Reading) -> None:
        if self._log:
            with isolated_eval(self._cases.model):
                self._log(reading)


def _check_above(floor: int, **values: float | None) -> None:
    for name, value in values.items():
        if value is not None and not floor < value < math.inf:
            raise UserError(f"{name}={value} is out of range. It must be above {floor}.")


def _warn(what: str, error: Exception) -> None:
    message = f"{what}, and training goes on. {type(error).__name__}: {error}"
    warnings.warn(message, FailedReadingWarning, stacklevel=4)
