"""What is the header, what is a row, and which cells belong to it."""

import json

import pyarrow.parquet
import pytest

from iclscope.errors import UserError
from iclscope.files import tables
from iclscope.files.tables import ColumnSpec, read_table, stream_table
from tests.files.test_tables import workbook

WANTED = ColumnSpec("data", ["text"], ["label"])
TEXTS = [
    "Great phone",
    "Bad battery",
    "You can call, text, and browse",
    "Slow, heavy, ugly",
    "Fine",
]


@pytest.fixture
def saved(tmp_path):
    def save(name, content):
        (tmp_path / name).write_bytes(content.encode())
        return tmp_path / name

    return save


def texts(source):
    return [row.get("text") for _, row in stream_table(source, WANTED).rows]


def numbered(separator):
    return "".join(f"{number}{separator}{text}\n" for number, text in enumerate(TEXTS))


def chat(*turns):
    return {"messages": [{"role": role, "content": content} for role, content in turns]}


@pytest.mark.parametrize("separator", "\t;|")
@pytest.mark.parametrize("first", ["id", ""])
def test_a_word_between_commas_is_no_header(saved, separator, first):
    assert texts(saved("a.txt", f"{first}{separator}text\n{numbered(separator)}")) == TEXTS


def test_a_cell_that_says_text_is_no_header(saved):
    path = saved("a.csv", ",text,type\n0,a,image\n1,b,text\n2,c,image\n")
    assert texts(path) == ["a", "b", "c"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("review,type\na,image\nb,text\nc,audio\n", "Row 3 of data says 'text', but could be data"),
        ("call\ntext\nemail\n", "Row 2 of data says 'text', but could be data"),
        ("a b,text\nc d,image\ne f,text\ng h,image\n", "Row 1 of data says 'text', but could be"),
        ("Type,text,\n,,\nid,text,label\n1,a,b\n", "Rows 1 and 3 of data could each be its header"),
        ("\n".join(["review", *TEXTS]), "no column named 'text'"),
        ("id;review\n" + numbered(";"), "no column named 'text'. It has 'id', 'review'"),
    ],
)
def test_rows_are_never_lost_above_a_doubtful_header(saved, content, message):
    with pytest.raises(UserError, match=message):
        texts(saved("a.csv", content))


@pytest.mark.parametrize(
    "top", ["Reviews\nid,text", "By,me\n\nid,text", "# From: the web, today\nid,text"]
)
def test_titles_above_a_header_with_one_wanted_name_are_passed_over_with_a_note(saved, top):
    table = read_table(saved("a.csv", f"{top}\n1,a\n2,b\n"), WANTED)
    assert [row["text"] for row in table.rows.values()] == ["a", "b"]
    assert "under titles" in table.notes[0]


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.csv", 'text\na\n""\nb\n""\n', ["a", "", "b", ""]),
        ("a.csv", "text\na\n\nb\n\n\n", ["a", "", "b"]),
        ("a.csv", "text\r\r\na\r\r\nb\r\r\n", ["a", "b"]),
        ("a.csv", "text\ncall\nText\nemail\n", ["call", "Text", "email"]),
        ("a.csv", "id,text\n,\n1,a\n\n,\n2,b\n,\n,\n", ["", "a", "", "b"]),
        ("a.csv", "id,text\n1,a\n\ufeffid,text\n2,text\n", ["a", "text"]),
        ("a.csv", "id,text\n1, a \n2,b\0\n", [" a ", "b\0"]),
        ("a.jsonl", '{"text": "a"}\n\n{"text": ""}\n{"text": null}\n{}\n', ["a", "", "", None]),
    ],
)
def test_an_empty_row_is_a_row_and_padding_is_not(saved, name, content, expected):
    assert texts(saved(name, content)) == expected


def test_a_workbook_keeps_an_empty_row_and_a_column_that_begins_late(tmp_path):
    rows = [["id", "text"], [0, "a"], [], *[[1, "same"]] * 1001, [2, "last", "A note"], ["", ""]]
    stream = stream_table(workbook(tmp_path / "a.xlsx", data=rows), WANTED)
    assert stream.columns == {"id": "id", "text": "text", "column3": ""}
    found = [list(row.values()) for _, row in stream.rows]
    assert (len(found), found[1], found[-1]) == (1004, ["", "", ""], ["2", "last", "A note"])


