"""Every key of a run. `docs/reference/keys.md` is made from the fields' docstrings."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, make_dataclass
from functools import cache
from typing import Any, Literal

from iclscope import settings, tasks
from iclscope.errors import UserError
from iclscope.models import model_config
from iclscope.posteriors.base import PosteriorConfig
from iclscope.posteriors.registry import POSTERIORS
from iclscope.settings import bounded, file_path, flatten
from iclscope.tasks.base import Task
from iclscope.user_code import KEYS, source_of

_MAX_READINGS = 20_000


@dataclass(frozen=True)
class TrainConfig:
    steps: int = bounded(3200, at_least=1, at_most=10**9)
    """Of the optimiser."""
    batch_size: int = bounded(40, at_least=1, at_most=65_536)
    """Prompts a step."""
    micro_batch: int | None = bounded(None, at_least=1)
    """Prompts a forward pass. Gradients accumulate."""
    optimizer: Literal["muon", "adamw", "ivon"] = "muon"
    """Muon takes the blocks' matrices, and leaves the rest to AdamW."""
    schedule: Literal["cosine", "linear"] = "cosine"
    """How the learning rate decays."""
    warmup: int = bounded(100, at_least=0)
    """Steps of linear warm-up."""
    final_rate: float = bounded(0.1, at_least=0, at_most=1)
    """The last learning rate, as a share of the peak."""
    clip: float | None = bounded(1.0, above=0)
    """The bound on the gradient's norm, or null."""
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    """`auto` is bfloat16 on a recent GPU, and from a width of 256 on a CPU with units for it."""
    compile: Literal["none", "attention", "model"] = "attention"
    """Our kernels on a CPU, `torch.compile`, or neither."""
    variance_gradient: float = bounded(0.0, at_least=0, at_most=1000)
    """For real answers, how strongly the variance's loss shapes the features."""
    start_from: str | None = file_path()
    """A run folder whose weights this run starts from."""
    start_step: int | None = bounded(None, at_least=0)
    """Which of its steps. By default, the last."""
    decay_warmup: int = bounded(0, at_least=0)
    """Steps over which AdamW's and Muon's weight decay rise from 0, less a curriculum's waits."""

    def __post_init__(self) -> None:
        if self.start_step is not None and self.start_from is None:
            raise UserError(
                "train.start_step is a step of another run. Name it in train.start_from."
            )

    @property
    def pass_size(self) -> int:
        """Prompts in one forward pass."""
        return min(self.micro_batch or self.batch_size, self.batch_size)


@dataclass(frozen=True)
class AdamWConfig:
    """As in `torch.optim.AdamW`."""

    lr: float = bounded(0.01, above=0)
    beta1: float = bounded(0.9, at_least=0, below=1)
    beta2: float = bounded(0.98, at_least=0, below=1)
    weight_decay: float = bounded(0.1, at_least=0)
    """Not applied to norms."""


@dataclass(frozen=True)
class MuonConfig:
    """As in `torch.optim.Muon`."""

    lr: float = bounded(0.015, above=0)
    momentum: float = bounded(0.95, at_least=0, below=1)
    weight_decay: float = bounded(0.1, at_least=0)
    embeddings: bool = False
    """Muon takes the embeddings and the read-out too, and leaves AdamW no matrix."""


@dataclass(frozen=True)
class ReadingsConfig:
    every: int = bounded(100, at_least=1)
    """Steps between readings. The first and last steps have one too."""
    prompts: int = bounded(1024, at_least=2, at_most=65_536)
    """Scored in each split, and at each point of a probe."""
    keep_mb: float = bounded(512.0, at_least=0)
    """The disk budget for the weights of earlier readings."""
    rollouts: int = bounded(32, at_least=2, at_most=4096)
    """For each prompt, in the uncertainty about the task."""
    task_uncertainty: bool = False
    """Measure that at every reading too."""
    probes: bool = True
    """Run the task's probes at the end."""


@dataclass(frozen=True)
class RunConfig:
    """`parse` gives a subclass, which has a section for each of `POSTERIORS` too."""

    task: Any  # The dataclass of the family that `task.family` names,
    model: Any  # and of the architecture that `model.kind` names.
    train: TrainConfig
    adamw: AdamWConfig
    muon: MuonConfig
    readings: ReadingsConfig
    seed: int = bounded(0, at_least=0, below=2**53)
    """Fixes the splits, the initial weights, the batches and all sampling."""
    device: str = "auto"
    """`cpu`, `cuda`, `cuda:N` or `mps`. `auto` takes CUDA if it works."""
    posterior: str = "laplace"
    """`ivon` also selects the IVON optimiser."""

    def __post_init__(self) -> None:
        if self.method.optimizer not in (None, self.train.optimizer):
            raise UserError(
                f"posterior={self.posterior} is learned by the optimiser {self.method.optimizer}, "
                f"but train.optimizer={self.train.optimizer}. Leave train.optimizer out, or use "
                "another posterior."
            )
        if self.train.steps > _MAX_READINGS * self.readings.every:
            raise UserError(
                f"train.steps={self.train.steps} at readings.every={self.readings.every} is more "
                f"than the limit of {_MAX_READINGS:,} readings. Raise readings.every."
            )

    @property
    def method(self) -> PosteriorConfig:
        """The section of the posterior in use."""
        return getattr(self, self.posterior)

    def flat(self) -> dict[str, Any]:
        """Every value by its dotted key."""
        return flatten(asdict(self))

    def with_keys(self, keys: Mapping[str, Any]) -> "RunConfig":
        """The config of `keys`, with this one's family and architecture. It imports nothing."""
        kinds = {"task": type(self.task), "model": type(self.model)}
        named = {KEYS["task"]: self.task.family, KEYS["model"]: self.model.kind}
        return settings.build(type(self), {**keys, **named}, kinds)


def schema() -> type[RunConfig]:
    return _schema(tuple(POSTERIORS.items()))


def sections(values: Mapping[str, Any]) -> dict[str, type]:
    """The types of `task` and `model`, for the family and the architecture that `values` name."""
    return {
        "task": tasks.task_config(values.get(KEYS["task"], "modular")),
        "model": model_config(values.get(KEYS["model"], "transformer")),
    }


def spelled_out(values: Mapping[str, Any], kinds: Mapping[str, type]) -> dict[str, Any]:
    """With the full name of each class of the user's in its key."""
    sources = filter(None, map(source_of, kinds.values()))
    return {**values, **{KEYS[source.role]: source.name for source in sources}}


def parse(values: Mapping[str, Any]) -> RunConfig:
    """A checked config from dotted keys. Keys that are left out take their defaults."""
    method = POSTERIORS.get(str(values.get("posterior")).lower())
    if method and method.optimizer:
        values = {"train.optimizer": method.optimizer, **values}
    kinds = sections(values)
    return settings.build(schema(), spelled_out(values, kinds), kinds)


def build_task(config: RunConfig) -> Task:
    return tasks.build_task(config.task, config.seed)


@cache
def _schema(posteriors: tuple[tuple[str, type], ...]) -> type[RunConfig]:
    options: Any = Literal[tuple(name for name, _ in posteriors)]
    own = [(name, kind, field(kw_only=True)) for name, kind in posteriors]
    chosen = ("posterior", options, RunConfig.posterior)
    return make_dataclass("RunConfig", [chosen, *own], bases=(RunConfig,), frozen=True)
