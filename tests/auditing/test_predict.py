import copy
import csv
import json
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers

import iclscope
from iclscope.errors import UserError
from tests.llm.conftest import ROWS, VOCABULARY

pytestmark = pytest.mark.usefixtures("_no_figures")

FORMAT_2 = Path(__file__).parents[1] / "runs/format-2/predictor"
SMALL = {"shots": 2, "sets": 2, "orders": 1, "ship": "prompt"}
MANY = [row | {"text": f"{row['text']} {n}"} for n in range(3) for row in ROWS]
NEW = [
    {"id": f"={n}", "text": f"{row['text']} 7", "risk": "mine"} for n, row in enumerate(ROWS[::5])
]


@pytest.fixture(scope="module")
def _audit(saved, tmp_path_factory):
    with mock.patch("iclscope.auditing.report.figures.draw", return_value={}):
        return iclscope.audit(MANY, saved, out=tmp_path_factory.mktemp("audit"), **SMALL)


@pytest.fixture
def audited(_audit, tmp_path):
    """A copy of one audit, and of its folder as `audit`."""
    shutil.copytree(_audit.summary["dir"], tmp_path / "audit")
    return copy.deepcopy(_audit)


def read(path):
    with Path(path).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def joined(parts, row):
    return "".join(part if isinstance(part, str) else row[part["column"]] for part in parts)


@torch.no_grad()
def as_the_file_says(stored, model, tokenizer, row, plain):
    if "messages" in stored:
        *turns, last = stored["messages"]
        messages = [*turns, last | {"content": joined(last["content"], row)}]
        options = {"add_generation_prompt": True, **stored["chat_template_kwargs"]}
        context = tokenizer.apply_chat_template(messages, **options)["input_ids"]
        scores = [plain(model, context, answer) for answer in stored["answer_tokens"]]
    elif "answer_tokens" in stored:
        context = tokenizer(joined(stored["prompt"], row), return_tensors="pt").input_ids
        answers = stored["answer_tokens"]
        scores = [-len(a) * model(context, labels=torch.tensor([a])).loss for a in answers]
    else:
        texts = [tokenizer.encode(joined(stored["prompt"], row) + a) for a in stored["answers"]]
        scores = [plain(model, tokens[:1], tokens[1:]) for tokens in texts]
    return (torch.tensor(scores) - torch.tensor(stored["bias"])).softmax(0)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["text", "chat", "encoder-decoder"])
def test_the_exported_prompt_gives_our_answers_without_us(
    gpt, bytewise, chatty, plain, tmp_path, kind
):
    model, tokenizer = gpt, bytewise if kind == "text" else chatty
    if kind == "encoder-decoder":
        sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
        config = transformers.T5Config(vocab_size=VOCABULARY, decoder_start_token_id=0, **sizes)
        model = transformers.T5ForConditionalGeneration(config).eval()
    names = {"negative": "very bad", "positive": "positive"}
    iclscope.audit(
        MANY, model, tokenizer=tokenizer, label_names=names, out=tmp_path, quick=True, **SMALL
    )
    stored = json.loads((tmp_path / "predictor.json").read_bytes())
    assert not (tmp_path / "prompt.txt").read_text(encoding="utf-8").endswith(" ")
    for row in iclscope.predict(tmp_path, NEW, model=model, tokenizer=tokenizer).rows:
        expected = as_the_file_says(stored, model, tokenizer, row, plain)
        assert [row[f"p({name})"] for name in stored["labels"]] == pytest.approx(expected, abs=1e-3)
        assert row["prediction"] == stored["labels"][expected.argmax()]


@pytest.mark.slow
def test_the_audits_own_rows_get_the_accuracy_that_it_reported(audited):
    tested = [row for row in audited.rows if row["used_to"] == "test"]
    found = iclscope.predict(audited, [{k: row[k] for k in ("text", "label")} for row in tested])
    assert found.summary["accuracy"] == pytest.approx(audited.summary["chosen"]["accuracy"])


@pytest.mark.usefixtures("audited")
def test_the_command_keeps_the_users_columns_and_order(ask, write_csv):
    data = write_csv([*NEW, {"id": "last", "text": "", "risk": ""}])
    summary = ask("predict", "audit", data, "--coverage", 0.8, "--out", "new.csv")
    assert (summary["items"], summary["answered"], summary["accuracy"]) == (11, 10, None)
    *rows, empty = read("new.csv")
    assert [(r["id"], r["text"], r["input_risk"]) for r in rows] == [
        (f"'{row['id']}", row["text"], "mine") for row in NEW
    ]
    assert (empty["prediction"], empty["unanswered"]) == ("", "no text")
    assert all(set(json.loads(row["label_set"])) <= {"negative", "positive"} for row in rows)


def test_a_bound_that_the_rows_cannot_show_answers_nothing(audited):
    found = iclscope.predict(audited, NEW, max_error=0.05)
    assert (found.summary["answered"], found.summary["guarantee"]["bound"]) == (0, None)
    assert "45 answered rows" in found.summary["notes"][0]


