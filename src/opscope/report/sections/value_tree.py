"""The model's tree, with the statistics of each op's values."""

from collections.abc import Iterator, Sequence

from opscope.report import text
from opscope.report.page.cards import Cell, Column, Row, Table, Tone
from opscope.report.sections.places import Place, branches
from opscope.values.digest import Digest, Slot

_COLUMNS = (
    Column("op", "name"),
    Column("type", "text"),
    Column("shape", "text", "Of the first call"),
    Column("dtype", "text"),
    Column("min"),
    Column("max"),
    Column("mean"),
    Column("RMS", help="The root of the mean square"),
    Column("NaN", "count", "In all of its outputs"),
    Column("Inf", "count", "In all of its outputs; -inf is usually a mask"),
    Column("calls", "count"),
)
_GRADIENT_COLUMNS = (
    Column("grad RMS", help="Of the gradient of this tensor"),
    Column("grad max", help="The gradient's largest magnitude"),
    Column("grad NaN/Inf", "count"),
)
_NOTE = (
    "Each op's first float output, over all calls, rounds and ranks. Statistics cover the finite "
    "values. Open a row for its parts."
)


def value_tree(digest: Digest) -> Table:
    by_place: dict[Place, list[Slot]] = {}
    for slot in digest.slots:
        by_place.setdefault(_row_of(slot.path, slot.kernel, slot.phase), []).append(slot)
    has_gradients = any(map(_is_gradient, digest.slots))
    columns = _COLUMNS + _GRADIENT_COLUMNS * has_gradients
    first = digest.first_stray and _row_of(*digest.first_stray[:3])
    containers = {path for path, unit in digest.units.items() if unit.level == "container"}

    def rows() -> Iterator[Row]:
        for place, depth, label in branches(by_place, containers):
            unit = None if place.kernel else digest.units.get(place.path)
            (remark, values, gradients), *parameters = _tensors(by_place[place])
            kind = " ".join(filter(None, [unit.type_name if unit else "", remark]))
            tone = "bad" if place == first else _tone([*values, *gradients])
            cells = [label, kind, *_cells(values, gradients)]
            yield Row(cells[: len(columns)], place.name, depth, tone)
            for name, values, gradients in parameters:
                cells = [name, "parameter", *_cells(values, gradients)]
                yield Row(cells[: len(columns)], place.name, depth + 1, _tone(values + gradients))

    return Table(title="Model tree", columns=columns, rows=list(rows()), note=_NOTE)


def _row_of(path: str, kernel: str | None, phase: str) -> Place:
    """A module's gradients stand beside its values. Backward's kernels have rows of their own."""
    return Place(path) if kernel is None and phase == "backward" else Place(path, kernel, phase)


def _is_gradient(slot: Slot) -> bool:
    return slot.kernel is None and slot.phase == "backward" and slot.role != "parameter"


def _tensors(slots: Sequence[Slot]) -> list[tuple[str, list[Slot], list[Slot]]]:
    """List the op's own tensors and then each parameter: a label, the values and the gradients."""
    own = [slot for slot in slots if slot.role in ("input", "output")]
    values = [slot for slot in own if not _is_gradient(slot)]
    outputs = sorted((s for s in values if s.role == "output"), key=_floats_first)
    # What arrives is the gradient of the output.
    gradients = sorted(filter(_is_gradient, own), key=lambda s: (s.role != "input", s.index))
    found = [("(input)" if values and not outputs else "", outputs or values, gradients)]
    for name in dict.fromkeys(slot.name for slot in slots if slot.role.startswith("parameter")):
        named = [slot for slot in slots if slot.name == name]
        weights, grads = (
            [s for s in named if s.role == r] for r in ("parameter", "parameter_grad")
        )
        found.append((name or "", weights[:1], grads))
    return found


def _floats_first(slot: Slot) -> tuple[bool, int]:
    return "float" not in (slot.dtype or ""), slot.index


def _cells(values: Sequence[Slot], gradients: Sequence[Slot]) -> list[Cell]:
    cells: list[Cell] = [None] * (len(_COLUMNS) - 2)
    if values:
        main = values[0]
        cells = [text.shape(main.shape), main.dtype, main.min, main.max, main.mean, main.rms]
        cells += [_total(values, "nan_count"), _total(values, "inf_count"), main.calls]
    if not gradients:
        return [*cells, None, None, None]
    main = gradients[0]
    peak = None if main.min is None or main.max is None else max(-main.min, main.max)
    return [*cells, main.rms, peak, _total(gradients, "nan_count", "inf_count")]


def _total(slots: Sequence[Slot], *fields: str) -> int | None:
    counts = [n for slot in slots for field in fields if (n := getattr(slot, field)) is not None]
    return sum(counts) if counts else None


def _tone(slots: Sequence[Slot]) -> Tone | None:
    return "warn" if any(slot.strays for slot in slots) else None
