"""Outliers, and the error that INT8 and FP8 would add, from the first round of a call."""

import time
from collections.abc import Callable
from typing import get_args

from opscope.api.inspections.rounding import Format, Gauge, Rounder, Scene
from opscope.api.inspections.stored import Emulation
from opscope.api.inspections.subject import Subject
from opscope.int8.survey import survey
from opscope.ops.roots import Roots
from opscope.ops.unit import Unit
from opscope.precision.casts import release_spare_memory
from opscope.precision.control.linears import Layer, find_layers

# If the first pass takes longer, the two that round the whole model are left out.
_SECONDS = 60


def emulate(
    subject: Subject, notice: Callable[[str], None], tick: Callable[[float], None]
) -> Emulation:
    roots, start_s = Roots(subject.model), time.monotonic()
    convs = {op.module for op in survey(subject.model).ops.values() if op.kind == "conv"}
    scene = Scene(roots, find_layers(roots.units()), convs, notice)
    gauge = Gauge(scene)
    try:
        exact, found = gauge.output_of(subject), gauge.findings()
        if time.monotonic() - start_s > _SECONDS:
            notice("the error of the whole model's output is left out, to save time")
            exact = None
        for count, format in enumerate(get_args(Format), 1):
            tick(count / 3)
            if exact is None or not found.errors[format]:
                continue
            if (error := Rounder(scene, format).error_of(subject, exact)) is not None:
                found.output_errors[format] = error
    finally:
        release_spare_memory()
    _explain_gaps(found, gauge.ran, scene.layers, notice)
    return found


def _explain_gaps(
    found: Emulation, ran: set[Unit], layers: list[Layer], notice: Callable[[str], None]
) -> None:
    left_out = [layer for layer in layers if layer.kind is None and layer.unit in ran]
    if found.errors["int8"].keys() - found.linears.keys():
        notice("convolutions have no FP8 error, as FP8 recipes cover linear layers only")
    for layer in [x for x in left_out if x.unit.path not in found.errors["int8"]][:1]:
        notice(f'"{layer.path}" and its like have no INT8 or FP8 error, as {layer.obstacle}')
    if found.linears.keys() - found.errors["int8"].keys():
        notice("a layer whose values are not finite has no INT8 or FP8 error")
    elif not found.errors["int8"] and not left_out:
        notice("there are no INT8 or FP8 errors: no float linear layer or convolution ran")
