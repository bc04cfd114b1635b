"""The last step of an inspection: its page, and the rules that its findings speak of."""

from pathlib import Path

from opscope.api.inspections.reading import CUT_SHORT, read_inspection
from opscope.api.inspections.reporting import section_with_origin
from opscope.api.inspections.stored import Origin, read_stored, save_origin
from opscope.api.inspections.value_findings import outliers_of
from opscope.api.reports.writing import write_page
from opscope.api.written_files import check_replaceable, written_whole
from opscope.errors import InputError
from opscope.messages import say
from opscope.precision.harm.findings import Harm, rules_text
from opscope.precision.rules.terms import GEMMS
from opscope.report.inspection import Inspection
from opscope.store.folder import PROFILE, REPORT, SUGGESTED_RULES, check_free
from opscope.store.launch import current_launch
from opscope.store.run import RunFolder


def check_out(out: Path | None, force: bool) -> None:
    """Refuse now a folder in which anything that an inspection writes would replace something."""
    if out is not None:
        check_free(out, force)
        check_free(out / PROFILE, force)
        check_replaceable(out / REPORT, force)


def finish(folder: Path, origin: Origin) -> Inspection:
    save_origin(folder, origin)
    store = RunFolder(folder)
    inspection = read_inspection(store)
    if CUT_SHORT in inspection.notices:
        say(CUT_SHORT)
    if not current_launch().rank:
        try:
            _suggest_rules(store)
            write_page([section_with_origin(inspection, store)], folder / REPORT)
        except InputError as error:  # The disk is full, say. The answer is still worth giving.
            say(str(error))
    return inspection


def _suggest_rules(store: RunFolder) -> None:
    found = read_stored(store)[2].emulation
    names = [name for path in outliers_of(found) for name in found.linears.get(path, ())]
    if kept := [Harm(name, gemm, 0, 0, False, is_kept=True) for name in names for gemm in GEMMS]:
        with written_whole(store.folder / SUGGESTED_RULES) as file:
            file.write(rules_text(kept, "fp8").encode())
