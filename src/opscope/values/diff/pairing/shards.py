"""Places each rank's part of a tensor within the whole that a single process computed."""

import itertools
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from opscope.values.diff.metrics import distance
from opscope.values.diff.pairs import Pair, Placement
from opscope.values.diff.rows import Shape
from opscope.values.diff.side import Side

# As a DTensor's note has them: ("Shard", "dim=1"), ("Partial", "sum"), ("Replicate", "").
_Layout = Sequence[tuple[str, str]]
_Spans = tuple[tuple[int, int], ...]


def place_shards(pairs: list[Pair], reference: Side, candidate: Side) -> list[Pair] | None:
    """Take one row's pairs, a rank each. Return None if every rank has the whole tensor."""
    note = pairs[0].candidate.note or ""
    if note.startswith("shard of"):
        layout = re.findall(r"(\w+)\(([^)]*)\)", note)
        if all(kind == "Replicate" for kind, _ in layout):
            return None
        # The mesh may be one of several, as tensor parallelism is within data parallelism.
        return _on_mesh(pairs, layout) or _on_mesh(pairs, [("Replicate", ""), *layout]) or []
    if all(pair.candidate.shape == pair.shape for pair in pairs):
        return _as_sum(pairs, reference, candidate)
    return _side_by_side(pairs)


def _on_mesh(pairs: list[Pair], layout: _Layout) -> list[Pair] | None:
    if any(kind not in ("Shard", "Replicate", "Partial") for kind, _ in layout):
        return None
    for mesh in _meshes(len(pairs), len(layout)):
        places = list(itertools.product(*map(range, mesh)))
        spans = [_spans(pairs[0].shape, layout, mesh, place) for place in places]
        shapes = [tuple(end - start for start, end in span) for span in spans]
        if shapes != [pair.candidate.shape for pair in pairs]:
            continue
        # Ranks that differ only along a Partial axis hold addends of one part.
        groups: defaultdict[object, list[int]] = defaultdict(list)
        for rank, place in enumerate(places):
            axes = zip(place, layout, strict=True)
            groups[tuple(at for at, (kind, _) in axes if kind != "Partial")].append(rank)
        is_mean = any(kind == "Partial" and "avg" in detail for kind, detail in layout)
        for first, *rest in groups.values():
            pairs[first].placement = Placement(
                tuple(slice(*span) for span in spans[first]) or (...,),
                addends=tuple(pairs[rank].candidate for rank in rest),
                scale=1 / (1 + len(rest)) if is_mean else 1.0,
            )
        return [pairs[first] for first, *_ in groups.values()]
    return None


def _meshes(ranks: int, axes: int) -> Iterator[Shape]:
    """Yield the shapes that the ranks could be arranged in, the most even first."""
    sizes = [size for size in range(1, ranks + 1) if ranks % size == 0]
    meshes = (mesh for mesh in itertools.product(sizes, repeat=axes) if math.prod(mesh) == ranks)
    yield from sorted(meshes, key=max)


def _spans(shape: Shape, layout: _Layout, mesh: Shape, place: Shape) -> _Spans:
    spans = [(0, size) for size in shape]
    for (kind, detail), count, at in zip(layout, mesh, place, strict=True):
        if kind == "Shard" and (dim := int(detail.rpartition("=")[2])) < len(shape):
            start, end = spans[dim]
            size = -((start - end) // count)  # as torch.chunk does
            spans[dim] = min(start + at * size, end), min(start + (at + 1) * size, end)
    return tuple(spans)


def _side_by_side(pairs: list[Pair]) -> list[Pair] | None:
    """Plain tensors carry no layout, but sizes that add up along one axis give it away."""
    whole, shapes = pairs[0].shape, [pair.candidate.shape or () for pair in pairs]
    if any(len(shape) != len(whole) for shape in shapes):
        return None
    axes = [dim for dim, size in enumerate(whole) if any(shape[dim] != size for shape in shapes)]
    if len(axes) != 1 or sum(shape[axes[0]] for shape in shapes) != whole[axes[0]]:
        return None
    start = 0
    for pair, shape in zip(pairs, shapes, strict=True):
        end = start + shape[axes[0]]
        pair.placement = Placement((*[slice(None)] * axes[0], slice(start, end)))
        start = end
    return pairs


def _as_sum(pairs: list[Pair], reference: Side, candidate: Side) -> list[Pair] | None:
    """Whole tensors that disagree are either faulty copies, or addends before an all-reduce."""
    first, *rest = pairs
    rows = [pair.candidate for pair in pairs]
    if not first.reference.is_float or len({row.checksum for row in rows}) == 1:
        return None
    parts = [row.sketch for row in rows]
    whole = first.reference.sketch
    if whole is None or any(part is None for part in parts):
        whole, parts = reference.values(first.reference), list(map(candidate.values, rows))
    present = [part for part in parts if part is not None]
    if whole is None or len(present) < len(parts):
        return None

    total = np.asarray(np.sum(present, axis=0, dtype=np.float64))
    errors = {scale: distance(whole, total * scale).error for scale in (1.0, 1 / len(rows))}
    scale = min(errors, key=errors.__getitem__)
    # The mean of sound copies is a little closer than each of them, but not this much.
    if not errors[scale] < min(distance(whole, part).error for part in present) / len(rows) / 2:
        return None
    first.placement = Placement(addends=tuple(pair.candidate for pair in rest), scale=scale)
    return [first]
