import pytest
import torch

from iclscope.tasks.modular.config import ModularConfig
from iclscope.tasks.modular.splits import parallelograms, split_inputs, split_tasks


@pytest.mark.parametrize("augmented", [False, True])
def test_pools_partition_the_grid(augmented):
    config = ModularConfig(p=7, tasks=20, input_fraction=0.6, parallelograms=augmented)
    for pools, seen in ((split_tasks(config, 0), 20), (split_inputs(config, 0), 29)):
        assert len(pools.seen) == seen
        assert sorted(torch.cat(pools).tolist()) == list(range(49))


def test_the_seed_chooses_the_split():
    config = ModularConfig()
    for split in (split_tasks, split_inputs):
        assert torch.equal(split(config, 1).seen, split(config, 1).seen)
        assert set(split(config, 1).seen.tolist()) != set(split(config, 2).seen.tolist())


@pytest.mark.parametrize(
    ("p", "count", "seeds"), [(7, 8, 100), (7, 9, 20), (8, 16, 5), (29, 64, 2)]
)
def test_parallelograms_end_and_are_disjoint_however_full_the_grid(p, count, seeds):
    for seed in range(seeds):
        corners = parallelograms(p, count, torch.Generator().manual_seed(seed))
        assert corners.unique().numel() == 4 * count
        for four in corners.tolist():
            rows, columns = {task // p for task in four}, {task % p for task in four}
            assert len(rows) == len(columns) == 2
