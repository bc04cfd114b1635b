"""Puts an op's arguments together again, from its rows and its scalars."""

from collections.abc import Callable, Iterable
from typing import Any

import torch

from opscope.values.diff.explaining.evidence import scalars_in
from opscope.values.diff.rows import StoredOp, StoredTensor


def stored_arguments(
    op: StoredOp, rows: Iterable[StoredTensor], value_of: Callable[[StoredTensor], Any]
) -> dict[str, Any]:
    """Return them by name. What was numbered becomes a tuple again, and the rest a dict."""
    flat = {key: _revived(value) for key, value in scalars_in(op.arguments).items()}
    flat |= {row.argument or str(row.index): value_of(row) for row in rows}
    nested: dict[str, Any] = {}
    for key, value in flat.items():
        *holders, last = key.split(".")
        inner = nested
        for name in holders:
            inner = inner.setdefault(name, {})
        inner[last] = value
    return {name: _with_tuples(value) for name, value in nested.items()}


def _with_tuples(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    if all(map(str.isdecimal, value)):
        count = max(map(int, value), default=-1) + 1
        return tuple(_with_tuples(value.get(str(index))) for index in range(count))
    return {name: _with_tuples(inner) for name, inner in value.items()}


def _revived(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_revived, value))
    if value in ("inf", "-inf", "nan"):
        return float(value)
    if isinstance(value, str) and value.startswith("torch."):
        named = vars(torch).get(value.removeprefix("torch."))
        if isinstance(named, torch.dtype | torch.layout | torch.memory_format):
            return named
    return value
