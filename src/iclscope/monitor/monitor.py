"""`Monitor`: readings of somebody's own model, from inside their own loop."""

import copy
import os
import time
import warnings
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, get_args

import torch
from torch import nn

from iclscope.calls import arguments
from iclscope.calls.batches import Forward, Mask
from iclscope.calls.isolation import isolated_eval
from iclscope.errors import NonFiniteError, UserError, suggestion
from iclscope.evaluation.phases import SURE_AT_FIRST
from iclscope.evaluation.records import Phase, ReadingRow, value_of
from iclscope.monitor import recording, replay
from iclscope.monitor.baseline import fit_baseline
from iclscope.monitor.best import is_worse
from iclscope.monitor.cadence import Cadence, StepOrderWarning
from iclscope.monitor.cases import Cases
from iclscope.monitor.history import MonitorHistory
from iclscope.monitor.kept_weights import KeptWeights
from iclscope.monitor.measuring import Sampling, measure_rows
from iclscope.monitor.reading import Reading
from iclscope.monitor.state import MonitorState, checked_state
from iclscope.posteriors.ivon import IVON, require_held
from iclscope.posteriors.processes import in_group, leads
from iclscope.runs.monitored import MonitoredFolder

PathLike = str | os.PathLike[str]


class FailedReadingWarning(UserWarning):
    """A reading, or writing it down, failed. Training goes on."""


class NoBestStepWarning(UserWarning):
    """`restore_best` left the model as it was, since no reading is known to be the best."""


