import csv
import html
import json
import re
import warnings
from pathlib import Path

import pytest
import torch

import iclscope
from iclscope.errors import UserError

SMALL = {"shots": 2, "sets": 2, "orders": 2, "ship": "prompt"}
FLAGS = [part for name, value in SMALL.items() for part in (f"--{name}", value)]
ODD = ["<script>alert(1)</script>", "=SUM(A1)", "{label}", "<|endoftext|>", '@a, "b"\nc']


@pytest.fixture
def audit(gpt, bytewise):
    return lambda data, **options: iclscope.audit(data, gpt, tokenizer=bytewise, **SMALL | options)


@pytest.mark.slow
def test_each_items_probabilities_are_those_of_the_saved_prompt(audit, rows, gpt, bytewise, plain):
    result = audit(rows)
    for row in result.rows:
        prompt = result.summary["prompt"].replace("{text}", row["text"]).rstrip()
        labels = [bytewise.encode(f" {label}") for label in ("negative", "positive")]
        expected = torch.tensor([plain(gpt, bytewise.encode(prompt), label) for label in labels])
        assert row["p(positive)"] == pytest.approx(expected.softmax(-1)[1].item(), abs=1e-4)
        assert f"Text: {row['text']}\n" not in result.summary["prompt"]
        assert rows[row["row"] - 1] == {"text": row["text"], "label": row["label"]}
    right = [row["prediction"] == row["label"] for row in result.rows]
    assert result.accuracy == pytest.approx(sum(right) / len(right))


@pytest.mark.slow
def test_the_command_writes_a_page_and_a_csv_in_which_text_stays_text(
    cli, saved, rows, write_csv, tmp_path
):
    names = {"positive": "<b>$good$", "negative": "=bad"}
    examples = write_csv([row | {"label": names[row["label"]]} for row in rows], "examples.csv")
    data = write_csv(
        [{"text": text, "label": "=bad", "=id": "+x"} for text in ODD] + [{"text": "a"}]
    )
    result = cli(
        "audit", data, "--model", saved, "--examples", examples, "--out", "o", "--json", *FLAGS[:-2]
    )
    summary = json.loads(result.out)
    assert (summary["items"], summary["labelled"]) == (6, 5)
    assert summary["labels"] == ["<b>$good$", "=bad"]

    with (tmp_path / "o/items.csv").open(encoding="utf-8-sig", newline="") as file:
        header, *cells = csv.reader(file)
    assert not [cell for row in (header, *cells) for cell in row if cell.startswith(tuple("=+@"))]
    assert {row[header.index("text")].removeprefix("'") for row in cells} == {*ODD, "a"}
    risks = [float(row[header.index("risk")]) for row in cells]
    assert risks == sorted(risks, reverse=True)

    page = (tmp_path / "o/report.html").read_text(encoding="utf-8")
    assert not re.search("<script|<b>\\$|https?://", page)
    assert all(text in html.unescape(page) for text in ODD)
    assert page.index(html.escape(summary["headline"][0]["verdict"])) < page.index("<h2")
    assert page.count("<img") == 6


@pytest.mark.usefixtures("_no_figures")
def test_the_flags_reach_the_prompt(cli, saved, rows, write_csv):
    data = write_csv([{"Review": r["text"], "Stars": int(r["label"] == "positive")} for r in rows])
    result = cli(
        *("audit", data, "--model", saved, "--text-column", "review", "--label-column", "stars"),
        *("--label-names", "bad,good", "--template", r"R: {text}\nS: {label}", "--limit", 5),
        *("--instruction", "Rate.", "--separator", r"\n#\n", "--json", *FLAGS),
    )
    summary = json.loads(result.out)
    assert re.fullmatch(
        r"Rate\.\n#\n(R: .*\nS: (bad|good)\n#\n){2}R: \{text\}\nS: ", summary["prompt"]
    )
    assert (summary["items"], summary["dir"][:5]) == (5, "runs/")


@pytest.mark.usefixtures("_no_figures")
def test_the_terminal_gets_the_advice(cli, saved, rows, write_csv):
    result = cli("audit", write_csv(rows), "--model", saved, "--limit", 8, *FLAGS)
    assert result.status == 0
    assert re.match(r"The model .* the majority baseline", result.out)
    assert re.search(r"predictor.json\nItems: .*items.csv\nReport: ", result.out)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [{"shots": 0}, {"shots": 1}, {"sets": 1, "orders": 1}, {"limit": 1}, {"quick": True}],
    ids=str,
)
@pytest.mark.parametrize("labelled", [True, False])
@pytest.mark.usefixtures("_no_figures")
def test_the_smallest_audits_still_give_a_page(audit, rows, tmp_path, options, labelled):
    items = rows[9:15] if labelled else [{"text": row["text"]} for row in rows[9:15]]
    result = audit(items, examples=rows, out=tmp_path, ship=None, **options)
    assert (result.accuracy is not None) == labelled
    assert len(result.rows) == options.get("limit", 6)
    assert not re.search(r"\b(nan|inf|None)\b", (tmp_path / "report.html").read_text("utf-8"))


