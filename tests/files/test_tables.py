import csv
import io
import json
import tracemalloc

import numpy as np
import openpyxl
import pandas as pd
import pytest

from iclscope.errors import UserError
from iclscope.files import tables, text
from iclscope.files.tables import ColumnSpec, to_csv

ROWS = [
    ("Café, “nice”; yes", "good"),
    ('"Bad" is\nthe word', "bad"),
    ("=SUM(A1)", "1"),
    ("no label", ""),
]
HEADER = ("text", "label")


def written(rows=(HEADER, *ROWS), **dialect):
    buffer = io.StringIO()
    csv.writer(buffer, **dialect).writerows(rows)
    return buffer.getvalue()


def read(path, content=None, optional=False, **options):
    if content is not None:
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    wanted = (
        ColumnSpec(path.name, ["text"], ["label"]) if optional else ColumnSpec(path.name, HEADER)
    )
    rows = tables.read_table(path, wanted, **options).rows.values()
    return [(row["text"], row.get("label", "")) for row in rows]


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    for name, rows in sheets.items():
        page = book.create_sheet(name)
        for row in rows:
            page.append(row)
    book.save(path)
    return path


RECORDS = [{"Text": text, "label": 1.0 if label == "1" else label or None} for text, label in ROWS]
FRAME = pd.DataFrame(ROWS, columns=HEADER, index=[7, 3, 10, 0])
FORMS = {
    "clean.csv": written(),
    "bom.csv": written().encode("utf-8-sig"),
    "windows.csv": written(delimiter=";").encode("cp1252"),
    "unicode.txt": written(delimiter="\t").encode("utf-16"),
    "mac.csv": written().replace("\r\n", "\r"),
    "hint.csv": "sep=;\n" + written(delimiter=";"),
    "titled.CSV": written(
        [["Reviews, 2024"], [], ["text"], [" Text ", "LABEL"], *ROWS], delimiter=";"
    ),
    "blank.csv": written([("", ""), HEADER, *ROWS[:2], [], [" "], HEADER, *ROWS[2:], (" ", "")]),
    "wide.tsv": written([("", b, "x", a, "") for a, b in (HEADER, *ROWS)], delimiter="\t"),
    "lines.jsonl": "\ufeff" + "\r\n\r\n".join(map(json.dumps, RECORDS)),
    "array.json": json.dumps(RECORDS, indent=2),
    "doubled.csv": written().replace("\r\n", "\r\r\n"),
    "task.json": json.dumps({"name": "films", "keywords": ["a"], "examples": RECORDS}, indent=1),
    "lists.json": json.dumps(FRAME.to_dict("list")),
    "rows.json": json.dumps([HEADER, *ROWS]),
    "spaced.csv": "text, label\n"
    + written(ROWS[:3], quoting=csv.QUOTE_ALL).replace('","', '", "')
    + "no label, ",
    "exported.csv": "# Exported: today\nSource,the web\n" + written(),
    "evals.jsonl": "\n".join(json.dumps({"text": t, "label": [x] if x else []}) for t, x in ROWS),
    **{f"{way}.json": FRAME.to_json(orient=way) for way in ("columns", "index", "split", "table")},
}


@pytest.mark.parametrize("name", FORMS)
def test_a_file_as_people_save_it_reads_like_the_clean_one(tmp_path, name):
    assert read(tmp_path / name, FORMS[name]) == ROWS


def test_a_workbook_with_a_title_and_a_sheet_of_notes_reads_like_the_clean_file(tmp_path):
    rows = [["Reviews"], [], HEADER, *((t, 1 if label == "1" else label) for t, label in ROWS)]
    assert read(workbook(tmp_path / "a.xlsx", notes=[["See the text"]], data=rows)) == ROWS


def test_two_sheets_of_data_need_a_choice(tmp_path):
    path = workbook(tmp_path / "a.xlsx", train=[HEADER, ROWS[0]], test=[HEADER, ROWS[1]])
    with pytest.raises(UserError, match=r"'train', 'test'\. Choose one with --sheet"):
        read(path)
    with pytest.raises(UserError, match="Did you mean test"):
        read(path, sheet="tests")
    assert read(path, sheet="Test") == [ROWS[1]]


