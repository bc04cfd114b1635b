"""Where a recorded job hangs, as text."""

import time
from collections import defaultdict
from collections.abc import Sequence

from opscope.comm.recording.stalls import Arrival, Hang, Stall, Whereabouts
from opscope.messages import counted, printable
from opscope.ops.identity import path_name
from opscope.store.events import members_text, ranks_in

_SHOWN, _SPELLED_OUT = 4, 8
_FATES = {
    "running": "is still running",
    "exited": "has exited",
    "killed": "was killed",
    "absent": "has no journal here: it had not reached a collective, or its folder is elsewhere",
}


def render_hang(hang: Hang, is_live: bool) -> list[str]:
    lines = [headline(hang, is_live)]
    for stall in hang.stalls[:_SHOWN]:
        lines += ["", *_stall(stall, is_live)]
    if len(hang.stalls) > _SHOWN:
        lines.append(f"and {counted(len(hang.stalls) - _SHOWN, 'later one')} (see --json)")
    lines += ["", *whereabouts_of_missing(hang)] if hang.missing else []
    return list(map(printable, lines))


def whereabouts_of_missing(hang: Hang) -> list[str]:
    first = sorted(hang.missing, key=lambda each: each.rank not in hang.culprits)
    return list(map(_whereabouts, first[:_SHOWN]))


def headline(hang: Hang, is_live: bool) -> str:
    start, stall = "The job hangs" if is_live else "The job stopped", hang.stalls[0]
    if stall.is_mismatch:
        return f"{start}: its ranks entered different collectives."
    if hang.culprits:
        verb = "is" if len(hang.culprits) == 1 else "are"
        return f"{start}: {named_ranks(hang.culprits)} {verb} missing."
    if hang.missing:
        return f"{start} in a deadlock: every missing rank waits somewhere else."
    return f"{start} in a collective that every member entered; suspect the network."


def _stall(stall: Stall, is_live: bool) -> list[str]:
    first = min(stall.entered, key=lambda arrival: arrival.time_ns)
    waited = f", for {(time.time_ns() - first.time_ns) / 1e9:,.0f} s" if is_live else ""
    by_call = defaultdict(list)
    for arrival in stall.entered:
        by_call[_call(arrival), arrival.source].append(arrival.rank)
    members = named_ranks(ranks_in(stall.members))
    lines = [f"Call {stall.number} in {first.group} ({members}){waited}"]
    for (call, source), ranks in list(by_call.items())[:_SHOWN]:
        lines.append(f"  entered by {named_ranks(ranks)}: {call}")
        lines += [f"    from {source}"] if source else []
    return lines + ([f"  missing: {named_ranks(stall.missing)}"] if stall.missing else [])


def _whereabouts(where: Whereabouts) -> str:
    start = f"Rank {where.rank} {_FATES[where.fate]}"
    if where.last is None:
        return f"{start}."
    how = "It entered, and never left," if where.is_blocked else "Its last call was"
    return f"{start}. {how} {_call(where.last)}, in {where.last.group}."


def _call(arrival: Arrival) -> str:
    place = "outside the model" if arrival.path is None else f"at {path_name(arrival.path)}"
    phase = "" if arrival.path is None else f" ({arrival.phase})"
    size = "" if arrival.op == "barrier" else f" of {arrival.bytes:,} bytes"
    return f"{arrival.op}{size} {place}{phase}"


def named_ranks(ranks: Sequence[int]) -> str:
    """A few are spelled out, since `0-2:2` reads as three ranks."""
    text = members_text(sorted(ranks))
    if ":" in text and len(ranks) <= _SPELLED_OUT:
        text = ", ".join(map(str, sorted(ranks)))
    return f"rank{'s' * (len(ranks) > 1)} {text}"
