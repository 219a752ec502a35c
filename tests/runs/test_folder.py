import shutil
from pathlib import Path

import pytest

from iclscope.errors import UserError
from iclscope.runs.checkpoints import load_checkpoint
from iclscope.runs.folder import RunFolder
from iclscope.training.loop import train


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
    ],
)
def test_an_edited_record_is_explained(finished, refusal, undrawn, name, old, new):
    path = finished.path / name
    path.write_text(path.read_text().replace(old, new))
    assert f"{path} is not as iclscope writes it" in refusal("show", finished.path)


@pytest.mark.parametrize("error", [KeyError, TypeError, ValueError, ZeroDivisionError])
def test_a_fault_of_ours_is_not_blamed_on_the_files(finished, cli, monkeypatch, error):
    def broken(run):
        raise error("ours")

    monkeypatch.setattr("iclscope.report.figures.trajectory", broken)
    with pytest.raises(error, match="ours"):
        cli("show", finished.path)


def test_what_any_release_wrote_has_its_shape(finished):
    stored = [path.parent for path in Path(__file__).parent.glob("format-*/**/setup.json")]
    assert len(stored) > 8
    for path in [*stored, finished.path]:
        RunFolder(path).check_shapes()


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


@pytest.mark.parametrize("name", ["laplace", "ivon"])
@pytest.mark.usefixtures("short_probes", "unprinted")
def test_runs_stored_in_format_1_still_open_resume_and_probe(cli, tmp_path, name):
    """The stored runs were stopped at step 4 of 8. They must never be regenerated."""
    path = shutil.copytree(Path(__file__).parent / "format-1" / name, tmp_path / name)
    folder = RunFolder(path)
    stored = folder.read().rows
    assert cli("show", path).status == 0
    assert f"{stored[-1]['loss']:.3f}" in cli("probe", path, "noise", "--values", 0).out
    assert cli("run", folder.config_file, "--out", path).status == 0
    assert folder.read().rows[: len(stored)] == stored
    assert folder.read().series("train", "step") == [0, 4, 8]


def test_a_monitors_folder_in_format_1_still_opens(cli, undrawn, tmp_path):
    path = shutil.copytree(Path(__file__).parent / "format-1" / "monitor", tmp_path / "monitor")
    final = RunFolder(path).read().rows[-1]
    assert f"{final['doubt']:.3f}" in cli("show", path).out
    (path / "metrics.jsonl").write_text("{")
    assert "The Monitor writes it again" in cli("show", path).err
