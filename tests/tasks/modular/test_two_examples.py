import pytest
import torch

from iclscope.tasks.modular.config import ModularConfig
from iclscope.tasks.modular.curriculum import lines_of
from iclscope.tasks.modular.task import ModularTask

TASK = ModularTask(ModularConfig(p=7, tasks=40, examples=9, curriculum=1000, lessons="pairs"), 0)
AXES = ModularTask(ModularConfig(p=7, tasks=40, examples=32, curriculum=1000, lessons="axes"), 0)


def lesson(step, task=TASK):
    prompts = task.lesson(step, 64, torch.Generator().manual_seed(step))
    inputs, _ = task.codec.decode(prompts.tokens)
    return prompts, inputs[..., 0] * task.config.p + inputs[..., 1]


@pytest.mark.parametrize("task", [TASK, AXES], ids=["pairs", "axes"])
@pytest.mark.parametrize("step", [2, 12, 22, 100, 300, 380, 500, 600, 1000])
def test_a_lesson_holds_only_seen_tasks_and_seen_inputs(step, task):
    prompts, pairs = lesson(step, task)
    assert torch.isin(pairs, task.inputs.seen).all()
    a, b = task.tasks.seen // 7, task.tasks.seen % 7
    outputs = (pairs[..., None] // 7 * a + pairs[..., None] % 7 * b) % 7
    assert (outputs == prompts.targets[..., None]).all(1).any(-1).all()


@pytest.mark.parametrize(("step", "axes"), [(100, 2), (300, 2), (380, 1), (600, 1), (1000, 1)])
def test_after_the_first_stage_no_answer_can_be_copied(step, axes):
    lines = lines_of(lesson(step)[1], 7)
    assert all(len(set(row)) == len(row) for row in lines.tolist())
    assert (lines[:, :-1] % 7 == 0).sum(1).min() == axes


@pytest.mark.parametrize(("step", "examples"), [(400, 4), (600, 7), (1000, 8)])
def test_both_axes_come_anywhere_before_the_query(step, examples):
    on_axis = lines_of(lesson(step, AXES)[1], 7) % 7 == 0
    assert (on_axis.sum(1) == 2).all()
    assert on_axis.any(0).tolist() == [True] * (examples - 1) + [False]


def test_the_units_come_before_their_multiples_and_are_reviewed():
    assert [len(lesson(step)[1][:, :2].unique()) > 2 for step in (100, 300, 303)] == [0, 1, 0]


def test_an_exam_leaves_out_the_queries_that_no_one_could_answer():
    prompts, pairs = lesson(2)
    lines = lines_of(pairs, 7)
    accuracy = TASK.accuracy(prompts, torch.nn.functional.one_hot(prompts.targets[:, -1], 7))
    assert accuracy.all()
    assert len(accuracy) == (lines[:, :-1] == lines[:, -1:]).any(1).sum() < len(lines)


@pytest.mark.parametrize("layout", ["packed", "tokens"])
@pytest.mark.parametrize("lessons", ["axes", "pairs"])
def test_a_lesson_never_outgrows_a_small_task(layout, lessons):
    config = ModularConfig(p=3, tasks=4, examples=6, layout=layout, curriculum=50, lessons=lessons)
    task = ModularTask(config, 0)
    assert {lesson(step, task)[1].shape[1] for step in range(1, 51)} == {3, 4}