@pytest.mark.parametrize(
    "texts",
    [
        ['"Bad" film', "fine"],
        ['"Opens', "middle", 'closes"'],
        ['"Bad film"', "fine", "dull"],
        ['"Well, no"', 'a "fine" film', "dull"],
    ],
)
def test_quotation_marks_in_lines_from_a_script_are_text(tmp_path, texts):
    content = "label\ttext\n" + "".join(f"x\t{text}\n" for text in texts)
    assert read(tmp_path / "a.tsv", content) == [(text, "x") for text in texts]
    alone = read(tmp_path / "a.txt", "\n".join(["text", *texts]), optional=True)
    assert alone == [(text, "") for text in texts]


@pytest.mark.parametrize(
    ("content", "first"),
    [
        ('text\tlabel\n"a, b"\tx\nc\tx\nd\tx', "a, b"),  # As Excel wraps a comma.
        ('text\tlabel\n"a ""b"""\tx\nc\tx\nd\tx', 'a "b"'),
        ('"text"\t"label"\n"a"\t1\n"c"\t0', "a"),
    ],
)
def test_quotation_marks_that_a_spreadsheet_put_around_a_cell_are_not(tmp_path, content, first):
    assert read(tmp_path / "a.tsv", content)[0][0] == first


@pytest.mark.parametrize(
    ("encoding", "name", "texts"),
    [
        ("gbk", "GB18030", ["今天的天气非常好", "这家餐厅的服务太差了"]),
        ("iso8859-2", "ISO-8859-2", ["Śliczna książka o miłości", "Zupełnie słaby pomysł"]),
        ("cp1251", "Windows-1251", ["Очень хорошая книга", "Скучно и долго"]),
        ("cp932", "CP932", ["この映画は本当に素晴らしい", "最後まで退屈だった"]),
        ("cp1252", "Windows-1252", ["It’s a naïve story", "Crème brûlée à la carte"]),
    ],
)
def test_an_encoding_is_found_and_named_with_a_line_as_it_was_read(tmp_path, encoding, name, texts):
    path = tmp_path / "a.csv"
    path.write_bytes(written([HEADER, *((text, "x") for text in texts)]).encode(encoding))
    table = tables.read_table(path, ColumnSpec("a", HEADER))
    assert [row["text"] for row in table.rows.values()] == texts
    assert f"read as {name}, in which line 2 has '{texts[0]},x'" in table.notes[0]


def test_a_named_encoding_overrules_the_guess_and_finds_a_stray_byte(tmp_path):
    path = tmp_path / "a.csv"
    assert read(path, "text,label\nä,x".encode("cp850"), encoding="cp850") == [("ä", "x")]
    path.write_bytes("text,label\nété,x\nà côté,x\n".encode() + b"n\xe9,x")
    assert "line 2 has" in tables.read_table(path, ColumnSpec("a", HEADER)).notes[0]
    with pytest.raises(UserError, match="line 4 is not text in utf-8"):
        read(path, encoding="utf-8")
    with pytest.raises(UserError, match="--encoding hex is not an encoding"):
        read(path, encoding="hex")


@pytest.mark.parametrize("cell", ["plain", "é", "~{ab~} +AGE-", "%PDF \x1b[0m\x07"])
def test_utf_8_is_read_without_a_note(tmp_path, cell):
    (tmp_path / "a.csv").write_bytes(f"text,label\n{cell},x".encode())
    table = tables.read_table(tmp_path / "a.csv", ColumnSpec("a", HEADER))
    assert (table.rows[2]["text"], table.notes) == (cell, [])


