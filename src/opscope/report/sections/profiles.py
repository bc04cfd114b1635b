"""A profile: where the time of a round goes, and what the threads did meanwhile."""

from collections.abc import Iterator

from opscope.messages import counted
from opscope.ops.identity import ROOT_NAME
from opscope.report import profiles as text
from opscope.report.page.cards import Card, Remark, Section
from opscope.report.sections.origin import origin_facts
from opscope.report.sections.profile_layers import layer_icicle, layer_table, roofline
from opscope.report.sections.profile_scaling import scaling_cards, scaling_remarks
from opscope.report.sections.profile_threads import thread_bars, timeline
from opscope.report.text import command, short_path
from opscope.timing.scaling import Scaling
from opscope.timing.sections import Profile
from opscope.timing.summary import SectionSummary, Summary
from opscope.timing.tree import time_tree

_NO_SWEEP = "Thread scaling takes a sweep: record again with opscope profile --threads 1,2,4"


def profile_section(profile: Profile, summary: Summary, scaling: Scaling | None) -> Section:
    """The summary is by kind and by layer, and the scaling by layer."""
    title, facts = short_path(summary.folder), origin_facts(profile.store.manifest)
    caveats = [Remark(line, tone="warn") for line in text.caveats(summary)]
    if not summary.sections:
        remarks = [Remark(text.why_empty(summary), tone="warn"), *caveats]
        return Section(
            kind="profile", title=title, remarks=remarks, facts=facts, notices=summary.notices
        )
    main = summary.main_section()
    show = ["show", title, *(["--threads", str(main.threads)] if scaling else [])]
    notices = [*text.notes_on(summary, main), *(scaling.notices if scaling else [_NO_SWEEP])]
    sentences = (f"{n[0].upper()}{n[1:]}".removesuffix(".") + "." for n in notices)
    return Section(
        kind="profile",
        title=title,
        remarks=[*_answer(summary, show), *(scaling_remarks(scaling) if scaling else []), *caveats],
        facts=[("Runtime", summary.runtime), *map(_fact, summary.sections), *facts],
        cards=_cards(profile, summary, scaling),
        notices=[*dict.fromkeys(sentences), *summary.notices],
    )


def _answer(summary: Summary, show: list[str]) -> Iterator[Remark]:
    main = summary.main_section()
    speed, slowest, *split = text.headline(main, summary)
    layer = main.by["layer"][0].name
    only = f"{layer}/*" if layer == ROOT_NAME else layer
    yield Remark(" ".join([speed, *split]), command(*show, "--by", "thread"))
    yield Remark(slowest, command(*show, "--by", "op", "--only", only), layer)


def _fact(part: SectionSummary) -> tuple[str, str]:
    rounds = counted(part.rounds, "warm-up round" if part.is_warm_up else "round")
    return part.name.capitalize(), f"{text.time_text(part.round_ns)}, mean of {rounds}"


def _cards(profile: Profile, summary: Summary, scaling: Scaling | None) -> Iterator[Card]:
    main = summary.main_section()
    pairs = zip(profile.sections, summary.sections, strict=True)
    for section, part in sorted(pairs, key=lambda pair: pair[1] is not main):
        tree = time_tree(section)
        yield layer_table(part, tree)
        yield layer_icicle(part, tree, "all else" if summary.is_partial else "between ops")
        if part is main:
            yield timeline(profile, section)
        yield from roofline(part, tree)
        yield from thread_bars(part)
        if part is main and scaling:
            yield from scaling_cards(scaling)
