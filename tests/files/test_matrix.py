import numpy as np
import pytest

from iclscope.errors import UserError
from iclscope.files.matrix import read_matrix


def read(tmp_path, text, encoding="utf-8", **options):
    (tmp_path / "x.csv").write_bytes(text.encode(encoding))
    return read_matrix(tmp_path / "x.csv", **options)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text",
    [
        "1.5,-2\n3,4e-1\n5,6",
        "My design\r\n\r\na;b\r\n1,5;\N{MINUS SIGN}2\r\n;\r\n3;0,4\r\n5;6;\r\n",
        ",0,1\n0,1.5,-2\n1,3,.4\n2,5,6\n",
        "0,1\n1.5,-2\n3,.4\n5,6\n",
        "Table 1\nid,0,1\n0,1.5,-2\n1,3,.4\n2,5,6\n",
        " 0 1\n0 1.5 -2\n1 3 .4\n2 5 6\n",
        '"V1" "V2"\n"1" 1.5 -2\n"2" 3 .4\n"3" 5 6\n',
        '"","a","b"\n"x",1.5,-2\n"y",3,.4\n"z",5,6\n',
        "a\tb\tRemarks\n1.5\t-2\n3\t.4\tcheck this\n5\t6\n",
        '# saved\n 1.5  -2\n 3 0.4\n "5" 6\n',
    ],
)
def test_a_matrix_reads_alike_however_it_was_saved(tmp_path, text, encoding):
    assert read(tmp_path, text, encoding).tolist() == [[1.5, -2], [3, 0.4], [5, 6]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1,2\n3,n/a\n5,6", "line 2, column 2 is 'n/a'"),
        ("1,x\n3,4\n5,6", "line 1, column 2"),
        ("a,b,c,Remarks\n1,2\n3,4,5\n6,7", "line 3 has 3 values"),
        ("1,2\n3,4\n5", "line 3 has 1 values"),
        ("1,234;2\n3;4", "decimals or thousands"),
        ("1,2\n3,1e999", "row 2 of its numbers, column 2"),
        ("", "no row of numbers"),
    ],
)
def test_a_mistake_is_named_with_its_place(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path, text)


@pytest.mark.parametrize(
    ("text", "option", "kept", "left"),
    [
        ("0,1\n1,1\n1,0", "header", [[0, 1], [1, 1], [1, 0]], [[1, 1], [1, 0]]),
        ("0,.5\n1,7\n2,4", "row_names", [[0, 0.5], [1, 7], [2, 4]], [[0.5], [7], [4]]),
    ],
)
def test_numbers_that_could_be_names_need_a_choice(tmp_path, text, option, kept, left):
    with pytest.raises(UserError, match=f"--no-{option.replace('_', '-')} to keep it"):
        read(tmp_path, text)
    assert read(tmp_path, text, **{option: False}).tolist() == kept
    assert read(tmp_path, text, **{option: True}).tolist() == left


@pytest.mark.parametrize(("name", "width", "told"), [("id", 1, "left out"), ("t", 2, "a feature.")])
def test_a_column_that_counts_is_judged_by_its_name_with_a_note(tmp_path, name, width, told):
    notes = []
    assert read(tmp_path, f"{name},x\n1,.5\n2,7\n3,4", note=notes.append).shape == (3, width)
    assert told in notes[0]


@pytest.mark.parametrize("array", [np.array([[{}]]), np.ones(3), np.ones((2, 2), complex)])
def test_only_a_real_matrix_is_loaded_from_npy_and_never_a_pickle(tmp_path, array):
    np.save(tmp_path / "x.npy", array)
    with pytest.raises(UserError, match="Save"):
        read_matrix(tmp_path / "x.npy")
