"""A sweep of thread counts as text."""

from opscope.messages import counted, printable
from opscope.report.profiles import NOUNS, more, time_text
from opscope.report.text import short_path, table
from opscope.timing.scaling import Scaling, SectionScaling

REASONS = {"memory": "bound by memory", "unseen": "threads unseen"}


def render_scaling(scaling: Scaling, limit: int | None) -> list[str]:
    sections = sorted(scaling.sections, key=lambda s: (s.is_warm_up, -s.lost_ns * s.rounds))
    limit = max(16 // max(len(sections), 1), 4) if limit is None else limit
    lines = [headline(section) for section in sections]
    for section in sections:
        lines += _losses(section, NOUNS[scaling.by], limit)
    notes = [f"{notice[0].upper()}{notice[1:]}." for notice in scaling.notices]
    if cold := [section.name for section in sections if section.is_warm_up]:
        notes.append(f"Only warm-up ran of {' and '.join(cold)}, so that is shown; it may be slow.")
    notes.append(f"Times are medians per round. Run: {short_path(scaling.folder)}")
    return [*map(printable, [*lines, *([""] if lines else []), *notes])]


def headline(section: SectionScaling) -> str:
    (fewest, first_ns), *_, (most, last_ns) = section.round_ns.items()
    return (
        f"{section.name.capitalize()} runs {section.speed_up:.2f}x as fast on {most} threads as on "
        f"{fewest} ({time_text(last_ns)} against {time_text(first_ns)}); "
        f"ideal is {section.ideal_speed_up:.3g}x."
    )


def _losses(section: SectionScaling, noun: str, limit: int) -> list[str]:
    losses = [loss for loss in section.losses if loss.reason]
    if not section.lost_ns_by_reason:
        return ["", f"No op of {section.name} loses time against ideal scaling."]
    total_ns = sum(section.lost_ns_by_reason.values())
    shares = {reason: ns / total_ns for reason, ns in section.lost_ns_by_reason.items()}
    reasons = [
        f"{s:.0%} {REASONS.get(reason, reason)}" for reason, s in shares.items() if s >= 0.005
    ]
    header = [noun, "reason", *(counted(n, "thread") for n in section.round_ns), "speed-up", "lost"]
    rows = [
        [
            loss.name,
            REASONS.get(loss.reason or "", loss.reason or ""),
            *map(time_text, loss.time_ns.values()),
            f"{loss.speed_up:.2f}x",
            time_text(loss.lost_ns),
        ]
        for loss in losses[: limit or None]
    ]
    return [
        "",
        f"Time lost in {section.name}: {', '.join(reasons)}.",
        *(table(header, rows, left_columns=2) if rows else []),
        *more(losses, limit),
    ]
