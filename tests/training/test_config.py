import re
from dataclasses import asdict
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from iclscope.errors import UserError
from iclscope.settings import flatten
from iclscope.training.recipes import RECIPES, default_folder, load_config

KEYS = list(flatten(asdict(load_config("grok"))))
FILE = "recipe: grok\n# café\nseed: 3\nadamw:\n  lr: 1e-3\nmodel:\n  tied: true\n"


def from_file(tmp_path, content):
    path = tmp_path / "run.yaml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_config(str(path))


@pytest.mark.parametrize(
    "content",
    [
        FILE,
        FILE.encode("utf-8-sig"),
        FILE.encode("utf-16"),
        FILE.encode("cp1252"),
        FILE.replace("\n", "\r\n"),
        FILE.replace("\n", "\r"),
        FILE.replace("\n", "  \n\n"),
        FILE.replace(" ", "\xa0"),
        FILE.upper(),
        "---\n" + FILE + "laplace:\n",
        "recipe: grok\nseed: '3'\nadamw.lr: .001\nmodel: {tied: Yes}",
    ],
)
def test_a_file_as_people_save_it_reads_like_the_overrides(tmp_path, content):
    expected = load_config("grok", ["seed=3", "adamw.lr=0.001", "model.tied=true"])
    assert (expected.seed, expected.adamw.lr, expected.model.tied) == (3, 0.001, True)
    assert from_file(tmp_path, content) == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("task:\n  p: 7\n tasks: 9\n", "not valid YAML at line 3"),
        ("task:\n\tp: 7\n", "spaces in place of tabs"),
        ("seed: 1\nseed: 2\n", "line 2 sets seed a second time"),
        ("task.p: 7\ntask:\n  p: 5\n", "task.p is set twice"),
        ("seed: [1, 2]\n", "holds a list"),
        ("", "holds no settings"),
        ("seed:\n", "seed has no value"),
        ("seed: !!python/name:os.getpid ''\n", "seed has no value"),
        ("format_version: 99\n", "Upgrade iclscope"),
        ("recipe: grk\n", "Did you mean grok?"),
        ("recipe:\n", "An empty name is not a recipe"),
        ("when: 3\n", "takes conditions"),
        ("when:\n  posterio=ivon:\n    seed: 1\n", "Did you mean posterior?"),
        ("when:\n  seed=5:\n    sede: 1\n", "Did you mean seed?"),
        ('task.mixture: "\\U99999999"', "in single quotes"),
        ("format_version: one\n", "no valid format_version"),
        ("a: &a\n  b: *a\n", "8 levels"),
        pytest.param("a: " + "{a: " * 5000, "8 levels", id="deep"),
        pytest.param("#" * 70_000, "over the limit", id="large"),
        (b"\x89PNG\0\0", "not text"),
    ],
)
def test_a_bad_file_is_explained(tmp_path, content, message):
    with pytest.raises(UserError, match=re.escape(message)):
        from_file(tmp_path, content)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("task.task=16", "Did you mean task.tasks?"),
        ("steps=10", "Did you mean train.steps?"),
        ("train=3", "is a section"),
        ("posterior=ivan", "Did you mean ivon?"),
        ("task.tasks=200", "more than the 121 tasks that exist for task.p=11"),
        ("task.tasks=121", "holds out none"),
        ("task.input_fraction=1.5", "above 0 and below 1"),
        ("task.input_fraction=0.999", "0 held out"),
        ("task.input_fraction=0,8", "not a finite number"),
        ("task.parallelograms=true task.tasks=10", "multiple of 4"),
        ("task.parallelograms=true task.tasks=104", "more than the 100 tasks"),
        ("train.steps=2.5", "not a whole number"),
        ("adamw.lr=nan", "not a finite number"),
        ("muon.lr=1e300", "too large for float32"),
        ("model.heads=5", "Make model.width a multiple of"),
        ("model.tied=maybe", "neither true nor false"),
        ("posterior=ivon train.optimizer=muon", "learned by the optimiser ivon"),
        ("train.steps=1e9", "Raise readings.every"),
        ("seed", "not KEY=VALUE"),
    ],
)
def test_a_bad_override_is_explained(overrides, message):
    with pytest.raises(UserError, match=re.escape(message)):
        load_config("grok", overrides.split())


def test_a_when_block_sits_between_its_file_and_what_comes_later(tmp_path):
    ivon = load_config("grok", ["posterior=ivon"])
    assert ivon.train.optimizer == "ivon"
    assert ivon.train.steps != load_config("grok").train.steps
    assert load_config("grok", ["train.steps=7", "posterior=ivon"]).train.steps == 7
    assert from_file(tmp_path, "recipe: grok\nposterior: ivon\n") == ivon
    assert from_file(tmp_path, "recipe: grok\nposterior: ivon\ntrain.steps: 7").train.steps == 7
    assert from_file(tmp_path, "when:\n  task.p=11.0:\n    seed: 4\n").seed == 4


@pytest.mark.slow
@given(st.sampled_from(KEYS), st.text(max_size=6) | st.floats().map(str) | st.integers().map(str))
def test_any_override_gives_a_config_or_a_message(key, value):
    try:
        config = load_config("grok", [f"{key}={value}"])
    except UserError as error:
        assert key in str(error)  # noqa: PT017
    else:
        assert list(flatten(asdict(config))) == KEYS


def test_a_path_may_begin_with_a_tilde_that_is_no_user():
    config = load_config("ginc", ["task.mixture=~$draft.json"])
    assert config.task.mixture == str(Path.cwd() / "~$draft.json")


def test_the_default_folder_follows_the_command():
    assert default_folder("grok", []) == Path("runs/grok")
    assert default_folder("a/b.yaml", ["seed=1", "device=cpu", "x=../"]) == Path(
        "runs/b_seed=1_x=..-"
    )


def test_the_defaults_are_grok_short(tmp_path):
    assert from_file(tmp_path, "seed: 0") == load_config("grok-short")


def test_every_key_is_documented():
    page = (Path(__file__).parents[2] / "docs/reference/keys.md").read_text(encoding="utf-8")
    keys = {key for recipe in RECIPES for key in flatten(asdict(load_config(recipe)))}
    assert [key for key in keys if f"`{key}=" not in page] == []
