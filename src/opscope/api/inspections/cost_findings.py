"""What an inspection has to say of costs: time, waiting, the gain of INT8, and traffic."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from opscope.api.inspections.advice import Advice
from opscope.api.inspections.kernel_times import KernelTimes
from opscope.api.inspections.rows import Evidence
from opscope.api.inspections.stored import Emulation, Study, Traffic
from opscope.messages import counted, size_text
from opscope.ops.identity import path_name
from opscope.report.inspection import Finding, Row, percent, spoken, times, walk
from opscope.report.page.tables import duration_text

# A layer stands out from those of its class at this many times their median.
_STANDS_OUT = 2
# Shares of a call: for a layer to be named, for waiting to be a finding, and for INT8 to gain.
_WORTH_NAMING, _MUCH_WAITING, _WORTH_INT8 = 0.08, 0.15, 0.05
# The share of a call that such a layer must cost beyond its like.
_WORTH_A_LOOK = 0.02
# An op's own error in INT8 is worth naming from here; 1% is usual.
_MUCH_ERROR = 0.1
_GROUPS = {
    "tp": "tensor parallelism",
    "dp": "data parallelism",
    "expert_dp": "the experts' data parallelism",
    "pp": "the pipeline",
    "cp": "context parallelism",
    "ep": "expert parallelism",
    "embedding": "the tied embedding",
}


def time_finding(layers: Sequence[Row], evidence: Evidence, advice: Advice) -> Finding | None:
    timed = [layer for layer in layers if layer.share]
    if not timed or not (total_ns := evidence.modules.total_ns):
        return None
    timed = [layer for layer in timed if layer.path] or timed
    groups = sorted(_alike(timed), key=_share_of, reverse=True)
    parts = [(_share_of(group), _named(group)) for group in groups[:3]]
    parts.append((1 - _share_of(timed), "the model's own code"))
    first, *others = sorted(parts, reverse=True)
    said = [first, *(part for part in others[:2] if part[0] >= _WORTH_NAMING)]
    text = f"A call takes {duration_text(total_ns)}"
    if timed[0].path:
        text += ": " + ", ".join(f"{percent(share)} in {name}" for share, name in said)
    slow, remark = _straggler(timed)
    text += (remark or _main_kernel(evidence.kernels, total_ns)) + _caveat(evidence.study)
    if slow:
        return Finding("time", text, advice.open(slow.name), slow.name)
    if len(groups[0]) > 1 and evidence.kernels.by_place:
        return Finding("time", text, advice.profile("--by", "module"))
    name = groups[0][0].name
    return Finding("time", text, advice.open(name), name if len(groups[0]) == 1 else None)


def _caveat(study: Study) -> str:
    if study.crowded_threads:
        return " Other programs wanted the cores, so these are rough times, on one thread."
    return " Other programs wanted the cores, so the times are rough." if study.was_busy else ""


def _by_class(layers: Sequence[Row]) -> Iterator[tuple[Row, list[Row], float]]:
    """For each class of blocks, yield the slowest, the rest, and the usual share of those."""
    by_type: dict[str, list[Row]] = defaultdict(list)
    for layer in layers:
        is_block = any(part.kernel is None for part in layer.parts)
        by_type[layer.type if is_block else layer.name].append(layer)
    for group in by_type.values():
        slowest, *rest = sorted(group, key=lambda layer: -(layer.share or 0))
        yield slowest, rest, statistics.median([layer.share or 0 for layer in rest] or [1])


def _alike(layers: Sequence[Row]) -> Iterator[list[Row]]:
    """Group the blocks by their class. One that is far slower than its like stands alone."""
    for slowest, rest, usual in _by_class(layers):
        stands_out = _share_of([slowest]) >= _STANDS_OUT * usual
        yield from ([slowest], rest) if stands_out else [[slowest, *rest]]


def _straggler(layers: Sequence[Row]) -> tuple[Row | None, str]:
    """Find the block that loses most against its like, and the module in it that has its time."""
    slowest, _, usual = max(_by_class(layers), key=lambda group: _share_of(group[:1]) - group[2])
    share = _share_of([slowest])
    if share < max(_STANDS_OUT * usual, usual + _WORTH_A_LOOK):
        return None, ""
    text = f". {spoken(slowest.name)} takes {times(share / usual)} as long as its like"
    heavy = [r for _, r in walk(slowest.parts) if not r.kernel and 2 * (r.share or 0) > share]
    return slowest, text + (f", most of it in {heavy[-1].name}." if heavy else ".")


def _share_of(layers: Sequence[Row]) -> float:
    return min(sum(layer.share or 0 for layer in layers), 1)


def _named(group: Sequence[Row]) -> str:
    return spoken(group[0].name) if len(group) == 1 else f"{len(group):,} {group[0].type} layers"


def _main_kernel(kernels: KernelTimes, total_ns: float) -> str:
    times_ns: Counter[str] = Counter()
    for (_, kernel), spent in kernels.by_place.items():
        times_ns[kernel or "Compiled code"] += round(spent.time_ns)
    if not (in_kernels_ns := times_ns.total()):
        return "."
    if 2 * in_kernels_ns < total_ns:
        return f". Only {percent(in_kernels_ns / total_ns)} of it is spent in kernels."
    ((kernel, time_ns),) = times_ns.most_common(1)
    return f". {kernel} is {percent(time_ns / in_kernels_ns)} of the kernels' time."


def waiting_finding(layers: Sequence[Row], evidence: Evidence, advice: Advice) -> Finding | None:
    if crowded := evidence.study.crowded_threads:
        text = f"{crowded} threads were slower than one, as they had to share their cores."
        return Finding("waiting", text, advice.sweep(crowded))
    total_ns, threads = evidence.modules.total_ns, evidence.kernels.threads
    wait_ns = sum(layer.wait_ns or 0 for layer in layers)
    if not total_ns or wait_ns < _MUCH_WAITING * total_ns:
        return None
    worst = max(layers, key=lambda layer: layer.wait_ns or 0)
    share = percent(min(wait_ns / total_ns, 1))
    cause = (
        "had to share their cores" if evidence.study.was_busy else "have too little to share out"
    )
    text = (
        f"{share} of the time is waiting, most in {spoken(worst.name)}: {threads} threads {cause}."
    )
    return Finding("waiting", text, advice.sweep(threads), worst.name)


def int8_finding(layers: Sequence[Row], evidence: Evidence, advice: Advice) -> Finding | None:
    total_ns, found = evidence.modules.total_ns, evidence.study.emulation
    timed = evidence.study.int8_times_ns
    gains = [r.int8_saved_ns for _, r in walk(layers) if r.kernel is None and r.path in timed]
    gains_ns = [gain for gain in gains if gain is not None]
    is_tuned = any(unit.hidden_format for unit in evidence.digest.units.values())
    if not total_ns or not gains_ns:
        if "int8" not in evidence.study.stage_seconds or found.errors["int8"]:
            return None
        return Finding("int8", _why_no_int8(found, is_tuned), advice.show("--depth", "kernel"))
    saved_ns, slower = min(sum(gains_ns), total_ns), sum(gain < 0 for gain in gains_ns)
    error = found.output_errors.get("int8")
    harm = "" if error is None else f", and put the output off by {percent(error)}"
    if saved_ns >= _WORTH_INT8 * total_ns:
        gain = f"save {duration_text(saved_ns)} a call ({percent(saved_ns / total_ns)})"
    elif saved_ns >= 0:
        gain = f"save only {percent(saved_ns / total_ns)} of a call"
    else:
        gain = f"make a call {percent(-saved_ns / total_ns)} slower"
    text = f"INT8 in every op would {gain}{harm}."
    # Attention is timed as a whole, with its projections.
    if untimed := [p for p in found.errors["int8"] if not {p, p.rpartition(".")[0]} & timed.keys()]:
        others = f" and {len(untimed) - 1:,} more" if len(untimed) > 1 else ""
        text += f" The time leaves out {spoken(path_name(untimed[0]))}{others}."
    if slower:
        text += f" It is slower in {slower:,} of {counted(len(gains_ns), 'op')}."
    errors, name = found.errors["int8"], None
    worst = max(errors, key=errors.__getitem__, default="")
    if errors.get(worst, 0) > _MUCH_ERROR:
        name = path_name(worst)
        text += f" It would hurt {spoken(name)} most, by {percent(errors[worst])}."
    text += " The saving is rough, as the cores were shared." * evidence.study.was_busy
    # A model cannot be tuned twice.
    can_try = evidence.can_judge("int8") and not is_tuned
    command = advice.try_int8() if can_try else advice.show("--depth", "module")
    return Finding("int8", text, command, name)


def _why_no_int8(found: Emulation, is_tuned: bool) -> str:
    if found.linears:
        return "No linear layer has finite values, so INT8 and FP8 cannot be judged."
    if is_tuned:
        return "The model is quantised already, so INT8 has no more to save."
    return "opscope's INT8 covers float linear layers and convolutions, and none was seen to run."


def traffic_finding(
    layers: Sequence[Row], traffic: Traffic | None, advice: Advice
) -> Finding | None:
    if traffic is None or not layers:
        return None
    by_group: Counter[str] = Counter()
    for sizes in traffic.sent_bytes.values():
        by_group.update(sizes)
    most = max(layers, key=lambda layer: layer.sent_bytes or 0)
    frame, _, settings = traffic.layout.partition(": ")
    layout = f"With {frame} ({settings})"
    if not most.sent_bytes:
        return Finding("traffic", f"{layout}, no layer sends anything.", advice.show())
    ((group, size),) = by_group.most_common(1)
    equals = sum((layer.sent_bytes or 0) > 0.99 * most.sent_bytes for layer in layers) - 1
    share = "all" if len(by_group) == 1 else percent(size / by_group.total())
    text = (
        f"{layout}, the layers send {size_text(by_group.total())} a step, {share} of "
        f"it for {_GROUPS.get(group, group)}. The most is {size_text(most.sent_bytes)}, from "
        + spoken(most.name)
        + (f" and {equals:,} more alike." if equals else ".")
    )
    return Finding("traffic", text, advice.price(traffic, most.name), most.name)
