"""The result of `inspect`, and its table."""

from dataclasses import dataclass
from pathlib import Path

from opscope.messages import counted, printable
from opscope.report import text


@dataclass(frozen=True)
class Layer:
    name: str
    path: str
    type: str
    shape: list[int] | None
    dtype: str | None
    min: float | None
    max: float | None
    l2_norm: float | None
    nan_count: int | None
    inf_count: int | None
    duration_ns: float
    share: float


@dataclass(frozen=True, repr=False)
class Inspection:
    """A row per layer. Printing it shows the table."""

    folder: Path
    title: str
    rounds: int
    duration_ns: float
    layers: list[Layer]
    notices: list[str]

    def __repr__(self) -> str:
        return "\n".join(
            [printable(self.title), self._verdict(), "", *self._table(), *self._foot()]
        )

    def first_non_finite(self) -> Layer | None:
        return next((layer for layer in self.layers if layer.nan_count or layer.inf_count), None)

    def _verdict(self) -> str:
        if not self.layers:
            return "No layer ran."
        slowest = max(self.layers, key=lambda layer: layer.share)
        broken = self.first_non_finite()
        return (
            f"{counted(len(self.layers), 'layer')} in {text.duration(self.duration_ns)}; "
            f"the slowest is {slowest.name} ({slowest.share:.0%}). "
            + (f"NaN or Inf first appears in {broken.name}." if broken else "No NaN or Inf.")
        )

    def _table(self) -> list[str]:
        if not self.layers:
            return []
        rows = [
            [
                layer.name,
                text.shape(layer.shape),
                layer.dtype or "-",
                *map(text.number, (layer.min, layer.max, layer.l2_norm)),
                text.non_finite(layer.nan_count, layer.inf_count),
                text.duration(layer.duration_ns),
                f"{layer.share:.1%}",
            ]
            for layer in self.layers
        ]
        header = ["layer", "shape", "dtype", "min", "max", "norm", "NaN/Inf", "time", "share"]
        return [*text.table(header, rows, left_columns=3), ""]

    def _foot(self) -> list[str]:
        rest = max(0.0, 1 - sum(layer.share for layer in self.layers))
        lines = [f"The model's own code between the layers took {rest:.1%}."] if self.layers else []
        if self.rounds > 1:
            lines.append(
                f"Times are means over {self.rounds:,} rounds, and ranges and counts cover them "
                "all; shapes and norms are those of the first."
            )
        return [*lines, printable(f"Run: {text.short_path(self.folder)}")]
