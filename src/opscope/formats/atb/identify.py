"""Turns a scanned round folder into our rows, under the original names or under ATB's."""

import itertools
import json
from collections import Counter
from collections.abc import Collection, Iterable
from typing import NamedTuple

from opscope.errors import InputError
from opscope.formats.atb.binfile import ND_FORMAT
from opscope.formats.atb.layout import Row, Slot, id_and_names
from opscope.formats.atb.scan import Entry, RoundScan
from opscope.formats.atb.sidecar import Sidecar

# Op numbers must be unique within a rank, and each round is read without the others.
_OPS_PER_ROUND = 10**7
_KERNEL = "Kernel"


class RoundRows(NamedTuple):
    rounds: list[Row]
    ops: list[Row]
    tensors: list[tuple[Row, Entry]]


def recorded_rows(scan: RoundScan, sidecar: Sidecar, execution: int) -> RoundRows:
    """Return the rows that the tree was written from, for the tensors that it still holds."""
    tensors = sidecar.read(execution, "tensors")
    entries = {slot.file: entry for slot, entry in scan.entries.items()}
    if not entries.keys() <= {row["file"] for row in tensors}:
        raise InputError(f"{scan.folder}: holds tensors that opscope did not write")
    kept = [
        (row | {"payload": None, "view": None}, entries.get(row["file"], Entry()))
        for row in tensors
        if row["file"] in entries or 0 in (row["shape"] or ())
    ]
    for row, entry in kept:
        # The files have the last word, in case one was replaced.
        if entry.header and entry.header.dtype.item_size:
            row |= {"dtype": entry.header.dtype.name, "shape": entry.header.shape}
    return RoundRows(sidecar.read(execution, "rounds"), sidecar.read(execution, "ops"), kept)


def foreign_rows(scan: RoundScan, execution: int, rank: int, device: int, nth: int) -> RoundRows:
    """Name each op after its folders: `2_Block.0_Norm`, and `2_Block.0_Norm/atb.RmsNorm`."""
    slots = sorted((s for s, e in scan.entries.items() if e.header or e.row), key=_order_of_events)
    folders = sorted({slot.op for slot in slots}, key=_order_of_start)
    holders = {above for folder in folders for above in _ancestors(folder)}
    calls: Counter[tuple[str, str | None]] = Counter()
    ops: dict[str, Row] = {}
    for number, folder in enumerate(folders, nth * _OPS_PER_ROUND):
        id, names = id_and_names(folder)
        is_kernel = names[-1].endswith(_KERNEL) and folder not in holders
        path = (folder.rpartition("/")[0] if is_kernel else folder).replace("/", ".")
        kernel = f"atb.{names[-1].removesuffix(_KERNEL)}" if is_kernel else None
        parents = (ops[above]["op"] for above in _ancestors(folder) if above in ops)
        ops[folder] = {
            "path": path,
            "kernel": kernel,
            "phase": "forward",
            "round": execution,
            "call": calls[path, kernel],
            "rank": rank,
            "op": number,
            "parent": next(parents, None),
            "type": names[-1],
            "id": id,
            "execution": execution,
            "arguments": scan.arguments(folder) or "{}",
            "folder": folder,
        }
        calls[path, kernel] += 1

    tensors = [
        (ops[slot.op] | _foreign_tensor(slot, scan.entries[slot], device), scan.entries[slot])
        for slot in slots
    ]
    round = {
        "root": "",
        "round": execution,
        "rank": rank,
        "first_op": nth * _OPS_PER_ROUND,
        "device": device,
        "settings": _settings(scan.entries.values(), ops.values()),
    }
    return RoundRows([round], list(ops.values()), tensors)


def foreign_model(ops: Iterable[Row]) -> list[Row]:
    """Build the model tree that these ops' folders imply."""
    folders: set[str] = set()
    for op in ops:
        folders.update(_ancestors(op["folder"]), [] if op["kernel"] else [op["folder"]])
    model: list[Row] = [
        {"path": "", "type": "Model", "parent": None, "level": "container", "id": None}
    ]
    for folder in sorted(folders, key=_order_of_start):
        id, names = id_and_names(folder)
        path, parent = (part.replace("/", ".") for part in (folder, folder.rpartition("/")[0]))
        level = "module" if parent else "layer"
        model.append({"path": path, "type": names[-1], "parent": parent, "level": level, "id": id})
    return model


def _foreign_tensor(slot: Slot, entry: Entry, device: int) -> Row:
    described = entry.header or entry.row
    assert described is not None
    row = {
        "role": slot.side,
        "index": slot.number,
        "dtype": described.dtype.name,
        "shape": described.shape,
        "device": f"npu:{device}",
        **(entry.row.statistics if entry.row and not entry.holder else {}),
    }
    if entry.header and entry.header.format != ND_FORMAT:
        row["note"] = f"in ATB's format {entry.header.format}, which may not be row-major"
    if entry.holder and described.dtype.item_size is None:
        note = f"the bytes of {described.dtype.name} {described.shape}"
        row |= {"dtype": "uint8", "shape": [entry.holder.size_bytes], "note": note}
    return row


def _settings(entries: Collection[Entry], ops: Collection[Row]) -> str:
    """Infer what the dump's config must have said."""
    headers = [entry.header for entry in entries if entry.header]
    has_statistics = any(entry.row and entry.row.statistics for entry in entries)
    stubs = [header.refers_to == header.file.name for header in headers if header.refers_to]
    depths = {"kernel" if op["kernel"] else "module" if "_" in op["id"] else "layer" for op in ops}
    return json.dumps(
        {
            "task": "statistics" if not headers else "all" if has_statistics else "tensor",
            "depth": next((d for d in ("kernel", "module") if d in depths), "layer"),
            "only": [],
            "save_child": any(op["parent"] is not None for op in ops),
            "backward": False,
            "filter_level": 2 if any(stubs) else 1 if stubs else 0,
        }
    )


def _ancestors(folder: str) -> list[str]:
    """List the folders around this one, nearest first."""
    return list(itertools.accumulate(folder.split("/")[:-1], "{}/{}".format))[::-1]


def _order_of_start(folder: str) -> list[tuple[int, int, str]]:
    parts = (part.partition("_") for part in folder.split("/"))
    return [(1, int(number), name) for number, _, name in parts]


def _order_of_events(slot: Slot) -> list[tuple[int, int, str]]:
    """Put an op's children between its inputs and its outputs. ATB's rows have no fixed order."""
    return [*_order_of_start(slot.op), (0 if slot.side == "input" else 2, slot.number, "")]
