"""`results.parquet`: every reading of every run, beside the settings that vary."""

import io
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet

from iclscope.files.atomic import write_atomically
from iclscope.runs.folder import Results

FORMAT_VERSION = 1


def readings(label: Mapping[str, Any], run: Results | None) -> pa.Table:
    """A row for each step and split, or one row for a run that has no reading."""
    rows = run.rows if run else [{"step": None, "split": None}]
    marked = [{**label, "final": row["step"] == rows[-1]["step"], **row} for row in rows]
    names = dict.fromkeys(name for row in marked for name in row)  # Splits differ in their metrics.
    return pa.table({name: [row.get(name) for row in marked] for name in names})


def write_table(path: Path, parts: Iterable[pa.Table]) -> None:
    table = pa.concat_tables(parts, promote_options="permissive").combine_chunks()
    buffer = io.BytesIO()
    version = {"format_version": str(FORMAT_VERSION)}
    pyarrow.parquet.write_table(table.replace_schema_metadata(version), buffer)
    write_atomically(path, buffer.getvalue())
