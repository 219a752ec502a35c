"""Tables as people keep them, read so that a row in is a row out. See docs/reference/tables.md."""

from iclscope.files.tables.columns import ColumnSpec, Stream, cell_text, folded, unused
from iclscope.files.tables.delimited import to_csv
from iclscope.files.tables.reading import Source, Table, read_table, stream_table

__all__ = [
    "ColumnSpec",
    "Source",
    "Stream",
    "Table",
    "cell_text",
    "folded",
    "read_table",
    "stream_table",
    "to_csv",
    "unused",
]
