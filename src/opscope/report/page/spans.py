"""A timeline's spans, merged until a page can hold them, and packed."""

import base64
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from opscope.report.page.cards import Spans, Timeline
from opscope.report.page.tables import duration_text

# The label of a span that stands for spans of several labels.
_MIXED = -1
# Labels are texts, which can outweigh the spans: a model of experts has 100,000 ops.
_SPANS_A_LABEL, _LEAST_LABELS = 10, 4_000


def packed(timeline: Timeline, most_spans: int) -> tuple[dict[str, Any], str]:
    """Return the timeline's data, and what to tell the reader about merged spans."""
    spans, said = timeline.spans, ""
    origin_ns = int(spans.start_ns.min()) if len(spans.start_ns) else 0
    if len(spans.start_ns) > most_spans:
        spans, said = _thinned(spans, most_spans, timeline.window_ns)
    most_labels = max(most_spans // _SPANS_A_LABEL, _LEAST_LABELS)
    if len(np.unique(spans.label)) > most_labels:
        spans = _with_longest_labels(spans, most_labels)
        said = f"{said} Only the {most_labels:,} ops that took longest have their names.".strip()
    order = np.lexsort((spans.start_ns, spans.lane))
    used, label = np.unique(spans.label[order], return_inverse=True)
    data = {
        "lanes": timeline.lanes,
        "kinds": timeline.kinds,
        "labels": [("aggregated", None) if i == _MIXED else timeline.labels[i] for i in used],
        "window": timeline.window_ns and [int(at) - origin_ns for at in timeline.window_ns],
        "start": _text(spans.start_ns[order] - origin_ns, "<f8"),
        "duration": _text((spans.end_ns - spans.start_ns)[order], "<f4"),
        "lane": _text(spans.lane[order], "<u2"),
        "kind": _text(spans.kind[order], "<u2"),
        "label": _text(label, "<u4"),
    }
    return data, said


def _with_longest_labels(spans: Spans, count: int) -> Spans:
    labels, index = np.unique(spans.label, return_inverse=True)
    longest = labels[np.argsort(-np.bincount(index, spans.end_ns - spans.start_ns))[:count]]
    return replace(spans, label=np.where(np.isin(spans.label, longest), spans.label, _MIXED))


def _thinned(spans: Spans, most_spans: int, window_ns: tuple[int, int] | None) -> tuple[Spans, str]:
    """What is shown first stays exact, if it takes no more than half of the room."""
    is_exact = np.zeros(len(spans.start_ns), dtype=bool)
    if window_ns is not None:
        is_inside = (spans.end_ns > window_ns[0]) & (spans.start_ns < window_ns[1])
        is_exact = is_inside if is_inside.sum() <= most_spans // 2 else is_exact
    # No merged span may reach across the exact ones.
    is_later = spans.start_ns >= (window_ns[0] if window_ns else 0)
    extent_ns = int(spans.end_ns.max() - spans.start_ns.min())
    typical_ns = float(np.median(spans.end_ns - spans.start_ns))
    slot_ns = max(1, int(typical_ns * len(is_exact) / most_spans))
    while True:
        merged = _merged(spans, slot_ns, is_exact, is_later)
        if len(merged.start_ns) <= most_spans or slot_ns > extent_ns:
            break
        slot_ns = int(slot_ns * max(1.5, len(merged.start_ns) / most_spans)) + 1
    where = "outside the first view, " if is_exact.any() else ""
    return merged, (
        f"Aggregated: {len(is_exact):,} spans are drawn as {len(merged.start_ns):,}; {where}"
        f"those shorter than {duration_text(slot_ns)} are summed by kind within slots that long."
    )


def _merged(
    spans: Spans, slot_ns: int, is_exact: NDArray[np.bool_], is_later: NDArray[np.bool_]
) -> Spans:
    """Each slot of a lane keeps its total time of each kind, so that waits stay visible."""
    duration_ns = spans.end_ns - spans.start_ns
    is_short = (duration_ns < slot_ns) & ~is_exact
    if not is_short.any():
        return spans
    short = np.flatnonzero(is_short)
    slot = (spans.start_ns[short] - spans.start_ns.min()) // slot_ns * 2 + is_later[short]
    place = spans.lane[short] * (slot.max() + 1) + slot
    group = place * (spans.kind.max() + 1) + spans.kind[short]
    order = np.argsort(group, kind="stable")
    short, place = short[order], place[order]
    groups, places = _firsts(group[order]), _firsts(place)

    total_ns = np.add.reduceat(duration_ns[short], groups)
    # The kinds of a slot stand side by side, from where its first span began.
    place_of = np.searchsorted(places, groups, side="right") - 1
    before_ns = np.cumsum(total_ns) - total_ns
    offset_ns = before_ns - before_ns[np.searchsorted(groups, places)][place_of]
    start_ns = np.minimum.reduceat(spans.start_ns[short], places)[place_of] + offset_ns
    least, most = (pick.reduceat(spans.label[short], groups) for pick in (np.minimum, np.maximum))
    merged = Spans(
        start_ns,
        start_ns + total_ns,
        spans.lane[short[groups]],
        spans.kind[short[groups]],
        np.where(least == most, least, _MIXED),
    )
    pairs = zip(vars(spans).values(), vars(merged).values(), strict=True)
    return Spans(*(np.concatenate([whole[~is_short], part]) for whole, part in pairs))


def _firsts(keys: NDArray[np.int64]) -> NDArray[np.intp]:
    return np.flatnonzero(np.diff(keys, prepend=keys[0] - 1))


def _text(values: NDArray[Any], dtype: str) -> str:
    return base64.b64encode(values.astype(dtype).tobytes()).decode()
