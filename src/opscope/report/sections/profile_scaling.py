"""A sweep of thread counts: how much faster each part got, and which layers held it back."""

from collections.abc import Iterator

from opscope.report.page.cards import Axis, Chart, Remark, Series
from opscope.report.page.tables import duration_text
from opscope.report.profile_scaling import REASONS, headline
from opscope.report.text import command, short_path
from opscope.timing.scaling import Scaling, SectionScaling

_MOST_LAYERS = 14
# Below this share of the ideal speed-up, most of the added threads' time is lost.
_POOR = 0.6


def scaling_remarks(scaling: Scaling) -> Iterator[Remark]:
    for part in _by_loss(scaling)[:1]:
        reason = next(iter(part.lost_ns_by_reason), None)
        why = f" The largest loss: {REASONS.get(reason, reason)}." if reason else ""
        yield Remark(
            headline(part) + why,
            command("show", short_path(scaling.folder)),
            tone="warn" if part.speed_up < part.ideal_speed_up * _POOR else None,
        )


def scaling_cards(scaling: Scaling) -> Iterator[Chart]:
    if not scaling.sections:
        return
    counts = scaling.threads
    ideal = Series("ideal", counts, [count / counts[0] for count in counts], "guide")
    yield Chart(
        title="Thread scaling",
        note="Of the median round, against the fewest threads.",
        x=Axis("threads", "count"),
        y=Axis("speed-up", "ratio"),
        series=[*map(_speed_ups, scaling.sections), ideal],
    )
    # The same for every chart, so that a reason keeps its colour.
    losses = (loss for part in scaling.sections for loss in part.losses)
    reasons = sorted({reason for loss in losses for reason in loss.lost_ns_by_reason})
    for part in _by_loss(scaling):
        yield from _losses(part, reasons)


def _by_loss(scaling: Scaling) -> list[SectionScaling]:
    return sorted(scaling.sections, key=lambda part: (part.is_warm_up, -part.lost_ns * part.rounds))


def _speed_ups(part: SectionScaling) -> Series:
    times_ns = list(part.round_ns.values())
    speed_ups = [times_ns[0] / max(time_ns, 1) for time_ns in times_ns]
    return Series(part.name, list(part.round_ns), speed_ups, tips=[*map(duration_text, times_ns)])


def _losses(part: SectionScaling, reasons: list[str]) -> Iterator[Chart]:
    losses = [loss for loss in part.losses if loss.reason]
    if not (shown := losses[:_MOST_LAYERS]):
        return
    names = [loss.name for loss in shown]
    tips = [f"speed-up {loss.speed_up:.2f}x" for loss in shown]
    series = [
        Series(
            REASONS.get(reason, reason),
            [loss.lost_ns_by_reason.get(reason, 0) for loss in shown],
            names,
            "bars",
            names=names,
            tips=tips,
        )
        for reason in reasons
    ]
    note = f"Per round on {max(part.round_ns)} threads, against ideal scaling."
    if len(losses) > len(shown):
        note += f" Only the worst {len(shown)} of {len(losses):,} layers are here."
    yield Chart(
        title=f"Time lost to poor scaling: {part.name}",
        note=note,
        x=Axis("time lost", "ns"),
        y=Axis("", "name"),
        series=series,
        is_stacked=True,
    )
