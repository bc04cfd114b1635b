"""A predicted step as a lane for each stage of its pipeline."""

from collections.abc import Mapping

import numpy as np

from opscope.comm.viewing.overlap import foremost
from opscope.comm.viewing.tracks import Track
from opscope.report.page.cards import Spans, Timeline, Tone
from opscope.report.sections.comm.layers import name_of
from opscope.store.events import COMPUTE, Event

_KINDS = ("forward", "backward", "optimizer", "communication")


def schedule(tracks: Mapping[int, Track], has_stages: bool, idle: str, note: str) -> Timeline:
    window = 0, max(int(track.end_ns.max(initial=0)) for track in tracks.values())
    labels: dict[tuple[str, str | None], int] = {("", None): 0}
    parts = []
    for lane, track in enumerate(tracks.values()):
        start_ns, end_ns, span = foremost(track, window)
        # Where nothing runs, the span is -1, which finds what is appended.
        kind = np.append(track.mapped(_kind), len(_KINDS))
        label = np.append(track.mapped(lambda e: labels.setdefault(_label(e), len(labels))), 0)
        parts.append((start_ns, end_ns, np.full_like(span, lane), kind[span], label[span]))
    kinds: list[tuple[str, Tone | None]] = [(kind, None) for kind in _KINDS]
    return Timeline(
        title="Pipeline schedule (predicted)" if has_stages else "Schedule (predicted)",
        spans=Spans(*map(np.concatenate, zip(*parts, strict=True))),
        lanes=[
            f"stage {stage} (rank {rank})" if has_stages else f"rank {rank}"
            for stage, rank in enumerate(tracks)
        ],
        kinds=[*kinds, (idle, "muted")],
        labels=list(labels),
        note=note,
    )


def _kind(event: Event) -> int:
    if event.op != COMPUTE:
        return _KINDS.index("communication")
    return _KINDS.index(event.phase if event.phase in _KINDS else "backward")


def _label(event: Event) -> tuple[str, str | None]:
    name = name_of(event.path)
    if event.op != COMPUTE:
        return f"{event.op} in {event.group}", name
    return (name or event.phase if event.micro_batch is None else str(event.micro_batch)), name
