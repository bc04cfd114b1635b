"""AICB's `--enable_visual`, which has a command draw what it wrote."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from opscope.comm.flags import Flags

View = tuple[dict[str, Any], list[str]]


def drawn(view: View, flags: Flags, runs: Sequence[Path], folder: Path, force: bool) -> View:
    """Write the runs' page into the folder if it was asked for. Opening it is then what is next."""
    if not flags.get("enable_visual") or not runs:
        return view
    from opscope.api.reports.sources import section_of_path
    from opscope.api.reports.writing import write_page
    from opscope.api.written_files import check_replaceable
    from opscope.store.folder import REPORT

    (data, lines), file = view, folder.absolute() / REPORT
    check_replaceable(file, force)
    write_page([section_of_path(run) for run in runs], file)
    return data | {"report": file}, [*lines[:-1], f"Next: open {file.as_uri()} in a browser"]
