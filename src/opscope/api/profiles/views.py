"""The ways to look at a stored profile, which `opscope profile` and `opscope show` share."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from opscope.api.loaded_run import Run
from opscope.errors import InputError, closest
from opscope.messages import say
from opscope.ops.identity import ROOT_NAME, path_name
from opscope.ops.selector import Selector, parse_selectors
from opscope.report.profile_diffs import ProfileDiff, describe_changes, render_changes
from opscope.report.profile_scaling import render_scaling
from opscope.report.profile_table import table_lines
from opscope.report.profiles import render_summary
from opscope.report.text import next_command, short_path
from opscope.store.folder import sweep_runs
from opscope.store.run import RunFolder
from opscope.timing.choice import BEYOND_THE_MODEL, Wanted
from opscope.timing.nodes import node_tables
from opscope.timing.passes import Pass, Rounds
from opscope.timing.scaling import scaling_of
from opscope.timing.sections import GROUPINGS, Grouping, Profile
from opscope.timing.summary import Summary, summarise

VIEWS = (*GROUPINGS, "thread", "node")
_JSON_OPS = 100


class View(NamedTuple):
    data: dict[str, Any]
    lines: list[str]


class ProfileRun(Run):
    """A recorded profile. Get one from `opscope.load_run`."""

    def summary(
        self,
        by: str | None = None,
        only: str | Iterable[str] | None = None,
        limit: int | None = None,
    ) -> str:
        """Return the text that `opscope show` prints with these options."""
        if limit is not None and (type(limit) is not int or limit < 0):
            raise InputError(f"limit: {limit!r} cannot be used; give a count of rows, or 0 for all")
        wanted = Wanted(parse_selectors(() if only is None else only))
        lines = view_of(self._store, wanted, parse_view(by), limit).lines
        return "\n".join(line for line in lines if not line.startswith("Next: "))


def parse_view(text: str | None) -> str | None:
    view = None if text is None else str(text).strip().lower()
    if view is not None and view not in VIEWS:
        raise InputError(
            f'--by: "{text}" is not one of {", ".join(VIEWS)}; closest is "{closest(view, VIEWS)}"'
        )
    return view


def view_of_profile(
    store: RunFolder,
    only: Sequence[Selector],
    limit: int | None,
    by: str | None,
    warm_up: int | None,
    threads: int | None,
) -> View:
    view = view_of(store, Wanted(tuple(only), warm_up=warm_up), parse_view(by), limit, threads)
    for notice in store.notices():
        say(notice)
    return view


def view_of(
    store: RunFolder,
    wanted: Wanted,
    view: str | None,
    limit: int | None,
    threads: int | None = None,
) -> View:
    """A limit of 0 is none, and None leaves it to the view. `threads` picks a run of a sweep."""
    others = sweep_runs(store.folder)
    if threads is not None:
        store, others = _run_with(threads, [store, *map(RunFolder, others)]), []
    profile = Profile(store, wanted)
    if view == "node":
        return _nodes(profile, limit)
    grouping: Grouping | None = next((name for name in GROUPINGS if name == view), None)
    summary = summarise(profile, list(dict.fromkeys(("kind", "layer", grouping or "op"))))
    data = _describe(summary, limit)
    if not others or view == "thread" or not summary.sections:
        return View(data, [*render_summary(summary, view, limit), *_next(summary, wanted, view)])

    profiles = [Profile(RunFolder(folder), wanted, must_match=False) for folder in others]
    scaling = scaling_of(store.folder, [*profiles, profile], grouping or "op")
    kept = _JSON_OPS if limit is None else limit or None
    sections = [replace(s, losses=s.losses[:kept]) for s in scaling.sections]
    most = str(max(profile.reader.rounds.thread_counts(), default=1))
    follow_up = ["--threads", most] if view else ["--by", "kind"]
    lines = render_scaling(scaling, limit)
    lines.append(next_command("show", short_path(store.folder), *follow_up))
    return View(data | {"sweep": replace(scaling, sections=sections)}, lines)


def view_of_changes(found: ProfileDiff, limit: int | None) -> View:
    focus = [] if found.culprit is None else ["--only", f"{path_name(found.culprit)}/*"]
    follow_up = next_command("show", short_path(found.candidate), "--by", "op", *focus)
    return View(describe_changes(found, limit), [*render_changes(found, limit), follow_up])


def _run_with(threads: int, stores: list[RunFolder]) -> RunFolder:
    runs = {count: store for store in stores for count in Rounds(store).thread_counts()}
    if threads not in runs:
        counts = ", ".join(map(str, sorted(runs))) or "none that is known"
        raise InputError(f"--threads: no run in {stores[0].folder} had {threads}; it has {counts}")
    return runs[threads]


def _describe(summary: Summary, limit: int | None) -> dict[str, Any]:
    def cut(view: str, rows: list[Any]) -> list[Any]:
        return rows[: _JSON_OPS if limit is None and view == "op" else limit or None]

    sections = [
        {name: value for name, value in vars(section).items() if name != "by"}
        | {f"by_{view}": cut(view, rows) for view, rows in section.by.items()}
        for section in summary.sections
    ]
    return vars(summary) | {"sections": sections}


def _next(summary: Summary, wanted: Wanted, view: str | None) -> list[str]:
    if not summary.sections:
        return []
    folder, main = short_path(summary.folder), summary.main_section()
    if view in ("op", "thread"):
        return [next_command("export", folder, "--format", "perfetto", "-o", "trace.json")]
    only = [selector.text for selector in wanted.only]
    if view and not only:
        name = main.by[view][0].name
        # Of a module, just its own kernels, as in its row.
        is_module = (view == "module" or name == ROOT_NAME) and name not in BEYOND_THE_MODEL
        only = [f"*/{name}" if view == "kind" else f"{name}/*" if is_module else name]
    narrowed = itertools.chain.from_iterable(("--only", text) for text in only)
    of_sweep = ["--threads", str(main.threads)] if sweep_runs(summary.folder) else []
    return [next_command("show", folder, *of_sweep, "--by", "op" if view else "module", *narrowed)]


def _nodes(profile: Profile, limit: int | None) -> View:
    """Show the median round of each section, unless rounds were asked for by number."""
    reader = profile.reader
    chosen = set()
    for section in profile.sections:
        median = np.argsort(section.round_ns())[(len(section.rounds) - 1) // 2]
        chosen.add((*section.rounds[median], section.part))
    takes_all = any(selector.rounds for selector in reader.wanted.only)

    def limited() -> Iterator[tuple[Pass, pa.RecordBatch]]:
        shown: dict[Pass, int] = defaultdict(int)
        for found, rows in node_tables(reader, lambda found: takes_all or found[:3] in chosen):
            yield found, rows.slice(0, max(limit - shown[found], 0)) if limit else rows
            shown[found] += len(rows)

    tables = list(limited())
    nodes = [
        {"rank": found.rank, "round": found.round, "phase": found.part.phase} | row
        for found, rows in tables
        for row in rows.to_pylist()
    ]
    folder = short_path(profile.store.folder)
    lines = list(table_lines(tables, len(profile.store.ranks()) > 1)) or ["No op was recorded."]
    lines += ["", next_command("export", folder, "--format", "markdown", "-o", "table.md")]
    return View({"folder": profile.store.folder, "nodes": nodes}, lines)