class Monitor:
    """Follows a model through your own training loop, with no held-out label.

    Each evaluation gives a `Reading`, which says whether the model is untrained, learning,
    memorising or generalising. The monitor also names the best reading so far. Where it cannot
    tell, it says so.

    Make it before the first step. The arguments are tried then, and a mistake raises `ValueError`.
    From then on a failed reading only warns. Readings leave training bit for bit as it was.

    Args:
        model: A classifier, a causal language model or a regressor.
        head: The `nn.Linear`, or adapter around one, that makes the prediction. With None it is
            found. Each reading checks it against a plain forward pass.
        seen: Prompts that the model is trained on: a batch, a list of batches, a data set or a
            loader. A batch is a tensor, a tuple or a dict, with prompts along the first dimension.
            Their labels are used if they have any, and make the phase surer.
        held_out: Prompts that the model is not trained on, in any of the same forms.
        out: A run folder to write, for `iclscope show`.
        every: The number of steps between the readings of `tick`. With None it reads every 4th step
            up to 32, every 8th up to 64, and so on: four readings each time that the run doubles.
        log: A callable that takes each `Reading`, a TensorBoard writer, or "tensorboard" for one
            in `out`.
        stop_on: The phase, or several, on which `should_stop` becomes true.
        patience: How many readings in a row must name such a phase.
        mask: `mask(batch)` marks the positions that count. By default, those that the batch does
            not exclude by a mask entry or a label of -100.
        forward: `forward(model, batch)` runs the model, if passing on the batch will not do.
        likelihood: "categorical", "bernoulli" (yes-or-no logits) or "gaussian". With None it is
            inferred from the model and the targets in `seen`.
        noise_variance: A regressor's noise, or one for each output. By default, the variance that
            it returns beside its mean, or else its squared error on the targets in `seen`.
        prior_precision: The precision of the last-layer Laplace posterior's prior. With None, each
            reading chooses it by the marginal likelihood.
        total: The number of positions in all the training data. Laplace scales its curvature to it.
        posterior: The `IVON` that trains the model, to take EU from in place of Laplace.
        samples: The number of draws from the posterior.
        limit: The most prompts to keep of each kind. By default 1,024, or 65,536 tokens' worth.
        labels: The labels of `held_out`, or True if its batches carry them. The phase and
            `best_step` then come from them. Otherwise no held-out label is read.
        keep_best: Whether to keep the weights that `restore_best` needs, in `out` or else in a
            temporary folder.

    Example:
        >>> import torch
        >>> x, unlabelled = torch.randn(2, 400, 4)
        >>> y = x[:, :3].argmax(1)
        >>> model = torch.nn.Linear(4, 3)
        >>> optimizer = torch.optim.Adam(model.parameters(), lr=0.2)
        >>> monitor = iclscope.Monitor(model, seen=(x, y), held_out=unlabelled, keep_best=True)
        >>> for step in range(60):
        ...     reading = monitor.tick(step)  # None, unless a reading is due.
        ...     optimizer.zero_grad()
        ...     torch.nn.functional.cross_entropy(model(x), y).backward()
        ...     optimizer.step()
        >>> monitor.observe(60).phase
        'generalising'
        >>> monitor.restore_best()
        60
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
        arguments.require_model(model, forward)
        arguments.require_mask(mask)
        self._stop_on = _phases(stop_on)
        self._patience = arguments.whole_number("patience", patience)
        gap = arguments.positive_number("every", every)
        self._cadence = Cadence(None if gap is None else max(1, int(gap)))
        self._sampling = Sampling(
            _checked_ivon(posterior, model),
            arguments.whole_number("samples", samples, at_least=2),
            arguments.positive_number("prior_precision", prior_precision),
            arguments.training_positions(total),
        )
        self._folder = None if out is None else MonitoredFolder(Path(out).expanduser())
        self._cases = Cases(
            model,
            head,
            seen,
            held_out,
            likelihood=likelihood,
            noise_variance=noise_variance,
            mask=mask,
            forward=forward,
            limit=None if limit is None else arguments.whole_number("limit", limit),
            labels=labels,
        )
        self._baseline = fit_baseline(self._cases)
        weights_folder = self._folder.weights if self._folder else None
        self._kept = KeptWeights(self._cases.model, weights_folder) if keep_best else None
        with isolated_eval(self._cases.model):  # Importing a logger can draw random numbers.
            self._log = recording.make_logger(log, self._folder)
        self._history = MonitorHistory()
        self._last_was_replayed = False
        self._began = time.monotonic()  # For the record only. Nothing is decided by it.

    def observe(self, step: int) -> Reading:
        """Evaluate the model now. A step that is not past the last takes the history back to it.

        Returns:
            The new `Reading`. If the evaluation failed, its `error` says why.
        """
        return self._observe(int(step) + self._cadence.ticks["offset"])

    def tick(self, step: int) -> Reading | None:
        """Evaluate the model if that is due. Call it after every step.

        If `step` starts again, as a count within each epoch does, it is counted on from the last.

        Returns:
            The new `Reading`, or None if none was due or this process is not rank 0.
        """
        step = self._cadence.counted(int(step))
        return self._observe(step) if self._cadence.is_due(step) and leads() else None

    @property
    def history(self) -> list[Reading]:
        """The readings so far, less any that failed."""
        return self._history.readings()

    @property
    def best_step(self) -> int | None:
        """The step of the reading to go back to. It is the last, unless the model has got worse.

        It is None where the evidence cannot tell, and the last reading's `reason` then says how
        many labelled rows would settle it.
        """
        return self._history.best.step

    @property
    def should_stop(self) -> bool:
        """Whether the last `patience` readings all named a phase of `stop_on`.

        In a process group every process must ask, and all get rank 0's answer.
        """
        if not self._stop_on:
            return False
        phases = self._history.last_phases(self._patience)
        stop = len(phases) == self._patience and set(phases) <= self._stop_on
        if not in_group():
            return stop
        answer = torch.tensor(int(stop), device=self._cases.head.weight.device)
        torch.distributed.broadcast(answer, 0)
        return bool(answer)

    def restore_best(self) -> int | None:
        """Give the model its weights of `best_step`. This needs `keep_best=True`.

        Weights that have changed since the last reading are evaluated first, so that nothing better
        is thrown away. Where there is no best step, it warns and changes nothing.

        Returns:
            The step whose weights the model now has, or None if there is no best step.
        """
        last_step = self._history.last_step
        if self._kept is None or last_step is None:
            raise UserError("No weights were kept. Pass keep_best=True, and take a reading.")
        known_steps = {last_step}
        if self.best_step is not None:
            self._kept.require(self.best_step)
            known_steps.add(self.best_step)
        if not any(map(self._kept.are_in_place, known_steps)):
            self._observe_unless_worse(max(self._cadence.last_tick, last_step + 1))
        if self.best_step is None:
            warnings.warn(
                "The Monitor cannot tell which reading is the best, so the model is left as it "
                f"is. {self._history.rows[-1]['reason']}",
                NoBestStepWarning,
                stacklevel=2,
            )
            return None
        self._kept.restore(self.best_step)
        return self.best_step

    def replay(
        self,
        checkpoints: PathLike | Mapping[int, PathLike],
        load: Callable[[Any, Path], object] | None = None,
    ) -> list[Reading]:
        """Evaluate each stored checkpoint in turn, and then give the model its own weights back.

        Args:
            checkpoints: A folder of files or subfolders with a step in their names, such as
                `step-100.safetensors` or `checkpoint-100/`, or a dict from step to path. A folder
                may be what `save_pretrained` wrote, of a model or of a PEFT adapter.
            load: `load(model, path)` loads one that is not in safetensors.

        Returns:
            A `Reading` of each checkpoint, in the order of their steps.
        """
        if self._sampling.ivon:
            raise UserError("Weights alone do not hold IVON's curvature. Leave posterior out.")
        paths = replay.find_checkpoints(checkpoints, any_format=load is not None)
        model = self._cases.model
        own_weights = copy.deepcopy(model.state_dict())
        readings = []
        try:
            for step, path in paths.items():
                (load or replay.load_weights)(model, path)
                readings.append(self._observe(step, is_replayed=True))
        finally:
            model.load_state_dict(own_weights)
        if self._history.rows and _misses_the_start(self._history.rows[0]):
            warnings.warn(
                "The first checkpoint is already sure of itself, so the phases miss what it had "
                "learned by then. Build the model afresh, and call observe(0) before replay.",
                stacklevel=2,
            )
        return readings

    def state_dict(self) -> MonitorState:
        """Collect the history, for a checkpoint of your own.

        Returns:
            A dict of plain JSON values, to pass to `load_state_dict`.
        """
        return copy.deepcopy(self._shared_state())

    def load_state_dict(self, state_dict: MonitorState) -> None:
        """Go on from the history that `state_dict` gave. Kept weights need the same `out`."""
        state = checked_state(state_dict, self._folder)
        self._history = MonitorHistory(state["rows"])
        self._began = time.monotonic() - state["seconds"]
        self._cadence.ticks = state["ticks"]
        self._cadence.last_read = self._history.last_step
        if self._kept:
            self._kept.files = state["weights"]
            self._kept.digests = state["digests"]

    def _shared_state(self) -> MonitorState:
        """`state_dict` with no copy made, so that its cost does not grow with the history."""
        return {
            "format_version": 1,
            "seconds": time.monotonic() - self._began,
            "rows": self._history.rows,
            "ticks": self._cadence.ticks,
            "weights": self._kept.files if self._kept else {},
            "digests": self._kept.digests if self._kept else {},
        }

    def _observe(self, step: int, is_replayed: bool = False) -> Reading:
        last_step = self._history.last_step
        may_go_back = is_replayed or self._last_was_replayed
        if not may_go_back and last_step is not None and step < last_step:
            warnings.warn(
                f"Step {step:,} comes after step {last_step:,}, so the readings from there on "
                "leave the history. Unless training has gone back, pass a step that counts on "
                "across epochs.",
                StepOrderWarning,
                stacklevel=3,
            )
        self._last_was_replayed = is_replayed
        self._cadence.last_read = step
        try:
            reading = self._read(step)
        except Exception as error:
            _warn(f"The reading at step {step:,} failed", error)
            (phase,) = self._history.last_phases(1) or ["untrained"]
            return Reading(step, phase, error=str(error) or type(error).__name__)
        if leads():
            for record in (self._keep_weights, self._write_folder, self._send_to_logger):
                try:
                    record(reading)
                except Exception as error:
                    _warn(f"The reading at step {step:,} could not be recorded", error)
        return reading

    def _read(self, step: int) -> Reading:
        seen, held_out = measure_rows(step, self._cases, self._sampling, self._baseline)
        self._history = self._history.before(step)
        return self._history.add(seen, held_out)

    def _observe_unless_worse(self, step: int) -> None:
        """Take a reading, unless the weights are plainly worse than the best, as new ones are."""
        try:
            seen, held_out = measure_rows(step, self._cases, self._sampling, self._baseline)
        except NonFiniteError:
            return
        self._history.judge(seen, held_out)
        best = self._history.held_out_row(self.best_step)
        has_nothing = held_out["phase"] == "untrained" and held_out["skill"] is None
        if best is None or not (has_nothing or is_worse(seen, held_out, best)):
            self._observe(step)

    def _keep_weights(self, reading: Reading) -> None:
        if self._kept:
            self._kept.keep(reading.step, self._history.needed_step)

    def _write_folder(self, _: Reading) -> None:
        if self._folder is None:
            return
        summary = self._history.summary(time.monotonic() - self._began)
        summary["best_weights"] = self._kept.files.get(str(self.best_step)) if self._kept else None
        config, setup = recording.describe(self._cases, self._sampling, self._cadence.every)
        self._folder.write(config, setup, self._history.rows, summary)

    def _send_to_logger(self, reading: Reading) -> None:
        if self._log:
            with isolated_eval(self._cases.model):
                self._log(reading)


def _phases(stop_on: Any) -> set[str]:
    """The argument `stop_on` as a set."""
    is_several = isinstance(stop_on, Iterable) and not isinstance(stop_on, str)
    phases = set() if stop_on is None else set(stop_on if is_several else [stop_on])
    for phase in phases - set(get_args(Phase)):
        raise UserError(f"stop_on={phase!r} is no phase. {suggestion(str(phase), get_args(Phase))}")
    return phases


def _checked_ivon(posterior: Any, model: nn.Module) -> IVON | None:
    if not isinstance(posterior, IVON | None):
        raise UserError("posterior is not an IVON. Pass that optimiser, or None for Laplace.")
    if posterior:
        require_held(posterior, model)
    return posterior


def _misses_the_start(first_seen: ReadingRow) -> bool:
    """Whether the first reading is too late to show the fall in doubt that stands in for skill."""
    has_labels = value_of(first_seen, "skill") is not None
    return first_seen["step"] != 0 and not has_labels and first_seen["doubt"] < SURE_AT_FIRST


def _warn(what: str, error: Exception) -> None:
    message = f"{what}, and training goes on. {type(error).__name__}: {error}"
    warnings.warn(message, FailedReadingWarning, stacklevel=4)