def test_a_stopped_prediction_resumes(audited, tmp_path, monkeypatch):
    monkeypatch.setattr("iclscope.auditing.new_rows._CHUNK", 4)

    def stop(done, *_):
        if done > 4:
            raise KeyboardInterrupt

    iclscope.predict(audited, NEW, out=tmp_path / "whole.csv")
    with pytest.raises(KeyboardInterrupt):
        iclscope.predict(audited, NEW, out=tmp_path / "parts.csv", progress=stop)
    assert not (tmp_path / "parts.csv").exists()
    scored = []
    iclscope.predict(audited, NEW, out=tmp_path / "parts.csv", progress=lambda *s: scored.append(s))
    assert scored[0][0] > 4
    assert read(tmp_path / "parts.csv") == read(tmp_path / "whole.csv")


def test_another_model_or_prompt_is_refused(audited, build, bytewise):
    other = build()
    other.transformer.h[0].mlp.c_fc.weight.data[0, 0] += 0.01
    with pytest.raises(UserError, match="its weights differ"):
        iclscope.predict(audited, NEW, model=other, tokenizer=bytewise)
    audited.predictor["recipe"]["instruction"] = "Be fair."
    with pytest.raises(UserError, match="audit the new one"):
        iclscope.predict(audited, NEW)


@pytest.mark.usefixtures("audited")
def test_a_mistake_gets_one_message(refusal, write_csv):
    data = write_csv(NEW)
    assert "write over" in refusal("predict", "audit", data, "--out", data)
    assert "between 0 and 1" in refusal("predict", "audit", data, "--max-error", 5)
    assert "no bound is named" in refusal("predict", "audit", data, "--per-class")
    assert "Pass that first" in refusal("predict", data, "audit")
    assert "does not exist" in refusal("predict", "missing", data)
    assert "--text-column" in refusal("predict", "audit", write_csv([{"id": 1, "body": "a"}]))
    Path("audit/predictor.json").write_text('{"format_version": 2, "labels": []}')
    assert "damaged" in refusal("predict", "audit", data)


def test_printing_the_result_says_what_was_answered(audited):
    assert str(iclscope.predict(audited, NEW)).startswith("Answered 10 of 10 rows (100%).")


@pytest.mark.usefixtures("audited")
def test_each_note_is_printed_once(cli, write_csv):
    result = cli("predict", "audit", write_csv(NEW), "--max-error", 0.01)
    assert (result.out + result.err).count("No row is answered") == 1


@pytest.mark.usefixtures("audited")
def test_the_predictions_of_another_file_are_kept(ask, write_csv, tmp_path):
    for month in ("jan", "feb"):
        (tmp_path / month).mkdir()
        write_csv([{"text": f"row of {month}"}], f"{month}/new.csv")
    outputs = [ask("predict", "audit", f"{month}/new.csv")["csv"] for month in ("jan", "feb")]
    assert [read(path)[0]["text"] for path in outputs] == ["row of jan", "row of feb"]

    for data, more in (("jan", ()), ("jan", ("--coverage", 0.8)), ("feb", ())):
        ask("predict", "audit", f"{data}/new.csv", "--out", "labelled.csv", *more)
    texts = {path.name: read(path)[0]["text"] for path in tmp_path.glob("labelled*")}
    assert texts == {"labelled.earlier-1.csv": "row of jan", "labelled.csv": "row of feb"}


@pytest.mark.usefixtures("audited")
def test_an_output_that_was_edited_is_not_written_over(ask, refusal, write_csv):
    command = "predict", "audit", write_csv(NEW), "--out", "labelled.csv"
    ask(*command)
    Path("labelled.csv").write_text("checked by hand")
    assert "was edited" in refusal(*command)
    assert Path("labelled.csv").read_text() == "checked by hand"


def test_a_row_that_the_reader_rejects_is_unanswered_and_the_rest_go_on(audited, tmp_path):
    (tmp_path / "new.jsonl").write_text('{"text": "warm"}\n{"text": "du\n{"text": "cold"}\n')
    found = iclscope.predict(audited, tmp_path / "new.jsonl")
    assert [row["unanswered"] for row in found.rows] == [None, "unreadable", None]
    assert "line 2" in found.summary["notes"][0]


def test_text_that_the_tokenizer_cannot_write_is_unanswered(gpt, chatty):
    model = {"model": gpt, "tokenizer": chatty}
    audited = iclscope.audit(MANY, **model, **SMALL, limit=4)
    found = iclscope.predict(
        audited, [{"text": "这部电影太棒了"}, {"text": "a warm film"}], **model
    )
    assert [row["unanswered"] for row in found.rows] == ["unreadable", None]


def test_a_predictor_of_format_2_opens_but_gives_no_bound(tmp_path):
    stored = Path(shutil.copytree(FORMAT_2, tmp_path / "stored"))
    before = read(stored / "labelled.csv")
    rows, options = [{"text": row["text"]} for row in before], {"model": stored / "model"}
    found = iclscope.predict(stored / "audit", rows, **options)
    assert found.summary["drift"]["evidence"].startswith("Drift cannot be tested")
    assert [row["prediction"] for row in found.rows] == [row["prediction"] for row in before]

    options |= {"max_error": 0.9, "coverage": 0.5, "out": stored / "labelled.csv"}
    summary = iclscope.predict(stored / "audit", rows, **options).summary
    assert (summary["guarantee"], summary["unanswered"]) == (None, {"no bound": len(rows)})
    assert summary["sets"]["mean_size"] == 2
    assert "plain random sample" in summary["notes"][1]
    assert read(stored / "labelled.earlier-1.csv") == before
