import sys

import pytest

from iclscope.errors import UserError
from iclscope.training import memory
from iclscope.training.preparing import check_runnable
from iclscope.training.recipes import RECIPES, load_config


@pytest.fixture
def two_gigabytes(tmp_path, monkeypatch):
    """As in a container."""
    (tmp_path / "unlimited").write_text("max\n")
    (tmp_path / "limit").write_text("2000000000\n")
    monkeypatch.setattr(
        memory, "_CGROUP_FILES", [tmp_path / n for n in ("unlimited", "limit", "no")]
    )


@pytest.mark.parametrize(
    ("command", "key"),
    [
        ("grok model.width=4096", "model.width"),
        ("grok train.batch_size=65536", "train.micro_batch"),
        ("grok task.p=29 task.examples=256 readings.prompts=65536", "readings.prompts"),
        ("regression task.dim=64 task.examples=512 readings.prompts=65536", "readings.prompts"),
        ("regression task.dim=64 task.examples=512 laplace.prompts=65536", "laplace.prompts"),
        ("regression task.dim=256 train.batch_size=65536 train.micro_batch=1", "train.batch_size"),
    ],
)
def test_a_run_that_cannot_fit_is_refused_with_the_key_to_lower(two_gigabytes, command, key):
    recipe, *overrides = command.split()
    with pytest.raises(UserError, match=rf"cpu has 2\.0 GB for it\. Lower {key}"):
        check_runnable(load_config(recipe, ["device=cpu", *overrides]))


def test_the_laptop_recipes_are_not_refused(two_gigabytes):
    for recipe in (name for name in RECIPES if not name.endswith("-paper")):
        check_runnable(load_config(recipe, ["device=cpu"]))


@pytest.mark.skipif(sys.platform != "linux", reason="needs an address-space limit that holds")
def test_ulimit_counts(monkeypatch):
    monkeypatch.setattr("resource.getrlimit", lambda _: (10**9, -1))
    assert memory.host_memory() == 10**9
