"""A workload: generated, recorded, replayed, or another tool's."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from opscope.comm.recording.stalls import Hang
from opscope.comm.replaying.results import Summary
from opscope.comm.viewing.overlap import Split, split_of
from opscope.comm.viewing.timing import Timing
from opscope.comm.viewing.traffic import Traffic
from opscope.messages import counted, size_text
from opscope.report.page.cards import Card, Remark, Section
from opscope.report.page.tables import duration_text
from opscope.report.replays import render_failure, render_step, render_title
from opscope.report.sections.comm.calls import call_charts, largest_first, totals_table
from opscope.report.sections.comm.hangs import hang_remarks, stalls_table
from opscope.report.sections.comm.layers import layer_cards
from opscope.report.sections.comm.times import numbers_of, split_pie, timeline
from opscope.report.sections.origin import origin_facts
from opscope.report.text import command

_FORMATS = {"aicb": "AICB's CSV", "simai": "SimAI's text"}
_TIMES = {
    "replayed": "A call lasts from its last member's arrival to its end, in the mean of all steps.",
    "recorded": "A call lasts until the program has waited for it, late ranks and overlap "
    "included, so the network is at least this fast; a replay measures it alone.",
    "imported": "busbw is worked out anew; the file's own column is not read.",
}


@dataclass(frozen=True)
class Workload:
    """One rank stands for all, and its steady step for the run."""

    path: str
    manifest: dict[str, Any]
    notices: list[str]
    rank: int
    held_ranks: int
    step_number: int | None
    step: Traffic
    # Where the run has more than that step.
    whole: Traffic | None
    timing: Timing
    # The job's description, if it was generated.
    job: list[str]
    replay: Summary | None
    hang: Hang | None
    is_live: bool

    @property
    def about(self) -> dict[str, Any]:
        return self.manifest.get("workload") or {}

    @property
    def numbers(self) -> str:
        return str(self.manifest["numbers"]["events"])

    @property
    def when(self) -> str:
        if self.step_number is None:
            return "the whole run"
        return f"step {self.step_number}" if self.whole else "a step"


def workload_section(workload: Workload) -> Section:
    split = split_of(workload.timing.tracks[workload.rank])
    return Section(
        kind="workload",
        title=workload.path,
        facts=[*_facts(workload), *origin_facts(workload.manifest)],
        remarks=list(_remarks(workload, split)),
        cards=_cards(workload, split),
        notices=workload.notices,
    )


def _facts(workload: Workload) -> list[tuple[str, str]]:
    about = workload.about
    facts = {
        "Source": _FORMATS.get(about.get("source_format", "")) or about.get("source"),
        "Ranks": about.get("world_size")
        and f"{about['world_size']:,}{', pretended' if about.get('is_fake') else ''}",
        "Job": "; ".join(workload.job),
        "Replay": workload.replay and render_title(workload.replay),
    }
    return [(label, value) for label, value in facts.items() if value]


def _remarks(workload: Workload, split: Split) -> Iterator[Remark]:
    show = command("show", workload.path)
    if workload.hang:
        yield from hang_remarks(workload.hang, workload.is_live, show)
        return
    if replay := workload.replay:
        if replay.failure:
            yield Remark(render_failure(replay.failure), show, tone="bad")
        yield Remark(". ".join(render_step(replay)), tone="warn" if replay.slow else None)
    yield Remark(_traffic_text(workload))
    if split.exposed_ns and not replay:
        cluster = workload.timing.cluster or "h100"
        predict = command("comm", "predict", workload.path, "--cluster", cluster)
        has_step = workload.step_number is not None
        yield Remark(_split_text(workload, split), predict if has_step else None)


def _traffic_text(workload: Workload) -> str:
    sums, start = largest_first(workload.step.by("op", "group")), f"Rank {workload.rank}"
    if not sums:
        return f"{start} sends nothing in {workload.when}."
    calls, size = sum(each.calls for each in sums), sum(each.bytes for each in sums)
    text = f"{start} makes {counted(calls, 'call')} in {workload.when} ({workload.numbers})"
    text += f", totalling {size_text(size)}"
    if len(sums) == 1 or not size:
        return f"{text}."
    most = sums[0].event
    return f"{text}; {most.op} in {most.group} has {sums[0].bytes / size:.0%} of the bytes."


def _split_text(workload: Workload, split: Split) -> str:
    exposed_ns, (group, *others) = sum(split.exposed_ns.values()), split.exposed_ns
    where = f"{'most' if others else 'all'} of it in {group} ({numbers_of(workload.timing)})."
    where = " ".join([where, *workload.timing.caveats * bool(workload.timing.cluster)])
    if exposed_ns > 0.999 * split.step_ns:
        return f"Its communication takes {duration_text(exposed_ns)}, {where}"
    return (
        f"Communication that no compute hides takes {duration_text(exposed_ns)} of "
        f"{duration_text(split.step_ns)}, or {exposed_ns / split.step_ns:.0%}, {where}"
    )


def _cards(workload: Workload, split: Split) -> Iterator[Card]:
    step, timing = workload.step, workload.timing
    ops = [each.event.op for each in largest_first(step.by("op"))]
    notes = [] if split.compute_ns + split.overlapped_ns else ["The step has no compute times."]
    if workload.hang:
        yield stalls_table(workload.hang)
        yield timeline(timing, ops, _ranks_note(workload))
    if (workload.whole or step).by("op"):
        title = f"Collectives of rank {workload.rank} in {workload.when} ({workload.numbers})"
        yield totals_table(step, workload.whole, title, _totals_note(workload))
    yield from call_charts(step) if ops else ()
    if split.step_ns:
        yield split_pie(
            timing, split, " ".join([f"Of rank {workload.rank}.", *notes, *timing.caveats])
        )
    if split.step_ns and not workload.hang:
        yield timeline(timing, ops, [*notes, *_ranks_note(workload)])
    yield from layer_cards(step)


def _ranks_note(workload: Workload) -> list[str]:
    shown, held = len(workload.timing.tracks), workload.held_ranks
    return [f"It has {shown} of the run's {held:,} ranks."] * (shown < held)


def _totals_note(workload: Workload) -> str:
    notes = []
    if workload.whole:
        notes.append('The charts are of this step too. "In all" has every step, and set-up.')
    if workload.step.is_timed:
        notes.append(_TIMES.get(workload.about.get("source", ""), ""))
    if any(each.event.group == "pp" for each in workload.step.by("group")):
        notes.append("The pipeline's other stages hold other layers.")
    return " ".join(notes)
