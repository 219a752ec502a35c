"""Whether a device gives the results of plain PyTorch on the CPU, and how quick it is."""

import math
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypedDict, cast

import torch
from torch import Tensor

from iclscope.evaluation import rollouts
from iclscope.evaluation.history import History
from iclscope.evaluation.records import Metric, ReadingRow, number_of
from iclscope.hardware import choose_hardware, typical_seconds, versions
from iclscope.prompts import Prompts
from iclscope.runs.checkpoints import load_checkpoint
from iclscope.runs.folder import RunFolder
from iclscope.runs.records import HardwareRecord
from iclscope.seeds import stream
from iclscope.terminal import say
from iclscope.training.config import RunConfig, build_task
from iclscope.training.costs import peak_flops, step_flops
from iclscope.training.loop import train
from iclscope.training.member import Member
from iclscope.training.recipes import RECIPES, load_config
from iclscope.training.trainer import Trainer, hardware_for

_PLAIN = ("device=cpu", "train.precision=float32", "train.compile=none")
_SHORT = ("train.steps=40", "train.warmup=10", "readings.every=20", "readings.prompts=256")
_POSTERIORS = ("laplace", "ivon")
_MOST_FLOPS = 1e11  # In a timed step on a CPU. A larger batch is cut, and its time scaled up.
# Relative differences: of rounding in float32 and in bfloat16, and of draws from another generator.
_EXACT, _ROUNDED, _DRAWN = 2e-3, 0.1, 0.25


class Check(TypedDict):
    """One comparison. It passes if `difference`, which is relative, is at most `limit`."""

    name: str
    result: Literal["passed", "failed", "skipped"]
    difference: float | None
    limit: float | None
    note: str


class Speed(TypedDict):
    """How quickly a recipe trains on the device."""

    recipe: str
    precision: str
    step_seconds: float
    training_seconds: float
    share_of_peak: float


class DeviceReport(TypedDict):
    """What `iclscope check --json` prints."""

    passed: bool
    hardware: HardwareRecord
    versions: dict[str, str | None]
    checks: list[Check]
    speeds: list[Speed]
    seconds: float


class Discrepancy(NamedTuple):
    """What was compared, the relative difference that was found, and the most that is allowed."""

    part: str
    difference: float
    limit: float


Discrepancies = Iterator[Discrepancy]


def check_device(device: str = "auto", recipes: Sequence[str] = ()) -> DeviceReport:
    """Compare a device with the CPU, and time it. A check that raises fails, and the rest go on.

    Posteriors, resuming and rollouts are tried on `grok`, or on the first of `recipes`.
    """
    began = time.monotonic()
    hardware = choose_hardware(device, "auto")
    device = hardware.device
    first = recipes[0] if recipes else "grok"
    configs = {name: load_config(name, [f"device={device}"]) for name in recipes or RECIPES}
    checks = []
    for name in configs:
        checks += _checks(name, _gradients(name, device))
    for posterior in _POSTERIORS:
        checks += _checks(posterior, _evaluations(first, posterior, device))
    checks += _checks("resuming", _resuming(first, device))
    checks += _checks("rollouts", _rollouts(first, device))
    if find_spec("transformers"):
        checks += _checks("audit", _audit(device))
    else:
        checks.append(_unmeasured("audit", "skipped", "It needs the llm extra."))
    speeds = []
    for name, config in configs.items():
        say(f"Timing {name}.")
        try:
            speeds.append(_speed(name, config))
        except Exception as error:
            checks.append(_failure(f"{name}: timing", error))
    return {
        "passed": all(check["result"] != "failed" for check in checks),
        "hardware": cast(HardwareRecord, asdict(hardware)),
        "versions": {**versions(), "cuda": torch.version.cuda},
        "checks": checks,
        "speeds": speeds,
        "seconds": round(time.monotonic() - began, 1),
    }


def _checks(name: str, found: Discrepancies) -> list[Check]:
    say(f"Checking {name}.")
    checks = []
    try:
        for part, difference, limit in found:
            check = Check(
                name=f"{name}: {part}",
                result="passed" if difference <= limit else "failed",
                difference=difference if math.isfinite(difference) else None,
                limit=limit,
                note="",
            )
            checks.append(check)
    except Exception as error:
        checks.append(_failure(name, error))
    return checks


def _failure(name: str, error: Exception) -> Check:
    reason = str(error).strip().partition("\n")[0][:200]
    return _unmeasured(name, "failed", f"{type(error).__name__}: {reason}")


def _unmeasured(name: str, result: Literal["failed", "skipped"], note: str) -> Check:
    return Check(name=name, result=result, difference=None, limit=None, note=note)


def _compare(part: str, found: object, expected: object, limit: float) -> Discrepancy:
    ours = torch.as_tensor(found).cpu().double()
    theirs = torch.as_tensor(expected).cpu().double()
    return Discrepancy(part, ((ours - theirs).norm() / theirs.norm()).item(), limit)


