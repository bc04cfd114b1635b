"""The harm that a recipe does, as text."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from opscope.messages import counted, printable
from opscope.ops.identity import path_name
from opscope.precision.harm.findings import Harm
from opscope.precision.rules.terms import GEMMS
from opscope.report.notebook import Displayed
from opscope.report.text import short_path, table

if TYPE_CHECKING:
    from opscope.report.page.cards import Section

_ROWS = 12


@dataclass(frozen=True, repr=False)
class Harms(Displayed):
    """What `opscope.inspect` returns for a recipe."""

    title: str
    folder: Path
    rules: Path
    recipe: str
    # The relative errors of the output and of the gradients.
    under_recipe: tuple[float, float]
    under_rules: tuple[float, float]
    gemms: list[Harm]  # The worst first.

    def __repr__(self) -> str:
        return "\n".join(render_harms(self, _ROWS))

    def _section(self) -> "Section":
        from opscope.report.sections.harms import harms_section

        return harms_section(self)

    def _records(self) -> list[dict[str, Any]]:
        return list(map(vars, self.gemms))


def headlines(harms: Harms) -> tuple[str, str]:
    kept = counted(sum(harm.is_kept for harm in harms.gemms), "GEMM")
    return (
        f"{harms.title}, under {harms.recipe} (emulated): {_both(harms.under_recipe)}.",
        f"With {kept} of {len(harms.gemms)} kept in high precision: {_both(harms.under_rules)}.",
    )


def worst_layers(harms: Harms) -> list[tuple[str, dict[str, Harm]]]:
    by_layer: dict[str, dict[str, Harm]] = {}
    for harm in harms.gemms:
        by_layer.setdefault(harm.path, {})[harm.gemm] = harm
    return sorted(by_layer.items(), key=lambda x: -math.hypot(*(h.harm for h in x[1].values())))


def render_harms(harms: Harms, limit: int | None) -> list[str]:
    layers = worst_layers(harms)
    rows = [
        (
            path_name(path),
            _cell(own.get("fprop"), "output_error"),
            *(_cell(own.get(gemm), "gradient_error") for gemm in GEMMS),
            ", ".join(gemm for gemm in GEMMS if gemm in own and own[gemm].is_kept),
        )
        for path, own in layers[:limit]
    ]
    header = ("layer", "output", "gradients: fprop", "dgrad", "wgrad", "kept")
    notes = [f"{len(layers) - len(rows)} more layers suffer less."] * (len(layers) > len(rows))
    notes += ["~ is estimated."] * any("~" in cell for row in rows for cell in row[1:])
    lines = [
        *headlines(harms),
        "",
        "Relative error with one GEMM alone under the recipe:",
        *table(header, rows, left_columns=1),
        *([" ".join(notes)] if notes else []),
        "",
        f"Rules: {short_path(harms.rules)}",
    ]
    return [printable(line) for line in lines]


def _both(errors: tuple[float, float]) -> str:
    return f"output off by {_percent(errors[0])}, gradients by {_percent(errors[1])}"


def _cell(harm: Harm | None, error: str) -> str:
    return "-" if harm is None else "~" * harm.is_estimated + _percent(getattr(harm, error))


def _percent(share: float) -> str:
    return f"{share:.0%}" if 10 <= share < math.inf else f"{100 * share:.3g}%"
