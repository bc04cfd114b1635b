"""Writing the page."""

from collections.abc import Sequence
from pathlib import Path

from opscope.api.written_files import written_whole
from opscope.report.page.cards import Section
from opscope.report.page.document import page


def write_page(sections: Sequence[Section], file: Path) -> int:
    """Return its size in bytes."""
    content = page(sections).encode("utf-8", "replace")
    with written_whole(file) as stream:
        stream.write(content)
    return len(content)
