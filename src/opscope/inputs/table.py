"""Any table: CSV with any separator, JSON Lines, a JSON list of objects, or Parquet."""

import re
from collections.abc import Sequence
from pathlib import Path

from opscope.errors import InputError
from opscope.inputs.columns import Table
from opscope.inputs.delimited import delimited_table
from opscope.inputs.records import json_table, parquet_table
from opscope.inputs.text import read_text, without_fence

__all__ = ["Table", "read_table"]


def read_table(file: Path, expected: Sequence[str] = ()) -> Table:
    """Read a table of at least one row.

    `expected` are column names, of which the caller hopes for at least one. They find the header
    below a title, and tell it from data. Without a header, columns are "column 1" and so on.
    """
    suffix = file.suffix.lower()
    if suffix in (".parquet", ".pq"):
        table = parquet_table(file)
    else:
        text = without_fence(read_text(file))
        if not text.strip():
            raise InputError(f"{file}: the file is empty; add rows to it")
        if suffix in (".json", ".jsonl", ".ndjson") or re.match(r'\s*(\[\s*)?\{\s*"', text):
            table = json_table(file, text)
        else:
            table = delimited_table(file, text, expected)
    if not len(table) or not table.columns:
        raise InputError(f"{file}: the table has no rows of data; add some")
    return table
