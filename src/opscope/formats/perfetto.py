"""Writes Chrome's Trace Event Format, the JSON that Perfetto and chrome://tracing open."""

import json
from collections.abc import Iterable, Mapping
from typing import IO, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

Integers = NDArray[np.int64]


class Track(NamedTuple):
    process: int
    process_name: str
    number: int
    name: str


class Slices(NamedTuple):
    """Slices of one track must nest, and one that holds another must come first."""

    category: str
    process: int
    track: Integers
    name: pa.Array
    start_ns: Integers
    end_ns: Integers
    details: Mapping[str, pa.Array]


def write_trace(stream: IO[bytes], events: Iterable[Track | Slices]) -> int:
    """Return the number of slices."""
    stream.write(b'{"displayTimeUnit":"ns","traceEvents":[')
    count, comma = 0, b"\n"
    for event in events:
        lines = _track_lines(event) if isinstance(event, Track) else _slice_lines(event)
        if len(lines):
            whole = pa.ListArray.from_arrays([0, len(lines)], lines)
            stream.write(comma)
            stream.write(pc.binary_join(whole, ",\n")[0].as_buffer())
            count, comma = count + len(lines) * isinstance(event, Slices), b",\n"
    stream.write(b"\n]}\n")
    return count


def _track_lines(track: Track) -> pa.Array:
    facts = {
        "process_name": {"name": track.process_name},
        "thread_name": {"name": track.name},
        "thread_sort_index": {"sort_index": track.number},
    }
    place = {"ph": "M", "pid": track.process, "tid": track.number}
    return pa.array(json.dumps(place | {"name": k, "args": args}) for k, args in facts.items())


def _slice_lines(slices: Slices) -> pa.Array:
    pieces = [
        f'{{"ph":"X","cat":{json.dumps(slices.category)},"pid":{slices.process},"tid":',
        *(_json(pa.array(slices.track)), ',"name":', _json(slices.name)),
        *(',"ts":', *_microseconds(slices.start_ns)),
        *(',"dur":', *_microseconds(slices.end_ns - slices.start_ns), ',"args":{'),
    ]
    for position, (name, values) in enumerate(slices.details.items()):
        pieces += [f"{',' * bool(position)}{json.dumps(name)}:", _json(values)]
    return pc.binary_join_element_wise(*pieces, "}}", "")


def _microseconds(time_ns: Integers) -> list[pa.Array | str]:
    """Write every digit, since a rounded slice could reach past the one that holds it."""
    whole, rest = np.divmod(np.maximum(time_ns, 0), 1000)
    return [_json(pa.array(whole)), ".", pc.utf8_lpad(_json(pa.array(rest)), 3, "0")]


def _json(values: pa.Array) -> pa.Array:
    if not pa.types.is_string(values.type):
        return values.cast(pa.string()).fill_null("null")
    encoded = pc.dictionary_encode(values, null_encoding="encode")
    quoted = [json.dumps(text) for text in encoded.dictionary.to_pylist()]
    return pa.array(quoted, pa.string()).take(encoded.indices)
