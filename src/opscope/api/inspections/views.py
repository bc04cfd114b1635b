"""The ways to look at an inspection, which `opscope inspect` and `opscope show` share."""

from collections.abc import Iterator, Sequence

from opscope.api.inspections.reading import read_inspection
from opscope.api.show_kinds import View
from opscope.errors import InputError, closest
from opscope.messages import say
from opscope.ops.selector import Depth, Selector
from opscope.ops.unit import Unit, units_from
from opscope.report.inspection import Inspection, Row, checked_depth, pruned, walk
from opscope.report.inspection_text import render_inspection, render_rows
from opscope.report.text import next_command, short_path
from opscope.store.run import RunFolder


def view_of_inspection(
    store: RunFolder, only: Sequence[Selector], depth: str | None, limit: int | None
) -> View:
    inspection = read_inspection(store)
    view = view_of(inspection, only, parse_depth(depth), limit)
    for notice in inspection.notices:
        say(notice)
    return view


def parse_depth(typed: str | None) -> Depth | None:
    return None if typed is None else checked_depth(typed, "--depth")


def view_of(
    inspection: Inspection, only: Sequence[Selector], depth: Depth | None, limit: int | None
) -> View:
    """A limit of 0 is none, and None leaves it to the view. JSON has every row."""
    rows = _chosen(inspection, only) if only else inspection.layers
    has_modules = any(part.level == "module" for row in rows for part in row.parts)
    rows = pruned(rows, depth or ("layer" if not only else "module" if has_modules else "kernel"))
    lines = (render_rows if only else render_inspection)(inspection, rows, limit)
    return vars(inspection) | {"layers": rows}, [*lines, *_next(inspection, rows, bool(only))]


def _chosen(inspection: Inspection, only: Sequence[Selector]) -> list[Row]:
    """Return the outermost rows that match."""
    store = RunFolder(inspection.folder)
    units = units_from([unit for model in store.recorded("model") for unit in model])

    def matches(selector: Selector, row: Row) -> bool:
        unit = units.get(row.path) or Unit(row.path, row.type, None)
        if selector.path is not None and selector.kernel is None:
            # A container has no row, and stands for its layers.
            return any(holder.path == selector.path for holder in unit.lineage())
        is_told = row.kernel is None or selector.id is None  # Kernels of one name share a row.
        return is_told and selector.matches_place(unit, row.kernel)

    def outermost(rows: Sequence[Row]) -> Iterator[Row]:
        for row in rows:
            yield from [row] if any(matches(s, row) for s in only) else outermost(row.parts)

    every = [row for _, row in walk(inspection.layers)]
    for selector in only:
        if not any(matches(selector, row) for row in every):
            nearest = closest(selector.text, [row.name for row in every])
            hint = f'closest is "{nearest}"' if nearest else "it has none"
            raise InputError(
                f'--only: "{selector.text}" matches no row of {short_path(store.folder)}; {hint}'
            )
        if "#" in selector.text or "@" in selector.text:
            say(f'"{selector.text}": a row covers all of an op\'s calls, rounds and ranks')
    return list(outermost(inspection.layers))


def _next(inspection: Inspection, rows: Sequence[Row], is_narrowed: bool) -> list[str]:
    """Go one level deeper, into what matters most."""
    folder = short_path(inspection.folder)
    if not rows:
        return []
    if any(row.kernel for _, row in walk(rows)):
        return [next_command("show", folder)]
    names = [f"{f.name}." for f in inspection.findings if f.topic in ("nan", "outliers")]
    named = (row for name in names for row in rows if name.startswith(f"{row.name}."))
    row = next(named, None) or max(rows, key=lambda row: row.duration_ns or 0)
    deeper = ["--depth", "kernel"] if is_narrowed or row.parts else []
    return [next_command("show", folder, "--only", row.name, *deeper)]
