from collections import Counter
from itertools import product

import pytest
import torch

from iclscope.tasks.modular.config import ModularConfig
from iclscope.tasks.modular.task import ModularTask

P = 7
SPLITS = {
    "train": ("seen", "seen"),
    "id_val": ("seen", "held_out"),
    "ood_train": ("held_out", "seen"),
    "ood_val": ("held_out", "held_out"),
}


def make(**keys):
    return ModularTask(ModularConfig(**{"p": P, "tasks": 20, "examples": 14, **keys}), seed=3)


def rng(seed=0, device="cpu"):
    return torch.Generator(device).manual_seed(seed)


def unpack(task, prompts):
    """Each prompt's task and inputs, recovered from its tokens by trying every task."""
    inputs, _ = task.codec.decode(prompts.tokens)
    for pairs, answers in zip(inputs.tolist(), prompts.targets.tolist(), strict=True):
        (fits,) = (
            a * P + b
            for a, b in product(range(P), repeat=2)
            if all((a * x + b * y) % P == z for (x, y), z in zip(pairs, answers, strict=True))
        )
        yield fits, [x * P + y for x, y in pairs]


@pytest.mark.parametrize("layout", ["packed", "tokens"])
@pytest.mark.parametrize("balanced", [False, True])
@pytest.mark.parametrize("augmented", [False, True])
def test_no_held_out_task_or_input_reaches_a_training_batch(layout, balanced, augmented, device):
    task = make(layout=layout, balanced=balanced, parallelograms=augmented)
    trained = [item for n in range(8) for item in unpack(task, task.batch(64, rng(n, device)))]
    scored = list(unpack(task, task.condition("ood_val", 512, rng()).prompts))
    tasks, inputs = {t for t, _ in trained}, {i for _, pairs in trained for i in pairs}
    held_out_tasks, held_out_inputs = {t for t, _ in scored}, {pairs[-1] for _, pairs in scored}
    assert not tasks & held_out_tasks
    assert not inputs & held_out_inputs
    assert (len(tasks), len(held_out_tasks), len(inputs), len(held_out_inputs)) == (20, 29, 39, 10)


@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.parametrize("context", ["seen", "held_out"])
def test_a_split_draws_from_its_pools_and_never_repeats_the_query(split, context):
    task = make(context=context)
    task_side, input_side = SPLITS[split]
    queries = set(getattr(task.inputs, input_side).tolist())
    examples = set(task.inputs.seen.tolist()) if context == "seen" else queries
    for fits, (*before, query) in unpack(task, task.condition(split, 200, rng()).prompts):
        assert fits in getattr(task.tasks, task_side)
        assert query in queries
        assert query not in before
        assert set(before) <= examples
        assert len(set(before)) == min(13, len(examples - {query}))


def test_repeats_can_be_allowed():
    task = make(context="held_out", repeats=True)
    inputs, _ = task.codec.decode(task.condition("ood_val", 4000, rng()).prompts.tokens)
    repeated = (inputs[:, :-1] == inputs[:, -1:]).all(-1).any(-1).float().mean()
    assert repeated == pytest.approx(1 - 0.9**13, abs=0.03)


def test_a_balanced_batch_pairs_every_task_with_the_same_sequences():
    task = make(balanced=True)
    prompts = [(fits, tuple(pairs)) for fits, pairs in unpack(task, task.batch(60, rng()))]
    assert set(Counter(fits for fits, _ in prompts).values()) == {3}
    assert len({pairs for _, pairs in prompts}) == 3
    assert len(set(prompts)) == 60


def test_the_layouts_written_out():
    inputs, answers = torch.tensor([[[1, 2], [3, 4], [5, 6]]]), torch.tensor([[0, 2]])
    flat, packed = (
        make(layout=name).codec.encode(inputs, answers) for name in ("tokens", "packed")
    )
    assert flat[0, :, 0].tolist() == [1, 2, 0, 3, 4, 2, 5, 6]
    assert flat[0, make(layout="tokens").layout.answers, 0].tolist() == [2, 4, 6]
    assert packed[0].tolist() == [[1, 2, 7, 7, 7], [3, 4, 1, 2, 0], [5, 6, 3, 4, 2]]


def test_noise_replaces_context_answers_and_leaves_the_targets_clean():
    task = make()
    clean, noisy = (task.condition("ood_val", 2000, rng(), noise=q).prompts for q in (0, 0.4))
    assert torch.equal(clean.targets, noisy.targets)
    changed = task.codec.decode(noisy.tokens)[1] != clean.targets[:, :-1]
    assert changed.float().mean() == pytest.approx(0.4 * (1 - 1 / P), abs=0.01)


def test_training_noise_is_in_the_context_and_the_targets_alike():
    task = make(noise=0.5)
    noisy, clean = task.batch(1000, rng()), make().batch(1000, rng())
    assert torch.equal(task.codec.decode(noisy.tokens)[1], noisy.targets[:, :-1])
    assert (noisy.targets != clean.targets).float().mean() == pytest.approx(3 / P, abs=0.02)


def test_no_ratio_marks_queries_off_every_line_through_a_context_input():
    task = make(examples=5)
    prompts = task.condition("ood_train", 300, rng()).prompts
    expected = [
        all((x, y) == (0, 0) or (x * v - y * u) % P for x, y in before) and (u, v) != (0, 0)
        for *before, (u, v) in task.codec.decode(prompts.tokens)[0].tolist()
    ]
    assert prompts.subsets["no_ratio"].tolist() == [bool(e) for e in expected]
    assert 0 < sum(expected) < 300
