"""Files that are small on disk and vast in memory are refused before they are parsed."""

import pytest

from iclscope.errors import UserError
from iclscope.files.matrix import read_matrix
from iclscope.files.tables import ColumnSpec, read_table
from iclscope.files.yaml_file import read_settings
from iclscope.tasks.hmm import read_mixture
from iclscope.tasks.hmm.document_file import read_documents

# Six levels, which is within the limit on depth, and ten million keys when written out.
ALIASES = "a0: &a0 {x: 1}\n" + "".join(
    f"a{n}: &a{n} {{{', '.join(f'k{k}: *a{n - 1}' for k in range(25))}}}\n" for n in range(1, 6)
)


@pytest.mark.parametrize(
    ("read", "piece", "times", "message"),
    [
        (read_settings, ALIASES, 1, "2,000 keys"),
        (read_mixture, "[],", 4_000_001, "4,000,000 lists"),
        (read_mixture, "[", 100_000, "nested too deep"),
        (read_matrix, "1\r", 1_100_001, "1,100,000 lines"),
        (lambda path: read_documents(path, ["a"]), "a\n", 1_100_001, "1,100,000 lines"),
        (lambda path: read_table(path, ColumnSpec("", ["a"])), "a\n", 2_500_001, "2,500,000 lines"),
    ],
    ids=["aliases", "lists", "nesting", "matrix", "documents", "table"],
)
def test_a_file_past_a_limit_is_refused(tmp_path, read, piece, times, message):
    (tmp_path / "file").write_text(piece * times)
    with pytest.raises(UserError, match=message):
        read(tmp_path / "file")
