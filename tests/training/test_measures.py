"""Reading, editing and measuring a stored run's model."""

import errno
import gc
import math
import shutil
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import iclscope
from iclscope.errors import UserError


@pytest.fixture
def run(finished):
    return iclscope.load_run(finished.path)


@pytest.fixture
def unreported(monkeypatch):
    monkeypatch.setattr("iclscope.report.page.write_report", lambda *_: None)


def held_out_loss(model, task):
    return iclscope.evaluate(model, task)["ood_val"]["loss"]


def test_sites_are_read_and_edited_at_the_step_that_is_asked_for(run):
    tokens = run.task.sample("train", 3).tokens
    early, late = run.activations(tokens, step=4), run.activations(tokens)
    assert_close(early["embedding"], run.model(4).embedding(tokens))
    assert not torch.equal(early["embedding"], late["embedding"])
    with run.patched({"embedding": lambda _: late["embedding"]}, step=4) as model:
        hybrid = run.model(4)
        hybrid.embedding = run.model().embedding
        assert_close(model(tokens), hybrid(tokens))
    assert_close(model(tokens), run.model(4)(tokens))


def test_the_untrained_model_is_that_of_step_0_and_needs_no_weights(run, finished):
    first = run.model(0).state_dict()
    shutil.rmtree(finished.weights)
    assert_close(run.untrained_model().state_dict(), first)


@pytest.mark.slow
def test_a_measure_is_stored_and_drawn_beside_eu(run, finished, undrawn):
    name = "<b>$x$ / ../loss"
    losses = run.measure(name, held_out_loss)
    stored = finished.read()
    expected = dict(zip(stored.steps, stored.series("ood_val", "loss"), strict=True))
    assert losses == pytest.approx(expected, rel=1e-5)
    epistemic, own = iclscope.load_run(finished.path).figure("measures").axes
    assert list(epistemic.lines[1].get_ydata()) == stored.series("ood_val", "epistemic")
    assert own.get_title("left") == name
    assert own.lines[0].get_xydata().tolist() == [list(point) for point in losses.items()]
    page = finished.report.read_text(encoding="utf-8")
    assert "<em>&lt;b&gt;$x$ / ../loss</em>" in page


@pytest.mark.usefixtures("unreported")
def test_a_name_is_replaced_in_its_place_and_any_kind_of_number_will_do(run, finished):
    for name, value in [("a", 1), ("b", np.float32(0.5)), ("a", torch.ones(1, requires_grad=True))]:
        run.measure(name, lambda model, task, value=value: 2 * value)
    run.measure("a", lambda model, task: 3)
    assert [(own["name"], own["values"]) for own in finished.read().measures] == [
        ("a", [3.0] * 4),
        ("b", [1.0] * 4),
    ]


@pytest.mark.usefixtures("unreported")
def test_one_model_is_held_at_a_time_and_each_meets_the_same_noise(run):
    models = []

    def others_alive_plus_noise(model, task):
        gc.collect(0)
        models.append(weakref.ref(model))
        return sum(earlier() is not None for earlier in models[:-1]) + torch.rand(())

    state = torch.get_rng_state()
    (value,) = set(run.measure("alive", others_alive_plus_noise).values())
    assert 0 < value < 1
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("name", "function", "message"),
    [
        (" ", held_out_loss, "one line of text"),
        ("two\nlines", held_out_loss, "one line of text"),
        ("n" * 81, held_out_loss, "at most 80"),
        (held_out_loss, "loss", "name is a function"),
        ("a", 0.5, "function is a float"),
        ("a", lambda *_: None, "At step 0, the function of 'a' returned None"),
        ("a", lambda *_: "0.5", "one real number"),
        ("a", lambda *_: math.nan, "a finite number"),
        ("a", lambda model, _: model.head.weight, r"shape \(5, 16\)"),
    ],
)
def test_a_bad_measure_is_explained_and_stores_nothing(run, finished, name, function, message):
    with pytest.raises(UserError, match=message):
        run.measure(name, function)
    assert not finished.measures_file.exists()


def test_a_folder_that_cannot_take_a_measure_is_refused_before_any_work(run, finished, monkeypatch):
    with finished.lock(), pytest.raises(UserError, match="Another process is writing"):
        run.measure("a", pytest.fail)
    with pytest.raises(UserError, match="no model"):
        iclscope.Run(Path(__file__).parents[1] / "runs/format-1/monitor").measure("a", pytest.fail)

    finished.measures_file.write_text('{"format_version": 2, "measures": [{"name": "a"}]}')
    with pytest.raises(UserError, match=r"measures\.json is not as iclscope wrote it.*Delete it"):
        run.measure("a", pytest.fail)
    finished.measures_file.unlink()

    shutil.rmtree(finished.weights)
    shutil.rmtree(finished.checkpoints)
    with pytest.raises(UserError, match="holds no weights"):
        run.measure("a", pytest.fail)

    def read_only(**_):  # Permissions would not stop root.
        raise OSError(errno.EROFS, "Read-only file system")

    monkeypatch.setattr("iclscope.training.run.TemporaryFile", read_only)
    with pytest.raises(UserError, match="is read-only"):
        run.measure("a", pytest.fail)
