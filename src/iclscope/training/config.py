"""Every key of a run but the task's. `docs/configuration.md` says what each one means."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from iclscope import settings
from iclscope.errors import UserError
from iclscope.models.config import ModelConfig
from iclscope.settings import bounded
from iclscope.tasks import find_family
from iclscope.tasks.custom.source import find_source, is_custom

_MAX_READINGS = 20_000


@dataclass(frozen=True)
class TrainConfig:
    steps: int = bounded(3200, at_least=1, at_most=10**9)
    batch_size: int = bounded(40, at_least=1, at_most=65_536)
    micro_batch: int | None = bounded(None, at_least=1)
    optimizer: Literal["muon", "adamw", "ivon"] = "muon"
    schedule: Literal["cosine", "linear"] = "cosine"
    warmup: int = bounded(100, at_least=0)
    final_rate: float = bounded(0.1, at_least=0, at_most=1)
    clip: float | None = bounded(1.0, above=0)
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    compile: Literal["none", "attention", "model"] = "attention"

    @property
    def at_once(self) -> int:
        """Prompts in one forward pass."""
        return min(self.micro_batch or self.batch_size, self.batch_size)


@dataclass(frozen=True)
class AdamWConfig:
    lr: float = bounded(0.01, above=0)
    beta1: float = bounded(0.9, at_least=0, below=1)
    beta2: float = bounded(0.98, at_least=0, below=1)
    weight_decay: float = bounded(0.1, at_least=0)


@dataclass(frozen=True)
class MuonConfig:
    lr: float = bounded(0.015, above=0)
    momentum: float = bounded(0.95, at_least=0, below=1)
    weight_decay: float = bounded(0.1, at_least=0)


@dataclass(frozen=True)
class IVONConfig:
    lr: float = bounded(0.05, above=0)
    ess: float = bounded(2e7, above=0)
    hess_init: float = bounded(0.003, above=0)
    beta1: float = bounded(0.9, at_least=0, below=1)
    beta2: float = bounded(0.9993, at_least=0, at_most=1)
    weight_decay: float = bounded(2e-5, at_least=0)
    clip_radius: float | None = bounded(0.04, above=0)
    samples: int = bounded(8, at_least=2, at_most=4096)


@dataclass(frozen=True)
class LaplaceConfig:
    prompts: int = bounded(96, at_least=1, at_most=65_536)
    prior_precision: float | None = bounded(None, above=0)
    samples: int = bounded(64, at_least=2, at_most=4096)


@dataclass(frozen=True)
class ReadingsConfig:
    every: int = bounded(100, at_least=1)
    prompts: int = bounded(1024, at_least=2, at_most=65_536)


@dataclass(frozen=True)
class RunConfig:
    task: Any  # The dataclass of the family that `task.family` names.
    model: ModelConfig
    train: TrainConfig
    adamw: AdamWConfig
    muon: MuonConfig
    ivon: IVONConfig
    laplace: LaplaceConfig
    readings: ReadingsConfig
    seed: int = bounded(0, at_least=0, below=2**53)
    device: str = "auto"
    posterior: Literal["laplace", "ivon"] = "laplace"

    def __post_init__(self) -> None:
        if self.posterior == "ivon" and self.train.optimizer != "ivon":
            raise UserError(
                f"posterior=ivon is learned by the IVON optimiser, but train.optimizer="
                f"{self.train.optimizer}. Leave train.optimizer out, or use posterior=laplace."
            )
        if self.task.family == "regression":
            self.model.check_real()
        if self.train.steps > _MAX_READINGS * self.readings.every:
            raise UserError(
                f"train.steps={self.train.steps} at readings.every={self.readings.every} is more "
                f"than the limit of {_MAX_READINGS:,} readings. Raise readings.every."
            )


def sections(values: Mapping[str, Any]) -> dict[str, type]:
    """The type of `RunConfig.task` for the family that `values` name."""
    return {"task": find_family(str(values.get("task.family", "modular"))).config}


def parse(values: Mapping[str, Any]) -> RunConfig:
    """A checked config from dotted keys. Keys that are left out take their defaults."""
    if str(values.get("posterior")).lower() == "ivon":
        values = {"train.optimizer": "ivon", **values}
    if is_custom(family := values.get("task.family")):
        values = {**values, "task.family": find_source(str(family)).name}
    return settings.build(RunConfig, values, sections(values))
