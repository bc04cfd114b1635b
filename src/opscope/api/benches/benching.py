"""`opscope bench`: every precision of a model, on every placement."""

import sys
from collections.abc import Sequence
from pathlib import Path

from opscope.errors import InputError
from opscope.inputs.model_request import ModelRequest
from opscope.report.plain import plain
from opscope.report.progress import progress_bar
from opscope.store.manifest import new_manifest
from opscope.tuning.bench.fleet import InstanceLostError, NoRoomError, run_fleet
from opscope.tuning.bench.instance import Pace
from opscope.tuning.bench.results import Machine, Measurement, Results, write_results
from opscope.tuning.bench.topology import Cpu, Placement, physical, shares_cores, sockets
from opscope.tuning.folder import is_tuned, read_manifest

_INSTANCE = (sys.executable, "-P", "-m", "opscope.api.benches.instance")


def bench(
    request: ModelRequest,
    cpus: Sequence[Cpu],
    placements: Sequence[Placement],
    pace: Pace,
    batch_size: int,
    file: Path,
) -> Results:
    """The file is written after each measurement, so that an error loses none."""
    notices = []
    if is_tuned(request.name):
        original = read_manifest(Path(request.name).expanduser()).get("source")
        precisions = ["int8", "fp32"] if original else ["int8"]
        if not original:
            notices.append("FP32 is left out, as the folder does not say what it was tuned from.")
    else:
        original = request.name
        precisions = ["fp32", "int8"]
        notices.append("INT8 is untuned here: every op is quantised, and accuracy is not checked.")
    if any(shares_cores(cpus, placement) for placement in placements):
        notices.append("There are too few physical cores, so some serve as two.")

    manifest = new_manifest("bench", None)
    machine = Machine(
        **manifest["hardware"],
        sockets=len(sockets(cpus)),
        physical_cores=len(physical(cpus)),
        threads=len(cpus),
    )
    facts = {key: manifest[key] for key in ("created", "command", "versions")}
    facts |= {"machine": machine, "model": original or request.name, "batch_size": batch_size}
    measurements: list[Measurement] = []

    def saved() -> Results:
        results = Results(**facts, notices=notices, measurements=measurements)
        write_results(results, file)
        return results

    with progress_bar() as progress:
        for precision in precisions:
            settings = {"precision": precision, "batch_size": batch_size}
            settings |= {"request": plain(request), "source": original}
            for placement in placements:
                doing = f"{precision.upper()}, {len(placement)} x {len(placement[0])} cores"
                progress(len(measurements) / len(precisions) / len(placements), doing)
                try:
                    measurements.append(run_fleet(_INSTANCE, settings, placement, pace))
                except InputError as error:
                    has_fewer_to_try = isinstance(error, NoRoomError) and len(placements) > 1
                    if not measurements and (placement is placements[-1] or not has_fewer_to_try):
                        raise
                    notices.append(f"Not measured: {doing}: {error}.")
                    if isinstance(error, InstanceLostError):
                        saved()
                        raise InputError(f"{error}. What was measured is in {file}") from None
                else:
                    saved()
    return saved()
