"""When a workload computes and sends, and how its step divides."""

from collections.abc import Sequence

import numpy as np

from opscope.comm.viewing.overlap import Split, in_turn
from opscope.comm.viewing.timing import Timing
from opscope.comm.viewing.tracks import Track, Window
from opscope.messages import size_text
from opscope.report.page.cards import Pie, Spans, Timeline, Tone
from opscope.report.page.tables import duration_text
from opscope.report.predictions import NEGLIGIBLE
from opscope.report.sections.comm.layers import name_of
from opscope.store.events import COMPUTE, Event

_STUCK = "never finished"
# A longer step opens on its start, which the page then keeps exact.
_WHOLE_SPANS, _FIRST_SPANS = 20_000, 2_000
_TONES: dict[str, Tone] = {COMPUTE: "muted", _STUCK: "bad"}


def numbers_of(timing: Timing) -> str:
    return "measured" if timing.cluster is None else f"predicted on {timing.cluster}"


def split_pie(timing: Timing, split: Split, note: str) -> Pie:
    parts = {"compute": split.compute_ns, "compute beside communication": split.overlapped_ns}
    parts |= {f"exposed {group} communication": ns for group, ns in split.exposed_ns.items()}
    parts[timing.idle] = split.idle_ns
    return time_pie(
        f"Overall split of a step: compute and communication ({numbers_of(timing)})", parts, note
    )


def time_pie(title: str, parts_ns: dict[str, float], note: str) -> Pie:
    least_ns = NEGLIGIBLE * sum(parts_ns.values())
    shown = {part: ns for part, ns in parts_ns.items() if ns > least_ns}
    labels = [f"{part} ({duration_text(ns)})" for part, ns in shown.items()]
    return Pie(title=title, labels=labels, values=list(shown.values()), unit="ns", note=note)


def timeline(timing: Timing, ops: Sequence[str], notes: Sequence[str]) -> Timeline:
    """`ops` come first in the legend, to have the colours that they have in the charts."""
    tracks = dict(sorted(timing.tracks.items()))
    kinds = list(dict.fromkeys([*ops, *(_kind(e) for t in tracks.values() for e in t.events)]))
    lanes: list[str] = []
    labels: dict[tuple[str, str | None], int] = {}
    parts = []
    for rank, track in tracks.items():
        own = sorted({_lane(event) for event in track.events}, key=lambda n: (n != COMPUTE, n))
        lane = track.mapped(lambda event: own.index(_lane(event)))  # noqa: B023
        kind = track.mapped(lambda event: kinds.index(_kind(event)))
        label = track.mapped(lambda event: labels.setdefault(_label(event), len(labels)))
        for number, name in enumerate(own):
            start_ns, end_ns, span = in_turn(track, lane == number)
            if name == COMPUTE and own[1:] and not len(span):
                continue
            parts.append(
                (start_ns, end_ns, np.full_like(span, len(lanes)), kind[span], label[span])
            )
            lanes.append(f"rank {rank}: {name}")
    window = _first_view(list(timing.tracks.values()))
    return Timeline(
        title=f"Timeline of compute and communication ({numbers_of(timing)})",
        spans=Spans(*map(np.concatenate, zip(*parts, strict=True))),
        lanes=lanes,
        kinds=[(kind, _TONES.get(kind)) for kind in kinds],
        labels=list(labels),
        window_ns=window,
        note=" ".join([*notes, *timing.caveats, _view_note(timing, window)]).strip(),
    )


def _lane(event: Event) -> str:
    """A receive may be posted long before its message, and would hide its group's sends."""
    if event.op == COMPUTE:
        return COMPUTE
    return f"{event.group} recv" if event.op == "recv" else str(event.group)


def _kind(event: Event) -> str:
    return _STUCK if event.state == "entered" else event.op


def _label(event: Event) -> tuple[str, str | None]:
    name = name_of(event.path)
    if event.op == COMPUTE:
        return " ".join(filter(None, (event.phase, name))), name
    # A narrow span shows the end of its text, and half a number would mislead.
    size = f"{size_text(event.bytes)}, " if event.bytes else ""
    return f"{size}{event.phase} {name or event.op}", name


def _first_view(tracks: Sequence[Track]) -> Window:
    begin_ns, end_ns = tracks[0].step
    if stuck := [t for t in tracks if any(event.state == "entered" for event in t.events)]:
        last_ns = int(stuck[0].end_ns.max())
        return max(0, int(stuck[0].start_ns.max()) - (end_ns - begin_ns)), last_ns
    starts_ns = tracks[0].start_ns
    starts_ns = np.sort(starts_ns[(starts_ns >= begin_ns) & (starts_ns < end_ns)])
    return begin_ns, end_ns if len(starts_ns) <= _WHOLE_SPANS else int(starts_ns[_FIRST_SPANS])


def _view_note(timing: Timing, window: Window) -> str:
    track = next(iter(timing.tracks.values()))
    if window[0] <= track.start_ns.min(initial=window[0]) and window[1] >= track.step[1]:
        return ""
    is_step = window == track.step
    return f'It opens on {"the steady step" if is_step else "a part"}; "All" shows the rest.'