def test_a_table_with_no_header_is_read_if_its_columns_are_plain_or_given_by_number(tmp_path):
    path, rows = tmp_path / "a.csv", [(f"story number {n}", str(n % 2 + 1)) for n in range(6)]
    assert read(path, written([(n, *row[::-1]) for n, row in enumerate(rows)])) == rows
    assert "column 2 is the label" in tables.read_table(path, ColumnSpec("a", HEADER)).notes[0]
    with pytest.raises(UserError, match="--text-column column3 --label-column column1"):
        read(path, written([(label, "A title", text) for text, label in rows]))
    table = tables.read_table(path, ColumnSpec("a", ["column3", "column1"]))
    assert [(row["column3"], row["column1"]) for row in table.rows.values()] == rows


def test_a_key_chooses_among_the_lists_of_a_json_object(tmp_path):
    content = json.dumps({"train": RECORDS[:1], "test": RECORDS[1:]})
    with pytest.raises(UserError, match=r"'train', 'test'\. Choose one with --sheet"):
        read(tmp_path / "a.json", content)
    assert read(tmp_path / "a.json", sheet="test") == ROWS[1:]


def test_every_column_is_kept_in_its_place(tmp_path):
    names, cells = ["", "note", "Text", "note", "note_2"], list("01234")
    (tmp_path / "a.csv").write_text(written([names, cells]), newline="")
    for source in (tmp_path / "a.csv", pd.DataFrame([cells], columns=names)):
        stream = tables.stream_table(source, ColumnSpec("a", ["text"]))
        ((_, row),) = stream.rows
        assert list(stream.columns) == ["column1", "note", "text", "note_3", "note_2"]
        assert [row[key] for key in stream.columns] == cells
    assert (
        list(tables.read_table(tmp_path / "a.csv", ColumnSpec("a", ["text"])).columns.values())
        == names
    )


def test_no_cell_is_a_python_repr():
    row = {"text": np.array(["a"]), "label": np.float32(1), "tags": ["é", None], "ok": np.True_}
    (found,) = tables.read_table([row], ColumnSpec("a", HEADER)).rows.values()
    assert found == {"text": "a", "label": "1", "tags": '["é", null]', "ok": "true"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "top", "line"),
    [
        ("a.csv", "text,label\n", "{},x\n"),
        ("a.tsv", "text\tlabel\n", "{}\tx\n"),
        ("a.jsonl", "", '{{"text": "{}"}}\n'),
        ("a.txt", "", "1 {}\n"),
    ],
)
def test_a_stream_passes_the_limits_in_bounded_memory(tmp_path, monkeypatch, name, top, line):
    path, wanted = tmp_path / name, ColumnSpec(name, ["text"])
    path.write_bytes((top + line.format("a" * 2000) * 3000 + line.format("é")).encode())
    tables.read_table(path, wanted)  # Loads chardet's tables, which are not the stream's memory.
    monkeypatch.setattr(tables.reading, "MAX_ROWS", 10)
    monkeypatch.setattr(tables.reading, "MAX_BYTES", 10_000)
    monkeypatch.setattr(text, "_WINDOW", 10_000)
    tracemalloc.start()
    try:
        lengths = [len(row["text"]) for _, row in tables.stream_table(path, wanted).rows]
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert lengths == [2000] * 3000 + [1]
    assert peak < path.stat().st_size / 2


def test_one_column_keeps_its_commas(tmp_path):
    found = read(tmp_path / "a.csv", 'text\nslow, but good\n"a, b"\n', optional=True)
    assert found == [("slow, but good", ""), ("a, b", "")]


@pytest.mark.parametrize(
    ("content", "labels"),
    [("0 {}\n1 {}\n", "01"), ("A:x {}\nB:y {}", "AB"), ("__label__a {}\n\n__label__b\t{}", "ab")],
)
def test_a_label_and_a_text_on_each_line_need_no_header(tmp_path, content, labels):
    texts = ["dull , flat .", "Who ; why ?"]
    assert read(tmp_path / "a.dev", content.format(*texts)) == list(zip(texts, labels, strict=True))


