"""What an inspection has to say of values: NaN, outliers, and the error of FP8."""

import math
import statistics
from collections.abc import Sequence

import pyarrow.compute as pc

from opscope.api.inspections.advice import Advice
from opscope.api.inspections.rows import Evidence
from opscope.api.inspections.stored import Emulation
from opscope.messages import counted
from opscope.ops.identity import OpId, path_name, place_name
from opscope.report.inspection import Finding, Row, bound, peak, percent, spoken, times
from opscope.values.digest import Digest, Slot

# From this ratio of peak to median, an 8-bit scale leaves half of the values one level or none.
_OUTLIER = 127
# A module within this factor of the worst is as bad, and the first of those is the source.
_AS_BAD = 3


def nan_finding(evidence: Evidence, advice: Advice) -> Finding | None:
    digest = evidence.digest
    history = digest.history
    spoilt = history.filter(pc.greater(history["strays"], 0)).to_pylist()
    outputs = [s for s in digest.slots if s.kernel is None and s.role == "output" and s.strays]
    if not outputs:
        return None
    places: list[tuple[str, int]] = [(row["path"], row["round"]) for row in spoilt]
    layer, round = min(places, key=lambda place: place[1], default=(outputs[0].path, 0))
    stray = digest.first_stray
    is_inside = stray is not None and f"{stray.path}.".startswith(f"{layer}.")
    path = stray.path if stray and is_inside and stray.round == round else layer
    what = _strays_in([slot for slot in outputs if slot.path == path])
    given = (s for s in digest.slots if (s.path, s.kernel, s.role) == ("", None, "input"))
    is_given = any(slot.strays for slot in given)
    where, read = spoken(path_name(path)), pc.unique(history["round"]).to_pylist()
    last_clean = max((number for number in read if number < round), default=round - 1)
    if evidence.skips_rounds() and last_clean < round - 1:
        text = (
            f"{what} begins after round {last_clean:,}, among rounds that were not all read, and "
            f"is then first seen in {where}"
        )
    else:
        text = f"{what} first appears in {where}" + (f" in round {round:,}" if round else "")
    if stray and not is_given and _is_fed(digest, layer, stray, round):
        text += f", which gets it from {place_name(stray.path, stray.kernel)}"
    text += "; the model's own input holds some." if is_given else "."
    return Finding("nan", text, advice.find_nan(path_name(layer)), path_name(path))


def _is_fed(digest: Digest, layer: str, stray: OpId, round: int) -> bool:
    """Say whether a kernel of the code between the layers made it."""
    unit = digest.units.get(stray.path)
    inputs = (s for s in digest.slots if (s.path, s.kernel, s.role) == (layer, None, "input"))
    is_between = unit is not None and unit.level == "container" and stray.kernel is not None
    return is_between and stray.round == round and any(slot.strays for slot in inputs)


def _strays_in(slots: Sequence[Slot]) -> str:
    has_nan = any(slot.nan_count for slot in slots)
    has_inf = any((slot.strays or 0) > (slot.nan_count or 0) for slot in slots)
    return "NaN or Inf" if has_nan == has_inf else "NaN" if has_nan else "Inf"


def outliers_of(found: Emulation) -> list[str]:
    """List the paths of the worst, from the first to run. GEMMs count, if any is among them."""
    ratios = {path: ratio for path, ratio in found.outlier_ratios.items() if ratio >= _OUTLIER}
    ratios = {path: ratios[path] for path in ratios if path in found.errors["int8"]} or ratios
    least = max(ratios.values(), default=0) / _AS_BAD
    return [path for path, ratio in ratios.items() if ratio >= least]


def outlier_finding(found: Emulation, advice: Advice) -> Finding | None:
    if not (paths := outliers_of(found)):
        return None
    path, name = paths[0], path_name(paths[0])
    text = f"{spoken(name)} has activations {times(found.outlier_ratios[path])} their median"
    if len(paths) > 1:
        worst = times(max(found.outlier_ratios[later] for later in paths[1:]))
        text += f", and {counted(len(paths) - 1, 'later module')} up to {worst}"
    if path in found.linears:
        text += f"; keep {'them' if len(paths) > 1 else 'it'} in bf16 when the rest runs in FP8."
    else:
        text += "; one INT8 scale spans 127x."
    least = found.outlier_ratios[path]
    source = next(other for other, ratio in found.outlier_ratios.items() if ratio >= least)
    if source.rpartition(".")[0] != path.rpartition(".")[0]:
        text += f" Such values first come out of {spoken(path_name(source))}."
    command = advice.keep_precise() if path in found.linears else advice.open(name)
    return Finding("outliers", text, command, name)


def range_finding(layers: Sequence[Row], evidence: Evidence, advice: Advice) -> Finding | None:
    """For a model without NaN."""
    if not (read := [layer for layer in layers if layer.max is not None]):
        return None
    largest = max(read, key=peak)
    is_masked = any(layer.inf_count for layer in layers)
    text = "No NaN, and no Inf but a mask's" if is_masked else "No NaN or Inf"
    text += " in the rounds that were read" if evidence.skips_rounds() else ""
    if (ratios := evidence.study.emulation.outlier_ratios) and max(ratios.values()) < _OUTLIER:
        text += f", and no activation above {math.ceil(max(ratios.values()))}x its median"
    text += f". The largest output of a layer is {bound(peak(largest))}, in {spoken(largest.name)}."
    return Finding("values", text, advice.open(largest.name), largest.name)


def fp8_finding(evidence: Evidence, advice: Advice) -> Finding | None:
    found = evidence.study.emulation
    if not (errors := found.errors["fp8"]):
        return None
    path = max(errors, key=errors.__getitem__)
    most = " most," if len(errors) > 1 else ""
    text = f"FP8 would hurt {spoken(path_name(path))}{most} by {percent(errors[path])}"
    if len(errors) > 2:
        usual = percent(statistics.median(errors.values()))
        text += f" ({usual} is typical of {counted(len(errors), 'linear layer')})"
    if "fp8" in found.output_errors:
        text += f", and put the output off by {percent(found.output_errors['fp8'])}"
    command = advice.try_fp8() if evidence.can_judge("fp8") else advice.open(path_name(path))
    return Finding("fp8", f"{text}.", command, path_name(path))
