"""A dump: what stands out in it, the model's tree, and the charts."""

from collections.abc import Iterator

import numpy as np
import pyarrow.compute as pc

from opscope.ops.identity import path_name
from opscope.report.page.cards import Card, Remark
from opscope.report.sections.grids import grid_of
from opscope.report.sections.places import Place
from opscope.report.sections.value_charts import of_phase, value_charts
from opscope.report.sections.value_tree import value_tree
from opscope.report.text import command, number
from opscope.values.digest import Digest

_NOTABLE_GROWTH = 10


def value_remarks(digest: Digest, run: str) -> list[Remark]:
    if not digest.slots:
        return [Remark("No op was recorded.", tone="warn")]
    return [_strays(digest, run), *_growth(digest, run), *_outlier(digest, run)]


def value_cards(digest: Digest) -> Iterator[Card]:
    if digest.slots:
        yield value_tree(digest)
        yield from value_charts(digest)


def _strays(digest: Digest, run: str) -> Remark:
    if (first := digest.first_stray) is not None:
        name = digest.namer.name(first)
        said = f"The first output with NaN or +Inf is {name}."
        place = Place(*first[:3]) if first.kernel else Place(first.path)
        return Remark(said, command("show", run, "--only", name), place.name, "bad")
    if (slot := next((slot for slot in digest.slots if slot.strays), None)) is not None:
        name = Place(slot.path, slot.kernel).name
        what = f"{slot.role.replace('_grad', ' gradient')} {slot.name or slot.index}"
        said = f"No output has NaN or +Inf, but the {what} of {name} has."
        return Remark(said, command("show", run, "--only", name), name, "warn")
    if all(slot.strays is None for slot in digest.slots):
        return Remark("This run has no statistics, so a NaN or an Inf would not show.")
    return Remark("No output has NaN or +Inf.", tone="good")


def _growth(digest: Digest, run: str) -> Iterator[Remark]:
    for phase, noun in (("forward", "output"), ("backward", "gradient")):
        grid = grid_of(of_phase(digest.history, phase), digest.layers, "round", "rms")
        if len(grid.columns) < 2:
            continue
        start = np.where(grid.values[:, :1] > 0, grid.values[:, :1], np.nan)
        factors = np.nan_to_num(grid.values / start)
        row, column = np.unravel_index(factors.argmax(), factors.shape)
        if factors[row, column] >= _NOTABLE_GROWTH:
            name, rms = grid.names[row], grid.values[row]
            near = "around" if grid.note else "in"
            said = (
                f"The {noun} of {name} grows most: its RMS goes from {number(rms[0])} to "
                f"{number(rms[column])}, {near} round {grid.columns[column]:,}."
            )
            selector = name if phase == "forward" else f"{name}@backward"
            yield Remark(said, command("show", run, "--only", selector), name, "warn")


def _outlier(digest: Digest, run: str) -> Iterator[Remark]:
    outputs = of_phase(digest.history, "forward")
    if digest.layers != [""] and (peak := pc.max(outputs["peak"]).as_py()):
        (row,) = outputs.filter(pc.equal(outputs["peak"], peak))[:1].to_pylist()
        name = path_name(row["path"])
        times = f", {peak / row['rms']:,.1f}x that output's RMS" if row["rms"] else ""
        said = f"Of the layers, {name} puts out the largest magnitude: {number(peak)}{times}."
        yield Remark(said, command("show", run, "--only", f"in:{name}"), name)
