"""Turns a process's spool into the tables `rounds`, `spans` and `timings`, a piece at a time."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from opscope.formats.ggml.plans import Models, Plan
from opscope.formats.ggml.spool import CPU_BACKEND, FUSED, UNEXPLAINED, Spool, SpooledRound
from opscope.store.launch import local_rank
from opscope.store.schema import IDENTITY, SCHEMAS, batch_of

_PIECE_ROWS = 1 << 14
_KEPT_PLANS = 16
_STATES = pa.array(["skipped", "ran", "fused", "round"])
_SKIPPED, _RAN, _FUSED, _ROUND = range(4)


class ProfileTables:
    def __init__(self, spool: Spool, rank: int, only: Iterable[str], warm_up: int | None) -> None:
        """`warm_up` is a count of first rounds, to be marked in place of llama.cpp's own."""
        self._spool, self._rank, self._only, self._warm_up = spool, rank, list(only), warm_up
        self.models = Models()
        self.thread_counts: set[int] = set()
        self._plans: dict[int, tuple[object, Plan]] = {}
        self._round_counts: Counter[str] = Counter()
        self._next_op = 0

    def pieces(self) -> Iterator[dict[str, pa.RecordBatch]]:
        for rounds in _alike(self._spool.rounds()):
            plan = self._plan_of(rounds[0])
            numbers = self._round_counts[plan.root] + np.arange(len(rounds))
            spans, timings = _Piece(plan, rounds).tables(numbers, self._next_op, self._rank)
            facts = [
                self._facts(plan, found, int(number), self._next_op + index * len(plan.spans))
                for index, (found, number) in enumerate(zip(rounds, numbers, strict=True))
            ]
            self._round_counts[plan.root] += len(rounds)
            self._next_op += len(spans)
            self.thread_counts.update(found.threads for found in rounds if found.threads)
            yield {
                "rounds": pa.RecordBatch.from_pylist(facts, SCHEMAS["rounds"]),
                "spans": spans,
                "timings": timings,
            }

    def _plan_of(self, found: SpooledRound) -> Plan:
        if id(found.nodes) not in self._plans:
            if len(self._plans) == _KEPT_PLANS:
                del self._plans[next(iter(self._plans))]
            # The nodes are held too, so that nothing else can get their id.
            self._plans[id(found.nodes)] = found.nodes, self.models.plan(found.nodes)
        return self._plans[id(found.nodes)][1]

    def _facts(self, plan: Plan, found: SpooledRound, number: int, op: int) -> dict[str, Any]:
        unexplained = found.samples["node"][found.samples["state"] == UNEXPLAINED]
        settings = {
            "runtime": "llama.cpp",
            "threads": found.threads or None,
            "tokens": plan.tokens,
            "warm_up": found.is_warm_up if self._warm_up is None else number < self._warm_up,
            # They belong to rounds that are not here, so the first bears them all.
            "dropped_events": 0 if op else self._spool.dropped_events,
            "only": self._only,
            "unexplained_nodes": sorted(set(unexplained.tolist())),
        }
        return {
            "root": plan.root,
            "round": number,
            "rank": self._rank,
            "first_op": op,
            "stage": found.stage or ("decode" if plan.tokens == 1 and number else "prefill"),
            "device": local_rank(),
            "thread": str(found.caller),
            "time": found.unix_ns // 1000,
            "settings": json.dumps(settings),
        }


def _alike(rounds: Iterable[SpooledRound]) -> Iterator[list[SpooledRound]]:
    """Gather neighbouring rounds of one graph, which can be converted all at once."""
    gathered: list[SpooledRound] = []
    rows = 0
    for found in rounds:
        if gathered and (
            rows >= _PIECE_ROWS
            or found.nodes is not gathered[0].nodes
            or found.backends != gathered[0].backends
        ):
            yield gathered
            gathered, rows = [], 0
        gathered.append(found)
        rows += max(len(found.nodes), len(found.samples))
    if gathered:
        yield gathered


