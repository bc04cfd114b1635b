"""The tensors and scalars in one entry of dump.json."""

import json
import math
import re
from collections.abc import Iterator
from typing import Any

from opscope.formats.foreign import Row
from opscope.formats.statistics import finite_statistics
from opscope.inputs.limits import MAX_NESTING

_DTYPE = re.compile(r"(?:torch(?:_npu)?\.)?([a-z][a-z0-9_]*)")
_CRC = re.compile("[0-9a-f]{8}")


class MalformedError(ValueError):
    """An entry is not as msProbe writes them."""


def forward_tensors(entry: Row) -> list[Row]:
    """Rows have two more keys than our table: `file` and `requires_grad`."""
    inputs: list[tuple[str | None, Row]] = [(None, t) for _, t in _tensors(entry.get("input_args"))]
    inputs += _tensors(entry.get("input_kwargs"))
    result = entry.get("output")
    # msProbe wraps a single result in a list. Only a mapping's keys are names.
    is_named = isinstance(result, list) and len(result) == 1 and isinstance(result[0], dict)
    found = _tensors(result[0] if isinstance(result, list) and is_named else result)
    outputs = [(key if is_named else None, tensor) for key, tensor in found]
    return [
        *_rows("input", "argument", inputs),
        *_rows("parameter", "name", list(_tensors(entry.get("parameters")))),
        *_rows("output", "argument", outputs),
    ]


def backward_tensors(entry: Row, forward: list[Row]) -> list[Row]:
    """`forward` has the rows of the forward call, whose indices and names the gradients take."""
    rows = []
    for role, forward_role in (("input", "output"), ("output", "input")):
        given = entry.get(role)
        gradients = _rows(role, "argument", [(None, tensor) for _, tensor in _tensors(given)])
        owners = [row for row in forward if row["role"] == forward_role and row["requires_grad"]]
        if role == "output":  # Its hooks do not reach keyword arguments.
            owners = [owner for owner in owners if owner["argument"] is None]
        if isinstance(given, list) and len(given) == len(owners):
            owners = [owner for owner, each in zip(owners, given, strict=True) if each is not None]
        # A gradient is missing wherever none was needed, so go by order and shape.
        rest = iter(owners)
        matched = [next((o for o in rest if o["shape"] == g["shape"]), None) for g in gradients]
        for gradient, owner in zip(gradients, matched, strict=True):
            if owner and all(matched):
                gradient |= {"index": owner["index"], "argument": owner["argument"]}
        rows += gradients
    return rows


def gradient_tensors(entry: Row) -> list[Row]:
    named = [(name, tensor) for name, each in entry.items() for _, tensor in _tensors(each)]
    return _rows("parameter_grad", "name", list(named))


def scalar_arguments(entry: Row) -> str:
    """A positional argument goes by its position, since msProbe does not record its name."""
    scalars = {
        key: _scalar(leaf)
        for part in ("input_args", "input_kwargs")
        for key, leaf in _leaves(_by_position(entry.get(part)), "", 0)
        if _is_scalar(leaf)
    }
    return json.dumps(scalars, separators=(",", ":"))


def _by_position(value: Any) -> Any:
    return dict(enumerate(value)) if isinstance(value, list) else value


def _leaves(value: Any, key: str, depth: int) -> Iterator[tuple[str, Any]]:
    if depth > MAX_NESTING:
        raise MalformedError("is nested too deeply")
    if _is_scalar(value) or (isinstance(value, dict) and isinstance(value.get("type"), str)):
        yield key, value
    elif isinstance(value, list | dict):
        for name, item in _by_position(value).items():
            yield from _leaves(item, f"{key}.{name}" if key else str(name), depth + 1)


def _is_scalar(value: Any) -> bool:
    """A list of scalars counts as one, as it does in our own runs."""
    items = value if isinstance(value, list) and value else [value]
    return all(
        isinstance(i, dict) and isinstance(i.get("type"), str) and "value" in i for i in items
    )


def _scalar(leaf: Any) -> Any:
    if isinstance(leaf, list):
        return list(map(_scalar, leaf))
    value = leaf["value"]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def _tensors(value: Any) -> Iterator[tuple[str, Row]]:
    for key, leaf in _leaves(value, "", 0):
        kind = leaf["type"] if isinstance(leaf, dict) else ""
        if kind.endswith("Tensor") or (kind.startswith("torch") and "shape" in leaf):
            yield key, leaf


def _rows(role: str, key_column: str, tensors: list[Any]) -> list[Row]:
    return [
        {"role": role, "index": index, key_column: _text(key), **_described(tensor)}
        for index, (key, tensor) in enumerate(tensors)
    ]


def _text(key: str | None) -> str | None:
    return key.encode(errors="replace").decode() if key else None


def _described(tensor: Row) -> Row:
    dtype, shape = _DTYPE.fullmatch(str(tensor.get("dtype"))), tensor.get("shape")
    if not dtype:
        raise MalformedError(f'has the "dtype" {tensor.get("dtype")!r:.40}')
    if not isinstance(shape, list) or not all(type(n) is int and 0 <= n < 2**63 for n in shape):
        raise MalformedError(f'has the "shape" {shape!r:.40}')
    crc, file = tensor.get("md5"), tensor.get("data_name")
    row = {
        "dtype": dtype[1],
        "shape": shape,
        "checksum": int(crc, 16) if isinstance(crc, str) and _CRC.fullmatch(crc) else None,
        # "-1" is how older versions say that there is no file.
        "file": file if isinstance(file, str) and file not in ("", "-1") else None,
        "requires_grad": tensor.get("requires_grad") in (True, "True"),
    }
    # Of complex values it reports the magnitudes, and we the parts.
    if not dtype[1].startswith("complex"):
        row |= _statistics(tensor)
    if "placements" in tensor:
        row["note"] = _shard_note(tensor)
    return row


def _shard_note(tensor: Row) -> str:
    """Write what our recorder does of a DTensor, taking its shards to be of one size."""
    whole, placements = list(tensor["shape"]), []
    mesh: Any = tensor.get("device_mesh")
    for placement in tensor["placements"] if isinstance(tensor["placements"], list) else ():
        match placement, mesh:
            case {"Shard": {"dim": int(dim)}}, [_, *_] if 0 <= dim < len(whole):
                whole[dim] *= len(mesh)
                placements.append(f"Shard(dim={dim})")
            case {"Partial": {"reduce_op": str(reduction)}}, [_, *_] if reduction.isalpha():
                placements.append(f"Partial({reduction})")
            case {"Replicate": _}, [_, *_]:
                placements.append("Replicate()")
            case _:
                return "a shard"
        mesh = mesh[0]
    return f"shard of {whole}: {', '.join(placements)}"


def _statistics(tensor: Row) -> Row:
    largest, smallest, mean, norm = (_number(tensor, k) for k in ("Max", "Min", "Mean", "Norm"))
    if largest is None:
        return {}
    # It gives a tensor with no dimensions its own value as the norm, sign and all.
    norm = None if norm is None else abs(norm)
    return finite_statistics(largest, smallest, mean, norm, has_nan=math.isnan(largest))


def _number(tensor: Row, key: str) -> float | None:
    value = tensor.get(key)
    try:
        return None if value is None else float(value)
    except (TypeError, ValueError, OverflowError):
        raise MalformedError(f'has the "{key}" {value!r:.40}') from None
