"""Reads an inspection's run, and draws the findings from it. This file does not need torch."""

import statistics
from collections.abc import Sequence

from opscope.api.inspections import cost_findings, value_findings
from opscope.api.inspections.advice import Advice
from opscope.api.inspections.kernel_times import KernelTimes, kernel_times
from opscope.api.inspections.rows import Evidence, layer_rows
from opscope.api.inspections.stored import KEY, read_stored
from opscope.errors import InputError
from opscope.report.inspection import NUMBERS, Finding, Inspection, Row
from opscope.report.sections.origin import notices_of
from opscope.store.folder import PROFILE
from opscope.store.run import RunFolder
from opscope.timing.module_times import module_times
from opscope.values.digest import digest_of

_MOST_FINDINGS = 5
CUT_SHORT = "there are only values and times, as the program ended before a call could be repeated"


def read_inspection(store: RunFolder) -> Inspection:
    origin, rank, study = read_stored(store)
    notices = notices_of(store)
    try:
        kernels = kernel_times(store.folder / PROFILE, study.profiled_calls)
    except InputError as error:
        kernels = KernelTimes()
        notices.append(f"there are no waiting or kernels' times: {error}")
    if kernels.by_place and not kernels.sees_waits:
        notices.append("there are no waiting times, as the threads are out of sight")
    digest = digest_of(store)
    # Other programs only ever add to a time.
    typical = min if study.was_busy else statistics.median
    modules = module_times(store, rank, study.calls_ns, digest.layers, typical)
    evidence = Evidence(digest, modules, kernels, study)
    layers, traffic = layer_rows(evidence), study.traffic
    if layers and not any(KEY in store.rank_record(each) for each in store.ranks()):
        notices.append(CUT_SHORT)
    return Inspection(
        folder=store.folder,
        title=origin.title,
        findings=_findings(layers, evidence, Advice(store.folder, origin)),
        layers=layers,
        rounds=len(digest.history["round"].unique()),
        duration_ns=modules.total_ns,
        layout=f"{traffic.layout}. {traffic.batch}" if traffic else None,
        numbers=dict(NUMBERS),
        notices=notices,
    )


def _findings(layers: Sequence[Row], evidence: Evidence, advice: Advice) -> list[Finding]:
    """The most pressing come first, and the last give way if there are too many."""
    nan = value_findings.nan_finding(evidence, advice)
    found = [
        nan,
        value_findings.outlier_finding(evidence.study.emulation, advice),
        cost_findings.time_finding(layers, evidence, advice),
        cost_findings.traffic_finding(layers, evidence.study.traffic, advice),
        cost_findings.int8_finding(layers, evidence, advice),
        cost_findings.waiting_finding(layers, evidence, advice),
        value_findings.fp8_finding(evidence, advice),
        None if nan else value_findings.range_finding(layers, evidence, advice),
    ]
    return [finding for finding in found if finding is not None][:_MOST_FINDINGS]
