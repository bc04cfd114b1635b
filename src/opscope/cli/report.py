"""`opscope report`."""

from pathlib import Path
from typing import Annotated

import typer

from opscope.cli.answer import Force, Json, answering
from opscope.errors import InputError
from opscope.messages import printable, size_text


def report(
    sources: Annotated[
        list[Path],
        typer.Argument(
            metavar="RUN_OR_FILE...",
            help="Runs, saved diffs, tuned models, bench results, or other tools' files.",
        ),
    ],
    out: Annotated[
        Path | None,
        typer.Option("-o", "--output", metavar="FILE.html", help="The page to write."),
    ] = None,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Write one HTML page that works offline, with a section for each source."""
    from opscope.api.reports.pairs import with_diffs_suggested
    from opscope.api.reports.sources import section_of_path
    from opscope.api.reports.writing import write_page
    from opscope.api.runs import kind_of
    from opscope.api.written_files import check_replaceable
    from opscope.report.progress import progress_bar
    from opscope.store.folder import REPORT
    from opscope.store.naming import unused_folder

    with answering(as_json) as answer:
        file = out or unused_folder("report", sources[0].name) / REPORT
        check_replaceable(file, force)
        _check_name(file, sources)
        with progress_bar() as progress:
            sections = []
            for index, source in enumerate(sources):
                progress(index / (len(sources) + 1), "Reading")
                sections.append(section_of_path(source))
            sections = with_diffs_suggested(sources, sections)
            progress(len(sources) / (len(sources) + 1), "Drawing")
            size_bytes = write_page(sections, file)
        pairs = zip(sources, sections, strict=True)
        shown = [{"kind": kind_of(source), "title": section.title} for source, section in pairs]
        lines = [
            f"Wrote {file} ({size_text(size_bytes)}), which works offline:",
            *(f"  {section.kind}: {section.title}" for section in sections),
            f"Next: open {file.absolute().as_uri()} in a browser",
        ]
        data = {"file": file, "size_bytes": size_bytes, "sections": shown}
        answer.give(data, map(printable, lines))


def _check_name(file: Path, sources: list[Path]) -> None:
    from opscope.api.written_files import is_link_or_pipe

    if file.exists() and any(source.exists() and file.samefile(source) for source in sources):
        raise InputError(f"-o {file}: that is one of the sources; choose another name")
    if not is_link_or_pipe(file) and not file.name.lower().endswith((".html", ".htm", ".html.gz")):
        raise InputError(
            f"-o {file}: a browser would not show it as a page; name it {file.stem}.html"
        )
