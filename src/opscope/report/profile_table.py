"""The Markdown table of llama.cpp's graph profiler, for both runtimes."""

import functools
import re
from collections.abc import Iterable, Iterator

import pyarrow as pa
import pyarrow.compute as pc

from opscope.messages import printable
from opscope.timing.columns import mapped_text
from opscope.timing.passes import Pass

STDERR_PREFIX = "ggml-profile:"
_HEADER = (
    "| node idx | op name | proc (nsec) | sync (nsec) | total (nsec) "
    "| op dims | op types | tensor name |",
    "| -------: | :------ | ----------: | ----------: | -----------: "
    "| ------: | -------: | ----------: |",
)
# An underscore inside a word is no markup, and names are full of them.
_MARKUP = re.compile(r"[\\|`*\[\]<&~$]|(?<![^\W_])_|_(?![^\W_])")


@functools.lru_cache(maxsize=1 << 15)
def markdown_text(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", printable(text))


def pass_title(found: Pass, has_ranks: bool) -> str:
    notes = [found.part.stage, found.part.phase, *(["warm-up"] if found.part.is_warm_up else [])]
    return f"Round {found.round}{f' of rank {found.rank}' if has_ranks else ''}: {', '.join(notes)}"


def table_lines(tables: Iterable[tuple[Pass, pa.RecordBatch]], has_ranks: bool) -> Iterator[str]:
    current = None
    for found, rows in tables:
        title = pass_title(found, has_ranks)
        if title != current:
            yield from [*([""] if current else []), markdown_text(title), "", *_HEADER]
            current = title
        yield from _row_lines(rows)


def _row_lines(rows: pa.RecordBatch) -> list[str]:
    def padded(column: pa.Array, width: int, padding: str = " ") -> pa.Array:
        return pc.utf8_lpad(column.cast(pa.string()), width, padding)

    def op_name(op: str, state: str | None) -> str:
        return markdown_text(op if state in ("ran", None) else f"{op} ({state})")

    cells = [
        padded(rows["node"], 4, "0"),
        padded(mapped_text(op_name, rows["op"], rows["state"]), 10),
        *(padded(rows[name], 10) for name in ("proc_ns", "sync_ns", "total_ns")),
        padded(rows["dims"], 46),
        padded(mapped_text(markdown_text, rows["types"]), 22),
        padded(mapped_text(markdown_text, rows["name"]), 20),
    ]
    return [f"| {line} |" for line in pc.binary_join_element_wise(*cells, " | ").to_pylist()]
