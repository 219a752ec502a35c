import json

import pytest
import yaml

from iclscope import checking
from iclscope.training.recipes import parse_overrides


@pytest.fixture
def recipe(tiny, tmp_path, monkeypatch, short_probes):
    monkeypatch.setattr(checking, "_SHORT", ("train.steps=4", "readings.every=2"))
    monkeypatch.setattr(checking, "typical_seconds", lambda work, *_: [work(), 0.5][1])
    (path := tmp_path / "small.yaml").write_text(yaml.safe_dump(parse_overrides(tiny)))
    return path


@pytest.mark.slow
def test_every_check_passes_and_prints_as_a_table(cli, recipe, device):
    result = cli("check", recipe, "--device", device)
    rows = [line.split(" | ") for line in result.out.splitlines() if " | passed" in line]
    assert result.status == 0, result.out
    names = {row[0].removeprefix("| ").rpartition(":")[0] for row in rows}
    assert names == {str(recipe), "laplace", "ivon", "resuming", "rollouts", "audit"}
    assert "| 500 ms | 6.0 s |" in result.out


@pytest.mark.slow
def test_a_wrong_kernel_and_a_crash_both_fail_and_the_rest_go_on(cli, recipe, monkeypatch):
    monkeypatch.setattr("iclscope.training.compiling.kernels_for", lambda _: None)
    monkeypatch.setattr("iclscope.training.compiling.multiply", lambda x, w: 1.5 * x @ w.T)
    monkeypatch.setattr(checking, "train", lambda *_: 1 / 0)
    result = cli("check", recipe, "--device", "cpu", "--json")
    found = {check["name"]: check for check in json.loads(result.out)["checks"]}
    assert result.status == 1
    assert found[f"{recipe}: gradient in float32"]["result"] == "failed"
    assert found["resuming"]["note"].startswith("ZeroDivisionError")
    assert found["audit: probabilities"]["result"] == "passed"


def test_a_device_that_is_not_there_is_refused(refusal):
    assert "cuda:99 is not available" in refusal("check", "--device", "cuda:99")
