"""Every signal at every checkpoint of a trial, with the CPU time that each took."""

import time
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from iclscope.calls.batches import call
from iclscope.likelihoods import likelihood_of
from iclscope.models.base import SequenceModel
from iclscope.monitor import rivals
from iclscope.monitor.cases import Cases
from iclscope.monitor.reading import measure
from iclscope.monitor.stored_weights import list_checkpoints, load_weights
from iclscope.posteriors.ensemble import Ensemble
from iclscope.runs import formats
from iclscope.seeds import stream
from iclscope.studies.monitors.design import Trial
from iclscope.studies.monitors.trajectories import REMEDY, members, trajectory
from iclscope.studies.monitors.truth import Labelled
from iclscope.tasks.base import Task

LANGEVIN: dict[str, Any] = {
    "steps": 100,
    "rate": 1e-5,
    "inverse_temperature": 150.0,
    "localisation": 1000.0,
}
_LANGEVIN_BATCH = 8


def measured(trial: Trial) -> dict[str, Any]:
    """`rows` has a row a reading, and `seconds` the cost of each signal and of `training`."""
    path = trial.folder / "signals.json"
    if not path.exists():
        task, model, twin = members(trial)
        training = trajectory(model, trial.config, trial.folder / "model")
        second = trajectory(twin, trial.config, trial.folder / "twin")
        bench = _Bench(trial, task, model.model.eval(), twin.model)
        bench.seconds |= {"training": training, "twin": second}
        rows = []
        for step, stored in sorted(list_checkpoints(trial.folder / "model", False).items()):
            load_weights(model.model, stored)
            load_weights(twin.model, trial.folder / "twin" / stored.name)
            rows.append({"step": step, **bench.read()})
        formats.write_record(path, {"rows": rows, "seconds": bench.seconds})
    return formats.read_record(path, ("rows", "seconds"), REMEDY)


class _Bench:
    """A signal is a pair, on seen and on held-out prompts, or else one number."""

    def __init__(self, trial: Trial, task: Task, model: SequenceModel, twin: SequenceModel) -> None:
        self.seconds: dict[str, float] = {}
        self._task, self._model, self._seed = task, model, trial.config.seed
        self._likelihood = likelihood = likelihood_of(task.layout)
        self._labelled = labelled = Labelled(task, trial.family, trial.config.seed)
        self._tokens = (
            labelled.seen.tokens[: len(labelled.held_out.tokens)],
            labelled.held_out.tokens,
        )

        def forward(model: nn.Module, tokens: Tensor) -> Any:
            return likelihood.draw(call(model, tokens))

        self._ensemble = Ensemble([model, twin], forward=forward, likelihood=likelihood.name)
        self._cases = Cases(
            model,
            model.head,
            labelled.seen.tokens,
            labelled.held_out.tokens,
            mask=labelled.mask,
            forward=forward,
        )

    def read(self) -> dict[str, Any]:
        model, labelled = self._model, self._labelled
        splits = self._timed("reading", lambda: measure(self._cases)).values()
        _, *sets = self._timed("features", self._cases.positions)
        return {
            "skill": [labelled.skill(model, p) for p in (labelled.seen, labelled.held_out)],
            **{k: [s[k] for s in splits] for k in ("epistemic", "aleatoric", "plain", "doubt")},
            "shift": next(iter(splits))["shift"],
            "norm": self._timed("norm", lambda: rivals.weight_norm(model)),
            "spectrum": self._timed(
                "spectrum", lambda: [rivals.spectral_entropy(s.features) for s in sets]
            ),
            "ensemble": self._timed("ensemble", lambda: [*map(self._disagreement, self._tokens)]),
            "llc": self._timed("llc", self._learning_coefficient),
        }

    def _timed(self, name: str, work: Callable[[], Any]) -> Any:
        began = time.process_time()
        result = work()
        self.seconds[name] = self.seconds.get(name, 0) + time.process_time() - began
        return result

    def _disagreement(self, tokens: Tensor) -> float:
        return self._ensemble.predict(tokens).epistemic[:, self._labelled.scored].mean().item()

    def _learning_coefficient(self) -> float:
        seed, device = self._seed, self._model.head.weight.device

        def loss(step: int) -> Tensor:
            generator = stream(seed, "langevin batch", step, device=device)
            batch = self._task.batch(_LANGEVIN_BATCH, generator)
            return self._likelihood.training_loss(self._model(batch.tokens), batch.targets)

        return rivals.learning_coefficient(self._model, loss, stream(seed, "langevin"), **LANGEVIN)
