from collections import Counter

import numpy as np
import pytest
import torch

from iclscope.errors import UserError
from iclscope.tasks.modular.config import ModularConfig
from iclscope.tasks.modular.curriculum import lines_of, stage_at
from iclscope.tasks.modular.task import ModularTask

CONFIG = ModularConfig(p=29, tasks=256, examples=128, curriculum=1000)


def lesson(task, step):
    prompts = task.lesson(step, 4, torch.Generator().manual_seed(step))
    inputs, _ = task.codec.decode(prompts.tokens)
    return inputs[..., 0] * task.config.p + inputs[..., 1], prompts.targets


@pytest.mark.parametrize("p", [2, 3, 7])
def test_two_inputs_share_a_line_when_one_is_a_multiple_of_the_other(p):
    pairs = torch.arange(1, p * p)
    x, y, lines = pairs // p, pairs % p, lines_of(pairs, p)
    assert torch.equal(lines[:, None] == lines, (x[:, None] * y - y[:, None] * x) % p == 0)


@pytest.mark.parametrize("step", [1, 31, 190, 500, 900, 1000])
def test_a_lesson_holds_only_seen_tasks_and_inputs_and_repeats_them_only_at_first(step):
    task = ModularTask(CONFIG, 0)
    pairs, answers = lesson(task, step)
    assert 0.8 * 4 * 128 < pairs.numel() <= 4 * 128
    assert torch.isin(pairs, task.inputs.seen).all()
    assert all(len(set(row)) == len(row) for row in pairs.tolist()) == (step > 30)
    a, b = task.tasks.seen // 29, task.tasks.seen % 29
    outputs = (pairs[..., None] // 29 * a + pairs[..., None] % 29 * b) % 29
    assert (outputs == answers[..., None]).all(1).any(-1).all()


def test_lessons_widen_from_one_line_to_the_tasks_own_prompts():
    task = ModularTask(CONFIG, 0)
    counts = {
        step: Counter(len(set(row)) for row in lines_of(lesson(task, step)[0], 29).tolist())
        for step in (30, 300, 1000)
    }
    assert set(counts[30]) == {1}
    assert 3 <= counts[300].most_common(1)[0][0] <= 6
    assert min(counts[1000]) > 24
    assert stage_at(1, CONFIG) == (pytest.approx(30), 128, False, False)


def test_lines_come_with_their_mirror_images_once_there_are_more_than_two():
    task = ModularTask(CONFIG, 0)

    def mirrored(steps):
        rows = [set(row) for step in steps for row in lines_of(lesson(task, step)[0], 29).tolist()]
        return np.mean([any(29 - line in row for line in row - {0, 29}) for row in rows])

    assert mirrored(range(100, 110)) < 0.06
    assert 0.45 < mirrored(range(220, 230)) < 0.65


def test_the_first_lessons_open_on_a_coordinate_of_one():
    task = ModularTask(CONFIG, 0)
    early, later = (lesson(task, step)[0][:, 0] for step in (300, 301))
    shares = [((first // 29 == 1) | (first % 29 == 1)).float().mean() for first in (early, later)]
    assert shares[0] > 0.65 > 0.2 > shares[1]


def test_lessons_favour_the_axes():
    task = ModularTask(CONFIG, 0)
    lines = torch.cat([lines_of(lesson(task, step)[0][:, 0], 29) for step in range(1, 11)])
    expected = 1 - 0.85**2 * 28 / 30
    assert (lines % 29 == 0).float().mean() == pytest.approx(expected, abs=0.04)


@pytest.mark.parametrize("layout", ["packed", "tokens"])
def test_a_lesson_never_outgrows_a_small_task(layout):
    task = ModularTask(ModularConfig(p=3, tasks=4, examples=9, layout=layout, curriculum=20), 0)
    assert {lesson(task, step)[0].shape[1] for step in range(1, 21)} <= set(range(2, 8))


def test_a_composite_modulus_has_no_curriculum():
    with pytest.raises(UserError, match="not prime"):
        ModularConfig(p=12, curriculum=10)
