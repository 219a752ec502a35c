import csv
import io
import json

import openpyxl
import pytest

from iclscope.errors import UserError
from iclscope.files import grid, tables
from iclscope.files.delimited import to_csv
from iclscope.files.grid import Wanted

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
    wanted = Wanted(path.name, ["text"], ["label"]) if optional else Wanted(path.name, HEADER)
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
    "blank.csv": written([[], HEADER, ("", ""), *ROWS[:2], [], HEADER, *ROWS[2:], (" ", "")]),
    "wide.tsv": written([("", b, "x", a, "") for a, b in (HEADER, *ROWS)], delimiter="\t"),
    "lines.jsonl": "\ufeff" + "\r\n\r\n".join(map(json.dumps, RECORDS)),
    "array.json": json.dumps(RECORDS, indent=2),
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


@pytest.mark.parametrize("texts", [['"Bad" film', "fine"], ['"Opens', "middle", 'closes"']])
def test_quotation_marks_in_a_tsv_from_a_script_are_text(tmp_path, texts):
    content = "label\ttext\n" + "".join(f"x\t{text}\n" for text in texts)
    assert read(tmp_path / "a.tsv", content) == [(text, "x") for text in texts]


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
    assert list(tables.read_table(tmp_path / "a.csv", Wanted("a", HEADER)).rows) == [4, 5, 6, 7]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "", "is empty"),
        ("a.csv", "text,label\n", "no rows of data"),
        ("a.csv", "texts;label\na;b", "no column named 'text'.*Did you mean texts"),
        ("a.txt", "What a film\nWhat a bore", "no column named 'text'"),
        ("a.csv", "text,label,Label\na,b,c", "two columns named 'label'"),
        ("a.csv", "text,label\na,b\nslow, but good,c", "row 3 has 3 cells"),
        ("a.csv", 'text,label\na,b\n"open,c\nd,e', "line 3 has a quotation mark"),
        ("a.jsonl", '{"text": "a", "label": 1}\n\n{"text": ', "not valid JSON at line 3"),
        ("a.json", '["a", "b"]', "row 1 is a str"),
        ("a.xlsx", "text,label", "not an xlsx workbook"),
        ("a.parquet", "PAR1", "Save it as CSV"),
        ("missing.csv", None, "cannot be read"),
        ("missing.xlsx", None, "cannot be read"),
    ],
)
def test_an_unclear_file_gets_a_message_that_says_where(tmp_path, name, content, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path / name, content)


def test_files_past_the_limits_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(grid, "MAX_ROWS", 3)
    with pytest.raises(UserError, match="limit of 3 rows"):
        read(tmp_path / "a.csv", written())
    monkeypatch.setattr(tables, "MAX_BYTES", 100)
    with pytest.raises(UserError, match="unpacks to over the limit"):
        read(workbook(tmp_path / "a.xlsx", data=[HEADER]))


def test_a_written_cell_is_never_a_formula_and_a_number_stays_one():
    cells = ["=1+1", " @x", "+a", "-2+3", "\tb", "-1", -0.5, "a=b"]
    (found,) = csv.reader([to_csv([cells]).removeprefix("\ufeff")])
    assert found == ["'=1+1", "' @x", "'+a", "'-2+3", "'\tb", "-1", "-0.5", "a=b"]


def test_a_markdown_fence_is_not_a_row(tmp_path):
    (tmp_path / "a.csv").write_text("```csv\ntext,label\nFine.,good\n```\n")
    table = tables.read_table(tmp_path / "a.csv", Wanted("a.csv", ["text"], ["label"]))
    assert table.rows == {3: {"text": "Fine.", "label": "good"}}
