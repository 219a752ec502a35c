"""A fingerprint changes with every cause of a result, and with nothing else."""

import importlib
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import iclscope
from iclscope.errors import UserError
from iclscope.identity import fingerprint, imported_files

BACKBONE = """
from torch import nn
{top}

class Mixer(nn.Module):
    def __init__(self, width: int):
        super().__init__()
        self.mix = nn.Linear(width, width)

    def forward(self, x):
        {inside}
        return x + scaled(self.mix(x))
"""
SMALL = ["train.steps=2", "train.warmup=1", "task.length=8", "model.width=8", "readings.prompts=8"]


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A user's folder, whose modules are forgotten afterwards."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path)])
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    Path("parts").mkdir()
    Path("parts/__init__.py").touch()
    Path("parts/gain.py").write_text("GAIN = 1.0\n")
    Path("parts/scale.py").write_text("from .gain import GAIN\ndef scaled(x): return GAIN * x\n")
    yield tmp_path
    forget()


def forget():
    for name in ("mixer", "parts", "parts.gain", "parts.scale"):
        sys.modules.pop(name, None)
    importlib.invalidate_caches()


def test_causes_that_differ_have_different_fingerprints():
    causes = [1, 1.0, "1", True, [1], [[1]], {1}, {1: 1}, ["ab", "c"], ["a", "bc"], None, []]
    causes += [torch.zeros(2), torch.zeros(1, 2), torch.zeros(2).int(), torch.ones(2)]
    assert len(set(map(fingerprint, causes))) == len(causes)
    assert fingerprint({"a": 1, "b": 2}) == fingerprint({"b": 2, "a": 1})
    with pytest.raises(TypeError, match="no fingerprint"):
        fingerprint(object())


def test_a_file_is_known_by_its_bytes_and_not_its_name(tmp_path):
    for name, text in (("a", "same"), ("b", "same"), ("c", "other")):
        (tmp_path / name).write_text(text)
    assert fingerprint(tmp_path / "a") == fingerprint(tmp_path / "b") != fingerprint(tmp_path / "c")


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model[0].weight.data[0].add_(1e-6),
        lambda model: model[1].running_mean.add_(1),
        lambda model: setattr(model[1], "eps", 0.1),
        lambda model: model.__setitem__(2, nn.Tanh()),
        lambda model: model[0].register_forward_hook(lambda _, __, out: -out),
    ],
)
def test_a_model_is_known_by_all_that_decides_its_output(change):
    def made():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Sigmoid())

    model = made()
    assert fingerprint(model) == fingerprint(made().eval())
    change(model)
    assert fingerprint(model) != fingerprint(made())


def test_imports_are_followed_without_being_run_and_libraries_are_not(project):
    Path("parts/__init__.py").write_text("raise SystemExit\n")
    Path("main.py").write_text("import json, torch\ndef f():\n    from parts import scale\n")
    assert list(imported_files(project / "main.py")) == ["parts", "parts.gain", "parts.scale"]


@pytest.mark.slow
@pytest.mark.parametrize("given", ["by name", "by name, importing late", "as a class"])
def test_a_run_does_not_resume_once_a_module_that_it_imports_has_changed(project, undrawn, given):
    line = "from parts.scale import scaled"
    top, inside = ("", line) if "late" in given else (line, "")
    Path("mixer.py").write_text(BACKBONE.format(top=top, inside=inside))

    def run(*settings):
        forget()
        model = "mixer.py:Mixer" if "name" in given else importlib.import_module("mixer").Mixer
        settings = [*SMALL, "readings.probes=false", *settings]
        return iclscope.run("urn", settings, model=model, out="run", progress=False)

    run()
    Path("unrelated.py").write_text("GAIN = 3\n")
    assert run("train.steps=3").summary["steps"] == 3
    Path("parts/gain.py").write_text("GAIN = -1.0\n")
    with pytest.raises(UserError, match=r"parts\.gain, which .* uses, has changed since"):
        run("train.steps=4")


def test_a_class_is_known_by_the_constants_that_it_names(project):
    def of(gain, other):
        Path("mixer.py").write_text(
            f"GAIN, OTHER = {gain}, {other}\nclass M:\n    def f(self):\n        return GAIN\n"
        )
        forget()
        return fingerprint(importlib.import_module("mixer").M)

    assert of(1, 1) == of(1, 2) != of(2, 1)
