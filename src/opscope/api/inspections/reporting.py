"""The report's section for an inspection."""

from dataclasses import replace

from opscope.api.inspections.reading import read_inspection
from opscope.report.inspection import Inspection
from opscope.report.page.cards import Section
from opscope.report.sections.inspection import inspection_section
from opscope.report.sections.origin import origin_facts
from opscope.store.run import RunFolder


def section_of_inspection(store: RunFolder) -> Section:
    return section_with_origin(read_inspection(store), store)


def section_with_origin(inspection: Inspection, store: RunFolder) -> Section:
    section = inspection_section(inspection)
    return replace(section, facts=[*section.facts, *origin_facts(store.manifest)])
