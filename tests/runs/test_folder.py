import shutil
from pathlib import Path

import pytest

from iclscope.errors import UserError
from iclscope.runs.checkpoints import load_checkpoint
from iclscope.runs.folder import RunFolder
from iclscope.training.loop import train
from iclscope.training.recipes import load_config
from iclscope.training.stored import stored_config


@pytest.mark.parametrize("suffix", ["safetensors", "json"])
def test_a_truncated_checkpoint_is_named_and_its_remedy_works(
    finished, tiny_config, outcome, suffix
):
    expected, path = outcome(finished), finished.checkpoints / f"step-00000012.{suffix}"
    path.write_bytes(path.read_bytes()[:500])
    with pytest.raises(UserError, match=rf"{path.name} is truncated.*delete it.*from step 8"):
        train(tiny_config(), finished)
    path.unlink()
    train(tiny_config(), finished)
    assert outcome(finished) == expected


def test_a_flipped_bit_in_a_checkpoint_is_noticed(finished):
    path = finished.checkpoints / "step-00000012.safetensors"
    content = bytearray(path.read_bytes())
    content[-1] ^= 1
    path.write_bytes(content)
    with pytest.raises(UserError, match="damaged"):
        load_checkpoint(finished.checkpoints)


def test_the_last_two_checkpoints_are_kept(finished):
    assert {path.stem for path in finished.checkpoints.glob("step-*")} == {
        "step-00000008",
        "step-00000012",
    }


@pytest.mark.parametrize(
    "name", ["metrics.jsonl", "summary.json", "setup.json", "probes/noise.json"]
)
def test_a_damaged_result_is_named_and_can_be_rebuilt(finished, tiny_config, name):
    expected, path = finished.read(), finished.path / name
    lines = path.read_text().splitlines(keepends=True)
    path.write_text("".join(lines[:-2]))
    with pytest.raises(UserError, match=f"{path.name} is truncated.*iclscope run"):
        finished.read()
    path.unlink()
    train(tiny_config(), finished)
    assert finished.read() == expected


@pytest.mark.parametrize("name", ["config.yaml", "summary.json", "setup.json"])
def test_a_newer_format_is_refused(finished, name):
    path = finished.path / name
    path.write_text(path.read_text().replace(": 2", ": 9", 1))
    with pytest.raises(UserError, match=r"format_version 9.*Upgrade"):
        finished.read()


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("summary.json", '"steps": 12', '"steps": "12"'),
        ("summary.json", '"eu_peak"', '"peak"'),
        ("setup.json", '"held_out": "ood_val"', '"held_out": null'),
        ("setup.json", '"threads"', '"cores"'),
        ("metrics.jsonl", '"step": 0', '"step": [0]'),
        ("probes/context.json", '"aleatoric"', '"au"'),
        ("config.yaml", "  p: 5", "  p: five"),
        ("config.yaml", "seed: 0", "seed: zero"),
        ("summary.json", '"eu_collapse": null', '"eu_collapse": 5'),
        ("setup.json", '"kind": "trained"', '"kind": "other"'),
        ("setup.json", '"seen": "train"', '"seen": "training"'),
        ("metrics.jsonl", '"kl_memorising": ', '"kl_memorising": "none", "was": '),
        ("probes/noise.json", '"rows": [', '"rows": [], "were": ['),
    ],
)
def test_an_edited_record_is_explained(finished, refusal, undrawn, name, old, new):
    path = finished.path / name
    path.write_text(path.read_text().replace(old, new))
    assert f"{path} is not as iclscope wrote it" in refusal("show", finished.path)


def test_what_any_release_wrote_says_what_kind_of_run_it_is():
    root = Path(__file__).parent
    runs = {
        str(path.parent.relative_to(root)): RunFolder(path.parent).read()
        for path in root.glob("format-*/**/setup.json")
    }
    kinds = {n: (r.setup["kind"], r.family, r.setup["likelihood"]) for n, r in runs.items()}
    assert kinds["format-1/laplace"] == ("trained", "modular", "categorical")
    assert kinds["format-1/sweep/runs/tiny_seed=0"] == ("trained", "regression", "gaussian")
    assert kinds["format-2/ivon"] == ("trained", "urn", "categorical")
    assert kinds["format-1/monitor"] == ("monitored", None, "categorical")
    assert kinds["format-2/monitor/run"] == ("monitored", None, "gaussian")
    for run in runs.values():
        assert run.last["phase"] == run.summary["phase"]
        assert run.last["reason"] == run.summary["reason"]


