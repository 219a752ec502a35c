"""What comes before a run's first step: trying its config, a warm start, and its set-up files."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import cast

from torch import nn

from iclscope.errors import UserError
from iclscope.evaluation.rollouts import capacity
from iclscope.hardware import choose_hardware, versions
from iclscope.likelihoods import likelihood_of
from iclscope.models import build_model, check_model
from iclscope.models.config import ModelConfig
from iclscope.models.edits import edited_files
from iclscope.runs.folder import RunFolder
from iclscope.runs.records import (
    CodeDigests,
    Departure,
    LayoutRecord,
    Origin,
    Setup,
    StoredConfig,
    TaskRecord,
)
from iclscope.runs.weights import stored_weights
from iclscope.seeds import stream
from iclscope.settings import Setting
from iclscope.tasks.base import Task
from iclscope.training.config import RunConfig, build_task
from iclscope.training.member import load_into
from iclscope.training.memory import check_memory
from iclscope.training.trainer import Trainer
from iclscope.user_code import source_of


def check_runnable(config: RunConfig, folder: RunFolder | None = None) -> Task:
    """Refuse a run that would fail, before a folder is made for it. Returns the task that it built.

    This machine may lack its device or its memory, or a user's class may not work.
    """
    task = build_task(config)
    hardware = choose_hardware(config.device, "float32")
    check_memory(config, task, hardware)
    task.check()
    if config.readings.task_uncertainty:
        capacity(task)  # It refuses prompts that cannot be rolled out.
    if source_of(config.model):
        with hardware.in_use(strict=False):
            check_model(config.model, task.layout, hardware.device)
    model = build_model(config.model, task.layout, stream(0, "trial"))
    has_begun = folder is not None and folder.config_file.exists()
    if not has_begun:
        warm_start(config, [model])
    return task


def warm_start(config: RunConfig, models: Sequence[nn.Module]) -> None:
    """Give the models the weights of the run `train.start_from`, if the config names one."""
    if not config.train.start_from:
        return
    source = RunFolder(Path(config.train.start_from))
    stored = stored_weights(source, config.train.start_step)
    remedy = f"Give this run the model and the task's layout of train.start_from={source.path}."
    for model in models:
        load_into(model, stored.state["model"], remedy)


def write_setup(
    trainer: Trainer, folder: RunFolder, origin: Origin | None, ended_at: int | None
) -> None:
    """Write the config and the set-up of a run that begins, resumes or is trained on.

    A new folder gets its config first, which marks it as ours. A run that is trained on gets it
    last, so that after a kill in between it is still the finished run that it was.
    """
    config = cast(StoredConfig, asdict(trainer.config))
    if not folder.config_file.exists():
        folder.write_config(config)
    ends = {ended_at} if ended_at else set()
    with suppress(UserError):  # A new run has no set-up, and a damaged one is replaced.
        before = folder.read_setup()
        origin = before["origin"] or origin
        ends.update(before["extended_from"])
    folder.write_setup(_describe(trainer, origin, sorted(ends)))
    if ended_at:
        folder.write_config(config)


def _describe(trainer: Trainer, origin: Origin | None, extended_from: list[int]) -> Setup:
    config = trainer.config
    layout = trainer.task.layout
    description = asdict(trainer.task.description)
    paper = description.pop("paper")
    description.update(rivals=list(description["rivals"]), exact_for=trainer.task.exact_for)
    setup = Setup(
        kind="trained",
        family="custom" if source_of(config.task) else config.task.family,
        likelihood=likelihood_of(layout).name,
        classes=layout.classes or None,
        task=cast(TaskRecord, description),
        layout=cast(LayoutRecord, asdict(layout)),
        posterior=config.posterior,
        posterior_phrase=config.method.phrase,
        weights=sum(weight.numel() for weight in trainer.model.parameters()),
        references=trainer.cases.references,
        departures=_departures(config, paper),
        hardware=trainer.hardware_record,
        versions=versions(),
        origin=origin,
        extended_from=extended_from,
    )
    for source in filter(None, map(source_of, (config.task, config.model))):
        setup.update(cast(CodeDigests, source.digests))
    if edited_files():
        setup["edited_files"] = edited_files()
    return setup


def _departures(config: RunConfig, paper: dict[str, Setting]) -> list[Departure]:
    ours = config.flat()
    unused = config.model.unused_keys if isinstance(config.model, ModelConfig) else []
    return [
        Departure(key=key, here=ours[key], paper=value)
        for key, value in paper.items()
        if key in ours and key not in unused and ours[key] != value
    ]
