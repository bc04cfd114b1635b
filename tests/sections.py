"""Looking into a section of the report, without a browser."""

import shlex
from pathlib import Path

from opscope.api.reports.sources import section_of_path
from opscope.report.page.document import page


class Seen:
    def __init__(self, source):
        is_path = isinstance(source, str | Path)
        self.section = section_of_path(Path(source)) if is_path else source._section()
        self.cards = {card.title: card for card in self.section.cards}
        self.said = " ".join(remark.text for remark in self.section.remarks)

    def rows(self, title):
        """Return a table's rows as dicts, each with its name, depth and tone too."""
        table = self.cards[title]
        titles = [column.title for column in table.columns]
        return [dict(zip(titles, row.cells, strict=True)) | vars(row) for row in table.rows]

    def row(self, title, name):
        return next(row for row in self.rows(title) if row["name"] == name)

    def series(self, title, label):
        """Return a chart's points, as a dict from x to y."""
        (found,) = (series for series in self.cards[title].series if series.label == label)
        return dict(zip(found.x, found.y, strict=True))

    def commands(self):
        typed = (remark.command or "" for remark in self.section.remarks)
        return [shlex.split(line)[1:] for line in typed if line.startswith("opscope ")]


def html_of(source):
    return page([section_of_path(source)])