def test_a_text_that_spilled_at_its_commas_is_whole_and_a_remark_beside_one_is_apart(saved):
    top = "label,text,,\n" + "good,Fine,,\n" * 1001
    spilled = read_table(saved("a.csv", f"{top}bad,Sorry, it was crushed, and wet\n"), WANTED)
    assert spilled.rows[1003] == {"label": "bad", "text": "Sorry, it was crushed, and wet"}
    assert "joined again, as in row 1003" in spilled.notes[0]
    remarked = read_table(saved("a.csv", f"{top}bad,Sorry,Check this,\n"), WANTED)
    assert remarked.rows[1003] == {"label": "bad", "text": "Sorry", "column3": "Check this"}


@pytest.mark.parametrize("header", ["", "text@label\n"])
def test_a_label_may_follow_its_text_after_an_at_sign(saved, header):
    path = saved("a.txt", f"{header}Sales rose , again .@positive\nAsk ir@acme.com .@neutral\n")
    assert list(read_table(path, WANTED).rows.values()) == [
        {"text": "Sales rose , again .", "label": "positive"},
        {"text": "Ask ir@acme.com .", "label": "neutral"},
    ]


def test_a_chat_gives_its_question_and_answer_and_keeps_its_turns(saved, tmp_path):
    chats = [chat(("system", "Judge."), ("user", text), ("assistant", "good")) for text in TEXTS]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(chats), tmp_path / "a.parquet")
    lines = saved("a.jsonl", "\n".join(map(json.dumps, chats)))
    for source in (lines, tmp_path / "a.parquet", chats):
        rows = read_table(source, WANTED).rows.values()
        assert [(row["text"], row["label"]) for row in rows] == [(text, "good") for text in TEXTS]
        assert [json.loads(row["messages"]) for row in rows] == [c["messages"] for c in chats]


@pytest.mark.parametrize(
    ("name", "top", "good", "bad", "reason"),
    [
        ("a.csv", "text,label\n", "a,x", "slow, but good,x", "row 3 has 3 cells"),
        ("a.jsonl", "\n", '{"text": "a"}', '{"text": "cut', "not valid JSON at line 3"),
        ("a.jsonl", "\n", '{"text": "a"}', '{"text": ["a", "b"]}', "row 3 has .* not one text"),
        (
            "a.jsonl",
            "\n",
            json.dumps(chat(("user", "a"))),
            json.dumps(chat(("user", "b"), ("assistant", "x"), ("user", "c"))),
            "row 3 has .* not one text",
        ),
    ],
)
def test_a_stream_marks_one_bad_row_and_refuses_a_file_of_them(saved, name, top, good, bad, reason):
    path = saved(name, top + "\n".join([good, bad, good]))
    stream = stream_table(path, WANTED)
    assert list(stream.rejected) == [3]
    assert [number for number, _ in stream.rows] == [2, 3, 4]
    with pytest.raises(UserError, match=reason):
        read_table(path, WANTED)
    with pytest.raises(UserError, match=reason):
        stream_table(saved(name, top + "\n".join([good, bad, bad])), WANTED)


@pytest.mark.slow
def test_a_cell_of_ten_megabytes_is_read(saved):
    long = "a, b " * 2_000_000
    assert texts(saved("a.csv", f'id,text\n1,"{long}"\n2,c\n')) == [long, "c"]


def test_parquet_is_read_with_its_types_and_streamed_past_the_limits(tmp_path, monkeypatch):
    path = tmp_path / "train-00000-of-00001.parquet"
    columns = {"Text": ["a", None, "c"], "label": [1, None, 0], "tags": [["x"], [], None]}
    pyarrow.parquet.write_table(pyarrow.table(columns), path)
    assert read_table(path, WANTED).rows == {
        1: {"text": "a", "label": "1", "tags": '["x"]'},
        2: {"text": "", "label": "", "tags": "[]"},
        3: {"text": "c", "label": "0", "tags": ""},
    }
    with pytest.raises(UserError, match="no column named 'sentence'"):
        read_table(path, ColumnSpec("data", ["sentence"]))
    monkeypatch.setattr(tables.reading, "MAX_BYTES", 10)
    with pytest.raises(UserError, match="unpacks to over 10 bytes"):
        read_table(path, WANTED)
    assert texts(path) == ["a", "", "c"]