def _gradients(recipe: str, device: str) -> Discrepancies:
    """Compare gradients from the same weights on the same prompts, in each precision."""
    plain = load_config(recipe, _PLAIN)
    task = build_task(plain)
    batch = task.batch(2 if plain.model.width >= 256 else 16, stream(0, "check"))

    def gradient(config: RunConfig) -> Tensor:
        member = Member(config, task, hardware_for(config), 0)
        tokens, targets = (part.to(config.device) for part in (batch.tokens, batch.targets))
        with member.hardware.in_use():
            member.backward(Prompts(tokens, targets))
        return torch.cat(
            [w.grad.flatten() for w in member.model.parameters() if w.grad is not None]
        )

    expected = gradient(plain)
    for precision in dict.fromkeys(("float32", choose_hardware(device, "auto").precision)):
        found = gradient(load_config(recipe, [f"device={device}", f"train.precision={precision}"]))
        limit = _EXACT if precision == "float32" else _ROUNDED
        yield _compare(f"gradient in {precision}", found, expected, limit)


def _twins(recipe: str, device: str, *keys: str) -> tuple[Trainer, Trainer]:
    """A run that has taken a few steps on the device, and a copy of it on the CPU."""
    trainer = Trainer.restore(load_config(recipe, [*keys, *_SHORT, f"device={device}"]))
    with trainer.in_use():
        for step in range(1, trainer.config.train.steps + 1):
            trainer.step(step)
    plain = Trainer.restore(load_config(recipe, [*keys, *_SHORT, *_PLAIN]))
    plain.load_state_dict(trainer.state_dict())
    return trainer, plain


def _evaluations(recipe: str, posterior: str, device: str) -> Discrepancies:
    def evaluate(trainer: Trainer) -> list[ReadingRow]:
        task = trainer.task.description
        with trainer.in_use():
            return trainer.evaluate(0, History(task.seen, task.held_out))

    ours, plain = map(evaluate, _twins(recipe, device, f"posterior={posterior}"))
    limits: dict[Metric, float] = {"loss": _EXACT, "aleatoric": _DRAWN, "epistemic": _DRAWN}
    for metric, limit in limits.items():
        found = [number_of(row, metric) for row in ours]
        expected = [number_of(row, metric) for row in plain]
        yield _compare(metric, found, expected, limit)


def _rollouts(recipe: str, device: str) -> Discrepancies:
    """Answers are drawn on the CPU, so the two follow the same paths but for rounding."""

    def rolled_out(trainer: Trainer) -> Tensor:
        task = trainer.task
        tokens = rollouts.contexts(task, task.description.held_out, 16, 2, 0)
        horizon = rollouts.horizon_for(trainer.model, task, tokens)
        with trainer.in_use():
            return rollouts.resample(trainer.model, task, tokens, horizon, 32).epistemic

    found, expected = map(rolled_out, _twins(recipe, device))
    yield _compare("task uncertainty", found, expected, _ROUNDED)


class _StopsHalfway:
    def started(self, trainer: Trainer, *_: Any) -> None:
        self._at = trainer.config.train.steps // 2

    def advanced(self, step: int, rows: Any) -> None:
        if step == self._at:
            raise InterruptedError


def _resuming(recipe: str, device: str) -> Discrepancies:
    config = load_config(recipe, [*_SHORT, f"device={device}"])
    ends = []
    for stops in (None, _StopsHalfway()):
        with tempfile.TemporaryDirectory() as path:
            folder = RunFolder(Path(path))
            try:
                train(config, folder, stops)
            except InterruptedError:
                train(config, folder)
            last = load_checkpoint(folder.checkpoints)
            assert last is not None
            ends.append(torch.cat([w.flatten() for _, w in sorted(last.state["model"].items())]))
    unbroken, resumed = ends
    yield _compare("weights, bit for bit", resumed, unbroken, 0)


def _audit(device: str) -> Discrepancies:
    """Audit a tiny GPT-2 with random weights, so that nothing is downloaded."""
    from iclscope.auditing.audit import audit
    from iclscope.llm.models import random_model

    words = ("dull", "cold", "flat", "warm", "fine", "good")
    rows = [
        {"text": f"{first} and {second}", "label": "yes" if words.index(first) > 2 else "no"}
        for first in words
        for second in words
    ]

    def probabilities(place: str) -> list[float]:
        model, tokenizer = random_model()
        result = audit(
            rows, model.to(place), tokenizer=tokenizer, shots=4, sets=2, orders=2, ship="prompt"
        )
        in_order = sorted(result.rows, key=lambda row: cast(int, row["row"]))
        return [math.log(cast(float, row["p(yes)"])) for row in in_order]

    yield _compare("probabilities", probabilities(device), probabilities("cpu"), _EXACT)


def _speed(recipe: str, config: RunConfig) -> Speed:
    task = build_task(config)
    hardware = hardware_for(config)
    flops = step_flops(config, task)
    size = config.train.batch_size
    if hardware.device == "cpu" and flops > _MOST_FLOPS:
        size = max(1, int(size * _MOST_FLOPS / flops))
    member = Member(
        replace(config, train=replace(config.train, batch_size=size)), task, hardware, 0
    )
    with hardware.in_use():
        # The last step, which is past any curriculum.
        seconds = typical_seconds(lambda: member.step(config.train.steps), hardware.device, 1)
        seconds *= config.train.batch_size / size
        share = flops / seconds / peak_flops(hardware)
    return {
        "recipe": recipe,
        "precision": hardware.precision,
        "step_seconds": seconds,
        "training_seconds": seconds * config.train.steps,
        "share_of_peak": share,
    }