def test_a_stored_config_reads_back_in_its_types(finished, tiny_config):
    settings = finished.read().settings
    assert {k: (v, type(v)) for k, v in settings.items()} == {
        k: (v, type(v)) for k, v in tiny_config().flat().items()
    }
    monitor = RunFolder(Path(__file__).parent / "format-1/monitor").read_config()["monitor"]
    assert (monitor["head"], monitor["samples"], monitor["every"]) == ("0", 16, None)


def test_a_format_1_run_can_be_stopped_before_its_next_reading(tmp_path, interrupt_at):
    folder = RunFolder(shutil.copytree(Path(__file__).parent / "format-1/laplace", tmp_path / "r"))
    with pytest.raises(KeyboardInterrupt):
        train(stored_config(folder), folder, interrupt_at(5))
    run = folder.read()
    assert (run.summary["steps"], run.summary["phase"], run.steps) == (6, "untrained", [0, 4])


def test_a_migrated_run_can_go_back_to_the_checkpoint_of_its_release(tmp_path, interrupt_at):
    folder = RunFolder(shutil.copytree(Path(__file__).parent / "format-2/ivon", tmp_path / "r"))
    before = folder.read().rows
    with pytest.raises(KeyboardInterrupt):
        train(load_config(str(folder.config_file), ["train.steps=8"]), folder, interrupt_at(5))
    for path in sorted(folder.checkpoints.glob("*.json"))[1:]:
        path.unlink()
    # Ctrl-C after step 5 stops at 6, so the checkpoint before is the release's.
    checkpoint = load_checkpoint(folder.checkpoints)
    assert checkpoint.step == 4
    assert [row["loss"] for row in checkpoint.rows] == [row["loss"] for row in before]


def test_an_edited_config_is_not_taken_for_the_checkpoints(finished, refusal):
    path = finished.config_file
    path.write_text(path.read_text().replace("layers: 2", "layers: 1"))
    assert "does not fit the model" in refusal("probe", finished.path, "noise")
    assert "does not fit the model" in refusal("run", path, "--out", finished.path)


def test_a_folder_that_went_through_windows_reads_the_same(finished):
    expected = finished.read()
    for pattern in ("*.json", "*.jsonl", "*.yaml"):
        for path in finished.path.rglob(pattern):
            path.write_bytes(path.read_text().replace("\n", "\r\n").encode("utf-8-sig"))
    assert finished.read() == expected
    assert load_checkpoint(finished.checkpoints).rows == expected.rows


def test_a_folder_of_other_files_is_left_alone(tmp_path):
    (tmp_path / "report.html").write_text("mine")
    with pytest.raises(UserError, match="not a run folder"), RunFolder(tmp_path).lock():
        pass
    assert [path.name for path in tmp_path.iterdir()] == ["report.html"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["laplace", "ivon"])
@pytest.mark.usefixtures("short_probes", "undrawn", "unshaped")
def test_runs_stored_in_format_1_still_open_resume_and_probe(cli, tmp_path, name):
    """The stored runs were stopped at step 4 of 8. They must never be regenerated."""
    path = shutil.copytree(Path(__file__).parent / "format-1" / name, tmp_path / name)
    folder = RunFolder(path)
    stored = folder.read().rows
    assert cli("show", path).status == 0
    assert f"{stored[-1]['loss']:.3f}" in cli("probe", path, "noise", "--values", 0).out
    assert cli("run", folder.config_file, "--out", path).status == 0
    assert folder.read().rows[: len(stored)] == stored
    assert folder.read().steps == [0, 4, 8]


def test_a_monitors_folder_in_format_1_still_opens(cli, undrawn, tmp_path):
    path = shutil.copytree(Path(__file__).parent / "format-1" / "monitor", tmp_path / "monitor")
    final = RunFolder(path).read().rows[-1]
    assert f"{final['doubt']:.3f}" in cli("show", path).out
    (path / "metrics.jsonl").write_text("{")
    assert "The Monitor writes it again" in cli("show", path).err
