"""Writes the graphs that llama.cpp computes as the rounds of an ordinary run."""

import json
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from opscope.formats.ggml.dump_calls import FAMILY, Outline
from opscope.formats.ggml.dump_rows import Readings, RoundRows
from opscope.formats.ggml.dump_wire import Graph, Wire
from opscope.ops.identity import path_name
from opscope.ops.selection import Selection
from opscope.store.recording import Recording
from opscope.store.schema import SCHEMAS

RUNTIME = "llama.cpp"


class GraphDump:
    """`settings` are those that the `rounds` table shows."""

    def __init__(
        self, recording: Recording, selection: Selection, settings: dict[str, Any]
    ) -> None:
        self._recording, self._selection, self._settings = recording, selection, settings
        self.graphs = 0
        self.is_cut_short = False
        self._file: str | None = None
        self._known: tuple[bytes, Outline] | None = None
        self._weights: Readings = {}
        # The longest sequence so far, up to a power of two so that it seldom changes.
        self._longest = 1
        self._rounds = self._ops = 0
        self._has_shifted_cache = False
        self._restored_sequences: set[int | None] = set()

    def record(self, wire: Wire) -> None:
        """Returning early hangs up, and the program then computes the graph unobserved."""
        try:
            graph = wire.graph()
        except EOFError:
            return
        self.graphs += 1
        outline = self._outline_of(graph)
        if outline is None:
            return
        rows = RoundRows(outline, self._rounds, self._selection, self._weights)
        payloads = self._recording.writer().payloads
        inputs = {"token_ids": outline.tokens, "positions": outline.positions}
        wanted = {*rows.wanted, *(index for index in inputs.values() if index is not None)}
        found: dict[str, Any] = {}
        started, reached = datetime.now(UTC), 0
        try:
            for index, data in wire.values(wanted):
                found |= {k: data.view(np.int32).tolist() for k, i in inputs.items() if i == index}
                rows.take(index, data, payloads, self._settings["task"] != "statistics")
                reached = index + 1 if outline.tensors[index].op else reached
            reached = len(outline.tensors)
        except EOFError:
            self._note_cut(outline, reached)
        if (last := max(found.get("positions", [0]))) >= self._longest:
            self._longest = 1 << last.bit_length()
            self._describe_model(outline)
        self._commit(graph, rows.tables(self._ops, reached), found, started)

    def unmatched(self) -> dict[str, str]:
        units = list(self._known[1].units.values()) if self._known else []
        return {s.text: why for s, why in self._selection.idle(units).items()}

    def _outline_of(self, graph: Graph) -> Outline | None:
        if self._file is not None and graph.file != self._file:
            if graph.file:
                self._recording.notice(
                    f"{Path(graph.file).name} is a second model, and is not recorded; "
                    f"the run is of {Path(self._file).name}"
                )
            else:  # With no weights, it moves the cached keys to other positions.
                self._has_shifted_cache = True
            return None
        if self._known is None or self._known[0] != graph.description:
            outline = Outline(graph)
            if self._file is None and not outline.is_llama:
                self._recording.notice(
                    f'this "{graph.architecture or "unknown"}" model has no name map, as dense '
                    f"{', '.join(FAMILY)} models do, so it is recorded under ggml's own names; "
                    "pair those with another run's by opscope diff --names"
                )
            self._file, self._known = graph.file, (graph.description, outline)
            self._selection.forget_places()
            self._describe_model(outline)
        return self._known[1]

    def _describe_model(self, outline: Outline) -> None:
        self._recording.set_model(
            [
                unit.describe()
                | {"precision": outline.precisions.get(path)}
                | {"float16_terms": self._longest if path in outline.sum_in_float16 else None}
                for path, unit in outline.units.items()
            ]
        )

    def _note_cut(self, outline: Outline, reached: int) -> None:
        self.is_cut_short = True
        done = [call for call in outline.calls if call.kernel and call.first < reached]
        where = f", after {path_name(done[-1].unit.path)}" if done else ""
        self._recording.notice(f"the program did not finish round {self._rounds}{where}")

    def _commit(
        self, graph: Graph, tables: dict[str, list[Any]], found: dict[str, Any], started: datetime
    ) -> None:
        positions: Sequence[int] = found.get("positions") or [0]
        first = positions[0]
        is_in_order = list(positions) == list(range(first, first + len(positions)))
        self._has_shifted_cache &= first > 0
        if first == 0:
            self._restored_sequences.discard(graph.sequence)
        elif graph.is_restored:
            self._restored_sequences.add(graph.sequence)
        is_cache_known = not (self._has_shifted_cache or graph.sequence in self._restored_sequences)
        settings = self._settings | {
            "runtime": RUNTIME,
            "token_ids": found.get("token_ids"),
            "position": first,
            "sequence": graph.sequence if is_in_order and is_cache_known else None,
        }
        round = {
            "root": "",
            "round": self._rounds,
            "rank": 0,
            "first_op": self._ops,
            "stage": "decode" if first else "prefill",
            "device": 0,
            "time": started,
            "settings": json.dumps(settings),
        }
        self._rounds += 1
        self._ops += len(tables["ops"])
        if tables["ops"]:
            self._recording.commit(
                {
                    name: pa.RecordBatch.from_pylist(rows, SCHEMAS[name])
                    for name, rows in (tables | {"rounds": [round]}).items()
                }
            )
