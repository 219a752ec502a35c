"""A row in is a row out: random tables in every format come back with each cell in its place."""

import csv
import json
import re
from functools import partial
from itertools import count

import openpyxl
import pandas as pd
import pyarrow.parquet
import pytest
from hypothesis import Phase, assume, given, settings
from hypothesis import strategies as st

import iclscope
from iclscope.files.tables import ColumnSpec, folded, read_table, stream_table
from tests.llm.conftest import ROWS, build, bytewise, gpt  # noqa: F401

AWKWARD = [
    *("", " ", "text", "Text", "id", "0", "-3", "+1.5", "007", "NaN", "null", "=SUM(A1)"),
    *("You can call, text, and browse", "a;b", "a|b", "a\tb", " padded ", "# hash", "me@home"),
    *('"Bad" film', '"quoted"', '5" disk', "two\nlines", "two\r\nlines", "été 😀", '{"a": 1}'),
]
ONE_LINE = [cell for cell in AWKWARD if cell.isprintable() and cell == cell.strip() != ""]
CELLS = st.sampled_from(AWKWARD) | st.text('ab é,;|\t"\n\r\\', max_size=6)


@st.composite
def tables(draw):
    """A header and rows. An unnamed column is the first, as where pandas keeps its index."""
    others = draw(st.lists(st.sampled_from(["id", "type", "Note, short"]), unique=True))
    header = [""] * draw(st.integers(0, 1)) + draw(st.permutations(["text", *others]))
    row = st.lists(CELLS, min_size=len(header), max_size=len(header))
    rows = draw(st.lists(row | st.just([""] * len(header)), max_size=6))
    # Rows of empty cells at the end, and a repeat of a whole header, are by design not rows.
    rows.append(draw(row.filter(lambda cells: all(map(str.strip, cells)))))
    assume(len(header) == 1 or [*map(folded, header)] not in ([*map(folded, r)] for r in rows))
    return header, rows


def delimited(path, header, rows, titles=(), encoding="utf-8", **dialect):
    with path.open("w", encoding=encoding, newline="") as file:
        csv.writer(file, **dialect).writerows([*titles, header, *rows])
    return path


def workbook(path, header, rows):
    book = openpyxl.Workbook()
    for row in (header, *rows):
        book.active.append(row)
    for row in book.active.iter_rows():
        for cell in row:
            cell.data_type = "s"
    book.save(path)
    return path


def records(_, header, rows):
    return [dict(zip(header, row, strict=True)) for row in rows]


def frame(_, header, rows):
    return pd.DataFrame(rows, columns=header)


def json_lines(path, header, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in records(path, header, rows)))
    return path


def json_value(path, header, rows, orient):
    frame(path, header, rows).to_json(path, orient=orient)
    return path


def parquet(path, header, rows):
    columns = [[cell or None for cell in column] for column in zip(*rows, strict=True)]
    pyarrow.parquet.write_table(pyarrow.table(columns, names=header), path, row_group_size=2)
    return path


FORMATS = {
    "commas.csv": delimited,
    "semicolons.csv": partial(delimited, delimiter=";", encoding="utf-8-sig"),
    "bars.csv": partial(delimited, delimiter="|", quoting=csv.QUOTE_ALL),
    "titled.csv": partial(delimited, titles=[["Reviews, 2024"], []]),
    "tabs.tsv": partial(delimited, delimiter="\t"),
    "unicode.txt": partial(delimited, delimiter="\t", encoding="utf-16", quoting=csv.QUOTE_ALL),
    "book.xlsx": workbook,
    "lines.jsonl": json_lines,
    "records.json": partial(json_value, orient="records"),
    "columns.json": partial(json_value, orient="columns"),
    "split.json": partial(json_value, orient="split"),
    "hub.parquet": parquet,
    "dictionaries": records,
    "frame": frame,
}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return (tmp_path_factory.mktemp("round-trip") for _ in count())


def saved_as(name, table, folder):
    """The source, and the cells that it holds."""
    header, rows = table
    if name.endswith(".xlsx"):  # XML cannot tell one kind of line end from another.
        rows = [[cell.replace("\r", "\n") for cell in row] for row in rows]
    if name.endswith(".tsv"):  # With a tab and a line end, a quoted cell could as well be two rows.
        rows = [[re.sub("[\r\n]", "/", c) if "\t" in c else c for c in row] for row in rows]
    return FORMATS[name](folder / name, header, rows), rows


@pytest.mark.slow
@pytest.mark.parametrize("name", FORMATS)
@given(table=tables())
def test_the_reader_gives_back_each_cell(folders, name, table):
    source, rows = saved_as(name, table, next(folders))
    wanted = ColumnSpec(name, ["text"], ["label"])
    stream = stream_table(source, wanted)
    assert list(stream.columns) == [name or "column1" for name in table[0]]
    assert [list(row.values()) for _, row in stream.rows] == rows
    assert [list(row.values()) for row in read_table(source, wanted).rows.values()] == rows


@pytest.fixture(scope="module")
def predict(gpt, bytewise):  # noqa: F811
    audit = iclscope.audit(ROWS, gpt, tokenizer=bytewise, shots=2, sets=1, orders=1, limit=12)
    return partial(iclscope.predict, audit, model=gpt, tokenizer=bytewise)


@pytest.mark.slow
@pytest.mark.parametrize("name", FORMATS)
@settings(max_examples=3, phases=[Phase.generate])  # Shrinking through a model is too slow.
@given(table=tables())
def test_predict_gives_back_each_row_with_its_own_answer(predict, folders, name, table):
    folder = next(folders)
    source, rows = saved_as(name, table, folder)
    names = [name or "column1" for name in table[0]]
    returned = predict(source).rows
    assert [[row[name] for name in names] for row in returned] == rows
    assert all(list(row)[: len(names)] == names for row in returned)
    has_text = [bool(row["text"].strip()) for row in returned]
    assert [row["prediction"] is not None for row in returned] == has_text
    backwards = predict([{"text": row["text"]} for row in reversed(returned)]).rows
    for row, again in zip(returned, reversed(backwards), strict=True):
        assert row["p(positive)"] == pytest.approx(again["p(positive)"], abs=1e-5)

    predict(source, out=folder / "out.csv")
    with (folder / "out.csv").open(encoding="utf-8-sig", newline="") as file:
        header, *written = csv.reader(file)
    assert header[: len(names)] == names
    assert [row[: len(names)] for row in written] == [list(map(as_text, row)) for row in rows]
    answers = [row[header.index("prediction")] for row in written]
    assert answers == [row["prediction"] or "" for row in returned]


@pytest.mark.parametrize("line", ["1 {}", "LOC:city {}", "__label__positive {}", "{}@positive"])
@settings(max_examples=3, phases=[Phase.generate])
@given(texts=st.lists(st.sampled_from(ONE_LINE), min_size=1))
def test_predict_gives_back_each_labelled_line(predict, folders, line, texts):
    path = next(folders) / "lines.txt"
    path.write_text("".join(line.format(f"A {text}") + "\n" for text in texts), encoding="utf-8")
    assert [row["text"] for row in predict(path).rows] == [f"A {text}" for text in texts]


def as_text(cell):
    """What a spreadsheet could take for a formula is written after an apostrophe."""
    return f"'{cell}" if cell.startswith(("=", "\t", "\r")) else cell