def test_texts_alone_can_be_scored_against_a_list_of_labels(audit, rows):
    result = audit([{"text": row["text"]} for row in rows], label_names=["a", "b", "c"], shots=None)
    assert (result.summary["shots"], result.accuracy, len(result.rows)) == (0, None, len(rows))


@pytest.mark.slow
def test_the_users_other_columns_come_back_even_if_we_use_their_names(audit, rows):
    data = [row | {"review": row["text"], "text": "t", "risk": "r", "id": "i"} for row in rows]
    row = audit(data, text_column="review", limit=2).rows[0]
    assert row["text"] == rows[row["row"] - 1]["text"]
    assert (row["input_text"], row["input_risk"], row["id"]) == ("t", "r", "i")
    row = audit([row | {"risk": "a", "input_risk": "b"} for row in rows], limit=2).rows[0]
    assert (row["input_risk_2"], row["input_risk"]) == ("a", "b")


@pytest.mark.slow
def test_a_data_frame_is_read_like_its_rows(audit, rows):
    pandas = pytest.importorskip("pandas")
    rows = [row | {"label": int(row["label"] == "positive")} for row in rows] + [{"text": "a"}]
    for frame in (pandas.DataFrame(rows), pandas.DataFrame(rows).convert_dtypes()):
        assert audit(frame).rows == audit(rows).rows


@pytest.mark.slow
def test_an_untidy_file_gives_the_clean_files_result(audit, rows, write_csv, tmp_path):
    lines = ["Reviews;", ";", "Label;Text"]
    for number, row in enumerate(rows):
        label = f"{row['label'].title()} " if number % 3 == 0 else row["label"]
        lines += [f"{label};{row['text']}", *[""] * (number % 7 == 0)]
    (tmp_path / "untidy.csv").write_bytes("\r\n".join(lines).encode("cp1252"))
    clean, untidy = audit(write_csv(rows)), audit(tmp_path / "untidy.csv")
    assert [row | {"row": 0} for row in untidy.rows] == [row | {"row": 0} for row in clean.rows]
    assert any("'Positive' were read as one" in note for note in untidy.summary["notes"])


@pytest.mark.slow
@pytest.mark.usefixtures("_no_figures")
def test_the_python_in_the_manual_runs(saved, rows, write_csv, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_csv(rows, "reviews.csv")
    manual = (Path(__file__).parents[2] / "docs/audit.md").read_text(encoding="utf-8")
    (code,) = re.findall(r"```python\n(.*?)```", manual, re.DOTALL)
    exec(code.replace('"distilgpt2"', repr(str(saved))), names := {})
    assert len(names["result"].rows) == names["result"].summary["items"] > 0


def test_a_chat_model_is_audited_through_its_template(build, chatty, rows):
    model = build("llama", intermediate_size=32)
    result = iclscope.audit(rows, model, tokenizer=chatty, limit=6, **SMALL)
    assert result.summary["prompt"].startswith("<s><|turn|>user\nAnswer with one of these labels")
    assert result.summary["prompt"].endswith("{text}\nLabel:</s><|turn|>assistant\n")


@pytest.mark.slow
@pytest.mark.usefixtures("_no_figures")
def test_a_stopped_audit_resumes_to_the_same_result(audit, rows, tmp_path):
    def stop(done, total, _):
        if done > total / 2:
            raise KeyboardInterrupt

    whole, resumed, again = [], [], []
    expected = audit(rows, progress=lambda *state: whole.append(state))
    with pytest.raises(KeyboardInterrupt):
        audit(rows, out=tmp_path, progress=stop)
    assert audit(rows, out=tmp_path, progress=lambda *s: resumed.append(s)).rows == expected.rows
    assert audit(rows, out=tmp_path, progress=lambda *s: again.append(s)).rows == expected.rows
    assert len(again) == 0 < len(resumed) < 0.7 * len(whole)
    assert whole[-1] == (whole[0][1], whole[0][1], 0)


@pytest.mark.slow
@pytest.mark.usefixtures("_no_figures")
def test_stored_scores_never_answer_for_other_weights(build, bytewise, rows, tmp_path):
    model = build()
    options = {"tokenizer": bytewise, "limit": 6, **SMALL}
    before = iclscope.audit(rows, model, out=tmp_path, **options).rows
    model.transformer.ln_f.weight.data[3] += 1
    after = iclscope.audit(rows, model, out=tmp_path, **options).rows
    assert before != after == iclscope.audit(rows, model, **options).rows


@pytest.mark.slow
def test_a_long_prompt_is_refused_or_loses_whole_examples_openly(build, bytewise, rows):
    model = build(window=90)
    options = {"tokenizer": bytewise, "instruction": "Be fair.", "limit": 6, "sets": 2, "orders": 2}
    summary = iclscope.audit(rows, model, **options).summary
    fits = summary["shots"]
    assert summary["prompt"].startswith("Be fair.")
    assert 0 < fits == summary["prompt"].count("Label: ") - 1 < 16
    assert any(f"window of 90 tokens, which holds {fits}" in note for note in summary["notes"])
    with pytest.raises(UserError, match=f"window of 90 tokens.* Use --shots {fits},"):
        iclscope.audit(rows, model, shots=fits + 1, **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "flags", "message"),
    [
        ({"label": "positive"}, [], "only one label, 'positive'"),
        (
            {"text": "dull " * 600},
            ["--shots", 0],
            "the model's window of 512 tokens with no example",
        ),
        ({}, ["--shots", 45], "passes the model's window of 512 tokens"),
        ({}, ["--shots", 48], "more than the 46 labelled texts"),
        ({}, ["--shots", -1], "--shots -1 is out of range"),
        ({}, ["--ship", "rivals"], "Did you mean rival?"),
        ({}, ["--max-error", 5], "not between 0 and 1"),
        ({}, ["--chat"], "no chat template"),
        ({}, ["--template", "{title} {label}"], "no column named 'title'"),
        ({}, ["--label-column", "text"], "both the text and the label"),
        ({}, ["--dtype", "float8"], "--dtype float8 is not an option"),
        ({}, ["--out", "."], "not an audit's folder"),
    ],
)
def test_a_mistake_gets_one_message_and_writes_nothing(
    cli, saved, rows, write_csv, tmp_path, change, flags, message
):
    data = write_csv([row | change for row in rows])
    result = cli("audit", data, "--model", saved, *flags)
    assert (result.status, result.out, result.err.count("\n")) == (2, "", 1)
    assert message in result.err
    assert list(tmp_path.iterdir()) == [data]