def test_rows_are_numbered_as_a_spreadsheet_shows_them(tmp_path):
    (tmp_path / "a.csv").write_text(written([["Title"], [], HEADER, *ROWS]), "utf-8", newline="")
    assert list(tables.read_table(tmp_path / "a.csv", ColumnSpec("a", HEADER)).rows) == [4, 5, 6, 7]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "", "is empty"),
        ("a.csv", "text,label\n", "no rows of data"),
        ("a.csv", "texts;label\na;b", "no column named 'text'.*Did you mean texts"),
        ("a.txt", "What a film\nWhat a bore", "no column named 'text'"),
        ("a.csv", "text,label,Label\na,b,c", "two columns named 'label'"),
        ("a.csv", "text,label,,\na,b\nslow, but good,c,", "text of row 3 seems to have spilled"),
        ("a.csv", "text,label\na,b\nslow, but good,c", "row 3 has 3 cells"),
        ("a.csv", 'text,label\na,b\n"open,c\nd,e', "line 3 has a quotation mark"),
        ("a.jsonl", '{"text": "a", "label": 1}\n\n{"text": ', "not valid JSON at line 3"),
        ("a.json", '["a", "b"]', "row 1 is a str"),
        ("a.json", '{"text": ["a", "b"], "label": [1]}', "1 entries under 'label', for 2 texts"),
        ("a.json", '[{"text": [{"role": "user"}], "label": 1}]', "'text', which is not one text"),
        ("a.json", '[{"text": "a", "label": [1, 2]}]', r"row 1 has \[1, 2\] under 'label'"),
        ("a.txt", "__label__a Hi\n__label__a __label__b Ho", "line 2 has more than one label"),
        ("a.xlsx", "text,label", "not an xlsx workbook"),
        ("a.parquet", "PAR1", "not Parquet, or is damaged"),
        ("a.xls", "", "Save it as CSV"),
        ("missing.csv", None, "cannot be read"),
        ("missing.xlsx", None, "cannot be read"),
    ],
)
def test_an_unclear_file_gets_a_message_that_says_where(tmp_path, name, content, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path / name, content)


def test_files_past_the_limits_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(tables.reading, "MAX_ROWS", 3)
    with pytest.raises(UserError, match="limit of 3 rows"):
        read(tmp_path / "a.csv", written())
    monkeypatch.setattr(tables.reading, "MAX_BYTES", 100)
    with pytest.raises(UserError, match="unpacks to over the limit"):
        read(workbook(tmp_path / "a.xlsx", data=[HEADER]))


def test_a_written_cell_is_never_a_formula_and_a_number_stays_one():
    cells = ["=1+1", " @x", "+a", "-2+3", "\tb", "-1", -0.5, "a=b"]
    numbers = ["+1.5", "-1,5", "-2e-3", "-5%", "-"]
    assert to_csv([numbers]) == "\ufeff" + written([numbers], quoting=csv.QUOTE_ALL)
    (found,) = csv.reader([to_csv([cells]).removeprefix("\ufeff")])
    assert found == ["'=1+1", "' @x", "'+a", "'-2+3", "'\tb", "-1", "-0.5", "a=b"]


def test_a_markdown_fence_is_not_a_row(tmp_path):
    (tmp_path / "a.csv").write_text("```csv\ntext,label\nFine.,good\n```\n")
    table = tables.read_table(tmp_path / "a.csv", ColumnSpec("a.csv", ["text"], ["label"]))
    assert table.rows == {3: {"text": "Fine.", "label": "good"}}


@pytest.mark.parametrize("formula", ['=IF(C3>3,"good","bad")', "=Other!$A$3", "=LOWER(B2:C3)"])
def test_a_formula_with_no_saved_value_is_refused_only_in_a_wanted_column(tmp_path, formula):
    header, first = (*HEADER, "stars"), ("=) for this MP2", "good", 5)
    path = workbook(tmp_path / "a.xlsx", data=[header, first, ("Poor.", formula, 1)])
    wanted = ColumnSpec("a.xlsx", ["text"], ["label"])
    with pytest.raises(UserError, match=r"row 3 has the formula .* 'label'.*save it again"):
        tables.read_table(path, wanted)
    table = tables.read_table(path, ColumnSpec("a.xlsx", ["text"]))
    assert [row["text"] for row in table.rows.values()] == [first[0], "Poor."]
