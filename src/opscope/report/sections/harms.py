"""The harm that a recipe does to each GEMM."""

from collections.abc import Iterator, Sequence

from opscope.ops.identity import path_name
from opscope.precision.harm.findings import Harm
from opscope.precision.rules.terms import GEMMS
from opscope.report.harms import Harms, headlines, worst_layers
from opscope.report.page.cards import (
    Axis,
    Card,
    Cell,
    Chart,
    Column,
    Remark,
    Row,
    Section,
    Series,
    Table,
)
from opscope.report.text import command, short_path

_MOST_BARS = 20
_ERROR = "relative error"
_COLUMNS = (
    Column("layer", "name"),
    Column("output", "share", "With its fprop alone under the recipe", has_bars=True),
    *(Column(f"gradients: {gemm}", "share") for gemm in GEMMS),
    Column("kept", "text", "What the suggested rules keep in high precision"),
    Column("estimated", "text", "These were not tried, but scaled from those that were"),
)


def harms_section(harms: Harms, model_order: Sequence[str] = ()) -> Section:
    under_recipe, under_rules = headlines(harms)
    remarks = [Remark(under_recipe)]
    if harms.gemms and (worst := harms.gemms[0]).harm:
        name = path_name(worst.path)
        remarks.append(Remark(f"The {worst.gemm} of {name} suffers most.", name=name, tone="warn"))
    use = command("run", "--rules", short_path(harms.rules), "YOUR_SCRIPT.py")
    return Section(
        kind="recipe",
        title=harms.title,
        remarks=[*remarks, Remark(under_rules, use)],
        cards=_cards(harms, model_order) if harms.gemms else (),
    )


def _cards(harms: Harms, model_order: Sequence[str]) -> Iterator[Card]:
    layers = worst_layers(harms)
    rows = [_row(path_name(path), own) for path, own in layers]
    note = "The relative error with one GEMM alone under the recipe, the worst layer first."
    yield Table(title="Harm by layer", note=note, columns=_COLUMNS, rows=rows)
    yield _worst(harms.gemms[:_MOST_BARS])

    position = {path: index for index, path in enumerate(model_order)}
    # A layer such as attention's `in_proj` is no module, but lies in one.
    layers.sort(key=lambda x: position.get(x[0], position.get(x[0].rpartition(".")[0], 0)))
    names = [path_name(path) for path, _ in layers]
    by_gemm = {g: [own[g].harm or None if g in own else None for _, own in layers] for g in GEMMS}
    yield Chart(
        title="Harm by depth",
        x=Axis("", "name"),
        y=Axis(_ERROR, "share", is_log=True),
        series=[Series(gemm, names, sizes, "points", names) for gemm, sizes in by_gemm.items()],
    )


def _row(name: str, own: dict[str, Harm]) -> Row:
    cells: list[Cell] = [name, own["fprop"].output_error if "fprop" in own else None]
    cells += [own[gemm].gradient_error if gemm in own else None for gemm in GEMMS]
    kept, estimated = (
        ", ".join(gemm for gemm in GEMMS if gemm in own and getattr(own[gemm], flag))
        for flag in ("is_kept", "is_estimated")
    )
    return Row([*cells, kept, estimated], name, tone="warn" if kept else None)


def _worst(gemms: Sequence[Harm]) -> Chart:
    def bars(label: str, is_kept: bool) -> Series:
        part = [harm for harm in gemms if harm.is_kept == is_kept]
        names, sizes = [path_name(harm.path) for harm in part], [harm.harm for harm in part]
        labels = [f"{name} {harm.gemm}" for name, harm in zip(names, part, strict=True)]
        return Series(label, sizes, labels, "bars", names, tone="warn" if is_kept else "muted")

    return Chart(
        title="The GEMMs that suffer most",
        note="The errors of the output and of the gradients, added in squares.",
        x=Axis(_ERROR, "share"),
        y=Axis("", "name"),
        series=[bars("kept in high precision", True), bars("left to the recipe", False)],
        is_stacked=True,
    )