@pytest.mark.slow
@pytest.mark.usefixtures("_no_figures")
def test_an_audit_does_not_write_over_its_own_data(audit, rows, tmp_path):
    audit(rows, out=tmp_path)
    with pytest.raises(UserError, match="would write over"):
        audit(tmp_path / "items.csv", out=tmp_path)


@pytest.mark.slow
def test_uneven_labels_are_all_scored_and_lead_with_balanced_accuracy(audit):
    rows = [{"text": f"a warm film {n}", "label": "spam" if n < 10 else "ham"} for n in range(100)]
    result = audit(rows, sets=5, shots=4, orders=1)
    assert {row["label"] for row in result.rows} == {"ham", "spam"}
    assert "majority baseline in balanced accuracy" in result.summary["headline"][0]["verdict"]
    tested = [row for row in result.rows if row["used_to"] == "test"]
    right = [
        [r["chosen"] == name for r in tested if r["label"] == name] for name in ("ham", "spam")
    ]
    expected = sum(sum(own) / len(own) for own in right) / 2
    assert result.summary["chosen"]["balanced"]["value"] == pytest.approx(expected)


@pytest.mark.slow
def test_copies_of_a_text_add_no_evidence(audit, rows):
    once, often = (audit(rows[::4] * n, examples=rows[1::4]).summary for n in (1, 3))
    assert often["chosen"]["interval"] == pytest.approx(once["chosen"]["interval"])
    assert often["order"]["changed"] == pytest.approx(once["order"]["changed"])


@pytest.mark.slow
def test_a_row_past_the_window_is_unanswered_and_costs_the_others_nothing(audit, rows):
    long = [{"text": f"{n} {'dull ' * 600}", "label": "negative"} for n in range(8)]
    result = audit(rows[::2] + long, shots=4)
    assert result.summary["shots"] == 4
    assert any("would not take them" in note for note in result.summary["notes"])
    assert {(len(row["text"]) > 600, row["unanswered"]) for row in result.rows} == {
        (True, "too long"),
        (False, None),
    }


@pytest.mark.slow
@pytest.mark.usefixtures("_no_figures")
def test_edits_and_the_results_of_other_rows_are_kept(audit, rows, tmp_path):
    def kept():
        return sorted(path.name for path in tmp_path.glob("*.earlier-*"))

    audit(rows, out=tmp_path, limit=6)
    audit(rows, out=tmp_path, limit=7)
    assert not kept()
    (tmp_path / "items.csv").write_text("checked")
    assert "items.earlier-1.csv" in audit(rows, out=tmp_path, limit=7).summary["notes"][-1]
    assert (tmp_path / "items.earlier-1.csv").read_text() == "checked"
    shipped = (tmp_path / "predictor.json").read_bytes()
    audit(rows[1:], out=tmp_path, limit=7)
    assert (tmp_path / "predictor.earlier-1.json").read_bytes() == shipped


@pytest.mark.slow
def test_labels_in_any_script_are_drawn_without_boxes(audit, rows, tmp_path):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Glyph")
        audit(rows, label_names={"negative": "消极", "positive": "よい"}, limit=4, out=tmp_path)
    assert "消极" in (tmp_path / "report.html").read_text(encoding="utf-8")
