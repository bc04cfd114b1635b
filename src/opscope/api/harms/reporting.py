"""The report's section for the ranking of `inspect --recipe`."""

from dataclasses import replace

from opscope.api.harms.stored import read_harms
from opscope.report.page.cards import Section
from opscope.report.sections.harms import harms_section
from opscope.report.sections.origin import notices_of, origin_facts
from opscope.report.text import short_path
from opscope.store.run import RunFolder


def section_of_harms(store: RunFolder) -> Section:
    harms = read_harms(store.folder, short_path(store.folder))
    section = harms_section(harms, [module["path"] for module in store.manifest["model"]])
    return replace(section, facts=origin_facts(store.manifest), notices=notices_of(store))
