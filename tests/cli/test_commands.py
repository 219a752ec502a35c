import errno
import io
import json
import os

import pytest


def strict(text):
    return json.loads(text, parse_constant=lambda name: pytest.fail(f"{name} is not JSON"))


@pytest.mark.slow
@pytest.mark.usefixtures("unprinted")
def test_run_writes_the_folder_and_show_repeats_its_result(cli, tiny, tmp_path):
    ran = cli("run", "grok", *tiny, "--out", "run", "--json")
    result = strict(ran.out)
    assert (ran.status, result["steps"], result["phase"]) == (0, 12, "untrained")
    assert set(result["events"]) == {"eu_peak", "eu_collapse", "accuracy_90"}
    assert list(result["final"]) == ["train", "id_val", "ood_train", "ood_val"]
    assert {"accuracy", "loss", "total", "aleatoric", "epistemic"} < set(result["final"]["train"])
    assert ran.err.index("Estimated time") < ran.err.index("12/12  ood_val accuracy")

    report = tmp_path / "run/report.html"
    page = report.read_bytes()
    report.unlink()
    assert strict(cli("show", "run", "--json").out) == result
    assert report.read_bytes() == page
    assert strict(cli("run", "grok", *tiny, "--out", "run", "--json").out) == result


@pytest.mark.slow
@pytest.mark.usefixtures("short_probes", "undrawn")
def test_a_terminal_gets_a_live_bar(cli, tiny, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    ran = cli("run", "grok", *tiny, "--json")
    assert all(part in ran.err for part in ("━", "accuracy", "EU", "left"))
    assert strict(ran.out)["dir"].startswith("runs")


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["context", "noise"])
def test_probe_repeats_the_sweep_that_the_run_stored(cli, finished, kind):
    assert strict(cli("probe", finished.path, kind, "--json").out) == finished.read().probes[kind]


def test_a_probe_of_the_unchanged_prompt_is_the_last_reading(cli, finished):
    probed = cli(
        "probe", finished.path, "context", "--values", "0,5", "--split", "id_val", "--json"
    )
    empty, full = strict(probed.out)["rows"]
    final = finished.read().summary["final"]["id_val"]
    assert (full["loss"], full["epistemic"]) == (final["loss"], final["epistemic"])
    assert empty["references"]["generalising"]["accuracy"] < 0.4
    assert full["references"]["generalising"]["accuracy"] == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run grok trian.steps=5", "Did you mean train.steps?"),
        ("run grok task.tasks=200", "Lower task.tasks or raise task.p."),
        ("run grok device=cuda:63", "not available"),
        ("run grok device=gpu", "Choose from auto"),
        ("run grk", "Did you mean grok?"),
        ("run broken.yaml", "not valid YAML at line 2"),
        ("run absent.yaml", "cannot be read"),
        ("run grok --out finished", "holds a different run"),
        ("run grok --out broken.yaml", "not a run folder"),
        ("run grok --out broken.yaml/inside", "Check the path"),
        ("show nowhere", "not a run folder"),
        ("probe finished nois", "Did you mean noise?"),
        ("probe finished context --values 9", "whole numbers from 0 to 5"),
        ("probe finished noise --values a", "not a list of numbers"),
        ("probe finished noise --split ood", "not a split"),
    ],
)
def test_a_mistake_gets_one_line_and_leaves_nothing_behind(
    cli, finished, tmp_path, arguments, message
):
    (tmp_path / "broken.yaml").write_text("seed: 1\n  task: 2\n")
    result = cli(*arguments.split(), "--json")
    assert (result.status, result.out, result.err.count("\n")) == (2, "", 1)
    assert message in result.err
    assert {path.name for path in tmp_path.iterdir()} == {"broken.yaml", "finished"}


@pytest.mark.slow
@pytest.mark.parametrize("keys", ["adamw.lr=1e30", "adamw.lr=1e30 readings.every=1"])
@pytest.mark.usefixtures("undrawn")
def test_a_loss_that_turns_nan_is_explained_and_the_readings_are_kept(cli, tiny, keys):
    result = cli("run", "grok", *tiny, *keys.split(), "--out", "run")
    assert result.status == 2
    assert result.err.count("Error") == 1
    assert "Lower muon.lr and adamw.lr" in result.err
    shown = cli("show", "run")
    assert shown.status == 0
    assert "unfinished" in shown.out


def test_a_full_disk_is_explained(cli, tiny, monkeypatch):
    def fill(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", fill)
    result = cli("run", "grok", *tiny)
    assert result.status == 1
    assert "No space left on device. Free some space" in result.err


def test_a_result_prints_where_the_output_is_not_unicode(cli, finished, undrawn, monkeypatch):
    monkeypatch.setattr("sys.stdout", pipe := io.TextIOWrapper(io.BytesIO(), "ascii"))
    assert cli("show", finished.path.rename("Δ")).status == 0
    pipe.flush()
    assert b"Report: \\u0394" in pipe.buffer.getvalue()
