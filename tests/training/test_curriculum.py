from pathlib import Path

import pytest
import torch
from torch import nn

from iclscope.checking import _StopsHalfway
from iclscope.runs.checkpoints import load_checkpoint
from iclscope.runs.folder import RunFolder
from iclscope.tasks.modular.config import ModularConfig
from iclscope.tasks.modular.task import ModularTask
from iclscope.training.curriculum import CurriculumSchedule
from iclscope.training.loop import train


class Pupil(nn.Module):
    """It answers as the exact predictor does once it `knows`, and until then always says 0."""

    def __init__(self, task):
        super().__init__()
        self.exact, self.knows = task.exact["generalising"], False

    def forward(self, tokens, query_only):
        return self.exact(tokens).exp() * self.knows


@pytest.mark.slow
@pytest.mark.parametrize("lessons", ["ratio", "axes", "pairs"])
@pytest.mark.parametrize(("mastery", "waited"), [(0.9, 60), (None, 0)])
def test_the_lessons_wait_for_the_model(lessons, mastery, waited):
    config = ModularConfig(p=7, tasks=40, curriculum=100, lessons=lessons, mastery=mastery)
    pace = CurriculumSchedule(task := ModularTask(config, 0), pupil := Pupil(task))
    for step in range(1, 162):
        pupil.knows = step > 60
        batch = pace.batch(step, 4, torch.Generator().manual_seed(step))
    assert pace.waited == waited
    assert batch.tokens.shape[:2] == (4, config.examples)


@pytest.mark.slow
@pytest.mark.usefixtures("short_probes")
def test_a_run_that_has_waited_resumes_at_the_same_lesson(tiny_config, tmp_path):
    keys = "task.curriculum=40 task.mastery=0.99 train.steps=50 readings.every=25"
    config, whole, broken = (
        tiny_config(*keys.split()),
        *map(RunFolder, (tmp_path / n for n in "ab")),
    )
    train(config, whole)
    with pytest.raises(InterruptedError):
        train(config, broken, _StopsHalfway())
    train(config, broken)
    first, second = (load_checkpoint(folder.checkpoints).state for folder in (whole, broken))
    assert first["waited"] == second["waited"] == 40
    torch.testing.assert_close(first["model"], second["model"], atol=0, rtol=0)


@pytest.mark.slow
def test_a_run_without_probes_is_finished_without_them(ask, tiny):
    for _ in range(2):
        record = ask("sweep", "grok", *tiny, "readings.probes=false", "--workers", 0, "--out", "s")
    (entry,) = record["runs"]
    assert (entry["status"], RunFolder(Path(entry["dir"])).read().probes) == ("finished", {})
