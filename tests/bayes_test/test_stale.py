"""The same folder never answers for a model that has changed."""

from pathlib import Path

import pytest

import iclscope

pytestmark = pytest.mark.usefixtures("undrawn_diagnosis", "unshaped")

QUICK = {"prompts": 8, "rollouts": 0}
BACKBONE = """
from torch import nn

class Mean(nn.Module):
    def __init__(self, width: int):
        super().__init__()
        self.mix = nn.Linear(width, width)

    def forward(self, x):
        return x + self.mix(x.cumsum(1))
"""


@pytest.fixture
def notices(tmp_path, monkeypatch):
    """Check that a folder gives fresh numbers after a change, and reuses its own before one."""
    monkeypatch.chdir(tmp_path)

    def check(test, change):
        before, stages = test(out="kept").summary["rows"], []
        assert test(out="kept", say=stages.append).summary["rows"] == before
        assert [line for line in stages if line.startswith("Testing")] == []
        change()
        assert before != test(out="kept").summary["rows"] == test().summary["rows"]

    return check


def edit(file, old, new):
    text = Path(file).read_text(encoding="utf-8")
    assert old in text
    Path(file).write_text(text.replace(old, new), encoding="utf-8")


@pytest.mark.slow
def test_another_adapter(notices, build, bytewise):
    peft = pytest.importorskip("peft")
    settings = {"target_modules": ["c_attn"], "init_lora_weights": False, "fan_in_fan_out": True}
    tuned = peft.get_peft_model(build(), peft.LoraConfig(**settings), adapter_name="one")
    tuned.add_adapter("two", peft.LoraConfig(**settings))
    notices(
        lambda **more: iclscope.bayes(tuned, "urn", tokenizer=bytewise, length=8, **QUICK, **more),
        lambda: tuned.set_adapter("two"),
    )


@pytest.mark.slow
def test_an_edited_config(notices, gpt, bytewise):
    gpt.save_pretrained("lm")
    bytewise.save_pretrained("lm")
    notices(
        lambda **more: iclscope.bayes("lm", "urn", length=8, **QUICK, **more),
        lambda: edit("lm/config.json", '"gelu_new"', '"relu"'),
    )


@pytest.mark.slow
@pytest.mark.usefixtures("undrawn", "short_probes")
def test_an_edited_backbone(notices, tiny_untasked):
    Path("mean.py").write_text(BACKBONE, encoding="utf-8")
    keys = [key for key in tiny_untasked if not key.startswith("model.heads")]
    keys += ["task.length=8", "task.tasks=2", "train.steps=1", "readings.rollouts=2"]
    iclscope.run("urn", keys, model="mean.py:Mean", out="run", progress=False)
    notices(
        lambda **more: iclscope.bayes(
            iclscope.load_run("run", model="mean.py:Mean"), **QUICK, **more
        ),
        lambda: edit("mean.py", "x + self", "x - self"),
    )
