"""The HMM family from the command line: run, probe, export, oracle and theory."""

import json
from pathlib import Path

import pytest

from iclscope.runs.folder import RunFolder


@pytest.fixture
def exported(ask, tiny_ginc):
    ask("export", "ginc", *tiny_ginc, "--out", "Data")
    return Path("Data")


@pytest.mark.slow
def test_a_run_reports_the_exact_predictor_and_its_distance(cli, ask, refusal, tiny_ginc):
    record = ask("run", "ginc", *tiny_ginc, "--out", "run")
    assert list(record["final"]) == ["train", "id_val", "ood_val", "patternless"]
    assert record["final"]["ood_val"]["kl_generalising"] > 0
    assert record["finding"].startswith("The model shows no clear learning in context")
    assert f"{record['final']['id_val']['kl_memorising']:.2f} nats" in record["finding"]
    assert {"probe-grid.png", "training.pdf"} <= {p.name for p in Path("run/figures").iterdir()}
    stored = RunFolder(Path("run")).read().probes["grid"]["rows"]
    assert ask("probe", "run", "grid")["rows"] == stored
    assert max(row["value"] * (row["length"] + 1) + row["length"] - 1 for row in stored) <= 54
    assert "n=4 k=10" in cli("probe", "run", "grid").out
    assert "Leave --values out" in refusal("probe", "run", "grid", "--values", "1")
    assert "--split id_val" in refusal("probe", "run", "noise", "--split", "train")


@pytest.mark.slow
@pytest.mark.usefixtures("undrawn")
def test_with_no_remedy_the_report_says_where_the_exact_predictor_is_undefined(ask, tiny_ginc):
    record = ask("run", "ginc", *tiny_ginc, "task.smoothing=0", "task.permutations=2")
    assert any("probability zero" in caveat for caveat in record["caveats"])


@pytest.mark.slow
@pytest.mark.usefixtures("undrawn")
def test_an_export_scores_as_the_run_does_and_trains_the_same_model(
    ask, refusal, tiny_ginc, exported
):
    ask("run", "ginc", *tiny_ginc, "--out", "generated")
    files = f"task.mixture={exported}/concepts.json", f"task.corpus={exported}/train.jsonl"
    ask("run", "ginc", *tiny_ginc, *files, "--out", "read")
    generated, read = (RunFolder(Path(name)).read() for name in ("generated", "read"))
    assert read.series("train", "sequence_loss") == generated.series("train", "sequence_loss")

    prompts = exported / "prompts_k3.jsonl"
    scored = ask("oracle", "hmm", exported / "concepts.json", prompts, "--smoothing", "0.01")
    cells = [row for row in generated.probes["grid"]["rows"] if row["length"] == 3]
    for cell, row in zip(cells, scored["by_examples"], strict=False):
        for metric in ("accuracy", "epistemic"):
            assert row[metric] == pytest.approx(cell["references"]["memorising"][metric])

    with (exported / "concepts.json").open("a") as file:
        file.write(" ")
    assert "has changed since" in refusal("probe", "read", "context")
    assert "has changed since" in refusal("run", "read/config.yaml", "--out", "read")
    assert "is not empty" in refusal("export", "ginc", "--out", exported)
    assert "not an HMM task" in refusal("export", "grok", "--out", "other")


def test_the_oracle_names_an_impossible_prompt_and_its_remedies_work(ask, refusal):
    cycle = {"start": [0, 1, 0], "transition": [[0, 1, 0], [0, 0, 1], [1, 0, 0]]}
    tree = {"vocabulary": ["/", "a", "b"], "emission": [[1, 0, 0], [0, 1, 0], [0, 0, 1]]}
    Path("m.json").write_text(json.dumps(tree | {"concepts": [cycle]}))
    Path("d.txt").write_text("a b /\n\na / a b\n")
    command = "oracle", "hmm", "m.json", "d.txt"
    message = refusal(*command)
    assert "d.txt, line 3 has probability zero under every concept, from token 2 ('/')" in message
    assert ask(*command, "--restart")["loss"] == 0
    assert ask(*command, "--smoothing", "0.01", "--out", "each.jsonl")["loss"] > 0
    rows = list(map(json.loads, Path("each.jsonl").read_text().splitlines()))
    assert [(row["tokens"], row["prediction"]) for row in rows] == [(3, "a"), (4, "/")]
    assert "would write over" in refusal(*command, "--restart", "--out", "d.txt")
    Path("d.txt").write_text("b\n")
    assert "positive `start`" in refusal(*command, "--smoothing", "0.01")


@pytest.mark.slow
def test_the_theory_commands_name_what_is_broken(cli, ask, exported):
    command = "theory", "concepts", exported / "concepts.json", "--length", "3"
    record = ask(*command)
    assert len(record["pairs"]) == 2
    names = [entry["name"] for entry in record["assumptions"] if not entry["holds"]]
    printed = " ".join(cli(*command).out.split())
    assert names
    assert all(f"Broken: {name}." in printed for name in names)
    assert ask("theory", "start-state")["flipped"]
    assert "The answer flips." in cli("theory", "start-state").out