class _Piece:
    """Rounds of one graph. A row is one of `spans`, where each round's comes before its nodes'."""

    def __init__(self, plan: Plan, rounds: list[SpooledRound]) -> None:
        self._plan, self._rounds, self._width = plan, rounds, len(plan.spans)
        samples = np.concatenate([found.samples for found in rounds])
        firsts = np.arange(len(rounds)) * self._width
        rows = np.repeat(firsts, [len(found.samples) for found in rounds]) + 1 + samples["node"]

        is_fused = samples["state"] == FUSED
        order = np.lexsort((samples["thread"], rows))
        order = order[~is_fused[order]]
        self._samples, self._rows = samples[order], rows[order]

        self._state = np.full(len(rounds) * self._width, _SKIPPED)
        self._state[rows[is_fused]] = _FUSED
        self._state[self._rows] = _RAN
        self._state[firsts] = _ROUND
        self._backend = np.full(len(self._state), CPU_BACKEND)
        self._backend[rows] = samples["backend"]

    def tables(
        self, numbers: NDArray[np.int64], first_op: int, rank: int
    ) -> tuple[pa.RecordBatch, pa.RecordBatch]:
        count = len(self._state)
        fixed = self._plan.spans.take(np.arange(count) % self._width)
        start_ns, end_ns = self._bounds()
        overhead_ns = np.zeros(count, np.int64)
        overhead_ns[:: self._width] = [found.overhead_ns for found in self._rounds]
        plan = self._plan
        spans = batch_of(
            "spans",
            dict(zip(fixed.schema.names, fixed.columns, strict=True))
            | {
                "phase": pa.repeat("forward", count),
                "round": np.repeat(numbers, self._width),
                "rank": np.full(count, rank),
                "op": first_op + np.arange(count),
                "state": _STATES.take(self._state),
                "backend": pa.array(self._rounds[0].backends).take(self._backend),
                "start_ns": start_ns,
                "end_ns": end_ns,
                "overhead_ns": overhead_ns,
                "flops": self._cost(plan.flops, plan.flops),
                "moved_bytes": self._cost(plan.moved_bytes, plan.bytes_when_fused),
                "memory_bytes": pa.nulls(count, pa.int64()),
            },
        )
        return spans, self._timings(spans)

    def _bounds(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """An op's bounds are those of its first thread, which is the caller."""
        rows, firsts = np.unique(self._rows, return_index=True)
        callers = self._samples[firsts]
        end_ns = np.zeros(len(self._state), np.int64)
        end_ns[:: self._width] = [found.start_ns for found in self._rounds]
        end_ns[rows] = callers["end_ns"]
        # What took no time stands where the op before it ended.
        start_ns = end_ns[self._last_with_time()]
        end_ns = start_ns.copy()
        start_ns[rows] = callers["start_ns"] - callers["wake_ns"]
        end_ns[:: self._width] = [found.end_ns for found in self._rounds]
        return start_ns, end_ns

    def _last_with_time(self) -> NDArray[np.int64]:
        has_time = (self._state == _RAN) | (self._state == _ROUND)
        return np.maximum.accumulate(np.where(has_time, np.arange(len(has_time)), 0))

    def _cost(self, alone: NDArray[np.int64], when_fused: NDArray[np.int64]) -> pa.Array:
        """A fused node's cost goes where its time went."""
        alone, when_fused = (np.tile(cost, len(self._rounds)) for cost in (alone, when_fused))
        cost = np.where(self._state == _RAN, alone, 0)
        fused = self._state == _FUSED
        np.add.at(cost, self._last_with_time()[fused], np.maximum(when_fused[fused], 0))
        return pa.array(cost, mask=alone < 0)

    def _timings(self, spans: pa.RecordBatch) -> pa.RecordBatch:
        samples = self._samples
        ops = spans.select([*IDENTITY, "op"]).take(self._rows)
        zeros = np.zeros(len(samples), np.int64)
        is_serial = samples["backend"] != CPU_BACKEND
        copied = ("thread", "start_ns", "sync_ns", "end_ns", "inner_wait_ns", "inner_barriers")
        return batch_of(
            "timings",
            dict(zip(ops.schema.names, ops.columns, strict=True))
            | {name: samples[name].astype(np.int64) for name in copied}
            | {
                "overhead_ns": zeros,
                "region": pa.array(zeros, mask=is_serial),
                "fork_ns": pa.array(samples["start_ns"] - samples["wake_ns"], mask=is_serial),
            },
        )
