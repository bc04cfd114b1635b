"""Tables whose cells have types of their own: JSON Lines, a JSON list of objects, Parquet."""

import json
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from opscope.errors import InputError
from opscope.inputs.columns import Table
from opscope.inputs.json_syntax import decode_at, skip_space, syntax_error
from opscope.inputs.limits import MAX_DATA_BYTES, MAX_ROWS, TOO_LONG
from opscope.inputs.text import read_bytes
from opscope.inputs.words import fold, shown, tidy
from opscope.messages import size_text


def json_table(file: Path, text: str) -> Table:
    records: list[dict[str, object]] = []
    lines = []
    # A column gathers the spellings of its name, unless a record uses two of them at once.
    spellings: dict[str, list[str]] = {}
    columns_by_fold: dict[str, str] = {}
    known: set[str] = set()
    for line, record in _json_values(file, text):
        if not isinstance(record, dict):
            raise InputError(
                f"{file}:{line}: {shown(record)} is not a row; write each row as an object, "
                'such as {"text": "..."}'
            )
        if len(records) == MAX_ROWS:
            raise InputError(f"{file}: {TOO_LONG}")
        for key in [key for key in record if key not in known]:
            known.add(key)
            column = columns_by_fold.setdefault(fold(key), tidy(key))
            if any(other in record for other in spellings.get(column, ())):
                column = key
            spellings.setdefault(column, []).append(key)
        records.append(record)
        lines.append(line)

    def load(column: str) -> list[object]:
        keys = spellings[column]
        return [next((record[key] for key in keys if key in record), None) for record in records]

    return Table(file, list(spellings), lines, load)


def _json_values(file: Path, text: str) -> Iterator[tuple[int, object]]:
    """Yield the items of a list, or values that follow one another, each with its line."""
    decoder = json.JSONDecoder(object_pairs_hook=_without_duplicates)
    offset = skip_space(text, 0)
    in_list = text.startswith("[", offset)
    offset = skip_space(text, offset + in_list)
    line, counted_to = 1, 0
    while not (text.startswith("]", offset) if in_list else offset == len(text)):
        line += text.count("\n", counted_to, offset)
        counted_to = offset
        value, offset = decode_at(file, text, offset, decoder)
        yield line, value
        offset = skip_space(text, offset)
        offset = skip_space(text, offset + text.startswith(",", offset))
    if in_list and (offset := skip_space(text, offset + 1)) < len(text):
        raise syntax_error(file, text, offset, "Extra data")


def _without_duplicates(pairs: list[tuple[str, object]]) -> dict[str, object]:
    record = dict(pairs)
    if len(record) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise InputError(f"{shown(key)} is given twice; keep one")
    return record


def parquet_table(file: Path) -> Table:
    def unreadable(error: Exception) -> InputError:
        reason = str(error).partition("\n")[0].rpartition("': ")[2].partition(". ")[0]
        return InputError(f"{file}: cannot be read as Parquet ({reason}); copy or export it again")

    content = read_bytes(file, MAX_DATA_BYTES)
    try:
        parquet = pq.ParquetFile(pa.BufferReader(content))
        metadata, columns = parquet.metadata, parquet.schema_arrow.names
        groups = map(metadata.row_group, range(metadata.num_row_groups))
        unpacked_bytes = sum(group.total_byte_size for group in groups)
    except (pa.ArrowException, OSError, ValueError) as error:
        raise unreadable(error) from None
    if metadata.num_rows > MAX_ROWS:
        raise InputError(f"{file}: {TOO_LONG}")
    if unpacked_bytes > MAX_DATA_BYTES:
        raise InputError(
            f"{file}: unpacks to {size_text(unpacked_bytes)}, over the limit of "
            f"{size_text(MAX_DATA_BYTES)}; give a part of it"
        )

    def load(column: str) -> list[object]:
        try:
            return list(parquet.read([column]).column(column).to_pylist())
        except (pa.ArrowException, OSError, ValueError, OverflowError) as error:
            raise unreadable(error) from None

    return Table(file, columns, range(1, metadata.num_rows + 1), load, place_prefix="row ")
